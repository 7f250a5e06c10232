"""Which shard holds each row of some tables, and where."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchtpuemb._jit import inline, kernel, scramble


class Partition:
    """The place of every row of some tables: they are laid end to end, and each is dealt over the shards.

    Each `shards` adjacent ids give one row to each shard, beginning at a shard chosen by a hash. So
    neither neighbouring nor strided ids pile up, and the row within the shard is `id // shards`.
    """

    def __init__(self, lengths: Sequence[int], shards: int = 1) -> None:
        self.lengths, self.shards = tuple(lengths), shards
        self.length_array = np.array(self.lengths, np.int64)
        self.starts = np.cumsum([0, *(-(-length // shards) for length in lengths)])  # within each shard

    def __repr__(self) -> str:
        return f"Partition({self.lengths}, shards={self.shards})"

    @property
    def shard_length(self) -> int:
        """How many rows each shard has."""
        return int(self.starts[-1])

    def locate(self, table: int, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shard of each id, and its row within the table's part of that shard."""
        return self.locate_segments(np.array([table]), np.array([len(ids)]), ids)

    def locate_segments(
        self, tables: np.ndarray, counts: np.ndarray, ids: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """`locate` for ids of which the first `counts[0]` are of `tables[0]`, and so on."""
        return _locate(ids, self.length_array[tables], counts, self.shards)

    def ids(self, table: int, shard: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        """The ids that `shard` holds in its rows `start:stop` of the table. They ascend."""
        size = self.starts[table + 1] - self.starts[table]
        ids = _ids(start, size if stop is None else min(stop, size), self.lengths[table], shard, self.shards)
        return ids[: np.searchsorted(ids, self.lengths[table])]

    def ids_at(self, rows: np.ndarray, shard: int) -> tuple[np.ndarray, np.ndarray]:
        """The table and the id that each of a shard's `rows` has."""
        tables = self.tables_of(rows)
        return tables, _ids_at(rows, self.starts, self.length_array, tables, shard, self.shards)

    def tables_of(self, rows: np.ndarray) -> np.ndarray:
        """The table that each of a shard's `rows` is in."""
        return np.searchsorted(self.starts, rows, side="right") - 1


@functools.lru_cache(maxsize=256)
def lone_partition(length: int) -> Partition:
    """The partition of one table that is not sharded."""
    return Partition([length])


@inline
def _first_shard(row: int, length: int, shards: int) -> int:
    return np.int64(((scramble(row + (length << 20)) >> np.uint64(32)) * np.uint64(shards)) >> np.uint64(32))  # type: ignore[return-value]


@inline
def quotient(number: Any, divisor: int) -> Any:
    """`number // divisor`, for a number from 0 to 2 ** 50. Unlike a division, it is vectorised."""
    return np.int64((np.float64(number) + 0.5) * (1.0 / divisor))


@inline
def place_of(id_: Any, length: int, shards: int) -> Any:
    """The shard of an id in a table of `length` rows, and its row within the table's part of that shard."""
    row = quotient(id_, shards)
    owner = id_ - row * shards + _first_shard(row, length, shards)
    return owner - shards * (owner >= shards), row


@kernel
def _locate(ids: np.ndarray, lengths: np.ndarray, counts: np.ndarray, shards: int) -> Any:
    owners, rows = np.empty(len(ids), np.int64), np.empty(len(ids), np.int64)
    start = np.uint64(0)
    for segment in range(len(counts)):
        for k in range(start, start + np.uint64(counts[segment])):
            owners[k], rows[k] = place_of(ids[k], lengths[segment], shards)
        start += np.uint64(counts[segment])
    return owners, rows


@inline
def id_at(row: int, length: int, shard: int, shards: int) -> Any:
    """The inverse of `place_of`."""
    offset = shard - _first_shard(row, length, shards)
    return row * shards + offset + shards * (offset < 0)


@kernel
def _ids(start: int, stop: int, length: int, shard: int, shards: int) -> np.ndarray:
    ids = np.empty(max(stop - start, 0), np.int64)
    for row in range(start, stop):
        ids[row - start] = id_at(row, length, shard, shards)
    return ids


@kernel
def _ids_at(
    rows: np.ndarray, starts: np.ndarray, lengths: np.ndarray, tables: np.ndarray, shard: int, shards: int
) -> Any:
    ids = np.empty(len(rows), np.int64)
    for k, table in enumerate(tables):
        ids[k] = id_at(rows[k] - starts[table], lengths[table], shard, shards)
    return ids
