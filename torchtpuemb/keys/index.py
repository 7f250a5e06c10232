"""A hash table between keys and a fixed range of rows.

A bucket is one cache line: five keys, their rows, and how many keys had to go on to the next bucket. So a
lookup usually reads one line, every 64-bit value is a valid key, and a removal leaves no tombstone.
"""

from typing import Any

import numpy as np
from numba import prange

from torchtpuemb._jit import inline, kernel, prefetch, scramble
from torchtpuemb.engines.cpu.threads import threaded, threads_for

ABSENT = -1

_LANES, _WORDS, _LINE = 5, 8, 64
_FIRST_ROW, _PASSED = 10, 15  # among a bucket's 32-bit fields. Rows are stored plus 1, and 0 is a free lane
_KEYS_PER_BUCKET = 3.2
_AHEAD = 24  # keys whose buckets are on their way from memory
_ELEMENTS_PER_KEY = 16  # what a key costs, in the terms of `threads_for`


class Index:
    """Each of the rows `0 .. capacity - 1` has one key or none."""

    def __init__(self, capacity: int) -> None:
        count = int(capacity / _KEYS_PER_BUCKET) + 1
        memory = np.zeros((count + 1) * _LINE, np.uint8)
        start = -memory.ctypes.data % _LINE
        self._buckets = memory[start : start + count * _LINE].view(np.int64).reshape(count, _WORDS)
        self._bucket_of = np.zeros(capacity, np.uint32)  # by row; half the size of its key

    @property
    def nbytes(self) -> int:
        return self._buckets.nbytes + self._bucket_of.nbytes

    @property
    def extra_probes(self) -> int:
        """The buckets beyond their first that a lookup of all the keys would read."""
        return int(self._buckets.view(np.uint32)[:, _PASSED].sum())

    def find(self, keys: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """The row of each key, or `ABSENT`."""
        rows = np.empty_like(keys) if out is None else out
        _find(threads_for(len(keys) * _ELEMENTS_PER_KEY), self._buckets, keys, rows)
        return rows

    def keys(self, rows: np.ndarray) -> np.ndarray:
        """The key of each row. All must have one."""
        return _keys(self._buckets, self._bucket_of, rows)

    def add(self, keys: np.ndarray, rows: np.ndarray) -> None:
        """Give distinct absent keys to rows that have none."""
        _add(self._buckets, self._bucket_of, keys, rows)

    def remove(self, rows: np.ndarray) -> None:
        """Take the keys from distinct rows that have one."""
        _remove(self._buckets, self._bucket_of, rows)


@inline
def _home(key: int, count: int) -> Any:
    return ((scramble(key) >> np.uint64(32)) * np.uint64(count)) >> np.uint64(32)


@inline
def _next(bucket: Any, count: int) -> Any:
    return np.uint64(bucket + np.uint64(1)) % np.uint64(count)


@inline
def _lane(fields: np.ndarray, bucket: Any, row: int) -> int:
    """The lane of a bucket that holds `row`, or a free one for `ABSENT`. It is `_LANES` if there is none."""
    lane = 0
    while lane < _LANES and fields[bucket, _FIRST_ROW + lane] != row + 1:
        lane += 1
    return lane


@inline
def _row_in(buckets: np.ndarray, fields: np.ndarray, bucket: Any, key: int) -> int:
    row = ABSENT
    for lane in range(_LANES):  # no branch, since which lane matches cannot be predicted
        row += np.int64(fields[bucket, _FIRST_ROW + lane]) & -np.int64(buckets[bucket, lane] == key)  # type: ignore[assignment]
    return row


@threaded
def _find(threads: int, buckets: np.ndarray, keys: np.ndarray, rows: np.ndarray) -> None:
    if threads == 1:
        _find_part(buckets, keys, rows)
    else:
        for part in prange(threads):
            start, stop = np.int64(part) * len(keys) // threads, (np.int64(part) + 1) * len(keys) // threads
            _find_part(buckets, keys[start:stop], rows[start:stop])


@inline
def _find_part(buckets: np.ndarray, keys: np.ndarray, rows: np.ndarray) -> None:
    fields, count, address = buckets.view(np.uint32), len(buckets), np.int64(buckets.ctypes.data)
    for k in range(len(keys)):
        rows[k] = _home(keys[k], count)
    for k in range(len(keys)):
        prefetch(address + _LINE * rows[min(k + _AHEAD, len(keys) - 1)])
        bucket = np.uint64(rows[k])
        row, visited = _row_in(buckets, fields, bucket, keys[k]), 1
        while row == ABSENT and fields[bucket, _PASSED] and visited < count:
            bucket = _next(bucket, count)
            row, visited = _row_in(buckets, fields, bucket, keys[k]), visited + 1
        rows[k] = row


@kernel
def _keys(buckets: np.ndarray, bucket_of: np.ndarray, rows: np.ndarray) -> np.ndarray:
    fields, keys = buckets.view(np.uint32), np.empty_like(rows)
    for k, row in enumerate(rows):
        keys[k] = buckets[bucket_of[row], _lane(fields, bucket_of[row], row)]
    return keys


@kernel
def _add(buckets: np.ndarray, bucket_of: np.ndarray, keys: np.ndarray, rows: np.ndarray) -> None:
    fields, count, address = buckets.view(np.uint32), len(buckets), np.int64(buckets.ctypes.data)
    for k, row in enumerate(rows):
        prefetch(address + _LINE * np.int64(_home(keys[min(k + _AHEAD, len(keys) - 1)], count)))
        bucket = _home(keys[k], count)
        lane = _lane(fields, bucket, ABSENT)
        while lane == _LANES:
            fields[bucket, _PASSED] += 1
            bucket = _next(bucket, count)
            lane = _lane(fields, bucket, ABSENT)
        buckets[bucket, lane], fields[bucket, _FIRST_ROW + lane], bucket_of[row] = keys[k], row + 1, bucket


@kernel
def _remove(buckets: np.ndarray, bucket_of: np.ndarray, rows: np.ndarray) -> None:
    fields, count, address = buckets.view(np.uint32), len(buckets), np.int64(buckets.ctypes.data)
    for k, row in enumerate(rows):
        prefetch(address + _LINE * np.int64(bucket_of[rows[min(k + _AHEAD, len(rows) - 1)]]))
        last = np.uint64(bucket_of[row])
        lane = _lane(fields, last, row)
        fields[last, _FIRST_ROW + lane] = 0
        bucket = _home(buckets[last, lane], count)
        while bucket != last:
            fields[bucket, _PASSED] -= 1
            bucket = _next(bucket, count)
