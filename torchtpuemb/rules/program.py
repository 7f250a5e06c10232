"""A rule's arithmetic as data, which each back end runs in its own way."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Instruction(NamedTuple):
    """One of `OPERATIONS` or `ROW_REDUCTIONS`, on the values with these numbers."""

    operation: str
    operands: tuple[int, ...]


class Program(NamedTuple):
    """Instructions in order. Values are numbered: first the inputs, then the result of each instruction."""

    inputs: int
    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = list(inputs)
        for operation, operands in self.instructions:
            function = OPERATIONS.get(operation) or ROW_REDUCTIONS[operation]
            values.append(function(*[values[operand] for operand in operands]))
        return [values[output] for output in self.outputs]

    def on_numbers(self) -> Callable[[Sequence[float]], np.ndarray]:
        """`run` in float64 on the host, where a tensor for each number would cost a hundred times as much."""
        steps = [(_ON_NUMBERS[name], first, others) for name, (first, *others) in self.instructions]

        @np.errstate(all="ignore")
        def run(inputs: Sequence[float]) -> np.ndarray:
            values = list(np.array(inputs, np.float64))
            for function, first, others in steps:
                values.append(function(values[first], *map(values.__getitem__, others)))
            return np.array([values[output] for output in self.outputs], np.float64)

        return run


# All that a back end has to provide. "remainder" is only ever between settings, which the host computes.
OPERATIONS: dict[str, Callable[..., Tensor]] = {
    name: getattr(torch, name)
    for name in (
        *(
            "add",
            "sub",
            "mul",
            "div",
            "pow",
            "neg",
            "abs",
            "sign",
            "floor",
            "remainder",
            "maximum",
            "minimum",
        ),
        *("sqrt", "exp", "log", "tanh", "lt", "le", "gt", "ge", "eq", "ne"),
        *("logical_and", "logical_or", "logical_not", "where"),
    )
}
_ON_NUMBERS: dict[str, Any] = {
    name: getattr(operator, name, None) or getattr(np, name, None) for name in OPERATIONS
} | {"div": operator.truediv}
ROW_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "row_sum": lambda rows: rows.sum(-1, keepdim=True),
    "row_amax": lambda rows: rows.amax(-1, keepdim=True),
    "row_mean": lambda rows: rows.mean(-1, keepdim=True),
}
