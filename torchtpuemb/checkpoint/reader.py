"""The tensors of a checkpoint, however many processes wrote them."""

import bisect
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtpuemb.checkpoint import directory as files
from torchtpuemb.checkpoint.tensor_file import TensorFile, checksum_of
from torchtpuemb.engines.stack import block_rows, fill_rows
from torchtpuemb.transfer.progress import progress_bar


class Stored(NamedTuple):
    """What the manifest says of one tensor."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    ids: str | None  # if it is spread over the files: the tensor that says which rows each has


class Reader:
    """Opening reads only the manifest. Tensors can be read after `verify`."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.manifest = directory, files.read_manifest(directory)
        files.check_sizes(directory, self.manifest)
        self.tensors = {
            name: Stored(name, getattr(torch, entry["dtype"]), tuple(entry["shape"]), entry.get("ids"))
            for name, entry in self.manifest["tensors"].items()
        }
        self._files: list[TensorFile] = []

    def close(self) -> None:
        for file in self._files:
            file.close()

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Check this rank's share of the files against their checksums."""
        share = list(self.manifest["files"].items())[rank::ranks]
        with progress_bar("Verifying", sum(entry["bytes"] for _, entry in share), rank) as bar:
            for name, entry in share:
                if checksum_of(self.directory / name, bar.update) != entry["crc32c"]:
                    raise ValueError(f"{self.directory / name} fails its checksum; restore it from a copy")

    def open(self) -> None:
        for name in self.manifest["files"]:
            self._files.append(TensorFile(self.directory / name))

    def read(self, name: str) -> Tensor:
        stored = self.tensors[name]
        if stored.ids is None:
            return self._files[0].read(name)
        whole = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        self.fill(whole, stored, lambda size: None)
        return whole

    def fill(self, table: Tensor, stored: Stored, advance: Callable[[int], object]) -> None:
        """Set the rows of `table` that this process holds."""

        def fill_block(ids: np.ndarray, out: Tensor) -> None:
            if not len(ids):
                return
            if stored.ids is None and ids[-1] - ids[0] == len(ids) - 1 and out.is_contiguous():
                self._files[0].read_rows(stored.name, int(ids[0]), out)
            else:
                for file in self._files if stored.ids else self._files[:1]:
                    _pick_rows(file, stored, ids, out)
            advance(out.nbytes)

        fill_rows(table, fill_block)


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
    for start in range(first, last, block_rows(out)):
        ids = ids_at(start, min(start + block_rows(out), last))
        places = np.searchsorted(wanted, ids)
        if len(found := np.flatnonzero(wanted[places] == ids)):
            rows = file.read_rows(stored.name, start, out.new_empty(len(ids), out.shape[1]))
            rows = rows if len(found) == len(ids) else rows.index_select(0, torch.from_numpy(found))
            out.index_copy_(0, torch.from_numpy(places[found]), rows)
