"""A module, matched with its saved state entry by entry."""

import contextlib
import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchtpuemb import _torch
from torchtpuemb.checkpoint import contents, tree
from torchtpuemb.checkpoint.fit import Filling, Fit
from torchtpuemb.checkpoint.reader import Reader, Stored
from torchtpuemb.distributed import dtensors
from torchtpuemb.keys.map import KeyMap, SavedMap
from torchtpuemb.nn.holder import QUANTIZATION, ROUNDING, Holder, read_quantization
from torchtpuemb.nn.stored import StoredKeyedTable, StoredTable
from torchtpuemb.storage.rounding import HALF_DTYPES, check_range
from torchtpuemb.storage.view import storage_dtype_of
from torchtpuemb.table import Quantization
from torchtpuemb.transfer import catalog


class SavedModule:
    """What a module will take from a saved state. Making one changes nothing, and reads no values.

    Args:
        prefix: What the report puts before the names of its entries.
        trained: The simulated quantization of parameters by name, where only their optimizer has it.
    """

    def __init__(
        self,
        reader: Reader,
        encoded: Any,
        module: nn.Module,
        fit: Fit,
        prefix: str = "",
        trained: Mapping[str, Quantization] | None = None,
    ) -> None:
        self._reader, self._module, self._fit, self._prefix = reader, module, fit, prefix
        self._trained, self._saved = trained or {}, tree.entries(encoded)
        current, unwrapped = contents.module_state(module), catalog.unwrapped_names(module)
        # By the start of their entries' names.
        self._holders = {
            unwrapped(f"{path}.weight".lstrip(".")).removesuffix("weight"): holder
            for path, holder in module.named_modules(remove_duplicate=False)
            if isinstance(holder, Holder)
        }
        optional = {start + name for start in self._holders for name in (QUANTIZATION, ROUNDING)}
        new, gone = (
            sorted(current.keys() - self._saved - optional),
            sorted(self._saved.keys() - current - optional),
        )
        if new or gone:
            fit.allow(f"it lacks the model's entries {new}, and the model lacks its {gone}")
        fit.report.new.extend(prefix + key for key in new)
        fit.report.gone.extend(prefix + key for key in gone)

        self.taken = {
            key: value for key, value in current.items() if key in self._saved and key not in optional
        }
        self.fillings: dict[str, Filling] = {}  # of the tables among them
        self._maps: list[tuple[StoredKeyedTable, KeyMap]] = []
        self._notes: dict[Holder, tuple[Quantization | None, Tensor | None]] = {}
        self._match_tensors()
        self._match_keys()
        self.left = {key: value for key, value in current.items() if key not in self.taken}
        fit.report.loaded.extend(prefix + key for key in self.taken)
        for key, (table, stored, _) in self.fillings.items():
            if stored.shape[0] != len(table):
                fit.report.resized[prefix + key] = stored.shape[0], len(table)

    def _skip(self, key: str, difference: str) -> None:
        self._fit.skip(self._prefix + key, difference)
        del self.taken[key]
        self.fillings.pop(key, None)

    def _match_tensors(self) -> None:
        tied: dict[int, tuple[str, str]] = {}
        for key, value in list(self.taken.items()):
            # What `get_extra_state` returns is the module's own affair, and may change in shape.
            if (
                not (name := tree.tensor_name(self._saved[key]))
                or key.rpartition(".")[2] == _torch.EXTRA_STATE
            ):
                continue
            catalog.check_has_values(key, value)
            stored = self._reader.tensors[name]
            if difference := self._difference(key, stored, value):
                self._skip(key, difference)
            elif (first := tied.setdefault(id(value), (key, name)))[1] != name:
                self._skip(key, f"{key} is tied to {first[0]}, but they were saved apart")
            elif contents.is_table(value):
                self.fillings[key] = Filling(value, stored)

    def _difference(self, key: str, stored: Stored, tensor: Tensor) -> str | None:
        """What keeps `tensor` from taking the saved one."""
        is_table = contents.is_table(tensor)
        if not nn.parameter.is_lazy(tensor) and stored.shape != tensor.shape:
            difference = f"{key} was saved with shape {list(stored.shape)}, but has {list(tensor.shape)}"
            if not is_table or stored.shape[1:] != tensor.shape[1:]:
                return difference
            self._fit.allow(difference)
        if is_table and stored.dtype not in (tensor.dtype, *HALF_DTYPES):
            return f"{key} was saved as {stored.dtype}, but is {tensor.dtype}, and is not converted"
        return None

    def _match_keys(self) -> None:
        """A keyed table takes both its rows and its keys, or neither."""
        for start, holder in self._holders.items():
            weight, keys = f"{start}weight", start + _torch.EXTRA_STATE
            is_keyed = isinstance(holder, StoredKeyedTable)
            if isinstance(holder, StoredTable) and weight in self.taken and is_keyed != (keys in self._saved):
                self._skip(
                    weight, f"{weight} is {'keyed, but was not' if is_keyed else 'not keyed, but was'}"
                )
            if is_keyed and keys in self.taken and weight not in self.taken:
                self._skip(keys, f"{keys} holds the keys of rows that are not loaded")

    def read_to_check(self) -> None:
        """Read the key maps, and make the last checks, which need the files' values."""
        for start, holder in self._holders.items():
            if isinstance(holder, StoredKeyedTable) and (
                filling := self.fillings.get(key := f"{start}weight")
            ):
                config = dataclasses.replace(holder.config, capacity=filling.stored.shape[0])
                array = tree.decode(self._saved[start + _torch.EXTRA_STATE], self._reader.read).numpy()
                saved = SavedMap(config, array)
                self._maps.append((holder, KeyMap.from_saved(holder.config, saved)))
                if dropped := len(saved.keys) - self._maps[-1][1].totals.size:
                    self._fit.report.dropped_keys[self._prefix + key] = dropped
                    self.fillings[key] = filling._replace(sources=saved.rows_within(holder.config.capacity))
        for key, (table, stored, _) in self.fillings.items():
            if (dtype := storage_dtype_of(table)) is torch.float16 and stored.dtype is not dtype:
                for chunk in stored.chunks():
                    check_range(key, chunk, dtype)

    def restore(self, undo: contextlib.ExitStack) -> list[Filling]:
        """Load all but the tables and their keys, which change only once their rows have."""
        current, unwrapped = self._module.state_dict(keep_vars=True), catalog.unwrapped_names(self._module)
        keyed = [start for start, holder in self._holders.items() if isinstance(holder, StoredKeyedTable)]
        now = self.taken.keys() - self.fillings - {start + _torch.EXTRA_STATE for start in keyed}
        state = {
            key: dtensors.spread_like(
                current[key], tree.decode(self._saved[unwrapped(key)], self._reader.read)
            )
            for key in current
            if unwrapped(key) in now
        }
        before = _torch.with_versions_of(current, {key: _snapshot(current[key]) for key in state})
        undo.callback(self._module.load_state_dict, before, strict=False)
        self._module.load_state_dict(_torch.with_versions_of(current, state), strict=False)

        for start, holder in self._holders.items():
            if any(key.startswith(start) for key in self.taken):
                levels, rounding = (
                    tree.decode(self._saved.get(start + name), self._reader.read)
                    for name in (QUANTIZATION, ROUNDING)
                )
                earlier = self._notes.get(holder, (None, None))[0]
                quantization = read_quantization(levels) or self._trained.get(f"{start}weight") or earlier
                self._notes[holder] = quantization, rounding
        return list({id(filling.target): filling for filling in self.fillings.values()}.values())

    def finish(self) -> None:
        for table, key_map in self._maps:
            table._table.replace_keys(key_map)
        for holder, notes in self._notes.items():
            holder._note_load(*notes)


def _snapshot(value: Any) -> Any:
    if dtensors.is_dtensor(value):
        return value.detach().clone()
    if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
        return value.detach().to("cpu", copy=True)
    return copy.deepcopy(value)
