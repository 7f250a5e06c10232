"""One step of a rule, with clipping and decay around it, as the back ends run it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtpuemb.rules.program import ROW_REDUCTIONS, Program
from torchtpuemb.rules.rule import Rule, Settings
from torchtpuemb.rules.tracing import Scope, Symbol, ancestry, to_program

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
        if (dtype, send) not in self._sent:
            self._sent[dtype, send] = send(self.scalars.to(dtype))
        return self._sent[dtype, send]

    def run(self, gradient: Tensor, states: Sequence[Tensor], scalars: Sequence[Tensor]) -> list[Tensor]:
        """The new `states` (the weight, then the slots), given `scalars` on their device."""
        results = self.formula.program.run([gradient, *states, *scalars])
        return [
            new if new.shape == old.shape else new.expand_as(old)
            for new, old in zip(results, states, strict=True)
        ]


def make_update(rule: Rule, settings: Settings, count: int) -> Update:
    """The update of step `count`. Arithmetic among the settings alone is done here, once and in float64."""
    numbers: list[float] = []

    def pattern(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(pattern(item) for item in value)
        if value is not None:
            numbers.append(value)
        return value if value is None else _VARIES

    patterns = [
        (name, value if rule.settings[name].range.fixed else pattern(value))
        for name, value in settings.items()
    ]
    if rule.counter:
        patterns.append((rule.counter, pattern(count)))
    formula, prologue, constants = _trace(rule, tuple(patterns), settings["weight_decay_factor"] != 0)
    inputs = torch.tensor([*numbers, *constants], dtype=torch.float64, device="cpu")
    scalars = prologue.run(inputs.unbind())
    return Update(formula, torch.stack(scalars) if scalars else inputs[:0])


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
) -> tuple[Formula, Program, list[float]]:
    """The formula, the program that computes its scalars, and the constants that this one needs."""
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
    return formula, to_program([*numbers, *constants], scalars), [symbol.value for symbol in constants]
