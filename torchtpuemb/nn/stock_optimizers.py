"""Stops optimizers that would need a sharded table's dense gradient, before they change anything."""

import functools
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchtpuemb.engines.stack import exchange_of


def _check(optimizer: torch.optim.Optimizer, _args: Any, _kwargs: Any) -> None:
    if getattr(optimizer, "updates_rows", False):
        return
    for group in optimizer.param_groups:
        if any(
            exchange_of(parameter).is_sharded and parameter.requires_grad for parameter in group["params"]
        ):
            raise RuntimeError(
                f"{type(optimizer).__name__} cannot train a sharded table; use an optimizer of te.optim, "
                "or te.optim.for_model to keep this one for the dense layers"
            )


@functools.cache
def refuse_sharded_tables() -> None:
    register_optimizer_step_pre_hook(_check)
