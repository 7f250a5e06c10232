"""A checkpoint's directory: data files that never change, and a manifest that says which of them count.

A manifest is itself a *save*: "files" by rank, and what they hold of the "tensors". After an incremental
save it also lists the "earlier" saves that some tensors build on, oldest first.
"""

import contextlib
import json
import re
import secrets
from typing import Any

import google_crc32c

from torchtpuemb._paths import AnyPath, names_in, reaching, remove_file
from torchtpuemb.checkpoint.tensor_file import TensorFile, open_all

VERSION = 2
MANIFEST = "torchtpuemb-checkpoint.json"
OWN_FILE = re.compile(r"torchtpuemb-[0-9a-f]{16}-(\d{5,}\.safetensors|manifest\.partial)")

Manifest = dict[str, Any]


def new_token() -> str:
    return secrets.token_hex(8)


def data_file(token: str, rank: int) -> str:
    return f"torchtpuemb-{token}-{rank:05}.safetensors"


def saves_of(manifest: Manifest) -> list[Manifest]:
    """Oldest first."""
    return [*manifest.get("earlier", []), manifest]


def files_of(manifest: Manifest | None) -> dict[str, dict[str, int]]:
    """The size and the checksum of each file that a checkpoint needs."""
    saves = saves_of(manifest) if manifest else []
    return {name: entry for save in saves for name, entry in save["files"].items()}


def _checksum(content: Manifest) -> int:
    return google_crc32c.value(json.dumps(content).encode())


def manifest_bytes(content: Manifest) -> bytes:
    return json.dumps({"version": VERSION, "crc32c": _checksum(content), "content": content}).encode()


def has_checkpoint(directory: AnyPath) -> bool:
    with reaching(directory):
        return (directory / MANIFEST).exists()


def read_manifest(directory: AnyPath) -> Manifest:
    path = directory / MANIFEST
    try:
        with reaching(path):
            text = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(f"there is no checkpoint in {directory}: it has no {MANIFEST}") from None
    damaged = ValueError(f"{path} is damaged; restore it from a copy")
    try:
        outer = json.loads(text)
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
    if not all(map(OWN_FILE.fullmatch, files_of(content))):  # so it cannot name a file elsewhere
        raise damaged
    return {**content, "version": version}


def remove_checkpoint(directory: AnyPath) -> None:
    """Remove its files and no others. The manifest goes first, so that a kill leaves no half checkpoint."""
    names = set(filter(OWN_FILE.fullmatch, names_in(directory)))
    if has_checkpoint(directory):
        with contextlib.suppress(ValueError):  # MinIO lists nothing in a folder whose name a file has too
            names |= files_of(read_manifest(directory)).keys()
        remove_file(directory / MANIFEST)
    for name in names:
        remove_file(directory / name)


def open_files(directory: AnyPath, manifest: Manifest) -> dict[str, TensorFile]:
    """The data files, by name."""
    described = files_of(manifest)
    try:
        files = dict(zip(described, open_all(directory, described), strict=True))
    except FileNotFoundError:
        missing = next((path for name in described if not (path := directory / name).exists()), "a file")
        raise FileNotFoundError(
            f"{missing} is missing; a checkpoint needs every file that its manifest lists: that of each "
            "process that saved it, and those of the saves that an incremental one builds on"
        ) from None
    for name, file in files.items():
        if file.size != (size := described[name]["bytes"]):
            raise ValueError(f"{file.path} has {file.size:,} bytes, not {size:,}; copy it again")
    return files


def open_latest(directory: AnyPath) -> tuple[Manifest, dict[str, TensorFile]]:
    """The manifest and the data files of one checkpoint, even while a save is replacing it."""
    manifest = read_manifest(directory)
    while True:
        try:
            return manifest, open_files(directory, manifest)
        except FileNotFoundError:
            if manifest == (manifest := read_manifest(directory)):
                raise
