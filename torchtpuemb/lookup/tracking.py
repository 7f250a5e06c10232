"""The autograd node of a lookup, which gives each table its gradient."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchtpuemb import _torch
from torchtpuemb.gradient.ownership import are_unshared
from torchtpuemb.gradient.row_gradient import RowGradient
from torchtpuemb.gradient.table_gradient import TableGradient
from torchtpuemb.keys.holds import Watch
from torchtpuemb.lookup.cohort import Cohort
from torchtpuemb.lookup.routing import Lookup

_WORTH_KEEPING = 1 << 15  # elements; fewer are copied sooner than their holders are counted


@dataclass(slots=True)
class Pooled:
    """One plan's blocks, with the cohort, the lookup and the weights that they came from."""

    cohort: Cohort
    lookup: Lookup
    weights: Mapping[int, Tensor]
    blocks: list[Tensor]


def track(pooled: Sequence[Pooled], watch: Watch | None) -> list[Sequence[Tensor]]:
    """The blocks of each, which now depend on its weights if it needs a gradient.

    It is one node for all, so that a feature that the loss ignores is sent zeros, as in TensorFlow.
    """
    tracked = []
    weights: list[Tensor] = []
    for one in pooled:
        if one.lookup.needs_gradient:
            tracked.append(one)
            weights += one.weights.values()
    if not tracked:
        return [one.blocks for one in pooled]
    outputs = _track(tracked, *weights)
    if watch:
        watch.follow(outputs[0].grad_fn)
    all_blocks: list[Sequence[Tensor]] = []
    for one in pooled:
        count = len(one.blocks) * one.lookup.needs_gradient
        all_blocks.append(outputs[:count] or one.blocks)
        outputs = outputs[count:]
    return all_blocks


class _Track(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tracked: Sequence[Pooled], *_weights: Tensor) -> Any:
        context.lookups = []
        blocks: list[Tensor] = []
        for one in tracked:
            # Not the blocks themselves, which would then keep their own node alive.
            context.lookups.append((one.cohort, one.lookup, list(one.weights), len(one.blocks)))
            blocks += one.blocks
        is_large = sum([block.numel() for block in blocks]) >= _WORTH_KEEPING
        context.may_keep = is_large and all(one.cohort.output_backend.is_host for one in tracked)
        return tuple(blocks)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        are_own = context.may_keep and are_unshared(gradients)
        if torch.is_grad_enabled() and any(gradient.requires_grad for gradient in gradients):
            raise NotImplementedError(
                "a table's gradient cannot be differentiated again (create_graph=True); "
                "take higher derivatives with torch.func.grad"
            )
        results: list[Tensor | None] = [None]
        needed, start = context.needs_input_grad, 0
        for cohort, lookup, numbers, count in context.lookups:
            blocks, start = gradients[start : start + count], start + count
            sparse = cohort.settings.gives_gradient and lookup.gradient(blocks, are_own)
            for number in numbers:
                is_wanted = sparse and needed[len(results)]
                gradient = RowGradient(TableGradient(lookup.space, number, sparse)) if is_wanted else None
                results.append(
                    gradient.to_sparse() if cohort.gives_coo and gradient is not None else gradient
                )
        return tuple(results)


_track = _torch.untransformed_apply(_Track)
