"""Summing bags by tensor operations, in shapes that rarely change."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtpuemb._jit import kernel
from torchtpuemb.backends.backend import Pooling
from torchtpuemb.gradient.space import RowSpace
from torchtpuemb.gradient.sparse import RowValues, SparseGradient
from torchtpuemb.plan.plan import BAG_SIZE, BAGS, BLOCK, COLUMN, FIRST_BAG, SEGMENT_FIELDS, START, Block, Plan
from torchtpuemb.storage.layout import Layout
from torchtpuemb.storage.runtime import OUTSIDE
from torchtpuemb.storage.view import span_of

_RAGGED = 0  # in place of a bag size


class _Sorting(NamedTuple):
    """A plan's output vectors, sorted by the size of their bags, with the ragged ones last."""

    counts: dict[int, int]  # of the vectors, by bag size and in that order
    order: np.ndarray  # the vector that is at each position
    positions: np.ndarray  # of each vector
    sizes: np.ndarray  # of the bag at each position


class TensorPooling(Pooling):
    """A pooling that computes all blocks as one `[vectors, dim]` tensor, in which they lie end to end.

    The host lines the ids up by the size of their bags. Those of each fixed size are summed along an axis.
    Only ragged bags need a scatter, which is slow on a TPU; its indices ascend, and end in padding.
    """

    def __init__(self, space: RowSpace, plans: Sequence[Plan], of_replies: bool, training: bool) -> None:
        first, starts = plans[0], space.partition.starts
        self._space, self._blocks, self._tables = space, first.blocks, first.tables
        self._has_gaps = first.has_gaps and space.runtime.fixed_shapes  # no other device takes padding
        self._sorting = _sorting(first, all_ragged=first.has_gaps and not self._has_gaps)
        self._fixed = sum(size * count for size, count in self._sorting.counts.items())  # ids

        # For each id: the row that it reads, and the row of the gradient that it adds to.
        by_id = {"reads": [plan.ids if of_replies else plan.rows(starts) for plan in plans]}
        self._rows: list[np.ndarray] = []
        if training and not of_replies:
            found = [plan.distinct_rows(starts) for plan in plans]
            self._rows, by_id["adds"] = [rows for rows, _ in found], [positions for _, positions in found]

        places, ragged = zip(*(_line_up(plan, self._sorting) for plan in plans), strict=True)
        is_ragged = _RAGGED in self._sorting.counts
        needs = [max(map(len, ragged)), max(map(len, self._rows), default=0)]
        most_ragged, self._distinct = space.fit((of_replies, training, is_ragged), needs)
        size = self._fixed + most_ragged * is_ragged
        self.padding = size * len(plans) - sum(len(plan.ids) for plan in plans)

        arrays = {name: (_put_each(parts, places, size, OUTSIDE), size) for name, parts in by_id.items()}
        if is_ragged:
            arrays["ragged"] = ragged, most_ragged
        if len(self._sorting.counts) > 1:
            for name in ("order", "positions"):
                arrays[name] = [getattr(self._sorting, name)] * len(plans), len(self._sorting.order)
        if self._rows:
            arrays["rows"] = self._rows, self._distinct
        self._send(
            arrays,
            _put_each([plan.gains for plan in plans], places, size, 0.0) if first.weighted else [],
            size,
        )

    def _send(self, arrays: Mapping[str, Any], gains: Sequence[np.ndarray], size: int) -> None:
        parts, sizes = zip(*arrays.values(), strict=True)
        starts = itertools.accumulate(sizes, initial=0)
        self._runs = dict(zip(arrays, zip(starts, sizes, strict=False), strict=True))
        self._packed, self._gains = self._space.pack_indices(parts, sizes, [OUTSIDE] * len(sizes)), None
        if gains:
            padded = np.zeros((len(gains), size, 1), f"f{self._space.dtype.itemsize}")
            for shard, part in enumerate(gains):
                padded[shard, : len(part), 0] = part
            self._gains = self._space.send(list(map(torch.from_numpy, padded)))

    def _index(self, name: str) -> Tensor:
        # Cut afresh each time: a slice that outlived a launch would become an output of the compiled step.
        packed = self._space.exchange.to_shard(self._packed)
        return packed if len(self._runs) == 1 else packed.narrow(0, *self._runs[name])

    def pool(self, weights: Mapping[int, Tensor]) -> list[Tensor]:
        stack = span_of(next(iter(weights.values()))).stack
        with torch.no_grad():
            return self._sum(stack.gather(self._index("reads")))

    def combine(self, replies: Tensor) -> list[Tensor]:
        return self._sum(replies.index_select(0, self._index("reads")))

    def _sum(self, by_id: Tensor) -> list[Tensor]:
        """The blocks, from the vector of each id."""
        dim, counts = self._space.dim, self._sorting.counts
        if self._has_gaps:
            by_id = torch.where((self._index("reads") != OUTSIDE)[:, None], by_id, 0)
        lengths = [size * count or len(by_id) - self._fixed for size, count in counts.items()]
        sums = []
        for (size, count), part in zip(counts.items(), _cut(self._weighted(by_id), lengths), strict=True):
            if size == _RAGGED:
                sums.append(self._space.runtime.sum_runs(count, self._index("ragged"), part))
            else:
                sums.append(part if size == 1 else part.view(count, size, dim).sum(1))
        vectors = sums[0] if len(sums) == 1 else torch.cat(sums).index_select(0, self._index("positions"))

        parts = _cut(vectors, [block.length * block.columns for block in self._blocks])
        shapes = [(*block.shape, block.columns * dim) for block in self._blocks]
        # Detached, so that autograd does not take them for views and forbid changing them in place.
        return [
            part if part is vectors and part.shape == shape else part.view(shape).detach()
            for part, shape in zip(parts, shapes, strict=True)
        ]

    def reply_gradient(self, blocks: Sequence[Tensor], length: int) -> Tensor:
        dim, counts = self._space.dim, self._sorting.counts
        vectors = _join([block if block.shape[1:] == (dim,) else block.reshape(-1, dim) for block in blocks])
        if len(counts) > 1:
            vectors = vectors.index_select(0, self._index("order"))
        by_id = []
        for size, part in zip(counts, _cut(vectors, list(counts.values())), strict=True):
            if size == _RAGGED:
                by_id.append(
                    self._space.runtime.gather(part, Layout.plain(dim), self._index("ragged"), is_sorted=True)
                )
            else:
                by_id.append(part if size == 1 else part[:, None].expand(-1, size, dim).reshape(-1, dim))
        index = self._index("adds" if self._rows else "reads")
        return self._space.zeros(length).index_add_(0, index, self._weighted(_join(by_id)))

    def gradient(self, blocks: Sequence[Tensor]) -> SparseGradient:
        values = self._space.exchange.to_whole(self.reply_gradient(blocks, self._distinct))
        sent_rows = functools.partial(self._index, "rows")
        return RowValues(self._space, self._tables, self._rows, values, sent_rows=sent_rows)

    def _weighted(self, by_id: Tensor) -> Tensor:
        return by_id if self._gains is None else by_id * self._space.exchange.to_shard(self._gains)


def _cut(tensor: Tensor, lengths: Sequence[int]) -> list[Tensor]:
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [tensor] if len(lengths) == 1 else [tensor[start:stop] for start, stop in bounds]


def _join(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def _sorting(plan: Plan, all_ragged: bool) -> _Sorting:
    count = sum(block.length * block.columns for block in plan.blocks)
    sizes = set() if not count else {_RAGGED} if all_ragged else set(plan.segments[:, BAG_SIZE].tolist())
    if len(sizes) > 1:
        return _mixed_sorting(plan.segments.tobytes(), plan.blocks)
    return _even_sorting(min(sizes, default=1), count)


@functools.lru_cache(maxsize=16)
def _even_sorting(size: int, count: int) -> _Sorting:
    in_order = np.arange(count)
    return _Sorting({size: count}, in_order, in_order, np.full(count, size))


@functools.lru_cache(maxsize=16)
def _mixed_sorting(segments: bytes, blocks: tuple[Block, ...]) -> _Sorting:
    starts, columns = _block_arrays(blocks)
    sizes = np.full(starts[-1], _RAGGED)
    for segment in np.frombuffer(segments, np.int64).reshape(-1, SEGMENT_FIELDS):
        bags = segment[START] + np.arange(segment[BAGS])
        sizes[starts[segment[BLOCK]] + bags * columns[segment[BLOCK]] + segment[COLUMN]] = segment[BAG_SIZE]
    order = np.argsort(-sizes, kind="stable")
    kinds, counts = (found[::-1].tolist() for found in np.unique(sizes, return_counts=True))
    return _Sorting(dict(zip(kinds, counts, strict=True)), order, np.argsort(order), sizes[order])


def _block_arrays(blocks: Sequence[Block]) -> tuple[np.ndarray, np.ndarray]:
    """The first vector of each block, and its columns."""
    starts = itertools.accumulate((block.length * block.columns for block in blocks), initial=0)
    return np.array(list(starts)), np.array([block.columns for block in blocks])


def _line_up(plan: Plan, sorting: _Sorting) -> tuple[np.ndarray | None, np.ndarray]:
    """The place of each id, or None if all are in place; and the ragged bag of each place in those."""
    is_in_place = len(plan.segments) == 1 and not (plan.has_gaps or plan.segments[0, START])
    if is_in_place and _RAGGED not in sorting.counts:
        return None, plan.ids[:0]
    places, ragged = _places(
        plan.offsets, plan.segments, *_block_arrays(plan.blocks), sorting.positions, sorting.sizes
    )
    return None if is_in_place else places, ragged


@kernel
def _places(
    offsets: np.ndarray,
    segments: np.ndarray,
    starts: np.ndarray,
    columns: np.ndarray,
    positions: np.ndarray,
    sizes: np.ndarray,
) -> Any:
    of_bags, firsts = np.empty(len(offsets) - 1, np.int64), np.zeros(len(sizes) + 1, np.int64)
    firsts[1:] = sizes
    for segment in segments:
        for k in range(segment[BAGS]):
            vector = starts[segment[BLOCK]] + (segment[START] + k) * columns[segment[BLOCK]] + segment[COLUMN]
            bag = segment[FIRST_BAG] + k
            of_bags[bag] = position = positions[vector]
            firsts[position + 1] = max(sizes[position], offsets[bag + 1] - offsets[bag])
    fixed = 0
    for position in range(len(sizes)):
        firsts[position + 1] += firsts[position]
        fixed += sizes[position] != _RAGGED

    places, ragged = np.empty(offsets[-1], np.int32), np.empty(firsts[-1] - firsts[fixed], np.int32)
    for bag, position in enumerate(of_bags):
        for k in range(offsets[bag + 1] - offsets[bag]):
            places[offsets[bag] + k] = firsts[position] + k
    for position in range(fixed, len(sizes)):
        ragged[firsts[position] - firsts[fixed] : firsts[position + 1] - firsts[fixed]] = position - fixed
    return places, ragged


def _put_each(
    parts: Sequence[np.ndarray], places: Sequence[Any], size: int, filler: Any
) -> Sequence[np.ndarray]:
    return [
        part if own is None else _put(part, own, size, filler)
        for part, own in zip(parts, places, strict=True)
    ]


@kernel
def _put(values: np.ndarray, places: np.ndarray, size: int, filler: Any) -> np.ndarray:
    result = np.full(size, filler, values.dtype)
    for k in range(len(places)):
        result[places[k]] = values[k]
    return result
