"""A row's fingerprint: 64 bits that change when the row does, whatever wrote to it.

It is a sum of the row's values, read as unsigned integers, each times an odd factor of its column. So a
change of one value always shows, and a change of several is missed about once in 2**64 times. Checkpoints
store fingerprints, so the function belongs to their format, and is the same on every device.
"""

import functools
import hashlib

import numpy as np
import torch
from numba import prange
from torch import Tensor

from torchtpuemb._jit import kernel, prefetch
from torchtpuemb._parallel import threaded, threads_for

INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size
_BYTES_AHEAD, _CACHE_LINE = 2048, 64


@functools.lru_cache(maxsize=256)
def factors_for(dim: int) -> np.ndarray:
    return np.frombuffer(hashlib.shake_128(b"torchtpuemb").digest(8 * dim), "<i8") | 1


def on_device(bits: Tensor, factors: Tensor) -> Tensor:
    """The `[rows, 1]` fingerprints of rows that are given as `INTEGERS`."""
    half = 4 * bits.element_size()
    words = bits.long() if half == 32 else bits.long() & ((1 << 2 * half) - 1)
    return ((words ^ ((words >> half) & ((1 << half) - 1))) * factors).sum(1, keepdim=True)


def on_host(matrix: Tensor, rows: np.ndarray | None = None) -> np.ndarray:
    """The fingerprints of a CPU tensor's `rows`, or of all."""
    size, rows = matrix.element_size(), np.arange(len(matrix)) if rows is None else rows
    words = matrix.detach().view(INTEGERS[size]).numpy().view(f"u{size}")
    found = np.empty(len(rows), np.uint64)
    _sum_rows(threads_for(len(rows) * words.shape[1]), words, rows, factors_for(words.shape[1]), found)
    return found.view(np.int64)


@kernel
def _sum_share(
    thread: int, queues: np.ndarray, words: np.ndarray, rows: np.ndarray, factors: np.ndarray, out: np.ndarray
) -> None:
    half, ahead = np.uint64(4 * words.itemsize), np.int64(words.ctypes.data) + _BYTES_AHEAD
    for k in range(len(rows) * thread // len(queues), len(rows) * (thread + 1) // len(queues)):
        row, total = np.uint64(rows[k]), np.uint64(0)
        for offset in range(0, len(factors) * words.itemsize, _CACHE_LINE):
            prefetch(ahead + rows[k] * words.strides[0] + offset)
        for column in range(np.uint64(len(factors))):
            word = np.uint64(words[row, column])
            # A factor carries bits only upwards, so a change of signs alone must reach the low half too.
            total += (word ^ (word >> half)) * np.uint64(factors[column])
        out[k] = total


@threaded(_sum_share)
def _sum_rows(
    queues: np.ndarray, words: np.ndarray, rows: np.ndarray, factors: np.ndarray, out: np.ndarray
) -> None:
    for thread in prange(len(queues)):
        _sum_share(np.int64(thread), queues, words, rows, factors, out)
