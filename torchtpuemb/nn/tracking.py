"""The autograd node of a call, which gives each table its gradient."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torchtpuemb import _torch
from torchtpuemb.engines.gradient import RowGradient, Value
from torchtpuemb.engines.lookup import Lookup

GradientForm = Literal["rows", "coo"] | None


class Tracked(NamedTuple):
    lookup: Lookup
    tables: Mapping[int, Tensor]
    blocks: list[Tensor]
    form: GradientForm


def track(lookups: Sequence[Tracked]) -> Any:
    """Replace each lookup's blocks by ones that depend on its tables, and return the node.

    It is one node for a whole call, so that a feature that the loss ignores is sent zeros, as in TensorFlow.
    """
    outputs = _torch.apply(_Track, lookups, *[table for one in lookups for table in one.tables.values()])
    remaining = iter(outputs)
    for one in lookups:
        one.blocks[:] = [next(remaining) for _ in one.blocks]
    return outputs[0].grad_fn


class _Track(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, lookups: Sequence[Tracked], *_tables: Tensor) -> Any:
        # Not the blocks themselves, which would then keep their own node alive.
        context.lookups = [(one.lookup, list(one.tables), len(one.blocks), one.form) for one in lookups]
        return tuple(block for one in lookups for block in one.blocks)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and any(gradient.requires_grad for gradient in gradients):
            raise NotImplementedError("a table's gradient cannot be differentiated again (create_graph=True)")
        results: list[Tensor | None] = [None]
        needed, start = context.needs_input_grad, 0
        for lookup, tables, count, form in context.lookups:
            rows = form and lookup.gradient(gradients[start : start + count])
            start += count
            for number in tables:
                is_wanted = rows and needed[len(results)]
                gradient = RowGradient(Value(lookup.engine, number, rows)) if is_wanted else None
                results.append(gradient.to_sparse() if form == "coo" and gradient is not None else gradient)
        return tuple(results)
