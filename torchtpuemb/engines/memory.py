"""Host memory for tables and for large outputs."""

import math
import os
import threading
import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_CACHE_LINE = 64
_WORTH_REUSING = 1 << 20  # bytes; the C allocator keeps smaller blocks itself
_MOST_KEPT = 8


def _aligned_bytes(size: int) -> np.ndarray:
    # NumPy asks for huge pages, which makes scattered reads up to 1.5 times faster. Torch does not.
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size]


def _as_array(memory: np.ndarray, shape: tuple[int, ...], dtype: torch.dtype) -> np.ndarray:
    return np.ndarray(shape, f"f{dtype.itemsize}", memory)


def check_room(size: int) -> None:
    """Memory is handed out before it is there, so tables that cannot fit would be killed while they fill."""
    if hasattr(os, "sysconf") and size > (memory := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")):
        raise MemoryError(
            f"the tables need {size:,} bytes, and this machine has {memory:,}; shard them with shard_over=, "
            "or build them on device='meta' and call describe() to plan"
        )


def empty_table(rows: int, dim: int, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(_as_array(_aligned_bytes(rows * dim * dtype.itemsize), (rows, dim), dtype))


class Recycler:
    """Hands out a large block again once no tensor uses it. Fresh pages can cost more than the lookup."""

    def __init__(self) -> None:
        self._blocks: list[tuple[np.ndarray, Callable[[], np.ndarray | None]]] = []
        self._lock = threading.Lock()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _WORTH_REUSING:
            return torch.empty(shape, dtype=dtype, device="cpu")
        with self._lock:
            free = [
                k
                for k, (memory, user) in enumerate(self._blocks)
                if user() is None and size <= len(memory) <= 2 * size
            ]
            memory = self._blocks.pop(free[-1])[0] if free else _aligned_bytes(size + size // 8)
            array = _as_array(memory, shape, dtype)  # a tensor's storage keeps this very object alive
            self._blocks = [*self._blocks[1 - _MOST_KEPT :], (memory, weakref.ref(array))]
        return torch.from_numpy(array)
