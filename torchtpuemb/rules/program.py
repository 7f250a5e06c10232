"""A rule's arithmetic as data, which each back end runs in its own way."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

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
ROW_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "row_sum": lambda rows: rows.sum(-1, keepdim=True),
    "row_amax": lambda rows: rows.amax(-1, keepdim=True),
    "row_mean": lambda rows: rows.mean(-1, keepdim=True),
}
