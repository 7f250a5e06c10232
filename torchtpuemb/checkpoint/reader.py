"""The tensors of a checkpoint, however many processes and saves wrote them."""

import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from torchtpuemb._paths import AnyPath
from torchtpuemb.checkpoint import directory as files
from torchtpuemb.checkpoint.tensor_file import TensorFile
from torchtpuemb.storage import fingerprints
from torchtpuemb.transfer.progress import progress_bar

_CHUNK_BYTES = 1 << 24
_HELD_BYTES = 1 << 26  # by all the cursors of one tensor

# Sets `out` to the rows with these ids. The ids must ascend, within a call and from one to the next.
RowSource = Callable[[np.ndarray, Tensor], None]


class Fragment(NamedTuple):
    """The rows of a tensor that one file has."""

    file: TensorFile
    ids: str | None  # the tensor that says which they are; None if they are all
    fingerprints: str | None  # the tensor that has theirs, if one does


class Stored(NamedTuple):
    """One tensor of a checkpoint. A row is in the last of the `fragments` that has it."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    fragments: tuple[Fragment, ...]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def empty_rows(self, count: int) -> Tensor:
        return torch.empty(count, math.prod(self.shape[1:]), dtype=self.dtype, device="cpu")

    def rows(self) -> RowSource:
        """Its rows, as those of a matrix."""
        return self._merged(
            self.row_bytes, lambda fragment: functools.partial(fragment.file.read_rows, self.name)
        )

    def fingerprints(self) -> RowSource:
        """The fingerprints of its rows, as those of an int64 vector. Any that are not stored are computed."""

        def read(fragment: Fragment, first: int, out: Tensor) -> Tensor:
            if fragment.fingerprints:
                return fragment.file.read_rows(fragment.fingerprints, first, out)
            for start in range(0, len(out), step := max(_CHUNK_BYTES // self.row_bytes, 1)):
                rows = self.empty_rows(min(step, len(out) - start))
                found = fingerprints.on_host(fragment.file.read_rows(self.name, first + start, rows))
                out[start : start + step] = torch.from_numpy(found)
            return out

        return self._merged(8, lambda fragment: functools.partial(read, fragment))

    def _merged(
        self, row_bytes: int, reader_of: Callable[[Fragment], Callable[[int, Tensor], Tensor]]
    ) -> RowSource:
        if sum(fragment.file.rows(self.name) for fragment in self.fragments) < self.shape[0]:
            raise ValueError(f"the files lack some rows of {self.name}; restore the checkpoint from a copy")
        block = max(min(_HELD_BYTES // len(self.fragments), _CHUNK_BYTES) // (row_bytes + 8), 1)
        cursors = [_Cursor(fragment, self.name, reader_of(fragment), block) for fragment in self.fragments]

        def fill(ids: np.ndarray, out: Tensor) -> None:
            for cursor in cursors if len(ids) else ():
                cursor.copy(ids, out)

        return fill

    def chunks(self) -> Iterator[Tensor]:
        """All its rows, in order."""
        source, step = self.rows(), max(_CHUNK_BYTES // self.row_bytes, 1)
        for start in range(0, self.shape[0], step):
            ids = np.arange(start, min(start + step, self.shape[0]))
            source(ids, chunk := self.empty_rows(len(ids)))
            yield chunk


class _Cursor:
    """A place in one fragment, which only moves forwards. It holds one block of the fragment at a time.

    Args:
        read: Fills a tensor from a row of the fragment on.
    """

    def __init__(
        self, fragment: Fragment, name: str, read: Callable[[int, Tensor], Tensor], block: int
    ) -> None:
        self._fragment, self._read, self._block, self._length = (
            fragment,
            read,
            block,
            fragment.file.rows(name),
        )
        self._start, self._ids = (
            0,
            np.empty(0, np.int64),
        )  # the block's first row in the fragment, and its ids
        self._values: Tensor | None = None  # read only once one of them is wanted

    def copy(self, wanted: np.ndarray, out: Tensor) -> None:
        """Copy those of the rows `wanted` that the fragment has to their places in `out`."""
        is_range = wanted[-1] - wanted[0] == len(wanted) - 1
        if self._fragment.ids is None and is_range:
            self._read(int(wanted[0]), out)
            return
        while True:
            first, stop = np.searchsorted(self._ids, [wanted[0], wanted[-1] + 1])
            ids = self._ids[first:stop]
            places = ids - wanted[0] if is_range else np.searchsorted(wanted, ids)
            if len(found := np.flatnonzero(wanted[places] == ids)):
                if self._values is None:
                    self._values = self._read(self._start, out.new_empty(len(self._ids), *out.shape[1:]))
                rows = self._values[first:stop]
                rows = rows if len(found) == len(ids) else rows.index_select(0, torch.from_numpy(found))
                out.index_copy_(0, torch.from_numpy(places[found]), rows)
            if stop < len(self._ids) or self._start + len(self._ids) == self._length:
                return
            self._next_block()

    def _next_block(self) -> None:
        self._start, self._values = self._start + len(self._ids), None
        self._ids = np.arange(self._start, min(self._start + self._block, self._length))
        if self._fragment.ids:
            self._fragment.file.read_rows(self._fragment.ids, self._start, torch.from_numpy(self._ids))


class Reader:
    """One checkpoint. On a disk it is held open, so that later saves cannot change it. `verify` it first.

    Args:
        manifest: That of the checkpoint. By default it is read.
    """

    def __init__(self, directory: AnyPath, manifest: files.Manifest | None = None) -> None:
        self.directory = directory
        self.manifest, self._files = (
            (manifest, files.open_files(directory, manifest)) if manifest else files.open_latest(directory)
        )
        self.tensors = self._stored(files.saves_of(self.manifest), rank=0)

    def _stored(self, saves: list[files.Manifest], rank: int) -> dict[str, Stored]:
        """The last save's tensors. One that is not spread over the files is in that of `rank`."""
        fragments: dict[str, list[Fragment]] = {}
        for save in saves:
            opened = [self._files[name] for name in save["files"]]
            for name, entry in save["tensors"].items():
                fragments.setdefault(name, []).extend(
                    Fragment(file, entry.get("changed") or entry.get("ids"), entry.get("fingerprints"))
                    for file in (opened if "ids" in entry else [opened[rank]])
                )
        return {
            name: Stored(name, getattr(torch, entry["dtype"]), tuple(entry["shape"]), tuple(fragments[name]))
            for name, entry in saves[-1]["tensors"].items()
        }

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Check this rank's share of the files against their checksums."""
        described, share = files.files_of(self.manifest), list(self._files.items())[rank::ranks]
        with progress_bar("Verifying", sum(file.size for _, file in share), rank) as bar:
            for name, file in share:
                if file.checksum(bar.update) != described[name]["crc32c"]:
                    raise ValueError(f"{file.path} fails its checksum; restore it from a copy")

    def extra(self, name: str, rank: int, ranks: int) -> tuple[Self, dict[str, Any]]:
        """A reader of the tensors in this rank's extra `name`, and the extra's class and state."""
        if (saved := self.manifest["extra"].get(name)) is None:
            raise ValueError(f"it has no extra {name!r}, only {list(self.manifest['extra'])}")
        if "ranks" not in saved:
            return self, saved
        if len(saved["ranks"]) != ranks:
            raise ValueError(
                f"each of {len(saved['ranks'])} ranks saved its own extra {name!r}, which cannot be dealt to "
                f"{ranks}; leave it out of extra="
            )
        if (own := saved["ranks"][rank]) is None:
            raise ValueError(f"rank {rank} saved no extra {name!r}")
        reader = copy.copy(self)
        reader.tensors = self.tensors | self._stored([own | {"files": self.manifest["files"]}], rank)
        return reader, own

    def read(self, name: str) -> Tensor:
        stored = self.tensors[name]
        whole = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        if len(stored.fragments) == 1 and stored.fragments[0].ids is None:
            return stored.fragments[0].file.read_rows(name, 0, whole)
        stored.rows()(np.arange(len(whole)), whole.view(len(whole), -1))
        return whole
