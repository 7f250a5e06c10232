"""A file's content without its compression, as bytes or as blocks of whole lines."""

import io
import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from torchtpuemb._paths import AnyPath
from torchtpuemb.jobs.data.chunk import Source
from torchtpuemb.jobs.data.formats import unreadable
from torchtpuemb.jobs.data.remote import RangeReader, RemoteFile
from torchtpuemb.jobs.errors import JobError

LONGEST_ROW = 64 << 20
BLOCK_BYTES = 2 << 20
BLOCK_ROWS = 8192  # each column of each block costs a few calls, so wide rows come in larger blocks

_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b\x08",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "lz4": rb"\x04\x22\x4d\x18",
}


@dataclass(frozen=True)
class Stream:
    """An open file."""

    content: pa.NativeFile
    stored: pa.NativeFile
    compression: str | None

    @property
    def progress(self) -> float:
        """How much of the file has been read."""
        return self.stored.tell() / max(self.stored.size(), 1)


class Block(NamedTuple):
    """Whole lines of a file, in UTF-8."""

    text: bytes
    first_line: int
    lines: int
    progress: float


def stored_file(path: AnyPath) -> pa.NativeFile:
    """The file's bytes as they are stored, open for Arrow."""
    if isinstance(path, Path):
        return pa.OSFile(bytes(path))
    file = path if isinstance(path, RemoteFile) else RemoteFile(path)
    return pa.PythonFile(RangeReader(file), "r")


@contextmanager
def opened(path: AnyPath) -> Iterator[Stream]:
    with stored_file(path) as stored:
        head = stored.read_at(16, 0)
        compression = next((name for name, magic in _COMPRESSIONS.items() if re.match(magic, head)), None)
        stored.seek(0)
        yield Stream(pa.input_stream(stored, compression=compression), stored, compression)


def is_block(size: int, rows: int) -> bool:
    """Whether so many bytes and rows are enough to be parsed together."""
    return size >= LONGEST_ROW or (size >= BLOCK_BYTES and rows >= BLOCK_ROWS)


def too_long(source: Source, row: int, advice: str = "") -> JobError:
    return source.error(row, f"it is longer than the limit of {LONGEST_ROW >> 20} MiB for a row{advice}")


def text_blocks(source: Source) -> Iterator[Block]:
    """All the file's lines. Bytes that are not of its encoding, and lines that are too long, are errors."""
    with opened(source.path) as stream:
        # Escaped, a wrong byte is found when the text is encoded again, where its line is known.
        reader = io.TextIOWrapper(stream.content, source.layout.encoding or "utf-8", "surrogateescape", "")
        parts: list[bytes] = []
        first, lines = 1, 0
        while text := reader.read(BLOCK_BYTES):
            rest = reader.readline(LONGEST_ROW + 1)
            part = _encoded(source, text + rest, first + lines)
            lines += _count_lines(part)
            if len(rest) > LONGEST_ROW - BLOCK_BYTES and len(part.splitlines()[-1]) > LONGEST_ROW:
                raise too_long(source, first + lines - 1)
            parts.append(part)
            if is_block(sum(map(len, parts)), lines):
                yield Block(b"".join(parts), first, lines, stream.progress)
                parts, first, lines = [], first + lines, 0
        if parts:
            yield Block(b"".join(parts), first, lines, 1)


def last_lines(source: Source, count: int) -> list[bytes]:
    """The file's last lines, in UTF-8. Only its end is read, if that can be understood alone."""
    with opened(source.path) as stream:
        start = stream.stored.size() - BLOCK_BYTES
        if start > 0 and not stream.compression and not source.layout.encoding:
            _, *lines = (
                stream.stored.read_at(BLOCK_BYTES, start).decode(errors="replace").encode().splitlines()
            )
            if len(lines) >= count:
                return lines[-count:]
    return b"".join(block.text for block in deque(text_blocks(source), maxlen=2)).splitlines()[-count:]


def _encoded(source: Source, text: str, line: int) -> bytes:
    try:
        return (text.removeprefix("\ufeff") if line == 1 else text).encode()
    except UnicodeEncodeError as error:
        if line == 1 and "\0" in text and not text.startswith(("\udcff\udcfe", "\udcfe\udcff")):
            raise unreadable.binary_error(source.path) from None
        raise source.error(
            line + _count_lines(text[: error.start].encode() + b".") - 1,
            f"this is not {source.layout.encoding or 'UTF-8'} text; name its encoding, such as cp1252 or "
            "utf-16, in input.encoding (--encoding)",
        ) from None


def _count_lines(text: bytes) -> int:
    lone_returns = text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else 0
    newlines = int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))  # quicker than bytes.count
    return newlines + lone_returns + (not text.endswith((b"\n", b"\r")))
