"""An optimizer, matched with its saved state parameter by parameter."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchtpuemb.checkpoint import contents, tree
from torchtpuemb.checkpoint.fit import Filling, Fit
from torchtpuemb.checkpoint.reader import Reader, Stored
from torchtpuemb.checkpoint.saved_module import SavedModule
from torchtpuemb.distributed import dtensors
from torchtpuemb.optim.optimizer import RowOptimizer
from torchtpuemb.transfer import catalog

Described = dict[str, Any]  # a parameter, as `contents.trained` gives it


class SavedOptimizer:
    """What an optimizer will take from a saved state. Making one changes nothing, and reads no values.

    Args:
        saved: What the manifest says of it.
        modules: What the `model` and the extras will take. A parameter's state comes only with its values.
    """

    def __init__(
        self,
        reader: Reader,
        saved: dict[str, Any],
        optimizer: Optimizer,
        model: nn.Module,
        modules: Sequence[SavedModule],
        fit: Fit,
    ) -> None:
        self._reader, self._saved_modules, self.optimizer = reader, modules, optimizer
        described = contents.trained(model, optimizer)
        for then, now in itertools.zip_longest(saved["parameters"], described):
            if then != now:
                fit.allow(f"its optimizer has {_show(then)} where this one has {_show(now)}")
        self._saved, self._then = tree.entries(saved["state"]), saved["parameters"]
        self._members = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._left = {id(value) for module in modules for value in module.left.values()}
        self._left -= {id(value) for module in modules for value in module.taken.values()}
        # For each parameter, the position of the saved one whose state it takes.
        self._sources = [self._find(position, now, fit) for position, now in enumerate(described)]
        # Whether each param group is the saved one of its number, as a scheduler's state assumes.
        self.keeps_groups = {now["group"] for now in described} == {
            then["group"] for then in self._then
        } and all(
            source is None or self._then[source]["group"] == now["group"]
            for source, now in zip(self._sources, described, strict=True)
        )
        if isinstance(optimizer, RowOptimizer):
            outline = self._state_dict(self._outline, self._outline_slots)
            # The settings were checked when they were set, and those that are tensors are not read yet.
            outline["param_groups"] = [
                {**now, "params": then["params"]}
                for now, then in zip(optimizer.param_groups, outline["param_groups"], strict=True)
            ]
            optimizer.check_state_dict(outline)

    def _find(self, position: int, now: Described, fit: Fit) -> int | None:
        parameter = self._members[position]
        if id(parameter) in self._left:
            return None
        if self._then[position : position + 1] == [now]:
            return position
        named = (
            number for number, then in enumerate(self._then) if now["name"] and then["name"] == now["name"]
        )
        if (found := next(named, None)) is None:
            difference = "the saved optimizer did not train it"
        elif (then := self._then[found])["algorithm"] != now["algorithm"]:
            difference = f"it is of {_algorithm(then)}, not of {_algorithm(now)}"
        elif then["shape"] != now["shape"] and not catalog.rule_owner(self.optimizer, parameter):
            difference = f"{now['algorithm']} is not of te.optim, so its state cannot be resized"
        else:
            return found
        fit.skip(f"the optimizer's state of {now['name'] or f'parameter {position}'}", difference)
        return None

    def _state_dict(
        self,
        read: Callable[..., Tensor],
        place_slots: Callable[[Tensor, dict[str, Stored]], dict[str, Tensor]],
    ) -> dict[str, Any]:
        """The state to load, which knows the parameters by their positions now.

        Args:
            read: Gives the tensor of a name, and is told the `parameter` whose state it is in.
            place_slots: Gives the tensors that stand for the saved slots of a table.
        """
        whole = {key: tree.decode(value, read) for key, value in self._saved.items() if key != "state"}
        keys = [key for group in whole["param_groups"] for key in group["params"]]
        states = tree.entries(self._saved["state"])
        whole["state"] = {key: tree.decode(states[key], read) for key in states.keys() - keys}
        whole["param_groups"] = self._groups(whole["param_groups"])
        for position, (parameter, source) in enumerate(zip(self._members, self._sources, strict=True)):
            has_slots = catalog.rule_owner(self.optimizer, parameter) is not None
            if source is None:
                # Slots that are of other rows than those loaded would spoil their updates.
                if parameter in self.optimizer.state and (id(parameter) in self._left or not has_slots):
                    whole["state"][position] = dict(self.optimizer.state[parameter])
            elif keys[source] in states:
                read_own = (
                    self._reader.tensors.get if has_slots else functools.partial(read, parameter=parameter)
                )
                state = tree.decode(states[keys[source]], read_own)
                if has_slots and (slots := {k: v for k, v in state.items() if isinstance(v, Stored)}):
                    state |= place_slots(parameter, slots)
                whole["state"][position] = state
        return whole

    def _groups(self, saved: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """A param group takes the settings of the saved one that all its states come from, if one does."""
        groups, first = [], 0
        for number, now in enumerate(self.optimizer.param_groups):
            positions = range(first, first := first + len(now["params"]))
            sources = [
                source for source in self._sources[positions.start : positions.stop] if source is not None
            ]
            origins = {self._then[source]["group"] for source in sources}
            then = saved[origins.pop()] if len(origins) == 1 else {}
            if not positions and number < len(saved) and not saved[number]["params"]:
                then = saved[number]
            settings = {key: value for key, value in then.items() if key != "param_names"}
            groups.append(now | settings | {"params": list(positions)})
        return groups

    def _read(self, name: str, parameter: Tensor | None = None) -> Tensor:
        return dtensors.spread_like(parameter, self._reader.read(name))

    def _outline(self, name: str, parameter: Tensor | None = None) -> Tensor:
        """Enough of a tensor to check its shape."""
        stored = self._reader.tensors[name]
        return torch.ones((), dtype=stored.dtype, device="cpu").expand(stored.shape)

    def _outline_slots(self, table: Tensor, slots: dict[str, Stored]) -> dict[str, Tensor]:
        return {name: self._outline(slot.name)[:1].expand(len(table), -1) for name, slot in slots.items()}

    def restore(self, undo: contextlib.ExitStack) -> list[Filling]:
        """Load all but the slots of tables."""
        streamed: list[tuple[Tensor, dict[str, Stored]]] = []

        def own_slots(table: Tensor, slots: dict[str, Stored]) -> dict[str, Tensor]:
            streamed.append((table, slots))
            return self._slots(table)  # given its own slots, it keeps them

        self.optimizer.load_state_dict(self._state_dict(self._read, own_slots))
        sources = {
            id(filling.target): filling.sources
            for module in self._saved_modules
            for filling in module.fillings.values()
        }
        return [
            Filling(slot, slots[name], sources.get(id(table)))
            for table, slots in streamed
            for name, slot in self._slots(table).items()
        ]

    def _slots(self, table: Tensor) -> dict[str, Tensor]:
        owner = catalog.rule_owner(self.optimizer, table)
        return owner.slots(table) if owner else {}


def _algorithm(parameter: Described) -> str:
    """Ours have their protos' names, in lower case, and others those of their classes."""
    return f"{'the rule' if parameter['algorithm'].islower() else 'the optimizer'} {parameter['algorithm']}"


def _show(parameter: Described | None) -> str:
    if parameter is None:
        return "no more parameters"
    name = parameter["name"] or "a parameter"
    return f"{name} {parameter['shape']} under {parameter['algorithm']} in group {parameter['group']}"
