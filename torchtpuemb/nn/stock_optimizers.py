"""Stops optimizers that cannot train a table, before they change anything.

They would need a sharded table's dense gradient, would hand one key's state on to the next in its row, and
would not notice that a table has moved to another parameter.
"""

import functools
from typing import Any

import torch

from torchtpuemb import _torch
from torchtpuemb.engines.stack import exchange_of
from torchtpuemb.traits import keys_of, traits_of


def _check(optimizer: torch.optim.Optimizer, _args: Any, _kwargs: Any) -> None:
    if getattr(optimizer, "updates_rows", False):
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if traits := traits_of(parameter):
                traits.check_current()
            if (exchange_of(parameter).is_sharded or keys_of(parameter)) and parameter.requires_grad:
                kind = "keyed" if keys_of(parameter) else "sharded"
                raise RuntimeError(
                    f"{type(optimizer).__name__} cannot train a {kind} table; use an optimizer of te.optim, "
                    "or te.optim.for_model to keep this one for the dense layers"
                )


@functools.cache
def watch_stock_optimizers() -> None:
    _torch.before_stock_steps(_check)
