"""A check that stops torch's optimizers before they step a table that they cannot train.

They would need a sharded table's dense gradient, would hand one key's state on to the next in its row,
would have a host table's state moved by Lightning, and would not notice that a table has moved to another
parameter, or is given no gradient.
"""

import functools
from typing import Any

import torch

from torchtpuemb import _torch
from torchtpuemb.storage.view import exchange_of
from torchtpuemb.table import check_current, table_of


def _check(optimizer: torch.optim.Optimizer, _args: Any, _kwargs: Any) -> None:
    if getattr(optimizer, "updates_rows", False):
        return
    name = type(optimizer).__name__
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        check_current(parameter)
        if not ((table := table_of(parameter)) and parameter.requires_grad):
            continue
        if table.keys or exchange_of(parameter).is_sharded or table.config.on_host:
            kind = "keyed" if table.keys else "host" if table.config.on_host else "sharded"
            raise RuntimeError(
                f"{name} cannot train a {kind} table; use an optimizer of "
                "te.optim, or te.optim.for_model to keep this one for the dense layers"
            )
        if not table.settings.gives_gradient:
            raise RuntimeError(
                f"{name} cannot train table {table.name!r}, which gets no gradient while its optimizer is "
                "one that counts lookups, such as FrequencyEstimator; leave it out of one of them"
            )


@functools.cache
def watch_stock_optimizers() -> None:
    """Start checking. It is called only once such a table exists, so that other programs pay nothing."""
    _torch.before_stock_steps(_check)
