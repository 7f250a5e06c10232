"""Loading a checkpoint: check that all of it fits, verify the files, and only then change anything."""

import contextlib
import copy
import itertools
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchtpuemb import _torch
from torchtpuemb._paths import local_path
from torchtpuemb.checkpoint import contents, tree
from torchtpuemb.checkpoint.contents import Stateful
from torchtpuemb.checkpoint.reader import Reader, Stored
from torchtpuemb.distributed.team import Team
from torchtpuemb.keys.map import KeyMap
from torchtpuemb.nn.holder import QUANTIZATION, ROUNDING, Holder, read_quantization
from torchtpuemb.nn.stored import StoredKeyedTable
from torchtpuemb.optim.optimizer import RowOptimizer
from torchtpuemb.storage.rounding import HALF_DTYPES, check_range
from torchtpuemb.storage.view import exchange_of, storage_dtype_of
from torchtpuemb.table import Quantization
from torchtpuemb.transfer import catalog
from torchtpuemb.transfer.progress import progress_bar

Fills = list[tuple[Tensor, Stored]]  # tables and slots, which are streamed into place


def load(
    directory: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Mapping[str, Stateful] | None = None,
) -> None:
    """Restore what `save` wrote, in place, however it was sharded then and is now. It runs no pickle.

    A checkpoint that is damaged or does not fit raises before any table changes. While a save runs, it gives
    the old checkpoint or the new one. If tables are sharded over processes, every rank must call it.

    Args:
        optimizer: None leaves the saved optimizer unread.
        extra: Any of the objects that were saved, by name. Each rank gets its own back. One that differed
            between the ranks is refused on another number of them.
    """
    reader = contents.team_of(model, extra or {}).read_alike(
        directory, lambda: Reader(local_path(directory)), lambda reader: reader.manifest["files"]
    )
    restore(reader, model, optimizer, extra or {})


def restore(
    reader: Reader, model: nn.Module, optimizer: Optimizer | None, extra: Mapping[str, Stateful]
) -> None:
    """`load` from a checkpoint that is open already, and close it."""
    team = contents.team_of(model, extra)
    with contextlib.closing(reader):
        with team.together():
            contents.check_arguments(optimizer, extra)
            try:
                parts = _parts(reader, model, optimizer, extra, team)
            except ValueError as error:
                raise ValueError(f"the checkpoint in {reader.directory} does not fit: {error}") from None
            reader.verify(team.rank, team.size)
        with contextlib.ExitStack() as undo:
            with team.together():
                fills = [fill for part in parts for fill in part.restore(undo)]
            undo.pop_all()
        size = sum(
            table.nbytes * len(exchange_of(table).local_shards) // exchange_of(table).shards
            for table, _ in fills
        )
        with team.together(), progress_bar("Loading", size, team.rank) as bar:
            for table, stored in fills:
                reader.fill(table, stored, bar.update)
        for part in parts:
            if isinstance(part, _Module):
                part.finish()


def _parts(
    reader: Reader, model: nn.Module, optimizer: Optimizer | None, extra: Mapping[str, Stateful], team: Team
) -> list[Any]:
    """The things to restore, in order: first the user's objects, which cannot be checked beforehand."""
    objects, modules = [], []
    for name, value in extra.items():
        own_reader, saved = reader.extra(name, team.rank, team.size)
        if isinstance(value, nn.Module):
            modules.append(_Module(own_reader, saved["state"], value))
        else:
            objects.append(_Extra(own_reader, saved, name, value))
    modules.append(_Module(reader, reader.manifest["model"], model, _quantization_in_optimizer(reader)))
    return [*objects, *modules, *([] if optimizer is None else [_Optimizer(reader, model, optimizer)])]


def _quantization_in_optimizer(reader: Reader) -> dict[str, Quantization]:
    """The simulated quantization of parameters by name. The first release saved it only here."""
    if (saved := reader.manifest["optimizer"]) is None:
        return {}
    groups = tree.decode(tree.entries(saved["state"])["param_groups"], reader.read)
    return {one["name"]: groups[one["group"]].get(QUANTIZATION) for one in saved["parameters"]}


def _check_fit(name: str, stored: Stored, tensor: Tensor) -> None:
    catalog.check_has_values(name, tensor)
    if not nn.parameter.is_lazy(tensor) and stored.shape != tensor.shape:
        raise ValueError(f"{name} was saved with shape {list(stored.shape)}, but has {list(tensor.shape)}")
    if contents.is_table(tensor) and stored.dtype not in (tensor.dtype, *HALF_DTYPES):
        raise ValueError(
            f"{name} was saved as {stored.dtype}, but is {tensor.dtype}; convert it after loading"
        )


class _Extra:
    """An object of the user's, and its saved state."""

    def __init__(self, reader: Reader, saved: dict[str, Any], name: str, value: Stateful) -> None:
        self._reader, self._value, self._saved = reader, value, saved
        # A scheduler or a torch optimizer takes any other's state without complaint.
        if isinstance(value, LRScheduler | Optimizer) and self._saved["class"] != type(value).__name__:
            raise ValueError(f"extra {name!r} was a {self._saved['class']}, not a {type(value).__name__}")

    def restore(self, undo: contextlib.ExitStack) -> Fills:
        undo.callback(self._value.load_state_dict, copy.deepcopy(self._value.state_dict()))
        self._value.load_state_dict(tree.decode(self._saved["state"], self._reader.read))
        return []


class _Module:
    """A module, and a saved state that fits it."""

    def __init__(
        self,
        reader: Reader,
        encoded: Any,
        module: nn.Module,
        trained: Mapping[str, Quantization] | None = None,
    ) -> None:
        self._reader, self._module, self._saved = reader, module, tree.entries(encoded)
        current, unwrapped = contents.module_state(module), catalog.unwrapped_names(module)
        self._notes: dict[Holder, tuple[Quantization | None, Tensor | None]] = {}
        for path, holder in module.named_modules(remove_duplicate=False):
            if isinstance(holder, Holder):
                weight, *keys = (
                    unwrapped(f"{path}.{n}".lstrip(".")) for n in ("weight", QUANTIZATION, ROUNDING)
                )
                for key in keys:  # these entries are optional on both sides
                    current.pop(key, None)
                levels, rounding = (tree.decode(self._saved.pop(key, None), reader.read) for key in keys)
                earlier = self._notes.get(holder, (None, None))[0]
                self._notes[holder] = (
                    read_quantization(levels) or (trained or {}).get(weight) or earlier,
                    rounding,
                )
        if current.keys() != self._saved.keys():
            lacking, unknown = sorted(current.keys() - self._saved), sorted(self._saved.keys() - current)
            raise ValueError(f"it lacks the model's entries {lacking}, and the model lacks its {unknown}")
        self._tables: dict[str, tuple[Tensor, Stored]] = {}
        self._maps: list[tuple[StoredKeyedTable, KeyMap]] = []
        tied: dict[int, tuple[str, str]] = {}
        for key, value in current.items():
            # What `get_extra_state` returns is the module's own affair, and may change in shape.
            if (name := tree.tensor_name(self._saved[key])) and key.rpartition(".")[2] != _torch.EXTRA_STATE:
                _check_fit(key, reader.tensors[name], value)
                first_key, first_name = tied.setdefault(id(value), (key, name))
                if first_name != name:
                    raise ValueError(f"{key} is tied to {first_key}, but they were saved apart")
                if contents.is_table(value):
                    self._tables[key] = value, reader.tensors[name]
        for key, (table, stored) in self._tables.items():
            if (dtype := storage_dtype_of(table)) is torch.float16 and stored.dtype is not dtype:
                for chunk in reader.chunks(stored):
                    check_range(key, chunk, dtype)

    def restore(self, undo: contextlib.ExitStack) -> Fills:
        current, unwrapped = self._module.state_dict(keep_vars=True), catalog.unwrapped_names(self._module)
        state = {
            key: tree.decode(self._saved[unwrapped(key)], self._reader.read)
            for key in current
            if unwrapped(key) in self._saved and unwrapped(key) not in self._tables
        }
        for path, table in self._module.named_modules(remove_duplicate=False):
            if isinstance(table, StoredKeyedTable):  # its keys change only once its rows have
                self._maps.append(
                    (table, table.parse_map(state.pop(f"{path}.{_torch.EXTRA_STATE}".lstrip("."))))
                )
        before = _torch.with_versions_of(current, {key: _snapshot(current[key]) for key in state})
        undo.callback(self._module.load_state_dict, before, strict=False)
        self._module.load_state_dict(_torch.with_versions_of(current, state), strict=False)
        return list({id(table): (table, stored) for table, stored in self._tables.values()}.values())

    def finish(self) -> None:
        for table, key_map in self._maps:
            table._table.replace_keys(key_map)
        for holder, notes in self._notes.items():
            holder._note_load(*notes)


def _snapshot(value: Any) -> Any:
    if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
        return value.detach().to("cpu", copy=True)
    return copy.deepcopy(value)


class _Optimizer:
    """The optimizer, and a saved state that fits it."""

    def __init__(self, reader: Reader, model: nn.Module, optimizer: Optimizer) -> None:
        self._reader, self._optimizer = reader, optimizer
        if (saved := reader.manifest["optimizer"]) is None:
            raise ValueError("it was saved without an optimizer; load it without one")
        for then, now in itertools.zip_longest(saved["parameters"], contents.trained(model, optimizer)):
            if then != now:
                raise ValueError(f"its optimizer has {_show(then)} where this one has {_show(now)}")
        self._saved = tree.entries(saved["state"])
        if isinstance(optimizer, RowOptimizer):
            outline = tree.decode(saved["state"], self._outline)
            # The settings were checked when they were set, and those that are tensors are not read yet.
            outline["param_groups"] = [
                {**now, "params": then["params"]}
                for now, then in zip(optimizer.param_groups, outline["param_groups"], strict=False)
            ]
            optimizer.check_state_dict(outline)

    def _outline(self, name: str) -> Tensor:
        """Enough of a tensor to check its shape."""
        stored = self._reader.tensors[name]
        return torch.ones((), dtype=stored.dtype, device="cpu").expand(stored.shape)

    def restore(self, undo: contextlib.ExitStack) -> Fills:
        reader, optimizer = self._reader, self._optimizer
        whole = {key: tree.decode(value, reader.read) for key, value in self._saved.items() if key != "state"}
        keys = [key for group in whole["param_groups"] for key in group["params"]]
        parameters = dict(
            zip(keys, (p for group in optimizer.param_groups for p in group["params"]), strict=True)
        )
        whole["state"], streamed = {}, []
        for key, encoded in tree.entries(self._saved["state"]).items():
            owner = catalog.rule_owner(optimizer, parameters[key]) if key in parameters else None
            if owner is None:
                whole["state"][key] = tree.decode(encoded, reader.read)
                continue
            state = whole["state"][key] = tree.decode(encoded, reader.tensors.__getitem__)
            if slots := {name: value for name, value in state.items() if isinstance(value, Stored)}:
                state |= owner.slots(parameters[key])  # given its own slots, it keeps them
                streamed.append((owner, parameters[key], slots))
        optimizer.load_state_dict(whole)
        return [
            (slot, slots[name])
            for owner, table, slots in streamed
            for name, slot in owner.slots(table).items()
        ]


def _show(parameter: dict[str, Any] | None) -> str:
    if parameter is None:
        return "no more parameters"
    name = parameter["name"] or "a parameter"
    return f"{name} {parameter['shape']} under {parameter['algorithm']} in group {parameter['group']}"
