"""What every engine does, and the parts that are plain tensor operations on any device."""

import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtpuemb import _xla
from torchtpuemb.engines.exchange import Exchange
from torchtpuemb.engines.rows import Rows, RowValues
from torchtpuemb.plan.capacity import Capacities
from torchtpuemb.plan.distinct import distinct
from torchtpuemb.plan.layout import Layout
from torchtpuemb.plan.plan import Plan
from torchtpuemb.rules.update import Update

States = Mapping[int, Sequence[Tensor]]  # for each table to update: its weight, then its slots


class Pooling(ABC):
    """Sums the bags of one plan for each local shard, and carries their gradient back."""

    padding = 0  # how many more ids the devices handle than the plans have

    @abstractmethod
    def pool(self, tables: Mapping[int, Tensor]) -> list[Tensor]:
        """The blocks, from the engine's tables."""

    @abstractmethod
    def gradient(self, blocks: Sequence[Tensor]) -> Rows:
        """The gradient of the engine's tables, from that of the blocks."""

    @abstractmethod
    def combine(self, replies: Tensor) -> list[Tensor]:
        """The blocks, from a plain tensor each of whose rows is used."""

    @abstractmethod
    def spread(self, blocks: Sequence[Tensor], size: int) -> Tensor:
        """The gradient of the `size` replies, from that of the blocks."""


class Engine(ABC):
    """Looks up and updates tables of one width, type and device."""

    def __init__(
        self, layout: Layout, dim: int, dtype: torch.dtype, device: torch.device, exchange: Exchange
    ) -> None:
        self.layout, self.dim, self.dtype, self.device, self.exchange = layout, dim, dtype, device, exchange
        self.is_static = device.type == "xla"  # whether a change of shape costs a compile
        # What `form_of` gives for each table.
        self.forms = [(torch.Size((rows, dim)), dtype, device) for rows in layout.rows]
        self._capacities: dict[Any, Capacities] = defaultdict(Capacities)

    @abstractmethod
    def pooling(self, plans: Sequence[Plan], *, of_replies: bool, training: bool) -> Pooling: ...

    @abstractmethod
    def _update_once(self, gradient: Rows, states: States, update: Update) -> None: ...

    def touched(self, plans: Sequence[Plan]) -> Rows:
        """A gradient of 0 for each row that the local shards' plans read."""
        rows = [plan.distinct_rows(self.layout.starts)[0] for plan in plans]
        (size,) = self.fit("touched", [max(map(len, rows))])
        zeros = self.exchange.empty(size, self.dim, self.dtype, self.device).zero_()
        return RowValues(self, plans[0].tables, rows, zeros)

    def update(self, gradient: Rows, states: States, update: Update) -> None:
        """Apply `update` to the rows that `gradient` has, of the tables in `states`."""
        if not (type(gradient) is RowValues and gradient.repeats):
            return self._update_once(gradient, states, update)
        for positions in gradient.rounds():
            self._update_once(gradient.take(positions, "round"), states, update)
            if self.is_static:
                _xla.sync()

    def add(self, first: Rows, second: Rows) -> Rows:
        if (
            isinstance(first, RowValues)
            and isinstance(second, RowValues)
            and first.repeats
            and second.repeats
        ):
            return self.merge([first, second], keep_repeats=True)
        return self._add(first, second)

    def _add(self, first: Rows, second: Rows) -> Rows:
        return self.merge([first.summed(), second.summed()], keep_repeats=False)

    def merge(self, parts: Sequence[RowValues], *, keep_repeats: bool) -> RowValues:
        rows, targets = [], []
        for shard in range(len(self.exchange.local_shards)):
            joined = np.concatenate([part.rows[shard] for part in parts])
            merged, positions = (joined, np.arange(len(joined))) if keep_repeats else distinct(joined)
            rows.append(merged)
            targets.append(
                np.split(positions, np.cumsum([len(part.rows[shard]) for part in parts[:-1]], dtype=int))
            )
        capacities = [part.capacity for part in parts]
        (size,) = self.fit(("merge", *capacities) if self.is_static else None, [max(map(len, rows))])
        indices = self.send_indices(list(zip(*targets, strict=True)), capacities, padding=[size] * len(parts))
        values = torch.zeros(size, self.dim, dtype=self.dtype, device=self.device)
        for part, index in zip(parts, indices, strict=True):
            values = values.index_add_(0, index, self.exchange.to_shard(part.values))
        tables = frozenset().union(*(part.tables for part in parts))
        return RowValues(self, tables, rows, self.exchange.to_whole(values), keep_repeats)

    def fit(self, purpose: Any, needs: Sequence[int]) -> Sequence[int]:
        """Buffer sizes of at least `needs`."""
        return self._capacities[purpose].fit(self.exchange.agree(needs)) if self.is_static else needs

    def send_indices(
        self, arrays: Sequence[Sequence[np.ndarray]], sizes: Sequence[int], padding: Sequence[int]
    ) -> list[Tensor]:
        """Give each local shard `arrays[i][shard]`, padded to `sizes[i]`, all in one transfer."""
        return self.unpack(self.pack_indices(arrays, sizes, padding), sizes)

    def unpack(self, packed: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        shard = self.exchange.to_shard(packed)
        starts = itertools.accumulate(sizes, initial=0)
        return [shard.narrow(0, start, size) for start, size in zip(starts, sizes, strict=False)]

    def pack_indices(
        self, arrays: Sequence[Sequence[np.ndarray]], sizes: Sequence[int], padding: Sequence[int]
    ) -> Tensor:
        """The transfer of `send_indices`, as one whole tensor, which may be kept across a sync."""
        starts = list(itertools.accumulate(sizes, initial=0))
        packed = np.empty((len(arrays[0]), starts[-1]), np.int64 if self.device.type == "cpu" else np.int32)
        for parts, start, stop, filler in zip(arrays, starts, starts[1:], padding, strict=False):
            for shard, part in enumerate(parts):
                packed[shard, start : start + len(part)] = part
                packed[shard, start + len(part) : stop] = filler
        return self.send(packed)

    def send(self, by_shard: np.ndarray) -> Tensor:
        return self.exchange.from_host([torch.from_numpy(part) for part in by_shard], self.device)

    @property
    def host_dtype(self) -> str:
        return f"f{self.dtype.itemsize}"
