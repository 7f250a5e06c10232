"""Summing bags by tensor operations, in shapes that rarely change."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtpuemb._jit import kernel
from torchtpuemb.backends.backend import Pooling
from torchtpuemb.gradient.space import RowSpace
from torchtpuemb.gradient.sparse import RowValues, SparseGradient
from torchtpuemb.plan.plan import BAGS, BLOCK, COLUMN, FIRST_BAG, START, Plan
from torchtpuemb.storage.runtime import OUTSIDE
from torchtpuemb.storage.view import span_of


@kernel
def _places(
    offsets: np.ndarray, segments: np.ndarray, starts: np.ndarray, columns: np.ndarray, bag_size: int
) -> Any:
    """The output vector of each id; or, if the bags have one size, its place in `[vectors, bag_size]`."""
    places = np.empty(offsets[-1], np.int32)
    for segment in segments:
        block = segment[BLOCK]
        for bag in range(segment[BAGS]):
            vector = starts[block] + (segment[START] + bag) * columns[block] + segment[COLUMN]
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
    """A pooling that computes all blocks as one `[vectors, dim]` tensor, in which they lie end to end.

    Bags of one size are summed along an axis. Others are scattered, and their padding is dropped because
    its index is out of range.
    """

    def __init__(self, space: RowSpace, plans: Sequence[Plan], of_replies: bool, training: bool) -> None:
        self._space, self._blocks, self._bag_size = space, plans[0].blocks, plans[0].bag_size
        self._tables = plans[0].tables
        self._starts = list(itertools.accumulate((b.length * b.columns for b in self._blocks), initial=0))
        self._vectors = self._starts[-1]
        # For each id: the row that it reads, and the row of the gradient that it adds to.
        by_id = {"reads": [plan.ids if of_replies else plan.rows(space.partition.starts) for plan in plans]}
        self._rows: list[np.ndarray] = []
        if training and not of_replies:
            found = [plan.distinct_rows(space.partition.starts) for plan in plans]
            self._rows, by_id["adds"] = [rows for rows, _ in found], [positions for _, positions in found]

        counts = [len(plan.ids) for plan in plans]
        needs = [0 if self._bag_size else max(counts), max(map(len, self._rows), default=0)]
        size, self._distinct = space.fit((of_replies, training, self._bag_size > 0), needs)
        size = self._vectors * self._bag_size if self._bag_size else size
        self.padding = size * len(plans) - sum(counts)
        self._send(plans, by_id, size)

    def _send(self, plans: Sequence[Plan], by_id: dict[str, list[np.ndarray]], size: int) -> None:
        space, gains = self._space, [plan.gains for plan in plans]
        arrays = {}
        if not self._bag_size:
            arrays["vectors"] = (self._places_of(plans), size, self._vectors)
        elif any(len(plan.segments) != 1 for plan in plans):  # a lone feature's ids are in place already
            places = self._places_of(plans)
            by_id = {name: _put_each(parts, places, size, OUTSIDE) for name, parts in by_id.items()}
            gains = _put_each(gains, places, size, 0.0) if plans[0].weighted else gains
        arrays |= {name: (parts, size, OUTSIDE) for name, parts in by_id.items()}
        if self._rows:
            arrays["rows"] = (self._rows, self._distinct, OUTSIDE)

        sizes = [size for _, size, _ in arrays.values()]
        self._spans = dict(
            zip(arrays, zip(itertools.accumulate(sizes, initial=0), sizes, strict=False), strict=True)
        )
        self._packed, self._gains = space.pack_indices(*zip(*arrays.values(), strict=True)), None
        if plans[0].weighted:
            padded = np.zeros((len(plans), size, 1), f"f{space.dtype.itemsize}")
            for shard, part in enumerate(gains):
                padded[shard, : len(part), 0] = part
            self._gains = space.send(list(map(torch.from_numpy, padded)))

    def _places_of(self, plans: Sequence[Plan]) -> list[np.ndarray]:
        starts, columns = np.array(self._starts), np.array([block.columns for block in self._blocks])
        return [_places(plan.offsets, plan.segments, starts, columns, self._bag_size) for plan in plans]

    def _index(self, name: str) -> Tensor:
        # Cut afresh each time: a slice that outlived a launch would become an output of the compiled step.
        packed = self._space.exchange.to_shard(self._packed)
        return packed if len(self._spans) == 1 else packed.narrow(0, *self._spans[name])

    def pool(self, weights: Mapping[int, Tensor]) -> list[Tensor]:
        stack = span_of(next(iter(weights.values()))).stack
        with torch.no_grad():
            return self._sum(stack.gather(self._index("reads")))

    def combine(self, replies: Tensor) -> list[Tensor]:
        return self._sum(replies.index_select(0, self._index("reads")))

    def _sum(self, vectors: Tensor) -> list[Tensor]:
        dim, vectors = self._space.dim, self._weighted(vectors)
        if not self._bag_size:
            vectors = self._space.zeros(self._vectors).index_add_(0, self._index("vectors"), vectors)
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

    def reply_gradient(self, blocks: Sequence[Tensor], length: int) -> Tensor:
        dim = self._space.dim
        parts = [block if block.shape[1:] == (dim,) else block.reshape(-1, dim) for block in blocks]
        vectors = parts[0] if len(parts) == 1 else torch.cat(parts)
        if not self._bag_size:
            vectors = vectors.index_select(0, self._index("vectors"))
        elif self._bag_size > 1:
            vectors = vectors[:, None].expand(-1, self._bag_size, dim).reshape(-1, dim)
        index = self._index("adds" if self._rows else "reads")
        return self._space.zeros(length).index_add_(0, index, self._weighted(vectors))

    def gradient(self, blocks: Sequence[Tensor]) -> SparseGradient:
        values = self._space.exchange.to_whole(self.reply_gradient(blocks, self._distinct))
        sent_rows = functools.partial(self._index, "rows")
        return RowValues(self._space, self._tables, self._rows, values, sent_rows=sent_rows)

    def _weighted(self, vectors: Tensor) -> Tensor:
        return vectors if self._gains is None else vectors * self._space.exchange.to_shard(self._gains)
