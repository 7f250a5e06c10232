"""Clipping by the global norm of gradients that are spread in different ways."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import utils

from torchtpuemb.distributed.dtensors import mesh_of


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, also for tables beside dense layers that FSDP2 has sharded.

    Every rank must call it, and gets the norm of the whole model's gradient as a plain tensor.
    """
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    by_mesh: dict[Any, list[Any]] = defaultdict(list)
    for parameter in parameters:
        if parameter.grad is not None:
            by_mesh[mesh_of(parameter.grad)].append(parameter)
    if by_mesh.keys() <= {None}:
        return utils.clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite)
    with torch.no_grad():
        norms: list[Any] = [
            utils.get_total_norm([p.grad for p in alike], norm_type) for alike in by_mesh.values()
        ]
        wholes = [
            norm if mesh is None else norm.full_tensor() for mesh, norm in zip(by_mesh, norms, strict=True)
        ]
        total = utils.get_total_norm(wholes, norm_type, error_if_nonfinite)
    for alike in by_mesh.values():
        utils.clip_grads_with_norm_(alike, max_norm, total)
    return total
