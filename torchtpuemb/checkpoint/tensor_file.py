"""Safetensors files that are larger than memory.

The safetensors library needs whole tensors in memory, and a path to read them from, so it is not used.
"""

import contextlib
import functools
import itertools
import json
import math
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Buffer, Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import google_crc32c
import numpy as np
import torch
from torch import Tensor
from upath import UPath

from torchtpuemb._paths import AnyPath, reaching

_CHUNK_BYTES = 1 << 20  # stays in the cache between its copy and its checksum
_WRITE_BACK_BYTES = 1 << 25
_LENGTH_BYTES = 8
_UPLOAD_BYTES, _MOST_UPLOADS = 1 << 25, 8192  # S3 takes a file in at most 10,000 parts
_REQUEST_BYTES, _REQUESTS_AT_ONCE = 1 << 22, 8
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


def write(path: AnyPath, streams: Mapping[str, Stream], advance: Callable[[int], object]) -> dict[str, int]:
    """Write a new file, and see that it is on the disk or in the store. Returns its size and checksum."""
    streams = dict(sorted(streams.items(), key=lambda item: -item[1].dtype.itemsize))  # aligns each
    header = _header(streams)
    checksum, size = google_crc32c.value(header), len(header) + sum(one.size for one in streams.values())
    with _to_disk(path) if isinstance(path, Path) else _to_store(path, size) as put:
        put(header)
        for stream in streams.values():
            for content in stream.contents():
                for start in range(0, len(content), _CHUNK_BYTES):
                    chunk = content[start : start + _CHUNK_BYTES]
                    checksum = google_crc32c.extend(checksum, chunk)
                    put(chunk.data)
                    advance(len(chunk))
    return {"bytes": size, "crc32c": checksum}


@contextlib.contextmanager
def _to_disk(path: Path) -> Iterator[Callable[[Buffer], None]]:
    started = 0

    def put(content: Buffer) -> None:
        nonlocal started
        file.write(content)
        if file.tell() - started >= _WRITE_BACK_BYTES and hasattr(os, "posix_fadvise"):
            # This starts the disk now, so that it works while the rest is copied.
            os.posix_fadvise(file.fileno(), started, 0, os.POSIX_FADV_DONTNEED)
            started = file.tell()

    with path.open("xb") as file:
        yield put
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def _to_store(path: UPath, size: int) -> Iterator[Callable[[Buffer], None]]:
    def put(content: Buffer) -> None:
        with reaching(path):
            file.write(content)

    with reaching(path):
        file = path.fs.open(
            path.path, "wb", block_size=_UPLOAD_BYTES * -(-size // (_UPLOAD_BYTES * _MOST_UPLOADS))
        )
    try:
        yield put
        with reaching(path):
            file.close()
    except BaseException:
        with contextlib.suppress(Exception):  # the store may be what has failed
            file.discard()
        with contextlib.suppress(Exception):
            file.close()
        raise


class TensorFile(ABC):
    """A file to read. Tensors are read straight into their place: mapped pages would count as memory."""

    chunk_bytes: ClassVar[int]  # how much is best read at a time

    def __init__(self, path: AnyPath, size: int) -> None:
        self.path, self.size = path, size

    @abstractmethod
    def _read(self, start: int, out: np.ndarray) -> int:
        """Fill `out` with the bytes from `start` on, and return how many there were."""

    def close(self) -> None:  # noqa: B027
        pass

    def checksum(self, advance: Callable[[int], object]) -> int:
        checksum, chunk = 0, np.empty(self.chunk_bytes, np.uint8)
        for start in range(0, self.size, len(chunk)):
            size = self._read(start, chunk[: self.size - start])
            checksum = google_crc32c.extend(checksum, chunk[:size])
            advance(size)
        return checksum

    @functools.cached_property
    def _header(self) -> tuple[dict[str, Any], int]:
        """What it says of each tensor, and where it ends."""
        self._read(0, length := np.zeros(_LENGTH_BYTES, np.uint8))
        self._read(_LENGTH_BYTES, text := np.zeros(min(length.view("<u8").item(), self.size), np.uint8))
        return json.loads(text.tobytes()), _LENGTH_BYTES + len(text)

    def rows(self, name: str) -> int:
        return self._header[0][name]["shape"][0]

    def read_rows(self, name: str, first: int, out: Tensor) -> Tensor:
        """Fill `out`, a contiguous CPU tensor, from row `first` on."""
        tensors, data_start = self._header
        start, stop = (data_start + offset for offset in tensors[name]["data_offsets"])
        start += first * math.prod(out.shape[1:]) * out.element_size()
        if start + out.nbytes > stop or self._read(start, _bytes_of(out)) != out.nbytes:
            raise ValueError(f"{self.path} has less of {name} than it should; restore it from a copy")
        return out


class _OnDisk(TensorFile):
    """It is held open, so it stays readable if a save removes it."""

    chunk_bytes = _CHUNK_BYTES

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        weakref.finalize(self, self._file.close)
        super().__init__(path, os.fstat(self._file.fileno()).st_size)

    def _read(self, start: int, out: np.ndarray) -> int:
        self._file.seek(start)
        return self._file.readinto(out.data)

    def close(self) -> None:
        self._file.close()


class _InStore(TensorFile):
    """Each read is some requests side by side, which fail if a save has removed the file."""

    path: UPath
    chunk_bytes = _REQUEST_BYTES * _REQUESTS_AT_ONCE

    def _read(self, start: int, out: np.ndarray) -> int:
        done, stop = 0, min(start + len(out), self.size)
        for batch in itertools.batched(range(start, stop, _REQUEST_BYTES), _REQUESTS_AT_ONCE, strict=False):
            ends, paths = (
                [min(first + _REQUEST_BYTES, stop) for first in batch],
                [self.path.path] * len(batch),
            )
            with reaching(self.path):
                contents = self.path.fs.cat_ranges(paths, list(batch), ends, on_error="raise")
            for content in contents:
                out[done : (done := done + len(content))] = np.frombuffer(content, np.uint8)
        return done


def open_all(directory: AnyPath, names: Iterable[str]) -> list[TensorFile]:
    if isinstance(directory, Path):
        return [_OnDisk(directory / name) for name in names]
    paths = [directory / name for name in names]
    with reaching(directory):
        sizes = directory.fs.sizes([path.path for path in paths])
    return list(map(_InStore, paths, sizes))
