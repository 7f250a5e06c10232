"""Summing bags by tensor operations, in shapes that rarely change."""

import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from torchtpuemb.backends.backend import Pooling
from torchtpuemb.gradient.space import RowSpace
from torchtpuemb.gradient.sparse import RowValues, SparseGradient, zeros_at
from torchtpuemb.plan.capacity import OUTSIDE
from torchtpuemb.plan.lanes import RAGGED
from torchtpuemb.plan.lineup import ADDS, BAG_OF, READS, ROWS, Lineup
from torchtpuemb.storage.layout import Layout
from torchtpuemb.storage.view import span_of


class TensorPooling(Pooling):
    """A pooling that gathers a vector for each id of a `Lineup`, and sums them.

    Bags of each fixed size are summed along an axis. Only ragged ones need a scatter, which is slow on a TPU;
    its indices ascend, and end in padding.
    """

    def __init__(self, space: RowSpace, lineup: Lineup, training: bool) -> None:
        self._space, self._lineup, self._lanes = space, lineup, lineup.lanes
        self.ids, self.padding = lineup.ids, lineup.size * len(lineup.indices) - lineup.ids
        self.rows_read = lineup.rows
        if space.exchange.hosts_in_whole == 1:  # several hosts agree on each size, and no copy takes part
            space.sizing.learn(lineup.fitted)
        indices = lineup.indices if training else lineup.indices[:, : lineup.forward_length]
        self._indices = space.send(list(map(torch.from_numpy, indices)))
        self._gains = None
        if lineup.gains is not None:
            self._gains = space.send(list(map(torch.from_numpy, lineup.gains[:, :, None])))

    def _index(self, name: Hashable) -> Tensor:
        # Cut afresh each time: a slice that outlived a launch would become an output of the compiled step.
        indices, (start, size) = self._space.exchange.to_shard(self._indices), self._lineup.extents[name]
        return indices if size == len(indices) else indices.narrow(0, start, size)

    def pool(self, weights: Mapping[int, Tensor]) -> list[Tensor]:
        stack = span_of(next(iter(weights.values()))).stack
        with torch.no_grad():
            return self._sum(stack.gather(self._index(READS)))

    def combine(self, replies: Tensor) -> list[Tensor]:
        return self._sum(replies.index_select(0, self._index(READS)))

    def _sum(self, by_id: Tensor) -> list[Tensor]:
        """The blocks, from the vector of each id."""
        dim, lanes = self._space.dim, self._lanes
        if self._lineup.has_gaps:
            by_id = torch.where((self._index(READS) != OUTSIDE)[:, None], by_id, 0)
        lengths = [
            len(by_id) - lanes.fixed_ids if size == RAGGED else size * lanes.vectors(size)
            for size in lanes.stretches
        ]
        by_block: list[list[Tensor]] = [[] for _ in lanes.blocks]
        for size, vectors in zip(lanes.stretches, _cut(self._weighted(by_id), lengths), strict=True):
            if size == RAGGED:
                vectors = self._space.runtime.sum_sorted(lanes.vectors(size), self._index(BAG_OF), vectors)
            elif size > 1:
                vectors = vectors.view(lanes.vectors(size), size, dim).sum(1)
            stretches = lanes.stretches[size]
            for stretch, sums in zip(
                stretches, _cut(vectors, [one.vectors for one in stretches]), strict=True
            ):
                by_block[stretch.block].append(sums)
        return [self._as_block(number, _join(slices)) for number, slices in enumerate(by_block)]

    def _as_block(self, number: int, by_lane: Tensor) -> Tensor:
        block, dim = self._lanes.blocks[number], self._space.dim
        if block.columns > 1:
            by_lane = self._reordered(by_lane.view(block.columns, block.length, dim), ("lanes", number))
            by_lane = by_lane.transpose(0, 1)
        shape = (*block.shape, block.columns * dim)
        # Detached, so that autograd does not take it for a view and forbid changing it in place.
        return (by_lane if by_lane.shape == shape else by_lane.reshape(shape).contiguous()).detach()

    def _by_lane(self, number: int, gradient: Tensor) -> Tensor:
        """The inverse of `_as_block`."""
        block, dim = self._lanes.blocks[number], self._space.dim
        if block.columns > 1:
            gradient = gradient.reshape(block.length, block.columns, dim).transpose(0, 1)
            gradient = self._reordered(gradient, ("columns", number))
        return gradient if gradient.shape[1:] == (dim,) else gradient.reshape(-1, dim)

    def _reordered(self, lanes: Tensor, name: Hashable) -> Tensor:
        return lanes.index_select(0, self._index(name)) if name in self._lineup.extents else lanes

    def reply_gradient(self, blocks: Sequence[Tensor], length: int) -> Tensor:
        dim, lanes = self._space.dim, self._lanes
        lengths: list[list[int]] = [[] for _ in blocks]
        for stretch in itertools.chain(*lanes.stretches.values()):
            lengths[stretch.block].append(stretch.vectors)
        slices = [iter(_cut(self._by_lane(k, block), lengths[k])) for k, block in enumerate(blocks)]
        by_id = []
        for size, stretches in lanes.stretches.items():
            vectors = _join([next(slices[stretch.block]) for stretch in stretches])
            if size == RAGGED:
                vectors = self._space.runtime.gather(
                    vectors, Layout.plain(dim), self._index(BAG_OF), is_sorted=True
                )
            elif size > 1:
                vectors = vectors[:, None].expand(-1, size, dim).reshape(-1, dim)
            by_id.append(vectors)
        index = self._index(ADDS if ADDS in self._lineup.extents else READS)
        return self._space.zeros(length).index_add_(0, index, self._weighted(_join(by_id)))

    def gradient(self, blocks: Sequence[Tensor], are_own: bool) -> SparseGradient:
        space, lineup = self._space, self._lineup
        values = space.exchange.to_whole(self.reply_gradient(blocks, lineup.extents[ROWS][1]))
        names = {1: ROWS} | {name: name for name in lineup.extents if isinstance(name, int)}
        sent = {per_line: functools.partial(self._index, name) for per_line, name in names.items()}
        return RowValues(space, lineup.tables, lineup.rows(), values, sent=sent)

    def touched(self) -> SparseGradient:
        rows: list[np.ndarray] = self._lineup.rows()
        need = max(map(len, rows))
        if self._space.exchange.hosts_in_whole > 1:  # a size that the hosts have agreed on already
            _, need = self._lineup.extents.get(ROWS, self._lineup.extents[READS])
        size = self._space.sizing.fit_agreed("touched", [need])
        return zeros_at(self._space, self._lineup.tables, rows, *size)

    def _weighted(self, by_id: Tensor) -> Tensor:
        return by_id if self._gains is None else by_id * self._space.exchange.to_shard(self._gains)


def _cut(tensor: Tensor, lengths: Sequence[int]) -> list[Tensor]:
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [tensor] if len(lengths) == 1 else [tensor[start:stop] for start, stop in bounds]


def _join(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
