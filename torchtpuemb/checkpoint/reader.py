"""The tensors of a checkpoint, however many processes wrote them."""

import bisect
import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from torchtpuemb.checkpoint import directory as files
from torchtpuemb.checkpoint.tensor_file import TensorFile
from torchtpuemb.storage.view import span_of
from torchtpuemb.transfer.progress import progress_bar

_CHUNK_ELEMENTS = 1 << 22


class Stored(NamedTuple):
    """What the manifest says of one tensor."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    ids: str | None  # if it is spread over the files: the tensor that says which rows each has
    rank: int  # otherwise: whose file it is in


def _stored(described: dict[str, Any], rank: int) -> dict[str, Stored]:
    return {
        name: Stored(name, getattr(torch, entry["dtype"]), tuple(entry["shape"]), entry.get("ids"), rank)
        for name, entry in described.items()
    }


class Reader:
    """One save of a checkpoint, held open so that later saves cannot change it. `verify` it first."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.manifest, self._files = files.open_latest(directory)
        self.tensors = _stored(self.manifest["tensors"], rank=0)

    def close(self) -> None:
        for file in self._files:
            file.close()

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Check this rank's share of the files against their checksums."""
        share = list(zip(self._files, self.manifest["files"].values(), strict=True))[rank::ranks]
        with progress_bar("Verifying", sum(file.size for file, _ in share), rank) as bar:
            for file, entry in share:
                if file.checksum(bar.update) != entry["crc32c"]:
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
        reader.tensors = self.tensors | _stored(own["tensors"], rank)
        return reader, own

    def read(self, name: str) -> Tensor:
        stored = self.tensors[name]
        whole = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        if stored.ids is None:
            return self._files[stored.rank].read_rows(name, 0, whole)
        self.fill(whole, stored, lambda size: None)
        return whole

    def chunks(self, stored: Stored) -> Iterator[Tensor]:
        """All the rows of a matrix, in no particular order."""
        step = max(_CHUNK_ELEMENTS // stored.shape[1], 1)
        for file in self._files if stored.ids else [self._files[stored.rank]]:
            for start in range(0, length := file.rows(stored.name), step):
                shape = min(step, length - start), stored.shape[1]
                yield file.read_rows(stored.name, start, torch.empty(shape, dtype=stored.dtype, device="cpu"))

    def fill(self, table: Tensor, stored: Stored, advance: Callable[[int], object]) -> None:
        """Set the rows of `table` that this process holds."""

        def fill_chunk(ids: np.ndarray, out: Tensor) -> None:
            if not len(ids):
                return
            rows = out if out.dtype is stored.dtype else torch.empty_like(out, dtype=stored.dtype)
            if stored.ids is None and ids[-1] - ids[0] == len(ids) - 1 and rows.is_contiguous():
                self._files[stored.rank].read_rows(stored.name, int(ids[0]), rows)
            else:
                for file in self._files if stored.ids else [self._files[stored.rank]]:
                    _pick_rows(file, stored, ids, rows)
            if rows is not out:
                out.copy_(rows)
            advance(out.nbytes)

        span_of(table).fill(fill_chunk)


def _pick_rows(file: TensorFile, stored: Stored, wanted: np.ndarray, out: Tensor) -> None:
    """Copy those of the ascending ids `wanted` that `file` has into their rows of `out`."""

    def ids_at(start: int, stop: int) -> np.ndarray:
        if stored.ids is None:
            return np.arange(start, stop)
        return file.read_rows(
            stored.ids, start, torch.empty(stop - start, dtype=torch.int64, device="cpu")
        ).numpy()

    first, last = (
        bisect.bisect_left(range(file.rows(stored.name)), edge, key=lambda row: ids_at(row, row + 1)[0])
        for edge in (wanted[0], wanted[-1] + 1)
    )
    step = span_of(out).chunk_length
    for start in range(first, last, step):
        ids = ids_at(start, min(start + step, last))
        places = np.searchsorted(wanted, ids)
        if len(found := np.flatnonzero(wanted[places] == ids)):
            rows = file.read_rows(stored.name, start, out.new_empty(len(ids), out.shape[1]))
            rows = rows if len(found) == len(ids) else rows.index_select(0, torch.from_numpy(found))
            out.index_copy_(0, torch.from_numpy(places[found]), rows)
