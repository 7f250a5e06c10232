"""A data file at a URL, read in few requests and in bounded memory.

A command looks at each file several times. So a file keeps the size that its listing gave, and the latest
blocks of all files are kept too.
"""

import io
import os
import re
import stat
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any
from urllib.parse import unquote, urlsplit

from upath import UPath
from upath.extensions import ProxyUPath
from upath.implementations.cloud import CloudPath
from upath.implementations.http import HTTPPath

from torchtpuemb._paths import AnyPath, reaching
from torchtpuemb.jobs.errors import JobError

BLOCK_BYTES = 1 << 20
_MOST_AHEAD = 16  # blocks; a request costs about as much time as two of them
_KEPT_BLOCKS = 128
_WEB = re.compile(r"\b(https?://)(?:[^/\s]*@)?([^\s?'\"]*)(\?[^\s'\"]*)?")


class RemoteFile(ProxyUPath):
    """The path of a file in a store, with its size. Its text and its name leave out a URL's secrets.

    The store is asked for the size only if none is given.
    """

    def __init__(self, url: UPath, size: int | None = None) -> None:
        super().__init__(url)
        self.url = url
        self.identity = object()  # a later listing of the same URL must not get this one's blocks
        self.download: Path | None = None
        if size is None:
            with asking(url):
                size = url.fs.size(url.path)
                size = self.fetch_whole().stat().st_size if size is None else size
        self.size: int = size

    def fetch_whole(self) -> Path:
        """Make `download` a temporary copy, for a web server that tells no size or sends no parts."""
        descriptor, name = tempfile.mkstemp(prefix="torchtpuemb-")
        os.close(descriptor)
        weakref.finalize(self, os.unlink, name)
        self.url.fs.get_file(self.url.path, name)
        self.download = Path(name)
        return self.download

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFile, (self.url, self.size)

    def __str__(self) -> str:
        return without_secrets(str(self.url))

    @property
    def name(self) -> str:
        is_web = isinstance(self.url, HTTPPath)
        return PurePosixPath(unquote(urlsplit(self.url.path).path) if is_web else self.url.path).name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def suffixes(self) -> list[str]:
        return PurePosixPath(self.name).suffixes

    def is_file(self) -> bool:
        return True

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat_result((stat.S_IFREG, 0, 0, 1, 0, 0, self.size, 0, 0, 0))


def without_secrets(text: str) -> str:
    """A text without the passwords and queries of its web addresses."""
    return _WEB.sub(r"\1\2", text)


def has_query(url: AnyPath) -> bool:
    """Whether it is a web address such as a presigned one, whose `?` is no wildcard."""
    return isinstance(url, HTTPPath) and "?" in url.path


@contextmanager
def asking(url: UPath) -> Iterator[None]:
    """`reaching`, for a data file: an error is the user's to put right, and shows no secrets."""
    try:
        with reaching(url):
            yield
    except OSError as error:
        cause = error.__cause__ or error
        if isinstance(cause, JobError):
            raise cause from None
        if isinstance(url, HTTPPath) and isinstance(cause, FileNotFoundError):
            cause = cause.__cause__ or cause  # for the web, fsspec calls every failure a missing file
        is_missing = isinstance(cause if isinstance(url, HTTPPath) else error, FileNotFoundError)
        problem = "no such file" if is_missing else f"cannot be read: {type(cause).__name__}: {cause}"
        raise JobError(f"{without_secrets(str(url))}: {without_secrets(problem)}") from None


class _LatestBlocks:
    """The blocks that were used last, of whichever files."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[tuple[object, int], bytes] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, file: RemoteFile, number: int) -> bytes | None:
        with self._lock:
            if (block := self._blocks.get((file.identity, number))) is not None:
                self._blocks.move_to_end((file.identity, number))
            return block

    def put(self, file: RemoteFile, number: int, block: bytes) -> None:
        with self._lock:
            self._blocks[file.identity, number] = block
            if len(self._blocks) > _KEPT_BLOCKS:
                self._blocks.popitem(last=False)


_LATEST = _LatestBlocks()


class RangeReader(io.RawIOBase):
    """An open `RemoteFile`. The longer it is read in order, the further it reads ahead."""

    def __init__(self, file: RemoteFile) -> None:
        self._file, self._position = file, 0
        self._in_order = range(0)  # the bytes that were read since the last jump
        self._opened: IO[bytes] | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        stop = max(start, self._file.size if size < 0 else min(start + size, self._file.size))
        since = self._in_order.start if start == self._in_order.stop else start
        ahead = min(2 * (start - since), _MOST_AHEAD * BLOCK_BYTES)
        parts = []
        while self._position < stop:
            number, skipped = divmod(self._position, BLOCK_BYTES)
            block = _LATEST.get(self._file, number) or self._fetch(number, max(stop, start + ahead))
            parts.append(memoryview(block)[skipped : skipped + stop - self._position])
            self._position += len(parts[-1])
        self._in_order = range(since, stop)
        return b"".join(parts)

    def close(self) -> None:
        if self._opened:
            self._opened.close()
        super().close()

    def _fetch(self, first: int, until: int) -> bytes:
        """Get the blocks from number `first` up to byte `until` in one request, and return the first."""
        start, size = first * BLOCK_BYTES, self._file.size
        stop = min(until + -until % BLOCK_BYTES, start + _MOST_AHEAD * BLOCK_BYTES, size)
        with asking(self._file.url):
            content = self._request(start, stop + (stop == size))  # a byte more shows a file that has grown
        if len(content) != stop - start:
            raise JobError(f"{self._file}: it changed while it was being read; it had {size:,} bytes")
        for at in range(0, len(content), BLOCK_BYTES):
            _LATEST.put(self._file, first + at // BLOCK_BYTES, content[at : at + BLOCK_BYTES])
        return content[:BLOCK_BYTES]

    def _request(self, start: int, stop: int) -> bytes:
        url = self._file.url
        if isinstance(url, CloudPath):  # opening would cost a request of its own
            return url.fs.cat_file(url.path, start=start, end=stop)
        self._opened = self._opened or self._open()
        try:
            self._opened.seek(start)
            return self._opened.read(stop - start)
        except ValueError:  # as fsspec reports a server that sends no parts
            if self._file.download or not isinstance(url, HTTPPath):
                raise
        self._opened.close()
        self._opened = self._file.fetch_whole().open("rb")
        return self._request(start, stop)

    def _open(self) -> IO[bytes]:
        download = self._file.download
        return download.open("rb") if download else self._file.url.open("rb", cache_type="none")
