"""The optimizer that runs a rule."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from google.protobuf import text_format
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchtpuemb import _torch, _xla
from torchtpuemb.engines.gradient import RowGradient
from torchtpuemb.optim.slots import copy_into, fitting_slots, make_slots, slot_dtype, slot_shape
from torchtpuemb.optim.updates import Batch, describe
from torchtpuemb.proto import OptimizationParameters, StateVariableSpecification
from torchtpuemb.rules import protos
from torchtpuemb.rules.rule import Rule, plain, start_setting
from torchtpuemb.rules.update import Update, make_update
from torchtpuemb.traits import Traits, attach, keys_of, traits_of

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
_CHEAP_TO_COPY = 1 << 20  # bytes whose copy costs a device less than another launch costs the host
_MAY_CHANGE_IN_PLACE = {list, tuple, Tensor}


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
            on_xla = [p for group in self.param_groups for p in group["params"] if p.is_xla]
            # XLA may copy a table that one program both looks up and updates.
            splits_program = on_xla and sum(p.nbytes for p in on_xla if traits_of(p)) > _CHEAP_TO_COPY
        if not on_xla:
            return _torch.call_without_grad(self._update)
        if splits_program:
            _xla.sync()
        with torch.inference_mode(False), torch.no_grad():  # XLA cannot slice the lookup's indices inside it
            self._update()
        _xla.sync()

    def _update(self) -> None:
        raise NotImplementedError

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            return super().zero_grad(set_to_none)
        with _torch.without_subclasses():  # torch's own loop takes several times as long
            for group in self.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None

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
        raise ValueError(f"{describe(parameter)} is not in this optimizer")


class RuleOptimizer(RowOptimizer):
    """Trains tables and dense parameters by `rule`, which `te.optim.rule` makes of a function.

    Args:
        settings: Those of the rule, and those that all rules share. They are kept in `param_groups`.
    """

    rule: Rule

    def __init__(self, params: ParamsT, rule: Rule, **settings: Any) -> None:
        if not isinstance(rule, Rule):
            raise TypeError(f"the rule must be made with @te.optim.rule(), not {rule!r}")
        self.rule = rule
        self._updates: dict[int, tuple[Any, Update]] = {}
        # "proto" is the text of the message that the settings came from, for its tags and hints.
        super().__init__(params, {**rule.complete(settings), "algorithm": rule.name, "proto": ""})

    def __getstate__(self) -> dict[str, Any]:
        # A copied parameter loses its attributes, and its module may be copied only after this optimizer.
        tables = [
            (p, traits) for group in self.param_groups for p in group["params"] if (traits := traits_of(p))
        ]
        return {**super().__getstate__(), "rule": self.rule, "tables": tables}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for parameter, traits in state.pop("tables", ()):
            attach(parameter, traits)
        super().__setstate__({**state, "_updates": {}})
        for group in self.param_groups:
            self._inform_tables(group)
        # The slots of stacked tables are pickled as plain CPU tensors.
        misplaced = [
            (parameter, self.state.pop(parameter))
            for parameter, own in list(self.state.items())
            if any(isinstance(slot, Tensor) and slot.device != parameter.device for slot in own.values())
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
        traits = traits_of(parameter)
        if traits is None or traits.declared is None:
            return
        declared_rule, declared = protos.rule_of(traits.declared), protos.settings_of(traits.declared)
        for slot in declared_rule.slots:  # a proto says nothing of these
            if start_setting(slot) not in declared_rule.keywords:
                del declared[start_setting(slot)]
        found = protos.differences(group, declared) if declared_rule is self.rule else self.rule.name
        if found:
            raise ValueError(
                f"{describe(parameter)} was declared with a {declared_rule.name} proto, but this optimizer "
                f"has {found}; build it with te.optim.for_model"
            )

    def _inform_tables(self, group: Group) -> None:
        for parameter in group["params"]:
            if traits := traits_of(parameter):
                traits.follow(self.rule, group)
                if traits.keys:
                    traits.keys.optimizers.setdefault(self)

    def forget_slots(self, parameter: Tensor) -> None:
        """They start afresh at the next step."""
        for name in self.rule.slots:
            self.state.get(parameter, {}).pop(name, None)

    def slot_starts(self, parameter: Tensor) -> list[tuple[Tensor, bool, float | None]]:
        """What a keyed table has to reset when it gives a row to a new key."""
        state = self.state.get(parameter)
        return fitting_slots(parameter, state, self.rule, self.owner_of(parameter)[1]) if state else []

    def slots(self, parameter: Tensor) -> dict[str, Tensor]:
        """The slots of `parameter` by name, made now if no step has needed them yet. They are not copies."""
        return dict(zip(self.rule.slots, self._slots(parameter, self.owner_of(parameter)[1]), strict=True))

    def _slots(self, parameter: Tensor, group: Group) -> list[Tensor]:
        try:
            return [*map(self.state[parameter].__getitem__, self.rule.slots)] if self.rule.slots else []
        except KeyError:
            stack = getattr(parameter, "stack", parameter)
        lacking = [
            member
            for member in group["params"]
            if getattr(member, "stack", member) is stack
            and (member.requires_grad or member is parameter)
            and not self.state[member].keys() >= self.rule.slots.keys()
        ]
        for member, slots in zip(lacking, make_slots(lacking, self.rule, group), strict=True):
            self.state[member].update(slots)
        return self._slots(parameter, group)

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
        batches: dict[tuple[int, int], Batch] = {}
        counts: dict[Tensor, int] = {}
        keyed = []
        with _torch.without_subclasses():  # reading a proxy's attributes would cost more than its update
            for number, group in enumerate(self.param_groups):
                for parameter in group["params"]:
                    gradient, traits, count = parameter.grad, traits_of(parameter), 0
                    if traits and (traits.is_stale or self.rule.counts_hits):
                        gradient = _take_hits(traits)
                    if traits and traits.keys:
                        keyed.append(traits.keys)
                    if self.rule.counter and (gradient is not None or self.rule.counter == "global_step"):
                        count = counts[parameter] = int(self.state[parameter].get("step", 0)) + 1
                    if gradient is not None:
                        if (number, count) not in batches:
                            batches[number, count] = Batch(self.rule, group, self._update_for(number, count))
                        batches[number, count].add(gradient, [parameter, *self._slots(parameter, group)])
        for batch in batches.values():
            batch.run()
        for parameter, count in counts.items():
            self.state[parameter]["step"] = count
        for keys in keyed:
            keys.holds.note_step()

    def _update_for(self, number: int, count: int) -> Update:
        group = self.param_groups[number]
        key = (count, *map(group.get, self.rule.settings))
        if not _MAY_CHANGE_IN_PLACE.isdisjoint(map(type, key)):
            key = plain(key)
        if number not in self._updates or self._updates[number][0] != key:
            with _torch.with_subclasses():  # tracing a rule depends on them
                self._updates[number] = key, make_update(self.rule, self._settings(group), count)
            self._inform_tables(group)
        return self._updates[number][1]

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
                        f"{describe(parameter)} needs the slots {wanted}, but the state has {found}"
                    )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Slots are copied into place, so they stay stacked and sharded as their tables are."""
        self.check_state_dict(state_dict)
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
            if keyed := keys_of(parameter):
                keyed.optimizers[self] = keyed.moment()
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


def _take_hits(traits: Traits) -> Tensor | None:
    traits.check_current()
    hits, traits.hits = traits.hits, None
    return None if hits is None else RowGradient(hits)
