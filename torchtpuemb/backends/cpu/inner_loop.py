"""The one loop that touches rows: sum some of them, and apply a formula to the sum.

A lookup sums rows of a table and assigns them to the output. An update sums rows of the output's gradient
and applies a rule to the table. The loop is compiled for each width and formula, and the kernels that call
it only once.
"""

import functools
import hashlib
from pathlib import Path
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from torchtpuemb._jit import c_function
from torchtpuemb.backends.cpu import vector
from torchtpuemb.backends.cpu.vector import add_row, apply_formula, prefetch_row, prefetch_targets, zero_row
from torchtpuemb.rules.program import Program
from torchtpuemb.rules.update import Formula
from torchtpuemb.storage import rounding

ASSIGN = Formula(Program(inputs=2, instructions=(), outputs=(0,)), per_row=(False,))

_INTEGERS, _FLOATS = types.CPointer(types.int64), types.CPointer(types.float64)
_SIGNATURE = types.void(
    types.int64, _INTEGERS, _INTEGERS, types.int64, types.int64, types.int64,
    _FLOATS, types.int64, _INTEGERS, _INTEGERS, types.int64, _INTEGERS,
)  # fmt: skip
_BYTES_AHEAD = 8192  # how far prefetching runs ahead of the sums
_compiled: list[Any] = []  # their addresses are good for as long as they live


@functools.cache
def inner_loop(width: int, itemsize: int, formula: Formula, **halves: torch.dtype | None) -> int:
    """The address of the compiled loop, for `call`. `halves` are those of `RowShape`."""
    shape = vector.RowShape(width, itemsize, formula, **halves)
    # Numba checks only this file for staleness, so the key covers all else that the code depends on.
    sources = b"".join(Path(module.__file__ or "").read_bytes() for module in (vector, rounding))
    key = int(hashlib.sha256(repr(shape).encode() + sources).hexdigest()[:15], 16)
    vector.SHAPES[key] = shape
    rounds = shape.half_weight is not None
    terms_ahead = min(max(_BYTES_AHEAD // (width * itemsize), 2), 32)
    targets_ahead = max(terms_ahead // len(formula.per_row), 2)

    def loop(
        sums: int, starts: Any, terms: Any, last_term: int, base: int, stride: int,
        gains: Any, weighted: int, rows: Any, targets: Any, scalars: int, salts: Any,
    ) -> None:  # fmt: skip
        for number in range(sums):
            prefetch_targets(key, (targets, rows[min(number + targets_ahead, sums - 1)]))
            total = zero_row(key, ())
            for k in range(starts[number], starts[number + 1]):
                prefetch_row(key, (base + stride * terms[min(k + terms_ahead, last_term)],))
                add_row(key, (total, base + stride * terms[k], gains[k] if weighted else 1.0))
            apply_formula(key, (total, targets, rows[number], scalars, salts[number] if rounds else 0))

    # Loops that other processes compiled must not share a symbol.
    loop.__qualname__ = f"loop_{key:x}"
    _compiled.append(c_function(loop, _SIGNATURE))
    return _compiled[-1].address


@intrinsic
def call(_typing: Any, address: Any, arguments: Any) -> Any:
    """Call an inner loop from a kernel. Arrays are passed as pointers to their first element."""

    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        passed = []
        for position, kind in enumerate(arguments):
            value = builder.extract_value(values[1], position)
            is_array = isinstance(kind, types.Array)
            passed.append(
                context.make_array(kind)(context, builder, value).data
                if is_array
                else context.cast(builder, value, kind, types.int64)
            )
        function = ir.FunctionType(ir.VoidType(), [value.type for value in passed])
        builder.call(builder.inttoptr(values[0], function.as_pointer()), passed)

    return types.void(types.int64, arguments), emit
