"""Paths that users give: local ones, and fsspec URLs, which have most of the same methods."""

import contextlib
import os
import re
import secrets
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import fsspec
from upath import UPath
from upath.implementations.cloud import CloudPath

type AnyPath = Path | UPath  # a `Path` is always local
type PathOrUrl = str | os.PathLike[str] | UPath

# One slash is enough, since `Path` drops the second. One letter is a Windows drive.
_URL = re.compile(r"[A-Za-z][\w+.:-]+:/")


def is_url(path: PathOrUrl) -> bool:
    return _URL.match(str(path) if isinstance(path, UPath) else os.fspath(path)) is not None


def as_path(path: PathOrUrl) -> AnyPath:
    """A `Path` or, for a URL, a `UPath`. It raises `ValueError` for a bad URL or a missing driver.

    Nothing is contacted yet.
    """
    if isinstance(path, UPath):
        return Path(path.path) if path.protocol in ("", "file", "local") else path
    if not is_url(name := os.fspath(path)):
        return Path(name)
    if "://" not in name:
        raise ValueError(f"{name} is a URL that lacks a slash, which pathlib.Path drops; give it as a string")
    try:
        for link in name.split("::"):
            fsspec.get_filesystem_class(link.partition("://")[0])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "UPath .* not explicitly implemented")
            # A remembered listing would hide what other machines have written since.
            url = UPath(name, use_listings_cache=False)
    except ImportError as error:
        raise ValueError(f"{name} needs a driver that is not installed: {error}") from None
    except ValueError as error:
        raise ValueError(f"{name} is not a URL that fsspec can open: {error}") from None
    if isinstance(url, CloudPath) and not url.drive:
        raise ValueError(f"{name} names no bucket")
    return as_path(url)


@contextlib.contextmanager
def reaching(path: AnyPath) -> Iterator[None]:
    """Around calls to a store: raise what its driver does as an `OSError` that names `path`.

    Drivers have errors of their own for a lost connection or missing credentials.
    """
    try:
        yield
    except Exception as error:
        is_named = isinstance(error, OSError) and str(path) in str(error)
        if isinstance(path, Path) or isinstance(error, MemoryError) or is_named:
            raise
        kind = type(error) if isinstance(error, FileNotFoundError | PermissionError) else OSError
        raise kind(f"{path}: {type(error).__name__}: {error}") from error


def make_folder(folder: AnyPath) -> None:
    """Make a folder, if its store has folders. Never a bucket, which fsspec's `mkdir` would make."""
    with reaching(folder):
        if not isinstance(folder, CloudPath):
            folder.mkdir(parents=True, exist_ok=True)


def names_in(folder: AnyPath) -> list[str]:
    """Those of a folder's files and folders. A missing one is empty, as it is in a bucket."""
    with reaching(folder), contextlib.suppress(FileNotFoundError):
        if isinstance(folder, Path):
            return os.listdir(folder)
        # `iterdir` would take a lost connection for a missing folder.
        return [name.rstrip("/").rpartition("/")[2] for name in folder.fs.ls(folder.path, detail=False)]
    return []


def remove_file(path: AnyPath) -> None:
    """Remove a file, if it exists. A URL's own `unlink` would take brackets in its name for a pattern."""
    with reaching(path), contextlib.suppress(FileNotFoundError):
        path.unlink() if isinstance(path, Path) else path.fs.rm_file(path.path)


def check_writable(folder: AnyPath) -> None:
    """Make a folder, and raise an `OSError` unless files can be written to it and removed."""
    make_folder(folder)
    with reaching(folder):
        probe = folder / f".torchtpuemb-{secrets.token_hex(8)}.probe"
        probe.write_bytes(b"")
    remove_file(probe)


@contextlib.contextmanager
def replacing(out: AnyPath) -> Iterator[Path]:
    """A local path to write to. If the block ends well that file becomes `out`, whole or not at all."""
    beside = out.parent if isinstance(out, Path) else None
    with tempfile.TemporaryDirectory(prefix=".torchtpuemb-", dir=beside) as folder:
        yield (written := Path(folder, out.name))
        if isinstance(out, Path):
            with written.open("r+b") as file:
                os.fsync(file.fileno())
            os.replace(written, out)
        else:
            _upload(written, out)


def _upload(written: Path, out: UPath) -> None:
    """Copy a local file to a URL, where it appears whole or not at all."""
    with reaching(out):
        if isinstance(out, CloudPath):  # an object appears only when all of it is there
            out.fs.put_file(str(written), out.path)
            return
        partial = out.with_name(f".torchtpuemb-{secrets.token_hex(8)}")
        try:
            out.fs.put_file(str(written), partial.path)
            out.fs.mv(partial.path, out.path)
        finally:
            remove_file(partial)
