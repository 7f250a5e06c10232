"""Replacing and removing a file or a folder so that a kill never leaves a part of one under its name."""

import contextlib
import ctypes
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from torchtpuemb.checkpoint.committing import flush

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # Linux's


def draft_of(path: Path) -> Path:
    """Where to write what will replace `path`. Lightning takes no such name for a checkpoint."""
    return path.with_name(f".{path.name}.partial")


def _fallback_of(path: Path) -> Path:
    """Where the old checkpoint is while `path` has none. `ckpt_path="last"` finds that of last.ckpt."""
    return path.with_name(f"{path.stem}.replaced{path.suffix}")


def current(path: Path) -> Path:
    """`path`, or the checkpoint that was there if a kill came while it was being replaced."""
    return path if path.exists() or not _fallback_of(path).exists() else _fallback_of(path)


def is_folder(path: Path) -> bool:
    """Whether `path` is a folder itself, and not a link to one."""
    return path.is_dir() and not path.is_symlink()


def _discard_draft(path: Path) -> None:
    if is_folder(draft := draft_of(path)):
        shutil.rmtree(draft)
    else:
        draft.unlink(missing_ok=True)


def remove(path: Path) -> None:
    _discard_draft(path)
    if os.path.lexists(path):
        path.rename(draft_of(path))
        _discard_draft(path)


def remove_leftovers(path: Path) -> None:
    """Remove what a replacement of `path`, which is whole, has left beside it."""
    _discard_draft(path)
    remove(_fallback_of(path))


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """A free name to write to. If the block succeeds, what is there replaces whatever is at `path`."""
    _discard_draft(path)
    try:
        yield draft_of(path)
        _publish(draft_of(path), path)
    finally:
        _discard_draft(path)


def _publish(draft: Path, path: Path) -> None:
    flush(draft)
    if not (os.path.lexists(path) and (is_folder(path) or is_folder(draft))):
        draft.replace(path)
    elif not _exchange(draft, path):  # a rename cannot turn a file into a folder, or a folder into a file
        remove(_fallback_of(path))
        path.rename(_fallback_of(path))
        draft.rename(path)
    flush(path.parent)
    remove_leftovers(path)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step. False if the system or the file system cannot, as NFS cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and not rename(
        _AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE
    )
