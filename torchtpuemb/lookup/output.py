"""What a collection returns."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtpuemb import _torch
from torchtpuemb.distributed.exchange import Exchange
from torchtpuemb.lookup.preparing import CohortPlan
from torchtpuemb.plan.plan import BAGS, BLOCK, COLUMN, FIRST_BAG, SEGMENT_FIELDS
from torchtpuemb.plan.planner import BoundFeature
from torchtpuemb.storage.runtime import runtime_of


class Column(NamedTuple):
    """Where a feature's vectors are: the `position` of `count` that lie side by side in a block."""

    block: int
    position: int
    count: int  # type: ignore[assignment]


class Embeddings(Mapping[str, Tensor]):
    """The vectors of each feature that was given, by name and in declared order."""

    def __init__(
        self,
        combined: Sequence[str],
        blocks: Sequence[Tensor],
        columns: Mapping[str, Column],
        mask_of: Callable[[str], Tensor],
    ) -> None:
        self._combined, self._blocks, self._columns, self._mask_of = combined, blocks, columns, mask_of
        self._cut: dict[int, Sequence[Tensor]] = {}

    def _column(self, name: str) -> Column:
        if name not in self._columns:
            raise KeyError(f"feature {name!r} was not looked up; this call had {list(self._columns)}")
        return self._columns[name]

    def __getitem__(self, name: str) -> Tensor:
        number, position, count = self._column(name)
        block = self._blocks[number]
        if count == 1:
            return block
        dim = block.shape[1] // count
        if torch.compiler.is_compiling() or _torch.is_transforming():  # what is made here must not be kept
            return block.narrow(1, position * dim, dim)
        if number not in self._cut:
            # All at once, as the gradient of each lone slice would be a whole block; and with a gradient,
            # whichever mode the first reader is in.
            with torch.inference_mode(block.is_inference()), torch.enable_grad():
                self._cut[number] = block.split(dim, dim=1)
        return self._cut[number][position]

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def concat(self) -> Tensor:
        """`[B, sum of dims]`: the combined features side by side. No copy is made if they have one width."""
        names = self._combined
        if len(self._blocks) == 1 and self._blocks[0].dim() == 2 and list(self._columns) == names:
            return self._blocks[0]
        if missing := [name for name in names if name not in self._columns]:
            raise KeyError(f"concat() needs every combined feature, but {missing} were not looked up")
        if not names:
            raise ValueError("concat() needs a combined feature, and this collection has none")
        tensors = []
        for number, group in itertools.groupby(names, key=lambda name: self._columns[name].block):
            adjacent = list(group)
            if len(adjacent) == self._columns[adjacent[0]].count:
                tensors.append(self._blocks[number].flatten(1))
            else:
                tensors += [self[name] for name in adjacent]
        if any(tensor.shape[0] != tensors[0].shape[0] for tensor in tensors):
            raise ValueError(
                f"concat() needs one batch size, not { {name: len(self[name]) for name in names} }"
            )
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim=1)

    @_torch.never_compiled
    def mask(self, name: str) -> Tensor:
        """True where a feature's vector comes from at least one id: the real places of a sequence."""
        device = self._blocks[self._column(name).block].device
        return runtime_of(device).send(self._mask_of(name))

    def __repr__(self) -> str:
        return f"Embeddings({ {name: list(vectors.shape) for name, vectors in self.items()} })"


def columns_of(plans: Sequence[CohortPlan]) -> Mapping[str, Column]:
    """Each feature's column among the blocks of all `plans`, in declared order."""
    return _columns(*[(planned.features, planned.plan.segments.tobytes()) for planned in plans])


@functools.lru_cache(maxsize=256)
def _columns(*plans: tuple[tuple[BoundFeature, ...], bytes]) -> Mapping[str, Column]:
    found, first_block = [], 0
    for features, segments in plans:
        blocks, positions = np.frombuffer(segments, np.int64).reshape(-1, SEGMENT_FIELDS).T[[BLOCK, COLUMN]]
        counts = np.bincount(blocks).tolist()
        for bound, block, position in zip(features, blocks.tolist(), positions.tolist(), strict=True):
            found.append(
                (bound.order, bound.feature.name, Column(first_block + block, position, counts[block]))
            )
        first_block += len(counts)
    return {name: column for _, name, column in sorted(found)}


def mask_of(plans: Sequence[CohortPlan], exchange: Exchange, name: str) -> Tensor:
    """Which of a feature's bags have an id, on the host."""
    plan, segment = next(
        (planned.plan, segment)
        for planned in plans
        for bound, segment in zip(planned.features, planned.plan.segments, strict=True)
        if bound.feature.name == name
    )
    has_ids = np.diff(plan.offsets[segment[FIRST_BAG] :][: segment[BAGS] + 1]) > 0
    return exchange.for_outputs(torch.from_numpy(has_ids.reshape(plan.blocks[segment[BLOCK]].shape)))
