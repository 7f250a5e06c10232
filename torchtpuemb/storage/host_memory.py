"""Host memory for tables, and how much of it is left."""

import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from torchtpuemb._recycling import aligned_bytes

_PROCESS, _CGROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")
NUMPY_TYPES = {torch.float32: np.float32, torch.float64: np.float64, torch.int16: np.int16}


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
    memory = aligned_bytes(length * dim * dtype.itemsize)
    return torch.from_numpy(np.ndarray((length, dim), NUMPY_TYPES[dtype], memory))
