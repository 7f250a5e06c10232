"""The files that a name on the command line stands for."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any, cast

from upath import UPath

from torchtpuemb._paths import AnyPath
from torchtpuemb.jobs.data import remote
from torchtpuemb.jobs.errors import JobError

_WILDCARD = re.compile(r"[*?[]")
# What a store says of each path, as fsspec has it: its "type", and for a file mostly its "size".
type _Listing = dict[str, dict[str, Any]]


def data_files(names: Iterable[AnyPath]) -> list[AnyPath]:
    """The files themselves, the files at any depth in the folders, and the matches of the patterns."""
    return [file for name in names for file in (_local(name) if isinstance(name, Path) else _remote(name))]


def _local(name: Path) -> list[Path]:
    matches = [name]
    if not name.exists() and _WILDCARD.search(str(name)):
        found = {match: Path(match).is_dir() for match in glob.glob(str(name), recursive=True)}
        matches = list(map(Path, _chosen_matches(name, found)))
    return [file for match in matches for file in (_in_local_folder(match) if match.is_dir() else [match])]


def _in_local_folder(folder: Path) -> list[Path]:
    sizes = {
        path.relative_to(folder).as_posix(): path.stat().st_size if path.is_file() else None
        for path in folder.rglob("*")
        if not path.is_dir()
    }
    return [folder / name for name in _chosen_files(folder, sizes)]


def _remote(name: UPath) -> list[UPath]:
    """Each file gets its size from the listing that finds it."""
    files = []
    with remote.asking(name):
        if remote.has_query(name):  # quoting it anew would spoil a signature
            name = UPath(name, encoded=True)
        for match, details in _remote_matches(name).items():
            path = name if match == name.path else name.with_segments(match)
            is_folder = details["type"] == "directory"
            files += _in_remote_folder(path) if is_folder else [remote.RemoteFile(path, details["size"])]
    return cast(list[UPath], files)  # a `ProxyUPath` is registered as one, which mypy does not see


def _remote_matches(name: UPath) -> _Listing:
    try:
        return {name.path: dict(name.stat().as_info())}  # type: ignore[attr-defined]
    except FileNotFoundError:
        if remote.has_query(name) or not _WILDCARD.search(name.path):
            raise
    # Unlike a shell's, fsspec's wildcards also match names that start with a dot.
    as_in_a_shell = re.compile(glob.translate(name.path, recursive=True, seps="/"))
    listing: _Listing = name.fs.glob(name.path, detail=True)
    found = {
        path: about["type"] == "directory" for path, about in listing.items() if as_in_a_shell.match(path)
    }
    return {match: listing[match] for match in _chosen_matches(name, found)}


def _in_remote_folder(folder: UPath) -> list[remote.RemoteFile]:
    top, listing = folder.path.rstrip("/") + "/", folder.fs.find(folder.path, detail=True)
    paths = {path.removeprefix(top): path for path, about in listing.items() if about["type"] != "directory"}
    sizes = {name: listing[path]["size"] for name, path in paths.items()}
    return [
        remote.RemoteFile(folder.with_segments(paths[name]), sizes[name])
        for name in _chosen_files(folder, sizes)
    ]


def _chosen_matches(pattern: AnyPath, is_folder: dict[str, bool]) -> list[str]:
    """Those of a pattern's matches that stand for data, in order."""
    chosen = [
        match
        for match in sorted(is_folder)
        if not _is_marker(PurePosixPath(match).name) and not ("**" in str(pattern) and is_folder[match])
    ]
    if not chosen:
        raise JobError(f"{remote.without_secrets(str(pattern))}: no file matches this pattern")
    return chosen


def _chosen_files(folder: AnyPath, sizes: dict[str, int | None]) -> list[str]:
    """Those of a folder's files that hold data, in order. Spark writes a file for a part without rows too."""
    chosen = [name for name, size in sizes.items() if size != 0 and not any(map(_is_marker, name.split("/")))]
    if not chosen:
        raise JobError(f"{remote.without_secrets(str(folder))}: there are no files in this folder")
    return sorted(chosen, key=lambda name: name.split("/"))


def _is_marker(name: str) -> bool:
    """Whether a name is a README's, or like the `_SUCCESS` and `.crc` files that Spark and Beam leave."""
    return name.startswith((".", "_")) or name.upper().partition(".")[0] in ("README", "LICENSE")
