"""Where each row of a stack of tables lives."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchtpuemb._jit import inline, kernel, scramble


class Layout:
    """Tables laid end to end, each dealt over the shards.

    Every run of `shards` ids gives one row to each shard, beginning at a shard chosen by a hash. So
    neither neighbouring nor strided ids pile up, and the row within the shard is `id // shards`.
    """

    def __init__(self, rows: Sequence[int], shards: int = 1) -> None:
        self.rows, self.shards = tuple(rows), shards
        self.starts = np.cumsum([0, *(-(-count // shards) for count in rows)])  # within each shard

    @property
    def shard_rows(self) -> int:
        return int(self.starts[-1])

    def locate(self, table: int, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shard of each id, and its row within the table's part of that shard."""
        return self.locate_runs(np.array([table]), np.array([len(ids)]), ids)

    def locate_runs(
        self, tables: np.ndarray, counts: np.ndarray, ids: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """`locate` for ids of which the first `counts[0]` are of `tables[0]`, and so on."""
        return _locate(ids, np.array(self.rows)[tables], counts, self.shards)

    def ids(self, table: int, shard: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        """The ids that `shard` holds in its rows `start:stop` of the table. They ascend."""
        size = self.starts[table + 1] - self.starts[table]
        ids = _ids(start, size if stop is None else min(stop, size), self.rows[table], shard, self.shards)
        return ids[: np.searchsorted(ids, self.rows[table])]

    def tables_of(self, rows: np.ndarray) -> np.ndarray:
        """The table that each of a shard's `rows` is in."""
        return np.searchsorted(self.starts, rows, side="right") - 1


@functools.lru_cache(maxsize=256)
def lone_layout(rows: int) -> Layout:
    return Layout([rows])


@inline
def _first_shard(run: int, salt: int, shards: int) -> int:
    return np.int64(((scramble(run + (salt << 20)) >> np.uint64(32)) * np.uint64(shards)) >> np.uint64(32))  # type: ignore[return-value]


@kernel
def _locate(ids: np.ndarray, salts: np.ndarray, counts: np.ndarray, shards: int) -> Any:
    owners, rows = np.empty_like(ids), np.empty_like(ids)
    start = 0
    for segment in range(len(counts)):
        for k in range(start, start + counts[segment]):
            run = np.int64(np.uint64(ids[k]) // np.uint64(shards))
            owner = ids[k] - run * shards + _first_shard(run, salts[segment], shards)
            owners[k], rows[k] = owner - shards * (owner >= shards), run
        start += counts[segment]
    return owners, rows


@kernel
def _ids(start: int, stop: int, salt: int, shard: int, shards: int) -> np.ndarray:
    ids = np.empty(max(stop - start, 0), np.int64)
    for run in range(start, stop):
        place = shard - _first_shard(run, salt, shards)
        ids[run - start] = run * shards + place + shards * (place < 0)
    return ids
