"""Arrays in memory that is used again, since fresh pages can cost more than the work that fills them."""

import math
import weakref
from typing import Any

import numpy as np

_CACHE_LINE = 64
WORTH_RECYCLING = 1 << 16  # elements; the C allocator keeps smaller arrays itself


def aligned_bytes(size: int) -> np.ndarray:
    # NumPy asks for huge pages, which makes scattered reads up to 1.5 times faster. Torch does not.
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size]


class Recycler:
    """A source of arrays. It keeps the memory of the latest large ones that were dropped, up to two limits.

    It has no lock, which a thread could be holding when a `DataLoader` forks.
    """

    def __init__(self, most_kept: int, most_bytes: float = math.inf) -> None:
        self._free: dict[int, np.ndarray] = {}  # by id, oldest first
        self._most_kept, self._most_bytes = most_kept, most_bytes

    def empty(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        count = math.prod(shape)
        if count < WORTH_RECYCLING:
            return np.empty(shape, dtype)
        memory = self._take(count * np.dtype(dtype).itemsize)
        # Through a `memoryview`, so that every view keeps `array` itself alive, and not just `memory`.
        array = np.frombuffer(memory.data, dtype, count)
        weakref.finalize(array, self._keep, memory).atexit = False
        return array.reshape(shape)

    def _take(self, size: int) -> np.ndarray:
        for key, memory in reversed(self._free.copy().items()):  # the latest may still be in the cache
            if size <= len(memory) <= 1.5 * size and self._free.pop(key, None) is not None:
                return memory
        return aligned_bytes(size + size // 8)

    def _keep(self, memory: np.ndarray) -> None:
        self._free[id(memory)] = memory
        total = 0
        for count, (key, kept) in enumerate(reversed(self._free.copy().items())):
            if (total := total + len(kept)) > self._most_bytes or count >= self._most_kept:
                self._free.pop(key, None)


FOR_PLANS = Recycler(most_kept=32, most_bytes=1 << 29)
