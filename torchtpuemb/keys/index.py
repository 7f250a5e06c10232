"""A hash table between keys and a fixed range of rows.

A bucket is one cache line: five keys, their rows, and how many keys had to go on to the next bucket. So a
lookup usually reads one line, every 64-bit value is a valid key, and a removal leaves no tombstone.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from torchtpuemb._jit import inline, kernel, prefetch, scramble
from torchtpuemb._parallel import threaded, threads_for
from torchtpuemb.backends import HOST
from torchtpuemb.storage.host_memory import empty_matrix

ABSENT = -1
NOTHING = np.empty(0, np.int64)

_CELLS, _WORDS, _LINE = 5, 8, 64
_FIRST_ROW, _PASSED = 10, 15  # among a bucket's 32-bit fields. Rows are stored plus 1, and 0 is a free cell
_KEYS_PER_BUCKET = 3.2
_AHEAD = 64  # keys whose buckets are on their way from memory
_AT_ONCE = 1024  # keys that are looked up together
_ELEMENTS_PER_KEY = 16  # what a key costs, in the terms of `threads_for`


class Index:
    """A map between keys and the rows `0 .. capacity - 1`, each of which has one key or none."""

    def __init__(self, capacity: int) -> None:
        count = int(capacity / _KEYS_PER_BUCKET) + 1
        HOST.check_room(count * _LINE)
        self._buckets = empty_matrix(count, _WORDS, torch.float64).zero_().numpy().view(np.int64)  # aligned
        self._bucket_of = np.zeros(capacity, np.uint32)  # by row; half the size of its key

    @property
    def nbytes(self) -> int:
        return self._buckets.nbytes + self._bucket_of.nbytes

    @property
    def extra_probes(self) -> int:
        """The buckets beyond their first that a lookup of all the keys would read."""
        return int(self._buckets.view(np.uint32)[:, _PASSED].sum())

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The row of each key, or `ABSENT`."""
        rows = np.empty_like(keys)
        self.find_into(keys, rows)
        return rows

    def find_into(self, keys: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Write the row of each key to `rows`, and return the positions of those that are `ABSENT`."""
        any_absent = np.zeros(1, bool)
        _find(threads_for(len(keys) * _ELEMENTS_PER_KEY), self._buckets, keys, rows, any_absent)
        return (rows == ABSENT).nonzero()[0] if any_absent[0] else NOTHING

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
def _first_bucket(key: int, count: int) -> Any:
    return ((scramble(key) >> np.uint64(32)) * np.uint64(count)) >> np.uint64(32)


@inline
def _next(bucket: Any, count: int) -> Any:
    return np.uint64(0) if bucket == count - 1 else bucket + np.uint64(1)


@inline
def _cell(fields: np.ndarray, bucket: Any, row: int) -> int:
    """The cell of a bucket that holds `row`, or a free one for `ABSENT`. It is `_CELLS` if there is none."""
    cell = 0
    while cell < _CELLS and fields[bucket, _FIRST_ROW + cell] != row + 1:
        cell += 1
    return cell


@intrinsic
def _row_in(_typing: Any, bucket: Any, key: Any) -> Any:
    """The row of `key` in the bucket at an address, or `ABSENT`. All cells are compared at once."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        int32, int64 = ir.IntType(32), ir.IntType(64)
        words, halves = ir.VectorType(int64, _WORDS), ir.VectorType(int32, _WORDS)
        line = builder.load(builder.inttoptr(arguments[0], words.as_pointer()), align=_LINE)
        wanted = builder.insert_element(words(None), arguments[1], int32(0))
        matches = builder.icmp_signed("==", line, builder.shuffle_vector(wanted, wanted, halves(None)))
        fields = builder.bitcast(line, ir.VectorType(int32, 2 * _WORDS))
        cells = [_FIRST_ROW + cell if cell < _CELLS else 2 * _WORDS for cell in range(_WORDS)]
        rows = builder.shuffle_vector(fields, fields.type(None), halves(cells))  # 0 beyond the last cell
        total = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(int32, [halves]), f"llvm.vector.reduce.or.v{_WORDS}i32"
        )
        row = builder.call(total, [builder.select(matches, rows, halves(None))])
        return builder.sub(builder.zext(row, int64), int64(1))

    return types.int64(types.int64, types.int64), emit


@kernel
def _find_share(
    thread: int,
    queues: np.ndarray,
    buckets: np.ndarray,
    keys: np.ndarray,
    rows: np.ndarray,
    any_absent: np.ndarray,
) -> None:
    """The few keys that are not in their first bucket are left for later, so the main loop has no branch."""
    first, stop = thread * len(keys) // len(queues), (thread + 1) * len(keys) // len(queues)
    keys, rows = keys[first:stop], rows[first:stop]
    fields, count, address = buckets.view(np.uint32), len(buckets), np.int64(buckets.ctypes.data)
    firsts, unsolved = np.zeros((2, _AT_ONCE + _AHEAD), np.uint64)
    for start in range(0, len(keys), _AT_ONCE):
        chunk, found, left = keys[start : start + _AT_ONCE], rows[start : start + _AT_ONCE], np.uint64(0)
        coming = keys[start : start + _AT_ONCE + _AHEAD]
        for k in range(len(coming)):
            firsts[k] = _first_bucket(coming[k], count)
        for k in range(len(chunk)):
            prefetch(address + _LINE * np.int64(firsts[k + _AHEAD]))
            found[k] = _row_in(address + _LINE * np.int64(firsts[k]), chunk[k])
            unsolved[left] = k
            left += np.uint64(found[k] == ABSENT)
        for k in unsolved[:left]:
            bucket, visited = firsts[k], 1
            while found[k] == ABSENT and fields[bucket, _PASSED] and visited < count:
                bucket, visited = _next(bucket, count), visited + 1
                found[k] = _row_in(address + _LINE * np.int64(bucket), chunk[k])
            if found[k] == ABSENT and not any_absent[0]:
                any_absent[0] = True


@threaded(_find_share)
def _find(
    queues: np.ndarray, buckets: np.ndarray, keys: np.ndarray, rows: np.ndarray, any_absent: np.ndarray
) -> None:
    for thread in prange(len(queues)):
        _find_share(np.int64(thread), queues, buckets, keys, rows, any_absent)


@kernel
def _keys(buckets: np.ndarray, bucket_of: np.ndarray, rows: np.ndarray) -> np.ndarray:
    fields, keys = buckets.view(np.uint32), np.empty_like(rows)
    for k, row in enumerate(rows):
        keys[k] = buckets[bucket_of[row], _cell(fields, bucket_of[row], row)]
    return keys


@kernel
def _add(buckets: np.ndarray, bucket_of: np.ndarray, keys: np.ndarray, rows: np.ndarray) -> None:
    fields, count, address = buckets.view(np.uint32), len(buckets), np.int64(buckets.ctypes.data)
    for k, row in enumerate(rows):
        prefetch(address + _LINE * np.int64(_first_bucket(keys[min(k + _AHEAD, len(keys) - 1)], count)))
        bucket = _first_bucket(keys[k], count)
        cell = _cell(fields, bucket, ABSENT)
        while cell == _CELLS:
            fields[bucket, _PASSED] += 1
            bucket = _next(bucket, count)
            cell = _cell(fields, bucket, ABSENT)
        buckets[bucket, cell], fields[bucket, _FIRST_ROW + cell], bucket_of[row] = keys[k], row + 1, bucket


@kernel
def _remove(buckets: np.ndarray, bucket_of: np.ndarray, rows: np.ndarray) -> None:
    fields, count, address = buckets.view(np.uint32), len(buckets), np.int64(buckets.ctypes.data)
    for k, row in enumerate(rows):
        prefetch(address + _LINE * np.int64(bucket_of[rows[min(k + _AHEAD, len(rows) - 1)]]))
        last = np.uint64(bucket_of[row])
        cell = _cell(fields, last, row)
        fields[last, _FIRST_ROW + cell] = 0
        bucket = _first_bucket(buckets[last, cell], count)
        while bucket != last:
            fields[bucket, _PASSED] -= 1
            bucket = _next(bucket, count)
