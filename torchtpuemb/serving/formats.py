"""The ways to store a served table: how rows are packed, and the operators of torch that sum them.

int8 and int4 are FBGEMM's layout, which torch's own quantized bag has. A row is its codes, then a scale and a
bias, and stands for `code * scale + bias`.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torchtpuemb import _torch
from torchtpuemb.lookup.plain import Rows, positions

Quantize = Literal["int8", "int4", "float16"]

_LARGEST_HALF = torch.finfo(torch.float16).max
_LARGEST_TO_SUM_IN_HALF = 16  # then a bag needs over 4,000 ids to overflow


def _bag(table: Tensor, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
    weights = None if weights is None else weights.to(table.dtype)
    options: Any = {"per_sample_weights": weights, "include_last_offset": True}
    return functional.embedding_bag(ids, table, offsets, mode="sum", **options)


class FloatRows(Rows):
    """Rows as they were trained.

    Args:
        largest: The size of the largest value. It is infinite if any value is not finite.
        like: For float16 rows, a float32 tensor. A program runs `type_as` faster than `to`, which it checks.
    """

    def __init__(self, stored: Tensor, dim: int, largest: float, like: Any = None) -> None:
        super().__init__(stored)
        self.dim, self.largest, self.like = dim, largest, like

    def sums(self, ids: Tensor, offsets: Tensor, size: int | None, weights: Tensor | None) -> Tensor:
        return _bag(self.stored, ids, offsets, weights)

    def totals(self, terms: Tensor, offsets: Tensor) -> Tensor:
        return _bag(terms, positions(terms), offsets, None)

    def may_weigh_by_zero(self) -> bool:
        return math.isfinite(self.largest)


class QuantizedRows(FloatRows):
    """Rows in fewer bytes, which are read as float32."""

    def __init__(self, stored: Tensor, dim: int, largest: float, like: Any = None) -> None:
        super().__init__(stored, dim, largest, like)
        self.dtype = torch.float32


class HalfRows(QuantizedRows):
    """Rows in float16. Torch sums them in float32, and rounds the sums to float16."""

    def vectors(self, ids: Tensor) -> Tensor:
        return super().vectors(ids).type_as(self.like)

    def sums(self, ids: Tensor, offsets: Tensor, size: int | None, weights: Tensor | None) -> Tensor:
        if weights is None and type(size) is int and size == 1:
            return self.stored.index_select(0, ids).type_as(self.like)
        has_weights = weights is not None and weights.dtype is not torch.bool  # float16 may not hold them
        if has_weights or self.largest > _LARGEST_TO_SUM_IN_HALF:
            return _bag(self.vectors(ids), positions(ids), offsets, weights)
        sums = super().sums(ids, offsets, size, weights).type_as(self.like)
        if type(size) is not int or size * self.largest > _LARGEST_HALF:
            message = "a bag's sum is beyond the range of float16; export with quantize='int8'"
            _torch.assert_in_program(sums.sum().isfinite(), message)
        return sums

    def maxima(self, ids: Tensor, offsets: Tensor, padding_id: int | None) -> Tensor:
        return super().maxima(ids, offsets, padding_id).type_as(self.like)


class ByteRows(QuantizedRows):
    """Rows in a byte for each value."""

    def _operator(self) -> Any:
        return torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default

    def vectors(self, ids: Tensor) -> Tensor:
        offsets = torch.arange(ids.numel() + 1, device=ids.device)
        return self.sums(ids.reshape(-1), offsets, 1, None).reshape(*ids.shape, self.dim)

    def sums(self, ids: Tensor, offsets: Tensor, size: int | None, weights: Tensor | None) -> Tensor:
        weights = None if weights is None else dense(weights.float())
        return self._operator()(self.stored, dense(ids), offsets, False, 0, False, weights, None, True)

    def maxima(self, ids: Tensor, offsets: Tensor, padding_id: int | None) -> Tensor:
        if padding_id is None:
            return Rows(self.vectors(ids)).maxima(positions(ids), offsets, None)
        is_real = ids != padding_id
        vectors = torch.where(is_real[:, None], self.vectors(ids * is_real), -math.inf)
        return Rows(vectors).maxima(positions(ids), offsets, None).nan_to_num(neginf=0)


class NibbleRows(ByteRows):
    """Rows in a byte for each two values."""

    def _operator(self) -> Any:
        return torch.ops.quantized.embedding_bag_4bit_rowwise_offsets.default

    def sums(self, ids: Tensor, offsets: Tensor, size: int | None, weights: Tensor | None) -> Tensor:
        sums = super().sums(ids, offsets, size, weights)
        return dense(sums[:, :-1]) if self.dim % 2 else sums


def dense(values: Tensor) -> Tensor:
    """`values.contiguous()`, which a trace would leave out if its example happens to be."""
    return torch.ops.aten.contiguous.default(values)


def _shape_of_nibble_sums(
    stored: Tensor, ids: Tensor, offsets: Tensor | None = None, *options: Any, **named: Any
) -> Tensor:
    has_end = named.get("include_last_offset", options[5:] == (True,))
    bags = ids.shape[0] if offsets is None else offsets.shape[0] - int(has_end)
    return stored.new_empty(bags, 2 * (stored.shape[1] - 4), dtype=torch.float32)


# Torch has the operator, but not the rule for its shape that a trace needs.
_SHAPE_RULES = torch.library.Library("quantized", "IMPL")
_SHAPE_RULES.impl("embedding_bag_4bit_rowwise_offsets", _shape_of_nibble_sums, "Meta", allow_override=True)


def _codes(values: Tensor, levels: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each value's nearest of `levels` that span its row, and the bytes of the rows' scales and biases."""
    low, high = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
    # Both are rounded outwards, so that the levels still span the row.
    bias = _rounded(low, dtype, -math.inf)
    scale = _rounded((high.double() - bias) / (levels - 1), dtype, math.inf)
    codes = (values - bias).div_(torch.where(scale == 0, 1, scale)).round_().clamp_(max=levels - 1)
    return codes.to(torch.uint8), torch.cat([scale, bias], 1).view(torch.uint8)


def _rounded(values: Tensor, dtype: torch.dtype, towards: float) -> Tensor:
    nearest = values.to(dtype)
    is_short = nearest < values if towards > 0 else nearest > values
    return torch.where(is_short, nearest.nextafter(torch.full_like(nearest, towards)), nearest)


def _as_bytes(values: Tensor) -> Tensor:
    return torch.cat(_codes(values.float(), 256, torch.float32), 1)


def _as_nibbles(values: Tensor) -> Tensor:
    codes, scales_and_biases = _codes(values.float(), 16, torch.float16)
    codes = functional.pad(codes, (0, codes.shape[1] % 2))
    return torch.cat([codes[:, ::2] | codes[:, 1::2] << 4, scales_and_biases], 1)


class Format(NamedTuple):
    """One way to store rows."""

    pack: Callable[[Tensor], Tensor]
    rows: type[FloatRows]
    limit: float | None  # the size of the largest value that it holds


FORMATS: dict[Quantize | None, Format] = {
    None: Format(Tensor.detach, FloatRows, None),
    "int8": Format(_as_bytes, ByteRows, 1e38),
    "int4": Format(_as_nibbles, NibbleRows, _LARGEST_HALF),
    "float16": Format(Tensor.half, HalfRows, _LARGEST_HALF),
}
