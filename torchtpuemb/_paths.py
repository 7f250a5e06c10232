"""Paths that users give."""

import os
import re
from pathlib import Path

# One slash is enough, since `Path` drops the second. One letter is a Windows drive.
_URL = re.compile(r"[A-Za-z][\w+.:-]+:/")


def is_url(path: str | os.PathLike[str]) -> bool:
    return _URL.match(os.fspath(path)) is not None


def local_path(path: str | os.PathLike[str]) -> Path:
    """`path` as a `Path`. A URL is refused, as `Path` would take "gs://bucket" for a folder named "gs:"."""
    if is_url(path):
        raise ValueError(
            f"{path} is a URL, and only local paths are supported; mount it, or use a local copy"
        )
    return Path(path)
