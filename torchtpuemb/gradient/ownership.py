"""Whether anything else can reach a gradient that autograd hands to a backward function.

If nothing can, it may be kept until `step()` without a copy. A gradient that comes from a layer above is
usually so. One that a caller or a hook has, or that goes to another node too, is not.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchtpuemb import _torch

Gradients = tuple[Tensor, ...]

_counts_when_alone: set[Any] = set()


@_torch.never_compiled
def are_unshared(gradients: Gradients) -> bool:
    """For the very tuple of a `backward(context, *gradients)` on the host, before any of them gets a name."""
    if _torch.is_transforming():
        return False
    if not _counts_when_alone and not _torch.is_observed():
        _measure()
    return _counts_when_alone.issuperset(_holder_counts(gradients))


def _measure() -> None:
    """Find the counts of a tensor, and of a view, that nothing else holds. They differ between versions."""
    _counts_when_alone.update([_probe(lambda output: output), _probe(lambda output: output.view(2, 1))])


def _holder_counts(gradients: Gradients) -> list[Any]:
    counts = []
    for gradient in gradients:
        if type(gradient) is not Tensor or not _torch.owns_its_memory(gradient):
            return [None]
        counts.append([(sys.getrefcount(one), *_torch.use_counts(one)) for one in _torch.with_base(gradient)])
    return list(map(tuple, counts))


class _Probe(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, leaf: Tensor, found: list[Any]) -> Tensor:
        context.found = found
        return leaf.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None]:
        context.found += _holder_counts(gradients)
        return None, None


def _probe(above: Callable[[Tensor], Tensor]) -> Any:
    found: list[Any] = []
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.zeros(2, dtype=torch.float32, device="cpu", requires_grad=True)
        above(_Probe.apply(leaf, found)).neg().sum().backward()
    return found[0] or "unknown"
