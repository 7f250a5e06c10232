"""The files that a name on the command line stands for."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path

from torchtpuemb.jobs.errors import JobError


def data_files(names: Iterable[Path]) -> list[Path]:
    """The files themselves, the files at any depth in the folders, and the matches of the patterns."""
    return [file for name in names for match in _matches(name) for file in _files_in(match)]


def _matches(name: Path) -> list[Path]:
    if not name.exists() and re.match(r"(gs|s3a?|https?|hdfs|abfss?|az|ftp):/", str(name)):
        raise JobError(f"{name}: only local files are read; copy the data here, or mount its store")
    if name.exists() or not any(character in str(name) for character in "*?["):
        return [name]
    found = [Path(match) for match in sorted(glob.glob(str(name), recursive=True))]
    found = [
        path for path in found if not _is_marker(path.name) and not ("**" in str(name) and path.is_dir())
    ]
    if not found:
        raise JobError(f"{name}: no file matches this pattern")
    return found


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    inside = [
        file for file in sorted(path.rglob("*")) if not any(map(_is_marker, file.relative_to(path).parts))
    ]
    if not (files := [file for file in inside if not (file.is_dir() or _is_empty(file))]):
        raise JobError(f"{path}: there are no files in this folder")
    return files


def _is_empty(file: Path) -> bool:
    """Spark writes a file for each part, even if it has no rows."""
    return file.is_file() and not file.stat().st_size


def _is_marker(name: str) -> bool:
    """Whether a name is a README's, or like the `_SUCCESS` and `.crc` files that Spark and Beam leave."""
    return name.startswith((".", "_")) or name.upper().partition(".")[0] in ("README", "LICENSE")
