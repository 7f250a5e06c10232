"""Stochastic rounding to half precision, which keeps small updates on average.

A value goes to one of its two neighbours, with chances in proportion to how near they are. The random bits
are the product of a *salt* of the row and a factor of the column. The salt is a hash of the row's id and its
table's *rounding state*, so it is the same on any device and any number of shards.

The CPU's kernels do the same in `backends/cpu/vector.py`, and a test holds the two to the same bits.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtpuemb._jit import inline, kernel, scramble

DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of a float32
HALF_DTYPES = tuple(DROPPED_BITS)
SIGN_BIT = -(2**31)

Reinterpret = Callable[[Tensor, torch.dtype], Tensor]


@inline
def salt_of(state: int, length: int, id_: int) -> Any:
    """Sixteen random bits for an id of a table of `length` rows."""
    return np.int64(scramble(scramble(state + (length << 24)) ^ np.uint64(id_)) >> np.uint64(48))


@kernel
def salts_of(states: np.ndarray, lengths: np.ndarray, tables: np.ndarray, ids: np.ndarray) -> np.ndarray:
    salts = np.empty(len(ids), np.int32)
    for k in range(len(ids)):
        salts[k] = salt_of(states[tables[k]], lengths[tables[k]], ids[k])
    return salts


@functools.cache
def column_factors(dim: int) -> np.ndarray:
    """They are odd, so a product's low bits are as uniform as the salt's, and small, so it fits 31 bits."""
    zeros = np.zeros(dim, np.int64)
    return salts_of(zeros, zeros, zeros, np.arange(dim)) >> 1 | 1


def rounded(
    values: Tensor, salts: Tensor, factors: Tensor, dtype: torch.dtype, reinterpret: Reinterpret
) -> Tensor:
    """Float32 rows as values that `dtype` holds exactly. A finite one stops at the largest."""
    limits, spacing = torch.finfo(dtype), 1 << DROPPED_BITS[dtype]
    noise, size = (salts[:, None] * factors[None]) & (spacing - 1), values.abs()
    # Below `tiny` the spacing of float16 no longer shrinks, so such values are rounded just above it.
    lift = (size < limits.tiny).float() * limits.tiny if dtype is torch.float16 else 0
    bits = (reinterpret(size.clamp(max=limits.max) + lift, torch.int32) + noise) & -spacing
    bits = reinterpret(reinterpret(bits, torch.float32) - lift, torch.int32)
    signed = reinterpret(bits | (reinterpret(values, torch.int32) & SIGN_BIT), torch.float32)
    return torch.where(size < math.inf, signed, values)


def check_range(what: str, values: Any, dtype: torch.dtype) -> None:
    """Raise if storing host `values` as `dtype` would make a finite one infinite."""
    if dtype is not torch.float16 or not len(values):
        return
    for start in range(0, len(values), step := max(2**22 // values.shape[1], 1)):
        chunk = values[start : start + step]
        sizes = (chunk.detach() if isinstance(chunk, Tensor) else torch.tensor(chunk.copy())).abs()
        if (largest := float(sizes.nan_to_num(0, 0).max())) > torch.finfo(dtype).max:
            raise ValueError(
                f"{what} has a value of size {largest:.6g}, but float16 ends at 65,504; use "
                "storage_dtype=torch.bfloat16, which has the range of float32"
            )
