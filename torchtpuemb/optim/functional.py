"""A rule applied to plain tensors, with no optimizer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchtpuemb.backends.backend import as_matrix, slot_dtype
from torchtpuemb.optim.optimizer import RuleOptimizer
from torchtpuemb.optim.slots import slot_shape
from torchtpuemb.optim.updates import Updates, gradient_of_ids
from torchtpuemb.rules.rule import Rule, sums_repeats
from torchtpuemb.rules.update import make_update
from torchtpuemb.storage.stack import TABLE_DTYPES
from torchtpuemb.storage.view import count_write


@torch.no_grad()
def apply(
    rule: Rule | type[RuleOptimizer],
    weight: Tensor,
    gradient: Tensor | tuple[Any, Tensor],
    slots: Mapping[str, Tensor] | None = None,
    *,
    inplace: bool = True,
    step: int | None = None,
    **settings: Any,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Take one step, and return the weight and its slots.

    Args:
        rule: An optimizer class such as `te.optim.RmsProp`, or a rule of your own.
        gradient: A tensor of the weight's shape, or `(ids, rows)`, which updates only those rows.
        slots: Each slot of the rule, by name.
        inplace: If False, the tensors that were given are left as they are.
        step: The number of this step, from 1, for a rule that counts.
        settings: As for the optimizer.
    """
    rule = rule if isinstance(rule, Rule) else rule.rule
    settings, slots = rule.complete(settings), slots or {}
    wanted = {
        name: (slot_shape(weight, slot), slot_dtype(weight), weight.device)
        for name, slot in rule.slots.items()
    }
    found = {name: (tuple(slot.shape), slot.dtype, slot.device) for name, slot in slots.items()}
    if found != wanted:
        raise ValueError(f"{rule.name} needs the slots {wanted}, not {found}")
    if rule.counter and step is None and settings.get("bias_correction", True):
        raise ValueError(f"{rule.name} counts steps, so it needs step=, from 1")
    states = [weight, *(slots[name] for name in rule.slots)]
    states = states if inplace else [state.clone() for state in states]

    updates = Updates(rule, settings, make_update(rule, settings, step or 1))
    if isinstance(gradient, Tensor):
        if (gradient.shape, gradient.dtype, gradient.device) != (weight.shape, weight.dtype, weight.device):
            raise ValueError(
                f"the gradient ({list(gradient.shape)}, {gradient.dtype}, {gradient.device}) must be like "
                f"the weight ({list(weight.shape)}, {weight.dtype}, {weight.device})"
            )
        updates.add(gradient, states, table=None, checked=[])
    elif weight.dtype not in TABLE_DTYPES:
        raise TypeError(f"rows are updated in float32 or float64, not {weight.dtype}")
    else:
        matrices = [as_matrix(state) for state in states]
        updates.add_rows(
            gradient_of_ids(matrices[0], *gradient, keep_repeats=not sums_repeats(settings)), matrices
        )
    updates.run()
    count_write(states[0])
    return states[0], dict(zip(rule.slots, states[1:], strict=True))
