"""One step of a rule, with clipping and decay around it, as the back ends run it."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtpuemb.rules.program import ROW_REDUCTIONS, Program
from torchtpuemb.rules.rule import Rule, Settings
from torchtpuemb.rules.tracing import Scope, Symbol, ancestry, to_program

_DECAY = "weight_decay_factor"  # the formula leaves it out while it is 0
_VARIES = "varies"  # marks a number that may change from step to step without another trace


class Formula(NamedTuple):
    """A rule with its clipping and decay.

    `program` maps (gradient, weight, *slots, *scalars) to (weight, *slots).
    """

    program: Program
    per_row: tuple[bool, ...]  # for the weight and each slot


class Update:
    """A formula, and the numbers that it takes in one step."""

    def __init__(self, formula: Formula, scalars: Tensor) -> None:
        self.formula = formula
        self.scalars = scalars  # float64, on the host
        self._sent: dict[Any, Tensor] = {}

    @functools.cached_property
    def is_elementwise(self) -> bool:
        program, per_row = self.formula
        return not any(per_row) and all(name not in ROW_REDUCTIONS for name, _ in program.instructions)

    def scalars_as(self, dtype: torch.dtype, send: Callable[[Tensor], Tensor]) -> Tensor:
        """`scalars` where `send` puts them. They make the trip once."""
        if (sent := self._sent.get((dtype, send))) is None:
            sent = self._sent[dtype, send] = send(self.scalars.to(dtype))
        return sent

    def run(self, gradient: Tensor, states: Sequence[Tensor], scalars: Sequence[Tensor]) -> list[Tensor]:
        """The new `states` (the weight, then the slots), given `scalars` on their device."""
        results = self.formula.program.run([gradient, *states, *scalars])
        return [
            new if new.shape == old.shape else new.expand_as(old)
            for new, old in zip(results, states, strict=True)
        ]


def make_update(rule: Rule, settings: Settings, count: int) -> Update:
    """The update of step `count`."""
    return Series(rule, settings, count).update


class Series:
    """The updates of a rule while only numbers change, as under a schedule or with a step count.

    Arithmetic among the settings alone is done here, once for each step and in float64.
    """

    def __init__(self, rule: Rule, settings: Settings, count: int) -> None:
        self._values, self._numbers = (*map(settings.get, rule.settings), count), list[float]()
        self._places: dict[int, int] = {}  # among the numbers, of each of the values that is one
        patterns = []
        names = [*rule.settings, rule.counter] if rule.counter else rule.settings
        for position, (name, value) in enumerate(zip(names, self._values, strict=False)):
            is_fixed = name in rule.settings and rule.settings[name].range.fixed
            patterns.append((name, value if is_fixed else self._pattern(value)))
            if patterns[-1][1] is _VARIES and name != _DECAY:
                self._places[position] = len(self._numbers) - 1
        self._formula, self._prologue, constants = _trace(rule, tuple(patterns), settings[_DECAY] != 0)
        self._numbers += constants
        self.update = self._computed()

    def _pattern(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._pattern, value))
        if value is not None:
            self._numbers.append(value)
        return value if value is None else _VARIES

    def _computed(self) -> Update:
        return Update(self._formula, torch.from_numpy(self._prologue(self._numbers)))

    def follow(self, values: tuple[Any, ...]) -> bool:
        """Move on to other values of the rule's settings and the step count. Return whether it could."""
        if values != self._values:
            changed = list(itertools.compress(itertools.count(), map(operator.ne, values, self._values)))
            for position in changed:
                if position not in self._places or not isinstance(values[position], float | int):
                    return False
            for position in changed:
                self._numbers[self._places[position]] = values[position]
            self._values, self.update = values, self._computed()
        return True


def _step(
    rule: Rule, settings: Settings, decays: bool, gradient: Symbol, states: list[Symbol]
) -> list[Symbol]:
    weight, *slots = states
    lr = settings["lr"]
    gradient = gradient.clamp(*settings["gradient_clipping_limits"] or ())
    if decays:
        rate = lr if settings["multiply_weight_decay_factor_by_learning_rate"] else 1
        weight = weight - settings["weight_decay_factor"] * rate * weight

    result = rule.function(weight, gradient, *slots, **{name: settings[name] for name in rule.keywords})
    results = [
        Symbol.of(value).float() for value in (result if isinstance(result, tuple | list) else [result])
    ]
    if len(results) != len(states):
        raise TypeError(f"rule {rule.name!r} must return ({', '.join(['weight', *rule.slots])})")
    for name, new, old in zip(rule.slots, results[1:], slots, strict=True):
        if new.scope > old.scope:
            raise TypeError(
                f"rule {rule.name!r} returns a whole row for {name!r}, which holds one number a row"
            )

    results[0] = results[0].clamp(*settings["clipping_limits"] or ())
    if any(symbol.operation == "div" and symbol.operands[1] is lr for symbol in ancestry(results)):
        results = [old.where(lr == 0, new) for old, new in zip(states, results, strict=True)]
    return results


@functools.lru_cache(maxsize=256)
def _trace(
    rule: Rule, patterns: tuple[tuple[str, Any], ...], decays: bool
) -> tuple[Formula, Callable[[Sequence[float]], np.ndarray], list[float]]:
    """The formula, the function that computes its scalars, and the constants that this one needs."""
    numbers: list[Symbol] = []

    def symbolic(pattern: Any) -> Any:
        if isinstance(pattern, tuple):
            return tuple(symbolic(item) for item in pattern)
        if pattern is not _VARIES:
            return pattern
        numbers.append(Symbol(Scope.SCALAR))
        return numbers[-1]

    per_row = (False, *(slot.per_row for slot in rule.slots.values()))
    gradient = Symbol(Scope.ELEMENT)
    states = [Symbol(Scope.ROW if narrow else Scope.ELEMENT) for narrow in per_row]
    results = _step(rule, {name: symbolic(pattern) for name, pattern in patterns}, decays, gradient, states)

    used = ancestry(results, within=lambda symbol: symbol.scope > Scope.SCALAR)
    scalars = [symbol for symbol in used if symbol.scope == Scope.SCALAR]
    known = set(numbers)
    constants = [symbol for symbol in ancestry(scalars) if not symbol.operation and symbol not in known]
    formula = Formula(to_program([gradient, *states, *scalars], results), per_row)
    return (
        formula,
        to_program([*numbers, *constants], scalars).on_numbers(),
        [symbol.value for symbol in constants],
    )
