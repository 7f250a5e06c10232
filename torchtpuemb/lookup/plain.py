"""A feature's lookup in ordinary torch operations alone, which read no id on the host.

That is what exported programs run, and what `torch.func`, forward-mode AD and the meta device need.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from torchtpuemb import _torch
from torchtpuemb.bags import Bags, as_traceable
from torchtpuemb.config import Feature
from torchtpuemb.plan import combiners
from torchtpuemb.plan.inputs import as_bags
from torchtpuemb.table import Quantization

LookedUp = tuple[Tensor, Callable[[], Tensor]]


class Rows:
    """A table's rows, read by operations that every transform of torch supports.

    Subclasses read faster, or from fewer bytes. Bag `b` is `ids[offsets[b]:offsets[b + 1]]`.
    """

    def __init__(self, stored: Tensor) -> None:
        self.stored, self.dim, self.dtype = stored, stored.shape[1], stored.dtype

    def vectors(self, ids: Tensor) -> Tensor:
        return functional.embedding(ids, self.stored)

    def sums(self, ids: Tensor, offsets: Tensor, size: int | None, weights: Tensor | None) -> Tensor:
        """Each bag's weighted sum. `size` is that of all bags, if known. Boolean weights mark real ids."""
        vectors = self.vectors(ids)
        return self.totals(vectors if weights is None else vectors * weights[:, None], offsets)

    def maxima(self, ids: Tensor, offsets: Tensor, padding_id: int | None) -> Tensor:
        options: Any = {"padding_idx": padding_id, "include_last_offset": True}
        return functional.embedding_bag(ids, self.stored, offsets, mode="max", **options)

    def totals(self, terms: Tensor, offsets: Tensor) -> Tensor:
        """Each bag's sum of `terms`, which has a vector for each id."""
        bags = torch.searchsorted(offsets, positions(terms), right=True) - 1
        return bag_sums(terms, bags, offsets.shape[0] - 1)

    def may_weigh_by_zero(self) -> bool:
        """Whether row 0, which is read in place of padding, is known to be finite."""
        return False


def look_up_feature(rows: Rows, feature: Feature, combiner: str, given: Any) -> LookedUp:
    """A feature's vectors, and a function that says where they come from at least one id."""
    values, offsets, weights = unpack_bags(given)
    padding_id = feature.padding_id
    if not feature.combine:
        mask = functools.partial(is_real_id, values, padding_id)
        return rows.vectors(values) if padding_id is None else _vectors(rows, values, mask()), mask
    ids, offsets, shape, size = _ragged(values, offsets)
    shape = [-1, *feature.bags_per_example] if feature.bags_per_example else shape
    if length := feature.max_sequence_length:
        sequences = _sequences(feature, ids, is_real_id(ids, padding_id), offsets)
        ids, is_real = (flat.reshape(*shape, length) for flat in sequences)
        return _vectors(rows, ids, is_real), lambda: is_real

    if combiner == "max":
        vectors = rows.maxima(ids, offsets, padding_id)
    elif weights is None and padding_id is None:
        vectors = _of_equal_weights(
            rows.sums(ids, offsets, size, None), offsets, size, combiners.CODES[combiner]
        )
    else:
        weights = None if weights is None else weights.reshape(ids.shape).to(rows.dtype)
        vectors = _weighted(rows, ids, offsets, size, weights, padding_id, combiners.CODES[combiner])

    def has_ids() -> Tensor:
        return _real_before(is_real_id(ids, padding_id))[offsets].diff().reshape(shape) > 0

    return vectors.reshape(*shape, rows.dim) if len(shape) > 1 else vectors, has_ids


def _of_equal_weights(sums: Tensor, offsets: Tensor, size: int | None, code: int) -> Tensor:
    """The combined vectors of bags that have neither weights nor padding."""
    if code == combiners.SUM or (type(size) is int and size < 2):
        return sums
    if type(size) is int:  # and not a size that a trace leaves open
        return sums / combiners.divisor(code, size, math.sqrt)
    return sums / combiners.divisor(code, offsets.diff().clamp(min=1).to(sums.dtype)[:, None], torch.sqrt)


def _weighted(
    rows: Rows,
    ids: Tensor,
    offsets: Tensor,
    size: int | None,
    weights: Any,
    padding_id: int | None,
    code: int,
) -> Tensor:
    if padding_id is None:
        sums = rows.sums(ids, offsets, size, weights)
    else:
        is_real = is_real_id(ids, padding_id)
        weights = is_real if weights is None else torch.where(is_real, weights, 0)
        if rows.may_weigh_by_zero():
            sums = rows.sums(ids * is_real, offsets, size, weights)
        else:
            sums = rows.totals(_vectors(rows, ids, is_real) * weights[:, None], offsets)
    if code == combiners.SUM:
        return sums
    return _divided(sums, rows.totals(combiners.term(code, weights.to(sums.dtype)[:, None]), offsets), code)


def positions(values: Tensor) -> Tensor:
    return torch.arange(values.shape[0], device=values.device)


def bag_sums(vectors: Tensor, bags: Tensor, count: int) -> Tensor:
    """The sum of each of `count` bags. Vectors whose bag is `count` are padding."""
    return vectors.new_zeros(count + 1, vectors.shape[1]).index_add(0, bags, vectors)[:-1]


def combined(vectors: Tensor, weights: Tensor, bags: Tensor, count: int, combiner: str) -> Tensor:
    """Each bag's vector under a combiner, from one vector and one weight for each id."""
    code, weights = combiners.CODES[combiner], weights[:, None]
    sums = bag_sums(vectors * weights, bags, count)
    if code == combiners.SUM:
        return sums
    return _divided(sums, bag_sums(combiners.term(code, weights), bags, count), code)


def _divided(sums: Tensor, total: Tensor, code: int) -> Tensor:
    return torch.where(
        total == 0, 0, sums / combiners.divisor(code, torch.where(total == 0, 1, total), torch.sqrt)
    )


def quantized(values: Tensor, quantization: Quantization) -> Tensor:
    """`values` rounded to the nearest level. The gradient passes straight through."""
    lower, upper, buckets = quantization
    step, fixed = (upper - lower) / (buckets - 1), values.detach()
    return lower + step * ((fixed.clamp(lower, upper) - lower) / step + 0.5).floor() + (values - fixed)


def unpack_bags(given: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Values, offsets and weights, of anything that a lookup takes, or of a tuple of those tensors."""
    if isinstance(given, Tensor) and not given.is_nested:
        return given, None, None
    is_unpacked = isinstance(given, Sequence) and len(given) and isinstance(given[0], (Tensor, np.ndarray))
    values, offsets, *weights = as_traceable(Bags(*given) if is_unpacked else as_bags(given))
    return values, offsets, weights[0] if weights else None


def is_real_id(ids: Tensor, padding_id: int | None) -> Tensor:
    return torch.ones_like(ids, dtype=torch.bool) if padding_id is None else ids != padding_id


def _ragged(values: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor, Sequence[int], int | None]:
    """Flat ids, their offsets, the shape of the bags, and their size if they have one."""
    # Each reshape states its size: a program checks no ranks, and would pass over the ids of another axis.
    if offsets is not None:
        return values.reshape(values.shape[0]), offsets, [offsets.shape[0] - 1], None
    if values.dim() == 1:
        bags = values.shape[0]
        return values.reshape(bags), torch.arange(bags + 1, device=values.device), values.shape, 1
    shape, size = values.shape[:-1], values.shape[-1]
    bags = math.prod(shape)
    return values.reshape(bags * size), torch.arange(bags + 1, device=values.device) * size, shape, size


def _vectors(rows: Rows, ids: Tensor, is_real: Tensor) -> Tensor:
    return torch.where(is_real[..., None], rows.vectors(ids * is_real), 0)


def _real_before(is_real: Tensor) -> Tensor:
    """How many real ids come before each position, and before the end."""
    return functional.pad(is_real.cumsum(0), (1, 0))


def _sequences(feature: Feature, ids: Tensor, is_real: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """`[B, max_sequence_length]` ids, with the padding squeezed out, and which of them are real."""
    length = feature.max_sequence_length or 0
    seen = _real_before(is_real)
    first, last = seen[offsets[:-1], None], seen[offsets[1:], None]
    if feature.keep is None:
        message = f"feature {feature.name!r}: a sequence is longer than max_sequence_length, {length}"
        _torch.assert_in_program((last - first <= length).all(), message)
    start = torch.maximum(first, last - length) if feature.keep == "last" else first
    wanted = start + torch.arange(length, device=ids.device)
    return functional.pad(ids, (0, 1))[torch.searchsorted(seen, wanted, right=True) - 1], wanted < last
