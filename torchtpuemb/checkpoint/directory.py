"""A checkpoint's directory: data files under new names, and a manifest that is replaced in one step."""

import contextlib
import json
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import google_crc32c

from torchtpuemb.checkpoint.tensor_file import TensorFile

VERSION = 1
MANIFEST = "torchtpuemb-checkpoint.json"
_OWN_FILE = re.compile(r"torchtpuemb-[0-9a-f]{16}-(\d{5,}\.safetensors|manifest\.partial)")

Manifest = dict[str, Any]


def new_token() -> str:
    return secrets.token_hex(8)


def data_file(token: str, rank: int) -> str:
    return f"torchtpuemb-{token}-{rank:05}.safetensors"


def _checksum(content: Manifest) -> int:
    return google_crc32c.value(json.dumps(content).encode())


def read_manifest(directory: Path) -> Manifest:
    path = directory / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"there is no checkpoint in {directory}: it has no {MANIFEST}")
    damaged = ValueError(f"{path} is damaged; restore it from a copy")
    try:
        outer = json.loads(path.read_bytes())
        version = int(outer["version"])
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise damaged from None
    if version > VERSION:
        raise ValueError(
            f"{path} has format version {version}, which is newer than {VERSION}; upgrade torchtpuemb"
        )
    content = outer.get("content")
    if version < 1 or not isinstance(content, dict) or outer.get("crc32c") != _checksum(content):
        raise damaged
    if not all(map(_OWN_FILE.fullmatch, content["files"])):  # so it cannot name a file elsewhere
        raise damaged
    return {**content, "version": version}


def open_files(directory: Path, manifest: Manifest) -> list[TensorFile]:
    """The data files, by the rank that wrote them."""
    try:
        files = [TensorFile(directory / name) for name in manifest["files"]]
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{error.filename} is missing; a checkpoint needs the file of every process that saved it"
        ) from None
    for file, described in zip(files, manifest["files"].values(), strict=True):
        if file.size != described["bytes"]:
            raise ValueError(
                f"{file.path} has {file.size:,} bytes, not {described['bytes']:,}; copy it again"
            )
    return files


def open_latest(directory: Path) -> tuple[Manifest, list[TensorFile]]:
    """The manifest and the data files of one save, even while another is replacing it."""
    manifest = read_manifest(directory)
    while True:
        try:
            return manifest, open_files(directory, manifest)
        except FileNotFoundError:
            if manifest == (manifest := read_manifest(directory)):
                raise


@contextlib.contextmanager
def opened(directory: Path) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def flush(path: Path) -> None:
    with opened(path) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def writing(directory: Path) -> Iterator[None]:
    """Keep other saves out, and remove what failed or replaced saves have left."""
    import fcntl  # Windows lacks it, and can use the rest of the library

    directory.mkdir(parents=True, exist_ok=True)
    with opened(directory) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        _remove_leftovers(directory)
        try:
            yield
        finally:
            _remove_leftovers(directory)


def _remove_leftovers(directory: Path) -> None:
    try:
        in_use = read_manifest(directory)["files"] if (directory / MANIFEST).exists() else {}
    except ValueError:
        return  # nothing says which files the last checkpoint needs
    for path in directory.iterdir():
        if _OWN_FILE.fullmatch(path.name) and path.name not in in_use:
            path.unlink()


def commit(directory: Path, token: str, content: Manifest) -> None:
    """Make the flushed files that `content` lists the checkpoint."""
    partial = directory / f"torchtpuemb-{token}-manifest.partial"
    with partial.open("x") as file:
        json.dump({"version": VERSION, "crc32c": _checksum(content), "content": content}, file)
        file.flush()
        os.fsync(file.fileno())
    flush(directory)  # the new files must outlive a power cut before anything points to them
    partial.replace(directory / MANIFEST)
    flush(directory)
    flush(directory.parent)
