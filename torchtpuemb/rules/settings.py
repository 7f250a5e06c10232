"""The ranges that a rule's settings may be annotated with, and the settings that every rule has."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Annotated, Any, Literal, NamedTuple


class Range(NamedTuple):
    """The values that a setting may have."""

    wanted: str
    holds: Callable[[Any], bool]
    fixed: bool = False  # whether the rule is given a plain float, and is compiled again for each value


def _number(wanted: str, holds: Callable[[float], bool], fixed: bool = False) -> Range:
    return Range(wanted, lambda value: isinstance(value, Real) and holds(float(value)), fixed)


def _are_betas(pair: Any) -> bool:
    return isinstance(pair, tuple) and len(pair) == 2 and all(0 <= beta < 1 for beta in pair)


def _are_limits(pair: Any) -> bool:
    if not isinstance(pair, tuple) or len(pair) != 2:
        return pair is None
    lower, upper = pair
    return (-math.inf if lower is None else lower) <= (math.inf if upper is None else upper)


def _is_quantization(triple: Any) -> bool:
    if not isinstance(triple, tuple) or len(triple) != 3:
        return triple is None
    return -math.inf < triple[0] < triple[1] < math.inf and isinstance(triple[2], int) and triple[2] >= 2


Finite = Annotated[float, _number("a finite number", math.isfinite)]
NonNegative = Annotated[float, _number("at least 0", lambda x: 0 <= x < math.inf)]
Positive = Annotated[float, _number("greater than 0", lambda x: 0 < x < math.inf)]
Fraction = Annotated[float, _number("in [0, 1]", lambda x: 0 <= x <= 1)]
Decay = Annotated[float, _number("in [0, 1)", lambda x: 0 <= x < 1)]
OpenFraction = Annotated[float, _number("in (0, 1)", lambda x: 0 < x < 1)]
Fixed = Annotated[float, _number("a finite number", math.isfinite, fixed=True)]
FixedPositive = Annotated[float, _number("greater than 0", lambda x: 0 < x < math.inf, fixed=True)]
FixedNonNegative = Annotated[float, _number("at least 0", lambda x: 0 <= x < math.inf, fixed=True)]
FixedNonPositive = Annotated[float, _number("at most 0", lambda x: -math.inf < x <= 0, fixed=True)]
OptionalFinite = Annotated[
    float | None, Range("None or a finite number", lambda value: value is None or math.isfinite(value))
]
Flag = Annotated[bool, Range("True or False", lambda value: isinstance(value, bool), fixed=True)]
Betas = Annotated[tuple[float, float], Range("two numbers in [0, 1)", _are_betas)]
Limits = Annotated[
    tuple[float | None, float | None] | None, Range("None or (lower, upper), in that order", _are_limits)
]
Quantization = Annotated[
    tuple[float, float, int] | None,
    Range("None or (lower, upper, num_buckets): finite, in order, 2 buckets or more", _is_quantization, True),
]
Status = Annotated[
    Literal["ENABLED", "DISABLED"],
    Range("'ENABLED' or 'DISABLED'", lambda value: value in ("ENABLED", "DISABLED"), fixed=True),
]


class Setting(NamedTuple):
    """One hyperparameter of a rule."""

    annotation: Any
    default: Any

    @property
    def range(self) -> Range:
        return self.annotation.__metadata__[0]


SHARED_SETTINGS = {
    "clipping_limits": Setting(Limits, None),
    "gradient_clipping_limits": Setting(Limits, None),
    "weight_decay_factor": Setting(NonNegative, 0.0),
    "multiply_weight_decay_factor_by_learning_rate": Setting(Flag, False),
    "gradient_accumulation_status": Setting(Status, "ENABLED"),
    "simulated_quantization": Setting(Quantization, None),
}
