"""How new data files become a directory's checkpoint in one step, on a disk and in a bucket."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from upath import UPath

from torchtpuemb._paths import AnyPath, make_folder, names_in, reaching, remove_file
from torchtpuemb.checkpoint.directory import (
    MANIFEST,
    OWN_FILE,
    Manifest,
    files_of,
    manifest_bytes,
    new_token,
    read_manifest,
)


class PendingSave(contextlib.AbstractContextManager, ABC):
    """One save, in the process that will commit it. Leaving the block removes the files that are not needed.

    Its data files have the `token` in their names. `previous` is the manifest that it will replace, if there
    is one that can be read.
    """

    previous: Manifest | None

    def __init__(self, directory: AnyPath) -> None:
        self.directory, self.token = directory, new_token()

    @staticmethod
    def of(directory: AnyPath) -> "PendingSave":
        return _OnDisk(directory) if isinstance(directory, Path) else _InBucket(directory)

    @abstractmethod
    def commit(self, content: Manifest) -> None:
        """Make the files that `content` lists, which are whole, the checkpoint."""

    def _current(self) -> Manifest | None:
        try:
            return read_manifest(self.directory)
        except (FileNotFoundError, ValueError):
            return None

    def _own_files(self) -> set[str]:
        return set(filter(OWN_FILE.fullmatch, names_in(self.directory)))


class _OnDisk(PendingSave):
    """A lock keeps other saves out, and a rename replaces the manifest."""

    directory: Path

    def __enter__(self) -> PendingSave:
        import fcntl  # Windows lacks it, and can use the rest of the library

        make_folder(self.directory)
        with contextlib.ExitStack() as held:
            fcntl.flock(held.enter_context(opened(self.directory)), fcntl.LOCK_EX)
            self.previous = self._current()
            self._remove_leftovers(self.previous)
            self._lock = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._remove_leftovers(self._current())

    def _remove_leftovers(self, current: Manifest | None) -> None:
        if current or not (self.directory / MANIFEST).exists():  # else nothing says which files are needed
            for name in self._own_files() - files_of(current).keys():
                (self.directory / name).unlink()

    def commit(self, content: Manifest) -> None:
        partial = self.directory / f"torchtpuemb-{self.token}-manifest.partial"
        with partial.open("xb") as file:
            file.write(manifest_bytes(content))
            file.flush()
            os.fsync(file.fileno())
        flush(self.directory)  # the new files must outlive a power cut before anything points to them
        partial.replace(self.directory / MANIFEST)
        flush(self.directory)
        flush(self.directory.parent)


class _InBucket(PendingSave):
    """There is no lock and no rename, but an upload replaces the manifest whole or not at all.

    A save gives up if another has committed since it began. A file that no manifest has listed may be that of
    a save under way, so a commit only notes it among the "strays", and the next removes it.
    """

    directory: UPath

    def __enter__(self) -> PendingSave:
        make_folder(self.directory)
        self.previous = self._current()
        self._needless: set[str] | None = None  # until the manifest is sent
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):  # what stays is a stray to the next save
            if self._needless is None:
                self._needless = {name for name in self._own_files() if self.token in name}
            for name in self._needless:
                remove_file(self.directory / name)

    def commit(self, content: Manifest) -> None:
        unused = self._own_files() - files_of(content).keys()
        known = {*files_of(self.previous), *(self.previous or {}).get("strays", ())}
        if self._current() != self.previous:
            raise OSError(
                f"another save replaced the checkpoint in {self.directory} while this one ran, and it stays; "
                "give each run a directory of its own"
            )
        self._needless = set()  # an upload that seems to fail may still arrive
        with reaching(path := self.directory / MANIFEST):
            path.fs.pipe_file(path.path, manifest_bytes(content | {"strays": sorted(unused - known)}))
        self._needless = unused & known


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
