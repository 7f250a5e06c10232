"""A lookup as the arrays that a device is sent: every id in its place, padded to sizes that rarely change."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from torchtpuemb._recycling import FOR_PLANS
from torchtpuemb.plan.capacity import OUTSIDE, Sizing
from torchtpuemb.plan.demand import Demand
from torchtpuemb.plan.lanes import RAGGED, Lanes
from torchtpuemb.plan.plan import Plan

# The names of a lineup's indices. Leaders are named by the number of rows in a line.
READS = "reads"  # for each id, the row or the reply that it reads
BAG_OF = "bag of"  # for each id of a ragged lane, its vector among those lanes'
ADDS = "adds"  # for each id, its position among `ROWS`
ROWS = "rows"  # the distinct rows

_NO_STARTS = np.empty((0, 0), np.int64)


class Lineup:
    """All the indices and gains of one pooling, with a row for each local shard, ready to be sent.

    Ids are in the order of their `lanes`. An index of padding is `OUTSIDE`.

    Args:
        ragged_ids, distinct_rows: How many there is room for. Without `distinct_rows` it has no gradient.
        per_lines: Those of the `Demand` that will write the leaders. A step may add to `sizing`'s meanwhile.
    """

    def __init__(
        self,
        lanes: Lanes,
        plan: Plan,
        sizing: Sizing,
        ragged_ids: int,
        distinct_rows: int | None,
        per_lines: Sequence[int] = (),
    ) -> None:
        self.lanes, self.tables, self.size = lanes, plan.tables, lanes.fixed_ids + ragged_ids
        self.has_gaps = plan.has_gaps and sizing.fixed_shapes  # no other device takes padding
        orders = {("columns", block): own for block, own in enumerate(lanes.columns) if own != sorted(own)}
        orders |= {("lanes", block): np.argsort(own).tolist() for (_, block), own in orders.items()}
        sizes: dict[Any, int] = {READS: self.size, **{name: len(own) for name, own in orders.items()}}
        if RAGGED in lanes.stretches:
            sizes[BAG_OF] = ragged_ids
        self.forward_length = sum(sizes.values())  # the rest is for the gradient and the update
        self._row_names: list[Hashable] = [] if distinct_rows is None else [ROWS, *per_lines]
        if distinct_rows is not None:
            sizes |= {ADDS: self.size} | dict.fromkeys(self._row_names, distinct_rows)
        starts = itertools.accumulate(sizes.values(), initial=0)
        # The start and the size of each index. Those that reorder a block are named (what they give, block).
        self.extents: Mapping[Hashable, tuple[int, int]] = dict(zip(sizes, zip(starts, sizes.values())))  # noqa: B905

        self.indices = FOR_PLANS.empty((sizing.local_shards, sum(sizes.values())), np.int32)
        for name, own in orders.items():
            self[name][:] = own
        self.gains = None
        if plan.weighted:
            self.gains = FOR_PLANS.empty((sizing.local_shards, self.size), sizing.gain_type)
        self.ids = 0  # of all shards, without padding
        self.row_counts = [0] * sizing.local_shards
        self.fitted: list[tuple[Hashable, Sequence[int]]] = []  # the arguments of `Sizing.fit`

    def __getitem__(self, name: Hashable) -> np.ndarray:
        start, size = self.extents[name]
        return self.indices[:, start : start + size]

    def rows(self) -> list[np.ndarray]:
        """The distinct rows that each shard reads."""
        if ROWS in self.extents:
            return [rows[:count] for rows, count in zip(self[ROWS], self.row_counts, strict=True)]
        return [np.unique(reads[reads != OUTSIDE]) for reads in self[READS]]

    def starts(self, names: Sequence[Hashable], shards: Any) -> np.ndarray:
        """`[shard, name]`: where those begin in the flat `indices`."""
        return np.add.outer(np.multiply(shards, self.indices.shape[1]), [self.extents[n][0] for n in names])

    def write_rows(self, demand: Demand, first_shard: int, request_starts: np.ndarray = _NO_STARTS) -> None:
        """Write the distinct rows of the demand's owners, and what they read and add to for each request."""
        shards = range(first_shard, first_shard + len(demand.rows))
        names = self._row_names
        to_positions = self.extents[ADDS][0] - self.extents[READS][0] if names else 0
        row_starts = self.starts(names, shards).astype(np.int64)
        demand.write_rows(self.indices.reshape(-1), row_starts, request_starts, to_positions)

    def end_rows(self, shard: int, count: int) -> None:
        """Pad a shard's `count` distinct rows, and their leaders."""
        self.row_counts[shard] = count
        for name in self._row_names:
            self[name][shard, count:] = OUTSIDE
