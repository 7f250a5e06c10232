"""A rule: one pure function, the slots that it keeps and the settings that it takes."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchtpuemb.rules.settings import (
    SHARED_SETTINGS,
    Finite,
    Flag,
    NonNegative,
    OptionalFinite,
    Range,
    Setting,
)

Settings = Mapping[str, Any]

# Keywords that the optimizer fills in. Both count from 1: the updates of a parameter, or all steps.
COUNTERS = ("step", "global_step")


@dataclass(frozen=True)
class Slot:
    """State that a rule keeps beside the weights.

    Args:
        start: The value that it starts at, or None for a copy of the weights.
        per_row: Keep one number for each row, not one for each element.
    """

    start: float | None = 0.0
    per_row: bool = False


def start_setting(slot: str) -> str:
    """The name of the setting that holds a slot's starting value."""
    return "initial_accumulator_value" if slot == "accumulators" else f"initial_{slot}"


def plain(value: Any) -> Any:
    """A setting as a hashable Python value, whether it came from a file or a scheduler."""
    if isinstance(value, list | tuple):
        return tuple(map(plain, value))
    return value.item() if isinstance(value, Tensor) else value


class Rule:
    """An update rule. Make one with the `rule` decorator."""

    def __init__(
        self,
        function: Callable[..., Any],
        slots: Mapping[str, Slot | float],
        conflict: Callable[[Settings], str | None] | None,
        counts_hits: bool,
    ) -> None:
        self.function, self.name, self.counts_hits = function, function.__name__, counts_hits
        self.__module__, self.__doc__ = function.__module__, function.__doc__
        self.slots = {name: slot if isinstance(slot, Slot) else Slot(slot) for name, slot in slots.items()}
        self._conflict = conflict

        parameters = inspect.signature(function, eval_str=True).parameters.values()
        tensors = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
        if tensors[2:] != list(slots) or len(tensors) < 2:
            wanted = ", ".join(["weight", "gradient", *slots])
            raise TypeError(f"rule {self.name!r} must take ({wanted}, *, settings...), not {tensors}")
        keywords = {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}
        self.keywords = tuple(keywords)
        self.counter = next((name for name in COUNTERS if name in keywords), None)
        self.settings = {"lr": Setting(NonNegative, 1.0)}
        self.settings |= {name: _setting(p) for name, p in keywords.items() if name not in COUNTERS}
        for name, slot in self.slots.items():
            annotation = (
                OptionalFinite if slot.start is None else NonNegative if name == "accumulators" else Finite
            )
            self.settings.setdefault(start_setting(name), Setting(annotation, slot.start))
        self.settings |= SHARED_SETTINGS

    def __repr__(self) -> str:
        return f"<rule {self.name}>"

    def __reduce__(self) -> str:
        return self.function.__qualname__  # pickled by name, like the function that it replaces

    def complete(self, given: Settings) -> dict[str, Any]:
        """Every setting, checked: those given, and the defaults of the rest."""
        if unknown := given.keys() - self.settings.keys():
            raise TypeError(f"{self.name} has no setting {min(unknown)!r}; it has {', '.join(self.settings)}")
        settings = {name: plain(given.get(name, setting.default)) for name, setting in self.settings.items()}
        for name, value in settings.items():
            if value is inspect.Parameter.empty:
                raise TypeError(f"{self.name} needs a value for {name}")
            if not self.settings[name].range.holds(value):
                raise ValueError(
                    f"{self.name}: {name} must be {self.settings[name].range.wanted}, not {value!r}"
                )
        if conflict := _shared_conflict(settings) or (self._conflict and self._conflict(settings)):
            raise ValueError(f"{self.name}: {conflict}")
        return settings


def is_lazy(settings: Settings) -> bool:
    """Whether rows that were not looked up are left alone."""
    return not (settings.get("use_non_lazy_adam") or settings.get("use_non_lazy_lion"))


def sums_repeats(settings: Settings) -> bool:
    return settings["gradient_accumulation_status"] == "ENABLED"


def _shared_conflict(settings: Settings) -> str | None:
    if not sums_repeats(settings) and (settings["gradient_clipping_limits"] or not is_lazy(settings)):
        return "gradient_clipping_limits and non-lazy updates need gradient_accumulation_status='ENABLED'"
    return None


def _setting(parameter: inspect.Parameter) -> Setting:
    if isinstance(getattr(parameter.annotation, "__metadata__", [None])[0], Range):
        return Setting(parameter.annotation, parameter.default)
    if parameter.annotation is bool or isinstance(parameter.default, bool):
        return Setting(Flag, parameter.default)
    return Setting(NonNegative if parameter.name == "lr" else Finite, parameter.default)


def rule(
    slots: Mapping[str, Slot | float] | None = None,
    *,
    conflict: Callable[[Settings], str | None] | None = None,
    counts_hits: bool = False,
) -> Callable[[Callable[..., Any]], Rule]:
    """Make an update rule of a function `(weight, gradient, *slots, *, settings) -> (weight, *slots)`.

    The function is written with elementwise torch operations. It is traced once, and then runs fused on
    the CPU and as tensor operations elsewhere. A keyword `step` receives the number of the update, from 1.

    Args:
        slots: Each slot's name, and its starting value or a `Slot`.
        conflict: Says what is wrong with a combination of settings, or returns None.
        counts_hits: Update each row that was looked up in training, and ignore gradients.
    """
    if callable(slots):
        raise TypeError("write @rule(), or @rule({'slot': starting value})")
    return lambda function: Rule(function, slots or {}, conflict, counts_hits)
