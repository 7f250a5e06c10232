"""A rule's arithmetic as data, which each engine runs in its own way."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Instruction(NamedTuple):
    operation: str  # a function of `torch`, or one of ROW_REDUCTIONS
    operands: tuple[int, ...]


class Program(NamedTuple):
    """Values are numbered: first the inputs, then the result of each instruction."""

    inputs: int
    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = list(inputs)
        for operation, operands in self.instructions:
            function = ROW_REDUCTIONS.get(operation) or getattr(torch, operation)
            values.append(function(*[values[operand] for operand in operands]))
        return [values[output] for output in self.outputs]


ROW_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "row_sum": lambda rows: rows.sum(-1, keepdim=True),
    "row_amax": lambda rows: rows.amax(-1, keepdim=True),
    "row_mean": lambda rows: rows.mean(-1, keepdim=True),
}
