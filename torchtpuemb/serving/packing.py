"""Copying a model's tables into a format for serving, a few rows at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchtpuemb.lookup.plain import quantized
from torchtpuemb.serving.formats import FORMATS, Quantize
from torchtpuemb.serving.tables import Packed, largest_of
from torchtpuemb.transfer.catalog import WEIGHTS, NamedTable, check_has_values
from torchtpuemb.transfer.rows import Transfer

_CHUNK_VALUES = 1 << 20


class Packer:
    """Reads the tables of one model. Ranks that share tables must all make the same calls."""

    def __init__(self, model: nn.Module, quantize: Quantize | None) -> None:
        self._transfer, self._quantize = Transfer(model, None), quantize
        self._packed: dict[Any, Packed] = {}  # so that tied tables stay tied
        self.parameters: dict[int, nn.Parameter] = {}  # by the id of the weight that each is a copy of

    def _read(self, table: NamedTable, ids: np.ndarray | None) -> Tensor:
        excerpt = self._transfer.excerpt(table.name, None, 1, 0, None, None, ids)
        return self._transfer.read([excerpt])[0][WEIGHTS]

    def keep_whole(self, table: NamedTable) -> None:
        """Copy a table that a dense layer has too. Its lookups share that copy, if they read it as it is."""
        if id(table.weight) not in self.parameters:
            self.parameters[id(table.weight)] = nn.Parameter(self._read(table, None), requires_grad=False)

    def packed(self, table: NamedTable) -> Packed:
        """The table's rows as a lookup would give them."""
        holder: Any = table.holder
        norm = None if getattr(holder, "max_norm", None) is None else (holder.norm_type, 0, holder.max_norm)
        changes = norm, holder._table.settings.quantization
        if (key := (id(table.weight), changes)) not in self._packed:
            whole = self.parameters.get(id(table.weight))
            if whole is None or any(changes) or table.keys:
                self._packed[key] = self._pack(table, *changes)
            else:
                self._packed[key] = Packed(whole, None, largest_of(whole), None)
        return self._packed[key]

    def _pack(self, table: NamedTable, norm: Any, quantization: Any) -> Packed:
        check_has_values(table, table.weight)
        keys = np.sort(table.keys.map.keys()) if table.keys else None
        length = len(table.weight) if keys is None else len(keys)
        zeros = torch.zeros(1, table.weight.shape[1], dtype=table.weight.dtype, device="cpu")
        # A very narrow row has fewer bytes than its scale and bias would.
        quantize = self._quantize if FORMATS[self._quantize].pack(zeros).nbytes < zeros.nbytes else None
        pack, _, limit = FORMATS[quantize]
        stored = (of_zeros := pack(zeros)).new_empty(length + (keys is not None), of_zeros.shape[1])
        stored[length:], largest = of_zeros, 0.0
        for start, ids in _chunks(length, max(1, _CHUNK_VALUES // zeros.numel()), keys):
            values = self._read(table, ids)
            values = values.renorm(*norm) if norm else values
            values = quantized(values, quantization) if quantization else values
            largest = max(largest, largest_of(values))
            if limit is not None and largest > limit:
                row, column = (~(values.abs() <= limit)).nonzero()[0].tolist()
                raise ValueError(
                    f"{table}: {'id' if keys is None else 'key'} {ids[row]} has the value "
                    f"{values[row, column]:.6g}, but quantize={quantize!r} holds only finite values up to "
                    f"{limit:g}; set that row with te.load, or choose another quantize"
                )
            stored[start : start + len(ids)] = pack(values)
        sorted_keys = None if keys is None else torch.from_numpy(np.append(keys, 2**63 - 1))
        return Packed(stored, quantize, largest, sorted_keys)


def _chunks(length: int, step: int, keys: np.ndarray | None) -> Iterator[tuple[int, np.ndarray]]:
    for start in range(0, length, step):
        yield (
            start,
            np.arange(start, min(start + step, length)) if keys is None else keys[start : start + step],
        )
