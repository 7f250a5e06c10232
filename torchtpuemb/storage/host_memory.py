"""Host memory for tables and for large outputs, and how much of it is left."""

import functools
import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

_PROCESS, _CGROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")
_CACHE_LINE = 64
_LARGE = 1 << 20  # bytes; the C allocator keeps smaller pieces itself
_MOST_KEPT = 8
_NUMPY_TYPES = {torch.float32: np.float32, torch.float64: np.float64}


def _aligned_bytes(size: int) -> np.ndarray:
    # NumPy asks for huge pages, which makes scattered reads up to 1.5 times faster. Torch does not.
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size]


def _as_array(memory: np.ndarray, shape: tuple[int, ...], dtype: torch.dtype) -> np.ndarray:
    return np.ndarray(shape, _NUMPY_TYPES[dtype], memory)


def _cgroup_limits() -> Iterator[int]:
    """The limits of this process's cgroup and of each above it. A container may see its own as the root."""
    for line in (_PROCESS / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):  # version 2 and version 1
            own, name = Path(path.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
            files = [_CGROUPS / controllers / folder / name for folder in (own, *own.parents)]
            limits = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
            yield from (int(limit) for limit in limits if limit != "max")


@functools.cache
def _host_limit() -> int:
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([installed, *_cgroup_limits()]) if (_PROCESS / "cgroup").exists() else installed


def usage() -> tuple[int, int] | None:
    """The bytes that this process holds, and the most that it can. None if unknown."""
    if sys.platform != "linux":
        return None
    _, resident, of_files = map(int, (_PROCESS / "statm").read_text().split()[:3])  # pages
    return (resident - of_files) * os.sysconf("SC_PAGE_SIZE"), _host_limit()


def empty_matrix(length: int, dim: int, dtype: torch.dtype) -> Tensor:
    """A CPU tensor whose rows are quick to reach in any order."""
    return torch.from_numpy(_as_array(_aligned_bytes(length * dim * dtype.itemsize), (length, dim), dtype))


class Recycler:
    """A source of tensors that reuses large memory, since fresh pages can cost more than a lookup."""

    def __init__(self) -> None:
        self._kept: list[tuple[np.ndarray, Callable[[], np.ndarray | None]]] = []
        self._lock = threading.Lock()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _LARGE:
            return torch.from_numpy(np.empty(shape, _NUMPY_TYPES[dtype]))  # quicker than `torch.empty`
        with self._lock:
            free = [
                k
                for k, (memory, user) in enumerate(self._kept)
                if user() is None and size <= len(memory) <= 2 * size
            ]
            memory = self._kept.pop(free[-1])[0] if free else _aligned_bytes(size + size // 8)
            array = _as_array(memory, shape, dtype)  # a tensor's storage keeps this very object alive
            self._kept = [*self._kept[1 - _MOST_KEPT :], (memory, weakref.ref(array))]
        return torch.from_numpy(array)
