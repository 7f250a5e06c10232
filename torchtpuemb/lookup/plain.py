"""A feature's lookup in ordinary torch operations alone, which read no id on the host.

That is what exported programs run, and what `torch.func`, forward-mode AD and the meta device need.
"""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from torchtpuemb import _torch
from torchtpuemb.config import Feature
from torchtpuemb.plan import combiners
from torchtpuemb.table import Quantization


def look_up_feature(weight: Tensor, feature: Feature, combiner: str, given: Any) -> tuple[Tensor, Tensor]:
    """A feature's vectors, and where they come from at least one id."""
    values, offsets, weights = unpack_bags(given)
    if not feature.combine:
        is_real = is_real_id(values, feature.padding_id)
        return _vectors(weight, values, is_real), is_real
    ids, offsets, shape = _ragged(values, offsets)
    is_real = is_real_id(ids, feature.padding_id)
    shape = [-1, *feature.bags_per_example] if feature.bags_per_example else shape
    if feature.max_sequence_length:
        ids, is_real = (
            flat.reshape(*shape, feature.max_sequence_length)
            for flat in _sequences(feature, ids, is_real, offsets)
        )
        return _vectors(weight, ids, is_real), is_real

    bags = torch.searchsorted(offsets, torch.arange(ids.shape[0], device=ids.device), right=True) - 1
    count = offsets.shape[0] - 1
    if combiner == "max":
        options = {"padding_idx": feature.padding_id, "include_last_offset": True}
        vectors = functional.embedding_bag(ids, weight, offsets, mode="max", **options)  # type: ignore[arg-type]
    else:
        weights = (is_real if weights is None else weights.reshape(-1) * is_real).to(weight.dtype)
        vectors = combined(_vectors(weight, ids, is_real), weights, bags, count, combiner)
    has_ids = bag_sums(is_real.long()[:, None], bags, count).reshape(shape) > 0
    return vectors.reshape(*shape, weight.shape[1]), has_ids


def bag_sums(vectors: Tensor, bags: Tensor, count: int) -> Tensor:
    """The sum of each of `count` bags. Vectors whose bag is `count` are padding."""
    return vectors.new_zeros(count + 1, vectors.shape[1]).index_add(0, bags, vectors)[:-1]


def combined(vectors: Tensor, weights: Tensor, bags: Tensor, count: int, combiner: str) -> Tensor:
    """Each bag's vector under a combiner, from one vector and one weight for each id."""
    code, weights = combiners.CODES[combiner], weights[:, None]
    sums = bag_sums(vectors * weights, bags, count)
    if code == combiners.SUM:
        return sums
    total = bag_sums(combiners.term(code, weights), bags, count)
    return torch.where(
        total == 0, 0, sums / combiners.divisor(code, torch.where(total == 0, 1, total), torch.sqrt)
    )


def quantized(values: Tensor, quantization: Quantization) -> Tensor:
    """`values` rounded to the nearest level. The gradient passes straight through."""
    lower, upper, buckets = quantization
    step, fixed = (upper - lower) / (buckets - 1), values.detach()
    return lower + step * ((fixed.clamp(lower, upper) - lower) / step + 0.5).floor() + (values - fixed)


def unpack_bags(given: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Values, offsets and weights, of a tensor, a tuple or `Bags`."""
    if isinstance(given, Tensor):
        return given, None, None
    if isinstance(given, Sequence):
        values, offsets, weights = (*given, None, None)[:3]
        return cast(Tensor, values), offsets, weights
    return given.values, given.offsets, given.weights


def is_real_id(ids: Tensor, padding_id: int | None) -> Tensor:
    return torch.ones_like(ids, dtype=torch.bool) if padding_id is None else ids != padding_id


def _ragged(values: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor, Sequence[int]]:
    """Flat ids, their offsets, and the shape of the bags."""
    if offsets is not None:
        return values, offsets, [offsets.shape[0] - 1]
    shape, size = (values.shape, 1) if values.dim() == 1 else (values.shape[:-1], values.shape[-1])
    return values.reshape(-1), torch.arange(math.prod(shape) + 1, device=values.device) * size, shape


def _vectors(weight: Tensor, ids: Tensor, is_real: Tensor) -> Tensor:
    return torch.where(is_real[..., None], functional.embedding(ids * is_real, weight), 0)


def _sequences(feature: Feature, ids: Tensor, is_real: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """`[B, max_sequence_length]` ids, with the padding squeezed out, and which of them are real."""
    length = feature.max_sequence_length or 0
    seen = functional.pad(is_real.cumsum(0), (1, 0))  # real ids before each position
    first, last = seen[offsets[:-1], None], seen[offsets[1:], None]
    if feature.keep is None:
        message = f"feature {feature.name!r}: a sequence is longer than max_sequence_length, {length}"
        _torch.assert_in_program((last - first <= length).all(), message)
    start = torch.maximum(first, last - length) if feature.keep == "last" else first
    wanted = start + torch.arange(length, device=ids.device)
    return functional.pad(ids, (0, 1))[torch.searchsorted(seen, wanted, right=True) - 1], wanted < last
