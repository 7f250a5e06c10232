"""`max_norm` as an update, so that it runs on every back end and shard."""

import functools
import math

from torch import Tensor

from torchtpuemb.rules.arithmetic import where
from torchtpuemb.rules.rule import rule
from torchtpuemb.rules.settings import NonNegative
from torchtpuemb.rules.update import Update, make_update


@functools.cache
def renorm_update(max_norm: float, norm_type: float) -> Update:
    if not norm_type > 0:
        raise ValueError(f"norm_type must be greater than 0, not {norm_type}")

    @rule()
    def renorm(weight: Tensor, gradient: Tensor, *, max_norm: NonNegative) -> Tensor:
        if norm_type == math.inf:
            norm = weight.abs().amax(-1, keepdim=True)
        else:
            norm = (weight.abs() ** norm_type).sum(-1, keepdim=True) ** (1 / norm_type)
        return weight * where(norm > max_norm, max_norm / (norm + 1e-7), 1)

    return make_update(renorm, renorm.complete({"max_norm": max_norm}), count=0)
