"""The optimizer that runs a rule."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from google.protobuf import text_format
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchtpuemb import _torch
from torchtpuemb.backends import backend_of
from torchtpuemb.backends.backend import slot_dtype
from torchtpuemb.optim.links import RuleLink
from torchtpuemb.optim.slots import check_room_for_slots, copy_into, is_misplaced, make_slots, slot_shape
from torchtpuemb.optim.updates import Updates, name_of
from torchtpuemb.proto import OptimizationParameters, StateVariableSpecification
from torchtpuemb.rules import protos
from torchtpuemb.rules.rule import Rule, plain, start_setting
from torchtpuemb.rules.update import Series, Update
from torchtpuemb.storage.view import stack_id
from torchtpuemb.table import check_current, note_step, registry_version, table_of

Group = dict[str, Any]

# Keys of torch's optimizers. In a param group whose rule lacks them they would be ignored in silence.
_TORCH_KEYS = (
    "weight_decay",
    "eps",
    "betas",
    "momentum",
    "nesterov",
    "dampening",
    "amsgrad",
    "maximize",
    "lr_decay",
)
_MAY_CHANGE_IN_PLACE = {list, tuple, Tensor}


class _Member(NamedTuple):
    """One parameter of a rule optimizer."""

    group: int
    parameter: Tensor
    link: RuleLink | None  # if it is a table
    checked: list[Any]  # for `Updates.add`


class _Bound(NamedTuple):
    """A rule optimizer's parameters, as they were when it last looked."""

    version: list[Any]
    members: list[_Member]
    keyed: list[Tensor]  # those that are keyed tables


class RowOptimizer(torch.optim.Optimizer):
    """An optimizer that updates only the rows of a table that were looked up."""

    updates_rows = True

    @_torch.watched_only_if_needed
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. On XLA this ends with a `sync()` that does not wait."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @_torch.never_compiled
    def _step(self) -> None:
        with _torch.without_subclasses():
            devices = {parameter.device for group in self.param_groups for parameter in group["params"]}
        backends = [*map(backend_of, devices)]
        for backend in backends:
            backend.launch_before_update(self._table_bytes())
        if torch.is_inference_mode_enabled():  # slots that were made in it could not be trained outside it
            with torch.inference_mode(False):
                _torch.call_without_grad(self._update)
        else:
            _torch.call_without_grad(self._update)
        for backend in backends:
            backend.end_step()

    def _table_bytes(self) -> Iterator[int]:
        with _torch.without_subclasses():
            sizes = [one.nbytes for group in self.param_groups for one in group["params"] if table_of(one)]
        yield from sizes  # lazily, since most back ends do not ask

    def _update(self) -> None:
        raise NotImplementedError

    def relink(self) -> None:
        """Follow a change of the parameters in `param_groups`."""
        raise NotImplementedError

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            return super().zero_grad(set_to_none)
        with _torch.without_subclasses():  # torch's own loop takes several times as long
            for group in self.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        for group in self.param_groups:
            for parameter in group["params"]:
                _settle_keys(parameter)
        return super().state_dict()

    def check_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Raise if `load_state_dict` could not load all of it."""
        saved, own = (
            [len(group["params"]) for group in groups]
            for groups in (state_dict["param_groups"], self.param_groups)
        )
        if saved != own:
            raise ValueError(
                f"the saved param groups have {saved} parameters, but this optimizer's have {own}"
            )

    def owner_of(self, parameter: Tensor) -> tuple[torch.optim.Optimizer, Group]:
        """The optimizer that trains `parameter`, and its param group."""
        for group in self.param_groups:
            if any(member is parameter for member in group["params"]):
                return self, group
        raise ValueError(f"{name_of(parameter)} is not in this optimizer")


class RuleOptimizer(RowOptimizer):
    """An optimizer that trains tables and dense parameters by a rule, which `te.optim.rule` makes.

    Args:
        settings: Those of the rule, and those that all rules share. They are kept in `param_groups`.
    """

    rule: Rule
    _bound: _Bound | None = None

    def __init__(self, params: ParamsT, rule: Rule, **settings: Any) -> None:
        if not isinstance(rule, Rule):
            raise TypeError(f"the rule must be made with @te.optim.rule(), not {rule!r}")
        self.rule = rule
        self._series: dict[int, Series] = {}  # by param group
        self._links: dict[int, RuleLink] = {}  # by the id of the parameter
        # "proto" is the text of the message that the settings came from, for its tags and hints.
        super().__init__(params, {**rule.complete(settings), "algorithm": rule.name, "proto": ""})

    def __getstate__(self) -> dict[str, Any]:
        # A copied parameter is a table only once that is copied too, and its module may come later or never.
        tables = [link.table for link in self._links.values()]
        return {**super().__getstate__(), "rule": self.rule, "tables": tables}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _tables = state.pop("tables", ())  # which stay alive until they are linked
        super().__setstate__({**state, "_series": {}, "_links": vars(self).get("_links", {})})
        self.relink()
        # The slots of stacked tables are pickled as plain CPU tensors.
        misplaced = [
            (parameter, self.state.pop(parameter))
            for parameter, own in list(self.state.items())
            if any(isinstance(slot, Tensor) and is_misplaced(slot, parameter) for slot in own.values())
        ]
        for parameter, saved in misplaced:
            for name, slot in self.slots(parameter).items():
                copy_into(slot, saved.pop(name))
            self.state[parameter].update(saved)

    def add_param_group(self, param_group: Group) -> None:
        for key in _TORCH_KEYS:
            if key in param_group and key not in self.rule.settings:
                raise TypeError(
                    f"{self.rule.name} has no setting {key!r}; it has {', '.join(self.rule.settings)}"
                )
        super().add_param_group(param_group)
        try:
            param_group |= self.rule.complete(self._settings(param_group))
            for parameter in param_group["params"]:
                self._check_parameter(parameter, param_group)
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise
        self._inform_tables(param_group)

    def _settings(self, group: Group) -> dict[str, Any]:
        return {name: plain(group[name]) for name in self.rule.settings}

    def _check_parameter(self, parameter: Tensor, group: Group) -> None:
        if parameter.is_complex():
            raise TypeError(f"{self.rule.name} cannot train a complex parameter")
        table = table_of(parameter)
        if table is None or (message := table.config.optimizer) is None:
            return
        declared_rule, declared = protos.rule_of(message), protos.settings_of(message)
        for slot in declared_rule.slots:  # a proto says nothing of these
            if start_setting(slot) not in declared_rule.keywords:
                del declared[start_setting(slot)]
        found = protos.differences(group, declared) if declared_rule is self.rule else self.rule.name
        if found:
            raise ValueError(
                f"{name_of(parameter)} was declared with a {declared_rule.name} proto, but this optimizer "
                f"has {found}; build it with te.optim.for_model"
            )

    def relink(self) -> None:
        self._bound = None
        kept = {id(parameter) for group in self.param_groups for parameter in group["params"]}
        self._links = {key: link for key, link in self._links.items() if key in kept}
        for group in self.param_groups:
            self._inform_tables(group)

    def _inform_tables(self, group: Group) -> None:
        for parameter in group["params"]:
            if link := self._link(parameter, group):
                link.follow(self.rule, group)

    def _link(self, parameter: Tensor, group: Group) -> RuleLink | None:
        """The link to the table that `parameter` is. `te.convert` may have only just made it one."""
        if (link := self._links.get(id(parameter))) is None and (table := table_of(parameter)):
            link = self._links[id(parameter)] = RuleLink(table, self, self.rule, group)
        return link

    def slots(self, parameter: Tensor) -> dict[str, Tensor]:
        """The slots of `parameter` by name, made now if no step has needed them yet. They are not copies."""
        _settle_keys(parameter)
        return dict(zip(self.rule.slots, self._slots(parameter, self.owner_of(parameter)[1]), strict=True))

    def _slots(self, parameter: Tensor, group: Group) -> list[Tensor]:
        if self.rule.slots and not self.state[parameter].keys() >= self.rule.slots.keys():
            check_room_for_slots(
                [p for p in self._without_slots() if p.grad is not None or p is parameter], self.rule
            )
            lacking = [
                member
                for member in group["params"]
                if stack_id(member) == stack_id(parameter)
                and (member.requires_grad or member is parameter)
                and not self.state[member].keys() >= self.rule.slots.keys()
            ]
            for member, slots in make_slots(lacking, self.rule, group).items():
                self.state[member].update(slots)
        return [self.state[parameter][name] for name in self.rule.slots]

    def _without_slots(self) -> list[Tensor]:
        members = (parameter for group in self.param_groups for parameter in group["params"])
        return [one for one in members if not self.state.get(one, {}).keys() >= self.rule.slots.keys()]

    def set_step(self, count: int, params: Iterable[Tensor] | None = None) -> None:
        """Say that `params`, or all, have taken `count` steps. Rules that count nothing ignore it."""
        if not isinstance(count, int) or count < 0:
            raise ValueError(f"the step count must be a whole number of at least 0, not {count!r}")
        if self.rule.counter:
            for parameter in (
                [p for group in self.param_groups for p in group["params"]] if params is None else params
            ):
                self.state[parameter]["step"] = count

    def _update(self) -> None:
        rule, counts = self.rule, {}
        collected: dict[tuple[int, int], Updates] = {}  # by param group and step count
        with _torch.without_subclasses():  # reading a proxy's attributes would cost more than its update
            bound = self._bind()
            for parameter in bound.keyed:
                _settle_keys(parameter)
            for number, parameter, link, checked in bound.members:
                gradient, count = link.hits() if link and rule.counts_hits else parameter.grad, 0
                if gradient is None and rule.counter != "global_step":
                    continue
                state = self.state[parameter] if rule.slots or rule.counter else {}
                if rule.counter:
                    count = int(state.get("step", 0)) + 1
                    counts[id(state)] = state, count
                if gradient is not None:
                    states = [parameter] + [state[name] for name in rule.slots if name in state]
                    if len(states) <= len(rule.slots):
                        states[1:] = self._slots(parameter, self.param_groups[number])
                    if (updates := collected.get((number, count))) is None:
                        group, update = self.param_groups[number], self._update_for(number, count)
                        collected[number, count] = updates = Updates(rule, group, update)
                    updates.add(gradient, states, link.table if link else None, checked)
            for updates in collected.values():
                updates.run()
        for state, count in counts.values():
            state["step"] = count
        note_step(self._links.values())

    def _bind(self) -> _Bound:
        """What a step needs to know of the parameters, worked out again only if they or any table change."""
        version: list[Any] = [[id(parameter) for parameter in group["params"]] for group in self.param_groups]
        version.append(registry_version())
        if self._bound is None or self._bound.version != version:
            self.relink()
            members = []
            for number, group in enumerate(self.param_groups):
                for parameter in group["params"]:
                    check_current(parameter)
                    members.append(_Member(number, parameter, self._links.get(id(parameter)), []))
            keyed = [link.table.weight for link in self._links.values() if link.table.is_keyed]
            self._bound = _Bound(version, members, keyed)
        return self._bound

    def _update_for(self, number: int, count: int) -> Update:
        group = self.param_groups[number]
        values = (*map(group.get, self.rule.settings), count)
        if not _MAY_CHANGE_IN_PLACE.isdisjoint(map(type, values)):
            values = plain(values)
        if number not in self._series or not self._series[number].follow(values):
            with _torch.with_subclasses():  # tracing a rule depends on them
                self._series[number] = Series(self.rule, self._settings(group), count)
            self._inform_tables(group)
        return self._series[number].update

    def check_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().check_state_dict(state_dict)
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            if saved.get("algorithm") != self.rule.name:
                raise ValueError(
                    f"the state is of {saved.get('algorithm', 'a torch optimizer')}, not of {self.rule.name}"
                )
            self.rule.complete(self._settings(saved))
            for key, parameter in zip(saved["params"], group["params"], strict=True):
                found = {
                    name: tuple(slot.shape)
                    for name, slot in state_dict["state"].get(key, {}).items()
                    if name != "step"
                }
                wanted = {name: slot_shape(parameter, slot) for name, slot in self.rule.slots.items()}
                if found and found != wanted:
                    raise ValueError(
                        f"{name_of(parameter)} needs the slots {wanted}, but the state has {found}"
                    )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Slots are copied into place, so they stay stacked and sharded as their tables are."""
        self.check_state_dict(state_dict)
        for table in [link.table for link in self._links.values()]:
            _settle_keys(table.weight)
        existing, saved = self.state, state_dict["state"]
        counts = {key: {"step": state["step"]} for key, state in saved.items() if "step" in state}
        super().load_state_dict({**state_dict, "state": counts})
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        members = [(parameter, group) for group in self.param_groups for parameter in group["params"]]
        loading = [
            (saved[key], *member)
            for key, member in zip(keys, members, strict=True)
            if saved.get(key, {}).keys() - {"step"}
        ]
        for _, parameter, _ in loading:
            kept = {name: slot for name, slot in existing.get(parameter, {}).items() if name != "step"}
            if all(
                (slot.device, slot.dtype) == (parameter.device, slot_dtype(parameter))
                for slot in kept.values()
            ):
                self.state[parameter].update(kept)
        for source, parameter, group in loading:
            if (link := self._link(parameter, group)) and link.table.keys:
                link.table.keys.note_load(link)
            for name, slot in zip(self.rule.slots, self._slots(parameter, group), strict=True):
                if slot is not source[name]:
                    copy_into(slot, source[name])

    def to_proto(self, group: int | None = None) -> OptimizationParameters:
        """The settings as TensorFlow's message. It is an error, which names them, if it cannot hold some.

        Args:
            group: The number of a param group. It is needed only if their settings differ.
        """
        messages = [
            protos.to_proto(
                self.rule, self._settings(one), text_format.Parse(one["proto"], OptimizationParameters())
            )
            for one in (self.param_groups if group is None else [self.param_groups[group]])
        ]
        if any(message != messages[0] for message in messages):
            raise ValueError("the param groups have different settings; choose one with to_proto(group=)")
        return messages[0]

    def state_variables(self, group: int = 0) -> list[StateVariableSpecification]:
        """A table's parameters, slots and scratch space, as TensorFlow describes them."""
        return protos.state_variables(self.rule, self.param_groups[group])


def _settle_keys(parameter: Tensor) -> None:
    if (table := table_of(parameter)) and table.keys:
        table.keys.settle()
