"""Pieces that several rules share."""

from typing import Any

import torch
from torch import Tensor


def where(condition: Any, chosen: Any, other: Any) -> Tensor:
    """`torch.where`, for conditions on settings: they are annotated as floats but traced as tensors."""
    return torch.where(condition, chosen, other)


def average(old: Tensor, new: Tensor, decay: float) -> Tensor:
    return decay * old + (1 - decay) * new


def shrink(value: Tensor, threshold: Tensor | float) -> Tensor:
    """Move `value` toward 0 by `threshold`, and no further."""
    return value - value.clamp(-threshold, threshold)  # type: ignore[arg-type]


def proximal_step(weight: Tensor, direction: Tensor, rate: Tensor, l1: float, l2: float) -> Tensor:
    return shrink(weight - rate * direction, rate * l1) / (1 + rate * l2)


def follow_leader(linears: Tensor, l1: float, quadratic: Tensor) -> Tensor:
    """The weight that minimizes `linears*w + l1*|w| + quadratic*w^2/2`; 0 where that would be 0/0."""
    excess = shrink(linears, l1)
    return where(excess == 0, 0, -excess / quadratic)


def bound(value: Tensor, limit: float) -> Tensor:
    """Clamp to `[-limit, limit]`. A limit of 0 is no limit."""
    return value.clamp(-limit, limit) if limit > 0 else value
