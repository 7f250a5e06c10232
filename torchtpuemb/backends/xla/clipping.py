"""Clipping by a global norm when some gradients are on XLA, and those of host tables are not.

torch_xla replaces `torch.nn.utils.clip_grad_norm_` by a function that fails on such a mixture. That one is
extended once a host table's vectors go to XLA. Parameters on one device are clipped as before.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import utils

from torchtpuemb.backends.xla import xla


@functools.cache
def extend_clipping() -> None:
    on_one_device = utils.clip_grad_norm_

    @functools.wraps(on_one_device)
    def clip_grad_norm_(
        parameters: Any,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: Any = None,
    ) -> Tensor:
        parameters = [
            one
            for one in ([parameters] if isinstance(parameters, Tensor) else parameters)
            if one.grad is not None
        ]
        on_host, on_device = ([one for one in parameters if one.is_xla == is_xla] for is_xla in (False, True))
        if not (on_host and on_device):
            return on_one_device(parameters, max_norm, norm_type, error_if_nonfinite, foreach)
        with torch.no_grad():
            of_host, of_device = (
                utils.get_total_norm([one.grad for one in group], norm_type) for group in (on_host, on_device)
            )
            # With an axis, since a scalar that happens to be 0 or 1 would be compiled into the program.
            norms = [of_device, of_host.reshape(1).to(of_device.device)]
            total = utils.get_total_norm(norms, norm_type, error_if_nonfinite)
        utils.clip_grads_with_norm_(on_device, max_norm, total)
        xla.sync()
        utils.clip_grads_with_norm_(on_host, max_norm, xla.to_host(total))
        return total

    utils.clip_grad_norm_ = clip_grad_norm_
