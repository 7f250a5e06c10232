"""Reading the programs that XLA has compiled, as optimized HLO."""

import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from torchtpuemb.backends.inspection import Findings, Inspection
from torchtpuemb.backends.xla import xla

_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?\S+ = (.*?) ([a-z][a-z\-]*)\(.*$", re.MULTILINE)
_ARRAY = re.compile(r"\b[a-z]+\d*\[([\d,]*)\](?:\{[^}]*\})?")
# These pass a buffer on, or change part of it in place. What a fusion or a loop does is listed in its body.
_IN_PLACE = {
    *("parameter", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "scatter", "dynamic-update-slice"),
    *("fusion", "while", "call", "conditional"),
}


class Instruction(NamedTuple):
    """One line of a program."""

    operation: str
    result: str  # its type, such as `f32[8,128]{1,0}`
    elements: int  # of the largest array in that
    text: str


def instructions(program: str) -> Iterator[Instruction]:
    """All of them, those inside fusions and loops too."""
    for found in _INSTRUCTION.finditer(program):
        sizes = [math.prod(map(int, filter(None, shape.split(",")))) for shape in _ARRAY.findall(found[1])]
        yield Instruction(found[2], found[1], max(sizes, default=0), found[0].strip())


def oversized(program: str, elements: int) -> list[str]:
    """The instructions that make at least `elements` values."""
    return [
        one.text
        for one in instructions(program)
        if one.elements >= elements and one.operation not in _IN_PLACE
    ]


def compiled_during(action: Callable[[], object], folder: Path) -> list[str]:
    """Each program that `action` compiles, if XLA writes them to `folder`."""
    xla.wait()
    before = set(folder.glob("*after_optimizations.txt"))
    action()
    xla.wait()
    return [path.read_text() for path in sorted(set(folder.glob("*after_optimizations.txt")) - before)]


class XlaInspection(Inspection):
    """A look into XLA, which is told to write its programs to the folder."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"{flags} --xla_dump_to={folder} --xla_dump_hlo_as_text".strip()

    def start(self, device: torch.device) -> str:
        xla.device(tpu_layout=True)
        # A TPU may copy a smaller table into its fast memory, which costs little.
        self.table_elements = 1 << 26 if xla.is_tpu() else 1 << 21
        return xla.device_name()

    def findings(self, action: Callable[[], object], elements: int) -> Findings:
        programs = compiled_during(action, self.folder)
        layouts = {
            one.result: one.elements
            for program in programs
            for one in instructions(program)
            if one.operation == "parameter" and one.elements >= elements and _ARRAY.fullmatch(one.result)
        }
        too_large = [text for program in programs for text in oversized(program, elements)]
        return Findings(sorted(layouts, key=layouts.__getitem__), too_large, xla.fallbacks())
