"""Safetensors files that are larger than memory.

The safetensors library needs whole tensors in memory, and a path to read them from, so it is not used.
"""

import functools
import json
import math
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
import torch
from torch import Tensor

_CHUNK_BYTES = 1 << 20  # stays in the cache between its copy and its checksum
_WRITE_BACK_BYTES = 1 << 25
_LENGTH_BYTES = 8
_DTYPE_CODES = {
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}


class Stream(NamedTuple):
    """A tensor to write, as CPU blocks in row-major order."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    blocks: Iterable[Tensor]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def contents(self) -> Iterator[np.ndarray]:
        """The bytes of each block."""
        # A tensor of one element counts as contiguous whatever its stride.
        return (_bytes_of(block.contiguous().as_strided([block.numel()], [1])) for block in self.blocks)


def _bytes_of(tensor: Tensor) -> np.ndarray:
    return tensor.view(-1).view(torch.uint8).numpy() if tensor.numel() else np.empty(0, np.uint8)


def _header(streams: Mapping[str, Stream]) -> bytes:
    described, end = {}, 0
    for name, stream in streams.items():
        if stream.dtype not in _DTYPE_CODES:
            raise TypeError(f"cannot save {name}: safetensors has no {stream.dtype}")
        span = [end, end := end + stream.size]
        described[name] = {"dtype": _DTYPE_CODES[stream.dtype], "shape": stream.shape, "data_offsets": span}
    text = json.dumps(described).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def write(path: Path, streams: Mapping[str, Stream], advance: Callable[[int], object]) -> dict[str, int]:
    """Write a new file and flush it to the disk. Returns its size and checksum."""
    streams = dict(sorted(streams.items(), key=lambda item: -item[1].dtype.itemsize))  # aligns each
    header = _header(streams)
    checksum = google_crc32c.value(header)
    with path.open("xb") as file:
        started = 0
        file.write(header)
        for stream in streams.values():
            for content in stream.contents():
                for start in range(0, len(content), _CHUNK_BYTES):
                    chunk = content[start : start + _CHUNK_BYTES]
                    checksum = google_crc32c.extend(checksum, chunk)
                    advance(file.write(chunk.data))
                    if file.tell() - started >= _WRITE_BACK_BYTES and hasattr(os, "posix_fadvise"):
                        # This starts the disk now, so that it works while the rest is copied.
                        os.posix_fadvise(file.fileno(), started, 0, os.POSIX_FADV_DONTNEED)
                        started = file.tell()
        file.flush()
        os.fsync(file.fileno())
        return {"bytes": file.tell(), "crc32c": checksum}


class TensorFile:
    """An open file, which stays readable if a save removes it.

    Tensors are read straight into their place: mapped pages would count as memory.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, path.open("rb")
        self.close = weakref.finalize(self, self._file.close)
        self.size = os.fstat(self._file.fileno()).st_size

    def checksum(self, advance: Callable[[int], object]) -> int:
        checksum, chunk = 0, np.empty(_CHUNK_BYTES, np.uint8)
        self._file.seek(0)
        while size := self._file.readinto(chunk.data):
            checksum = google_crc32c.extend(checksum, chunk[:size])
            advance(size)
        return checksum

    @functools.cached_property
    def _header(self) -> tuple[dict[str, Any], int]:
        """What it says of each tensor, and where it ends."""
        self._file.seek(0)
        length = int.from_bytes(self._file.read(_LENGTH_BYTES), "little")
        return json.loads(self._file.read(length)), _LENGTH_BYTES + length

    def rows(self, name: str) -> int:
        return self._header[0][name]["shape"][0]

    def read_rows(self, name: str, first: int, out: Tensor) -> Tensor:
        """Fill `out`, a contiguous CPU tensor, from row `first` on."""
        tensors, data_start = self._header
        start, stop = (data_start + offset for offset in tensors[name]["data_offsets"])
        start += first * math.prod(out.shape[1:]) * out.element_size()
        self._file.seek(start)
        if start + out.nbytes > stop or self._file.readinto(_bytes_of(out).data) != out.nbytes:
            raise ValueError(f"{self.path} has less of {name} than it should; restore it from a copy")
        return out
