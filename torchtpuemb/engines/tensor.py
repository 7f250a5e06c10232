"""The engine for XLA and CUDA: gathers, segment sums and row scatters, in shapes that rarely change."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtpuemb._jit import kernel
from torchtpuemb.engines.engine import Engine, Pooling, States
from torchtpuemb.engines.rows import Rows, RowValues
from torchtpuemb.engines.stack import place
from torchtpuemb.plan.plan import BAGS, BLOCK, COLUMN, FIRST_BAG, ROW, Plan
from torchtpuemb.rules.update import Update

_OUTSIDE = 2**31 - 1  # an index for padding: XLA clamps it in a gather and drops it in a scatter


@kernel
def _places(
    offsets: np.ndarray, segments: np.ndarray, starts: np.ndarray, columns: np.ndarray, bag_size: int
) -> Any:
    """The output vector of each id; or, if the bags have one size, its place in `[vectors, bag_size]`."""
    places = np.empty(offsets[-1], np.int32)
    for segment in segments:
        block = segment[BLOCK]
        for bag in range(segment[BAGS]):
            vector = starts[block] + (segment[ROW] + bag) * columns[block] + segment[COLUMN]
            start = offsets[segment[FIRST_BAG] + bag]
            for k in range(offsets[segment[FIRST_BAG] + bag + 1] - start):
                places[start + k] = vector * bag_size + k if bag_size else vector
    return places


@kernel
def _put(values: np.ndarray, places: np.ndarray, size: int, filler: Any) -> np.ndarray:
    result = np.full(size, filler, values.dtype)
    for k in range(len(places)):
        result[places[k]] = values[k]
    return result


def _put_each(
    parts: Sequence[np.ndarray], places: Sequence[np.ndarray], size: int, filler: Any
) -> list[np.ndarray]:
    return [_put(part, where, size, filler) for part, where in zip(parts, places, strict=True)]


class TensorPooling(Pooling):
    """All blocks are computed as one `[vectors, dim]` tensor, in which they lie end to end.

    Bags of one size are summed along an axis. Others are scattered, and XLA drops their padding because
    its index is out of range.
    """

    def __init__(self, engine: Engine, plans: Sequence[Plan], of_replies: bool, training: bool) -> None:
        self._engine, self._blocks, self._bag_size = engine, plans[0].blocks, plans[0].bag_size
        self._tables = plans[0].tables
        self._starts = list(itertools.accumulate((b.rows * b.columns for b in self._blocks), initial=0))
        self._vectors = self._starts[-1]
        # For each id: the row that it reads, and the row of the gradient that it adds to.
        by_id = {
            "reads": [plan.ids if of_replies else plan.stacked_ids(engine.layout.starts) for plan in plans]
        }
        self._rows: list[np.ndarray] = []
        if training and not of_replies:
            found = [plan.distinct_rows(engine.layout.starts) for plan in plans]
            self._rows, by_id["adds"] = [rows for rows, _ in found], [positions for _, positions in found]

        counts = [len(plan.ids) for plan in plans]
        needs = [0 if self._bag_size else max(counts), max(map(len, self._rows), default=0)]
        size, self._distinct = engine.fit((of_replies, training, self._bag_size > 0), needs)
        size = self._vectors * self._bag_size if self._bag_size else size
        self.padding = size * len(plans) - sum(counts)
        self._send(plans, by_id, size)

    def _send(self, plans: Sequence[Plan], by_id: dict[str, list[np.ndarray]], size: int) -> None:
        engine, gains = self._engine, [plan.gains for plan in plans]
        arrays = {}
        if not self._bag_size:
            arrays["vectors"] = (self._places_of(plans), size, self._vectors)
        elif any(len(plan.segments) != 1 for plan in plans):  # a lone feature's ids are in place already
            places = self._places_of(plans)
            by_id = {name: _put_each(parts, places, size, _OUTSIDE) for name, parts in by_id.items()}
            gains = _put_each(gains, places, size, 0.0) if plans[0].weighted else gains
        arrays |= {name: (parts, size, _OUTSIDE) for name, parts in by_id.items()}
        if self._rows:
            arrays["rows"] = (self._rows, self._distinct, _OUTSIDE)

        sizes = [size for _, size, _ in arrays.values()]
        self._spans = dict(
            zip(arrays, zip(itertools.accumulate(sizes, initial=0), sizes, strict=False), strict=True)
        )
        self._packed, self._gains = engine.pack_indices(*zip(*arrays.values(), strict=True)), None
        if plans[0].weighted:
            padded = np.zeros((len(plans), size, 1), engine.host_dtype)
            for shard, part in enumerate(gains):
                padded[shard, : len(part), 0] = part
            self._gains = engine.send(padded)

    def _places_of(self, plans: Sequence[Plan]) -> list[np.ndarray]:
        starts, columns = np.array(self._starts), np.array([block.columns for block in self._blocks])
        return [_places(plan.offsets, plan.segments, starts, columns, self._bag_size) for plan in plans]

    def _index(self, name: str) -> Tensor:
        # Cut afresh each time: a slice that outlived a sync would become an output of the compiled step.
        packed = self._engine.exchange.to_shard(self._packed)
        return packed if len(self._spans) == 1 else packed.narrow(0, *self._spans[name])

    def pool(self, tables: Mapping[int, Tensor]) -> list[Tensor]:
        stack, _ = place(next(iter(tables.values())))
        with torch.no_grad():
            return self.combine(self._engine.exchange.to_shard(stack.buffer))

    def combine(self, replies: Tensor) -> list[Tensor]:
        dim = self._engine.dim
        vectors = self._weighted(replies.index_select(0, self._index("reads")))
        if not self._bag_size:
            vectors = self._zeros(self._vectors).index_add_(0, self._index("vectors"), vectors)
        elif self._bag_size > 1:
            vectors = vectors.view(self._vectors, self._bag_size, dim).sum(1)
        parts = (
            [vectors]
            if len(self._blocks) == 1
            else [vectors[a:b] for a, b in itertools.pairwise(self._starts)]
        )
        shapes = [(*block.shape, block.columns * dim) for block in self._blocks]
        # Detached, so that autograd does not take them for views and forbid changing them in place.
        return [
            part if part is vectors and part.shape == shape else part.view(shape).detach()
            for part, shape in zip(parts, shapes, strict=True)
        ]

    def spread(self, blocks: Sequence[Tensor], size: int) -> Tensor:
        dim = self._engine.dim
        parts = [block if block.shape[1:] == (dim,) else block.reshape(-1, dim) for block in blocks]
        vectors = parts[0] if len(parts) == 1 else torch.cat(parts)
        if not self._bag_size:
            vectors = vectors.index_select(0, self._index("vectors"))
        elif self._bag_size > 1:
            vectors = vectors[:, None].expand(-1, self._bag_size, dim).reshape(-1, dim)
        index = self._index("adds" if self._rows else "reads")
        return self._zeros(size).index_add_(0, index, self._weighted(vectors))

    def gradient(self, blocks: Sequence[Tensor]) -> Rows:
        values = self._engine.exchange.to_whole(self.spread(blocks, self._distinct))
        sent_rows = functools.partial(self._index, "rows")
        return RowValues(self._engine, self._tables, self._rows, values, sent_rows=sent_rows)

    def _weighted(self, vectors: Tensor) -> Tensor:
        return vectors if self._gains is None else vectors * self._engine.exchange.to_shard(self._gains)

    def _zeros(self, rows: int) -> Tensor:
        return torch.zeros(rows, self._engine.dim, dtype=self._engine.dtype, device=self._engine.device)


class TensorEngine(Engine):
    def pooling(self, plans: Sequence[Plan], *, of_replies: bool, training: bool) -> Pooling:
        return TensorPooling(self, plans, of_replies, training)

    def _update_once(self, gradient: Rows, states: States, update: Update) -> None:
        by_buffers: dict[tuple[int, ...], dict[int, Sequence[Tensor]]] = defaultdict(dict)
        for table, tensors in states.items():
            by_buffers[tuple(id(getattr(tensor, "stack", tensor)) for tensor in tensors)][table] = tensors
        count = len(update.scalars)
        one_by_one = (
            self.unpack(update.scalars_as(self.dtype, self._to_each_shard), [1] * count) if count else []
        )
        for together in by_buffers.values():
            self._update_stacks(gradient.summed().of_tables(together), together, update, one_by_one)

    def _to_each_shard(self, values: Tensor) -> Tensor:
        return self.exchange.from_host([values] * len(self.exchange.local_shards), self.device)

    def _update_stacks(
        self, gradient: RowValues, states: States, update: Update, scalars: list[Tensor]
    ) -> None:
        """The weights are in one stack and each slot in one, though a slot's may hold fewer tables."""
        stacks = [place(tensor)[0] for tensor in next(iter(states.values()))]
        indices = self._indices(gradient, states, len(stacks))
        shards = [self.exchange.to_shard(stack.buffer) for stack in stacks]
        old = [shard.index_select(0, index) for shard, index in zip(shards, indices, strict=True)]
        new = update.run(self.exchange.to_shard(gradient.values), old, scalars)
        for stack, index, rows in zip(stacks, indices, new, strict=True):
            self.exchange.write(stack.buffer, index, rows)

    def _indices(self, gradient: RowValues, states: States, count: int) -> list[Tensor]:
        shifts = np.zeros((count, len(self.layout.rows)), np.int64)
        for table, tensors in states.items():
            for state, tensor in enumerate(tensors):
                stack, number = place(tensor)
                shifts[state, table] = stack.layout.starts[number] - self.layout.starts[table]
        if gradient.sent_rows and not shifts.any():
            return [gradient.sent_rows().long()] * count
        unlike = {shift.tobytes(): shift for shift in shifts}
        arrays = [
            [rows + shift[self.layout.tables_of(rows)] if shift.any() else rows for rows in gradient.rows]
            for shift in unlike.values()
        ]
        sent = self.send_indices(arrays, [gradient.capacity] * len(arrays), [_OUTSIDE] * len(arrays))
        by_shift = {key: index.long() for key, index in zip(unlike, sent, strict=True)}
        return [by_shift[shift.tobytes()] for shift in shifts]
