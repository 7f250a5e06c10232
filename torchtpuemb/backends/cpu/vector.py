"""Operations on whole rows for Numba, written as vector instructions for one width, type and formula.

Each intrinsic takes the key of a `RowShape` as a constant, so a kernel that closes over a key is specialised
to that shape.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from torchtpuemb._jit import emit_prefetch
from torchtpuemb.rules.program import ROW_REDUCTIONS
from torchtpuemb.rules.update import Formula
from torchtpuemb.storage.rounding import DROPPED_BITS, column_factors

_LINE = 64  # bytes in a cache line, and in the widest vector register
_UNROLLED_LINES = 8
_WEIGHT = 1  # among the inputs of a formula
_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))


class RowShape(NamedTuple):
    """All that an inner loop is compiled for."""

    width: int
    itemsize: int
    formula: Formula
    half_terms: torch.dtype | None = None  # how the rows that are summed are stored, if in half precision
    half_weight: torch.dtype | None = None  # and how the formula's weight is


SHAPES: dict[int, RowShape] = {}


class _Emitter:
    """The writer of one intrinsic's instructions."""

    def __init__(self, builder: Any, shape: RowShape) -> None:
        self.builder, self.shape = builder, shape
        self.number = ir.FloatType() if shape.itemsize == 4 else ir.DoubleType()
        self.lanes = _LINE // shape.itemsize

    def each_chunk(self, emit: Callable[[Any, Any], None]) -> None:
        """Call `emit(first column, vector type)` for each register's worth of a row."""
        full, rest = divmod(self.shape.width, self.lanes)
        vector = ir.VectorType(self.number, self.lanes)
        if full <= _UNROLLED_LINES:
            for chunk in range(full):
                emit(_I64(chunk * self.lanes), vector)
        else:
            with cgutils.for_range(self.builder, _I64(full)) as loop:
                emit(self.builder.mul(loop.index, _I64(self.lanes)), vector)
        if rest:
            emit(_I64(full * self.lanes), ir.VectorType(self.number, rest))

    def _at(self, row: Any, column: Any, kind: Any) -> Any:
        cast = self.builder.inttoptr if row.type == _I64 else self.builder.bitcast
        return self.builder.bitcast(
            self.builder.gep(cast(row, self.number.as_pointer()), [column]), kind.as_pointer()
        )

    def load(self, row: Any, column: Any, kind: Any) -> Any:
        return self.builder.load(self._at(row, column, kind), align=self.shape.itemsize)

    def store(self, value: Any, row: Any, column: Any) -> None:
        self.builder.store(value, self._at(row, column, value.type), align=self.shape.itemsize)

    def load_half(self, row: Any, column: Any, kind: Any, dtype: torch.dtype | None) -> Any:
        """`load` from a row that is stored as `dtype`, if that is not None."""
        if dtype is None:
            return self.load(row, column, kind)
        builder, words = self.builder, ir.VectorType(_I32, kind.count)
        bits = builder.load(self._half_at(row, column, kind.count), align=2)
        if dtype is torch.float16:
            return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), kind.count)), kind)
        return builder.bitcast(builder.shl(builder.zext(bits, words), words([16] * kind.count)), kind)

    def store_rounded(self, value: Any, row: Any, column: Any, dtype: torch.dtype, salt: Any) -> None:
        """Store `storage.rounding.rounded` of `value` in a row of `dtype`."""
        builder, kind, limits = self.builder, value.type, torch.finfo(dtype)
        words, halves = ir.VectorType(_I32, kind.count), ir.VectorType(_I16, kind.count)
        spacing = 1 << DROPPED_BITS[dtype]

        def each(vector: Any, number: float) -> Any:
            return vector([number] * kind.count)

        factors = builder.bitcast(builder.gep(self._factors(), [_I64(0), column]), words.as_pointer())
        noise = builder.mul(self.splat(builder.trunc(salt, _I32), words), builder.load(factors, align=4))
        noise, size = builder.and_(noise, each(words, spacing - 1)), self.call("fabs", kind, value)
        is_in_range = builder.fcmp_ordered("<", size, each(kind, limits.max))
        if dtype is torch.bfloat16:  # cutting off the low bits leaves the largest value, an infinity or a NaN
            bits = builder.add(builder.bitcast(value, words), builder.select(is_in_range, noise, words(None)))
            stored = builder.trunc(builder.lshr(bits, each(words, 16)), halves)
        else:
            is_tiny = builder.fcmp_ordered("<", size, each(kind, limits.tiny))
            lift = builder.select(is_tiny, each(kind, limits.tiny), kind(None))
            bits = builder.add(builder.bitcast(builder.fadd(size, lift), words), noise)
            within = builder.fsub(builder.bitcast(builder.and_(bits, each(words, -spacing)), kind), lift)
            is_finite = builder.fcmp_ordered("<", size, each(kind, math.inf))
            size = builder.select(
                is_in_range, within, builder.select(is_finite, each(kind, limits.max), size)
            )
            exact = self.call("copysign", kind, size, value)
            stored = builder.bitcast(builder.fptrunc(exact, ir.VectorType(ir.HalfType(), kind.count)), halves)
        builder.store(stored, self._half_at(row, column, kind.count), align=2)

    def _half_at(self, row: Any, column: Any, count: int) -> Any:
        first = self.builder.gep(self.builder.inttoptr(row, _I16.as_pointer()), [column])
        return self.builder.bitcast(first, ir.VectorType(_I16, count).as_pointer())

    def _factors(self) -> Any:
        """The columns' factors, as a constant of the compiled module."""
        module, factors = self.builder.module, column_factors(self.shape.width).tolist()
        name = f"column_factors_{len(factors)}"
        return module.globals.get(name) or cgutils.global_constant(
            module, name, ir.ArrayType(_I32, len(factors))(factors)
        )

    def splat(self, value: Any, vector: Any) -> Any:
        """`value`, a number or a vector of one, in every lane."""
        if not isinstance(value.type, ir.VectorType):
            value = self.builder.insert_element(ir.VectorType(value.type, 1)(None), value, _I32(0))
        return self.builder.shuffle_vector(value, value, ir.VectorType(_I32, vector.count)(None))

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        vector = arguments[-1].type
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        name = f"llvm.{name}.v{vector.count}f{8 * self.shape.itemsize}"
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, signature, name), arguments
        )

    def prefetch(self, address: Any, size: int) -> None:
        offsets = list(range(0, min(size, _UNROLLED_LINES * _LINE), _LINE))
        if size % _LINE and _LINE % size:  # such a row may end on one more line
            offsets.append(size - 1)
        for offset in offsets:
            emit_prefetch(self.builder, self.builder.add(address, _I64(offset)))

    def target_rows(self, targets: Any, row: Any) -> list[Any]:
        """The addresses of a row in the weight and each slot, from their (address, stride) pairs."""
        builder = self.builder
        pairs = [
            builder.load(builder.gep(targets, [_I64(k)])) for k in range(2 * len(self.shape.formula.per_row))
        ]
        return [
            builder.add(base, builder.mul(stride, row))
            for base, stride in zip(pairs[::2], pairs[1::2], strict=True)
        ]

    def operate(self, operation: str, *operands: Any) -> Any:
        """One instruction of a program. The result is torch's, also for NaN."""
        builder, first = self.builder, operands[0]
        if operation in ("add", "sub", "mul", "div"):
            return getattr(builder, f"f{operation}")(*operands, flags=("contract",))
        if operation in _COMPARISONS:
            compare = builder.fcmp_unordered if operation == "ne" else builder.fcmp_ordered
            return compare(_COMPARISONS[operation], *operands)
        if operation in ("maximum", "minimum"):
            wins = builder.fcmp_ordered(">" if operation == "maximum" else "<", *operands)
            return builder.select(builder.or_(wins, builder.fcmp_unordered("!=", first, first)), *operands)
        if operation == "sign":
            below, above = (
                builder.uitofp(builder.fcmp_ordered(side, first, first.type(None)), first.type)
                for side in "<>"
            )
            return builder.fsub(above, below)
        if operation == "tanh":  # LLVM has no instruction for it
            signature, name = (
                ir.FunctionType(self.number, [self.number]),
                "tanhf" if self.shape.itemsize == 4 else "tanh",
            )
            tanh = cgutils.get_or_insert_function(builder.module, signature, name)
            for lane in map(_I32, range(first.type.count)):
                first = builder.insert_element(
                    first, builder.call(tanh, [builder.extract_element(first, lane)]), lane
                )
            return first
        if operation in _BUILDER_METHODS:
            return getattr(builder, _BUILDER_METHODS[operation])(*operands)
        return self.call("fabs" if operation == "abs" else operation, first.type, *operands)


_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_BUILDER_METHODS = {
    "neg": "fneg",
    "where": "select",
    "logical_and": "and_",
    "logical_or": "or_",
    "logical_not": "not_",
}


def _emit_formula(emitter: _Emitter, gradient: Any, states: list[Any], scalars: Any, salt: Any) -> None:
    (program, per_row), half = emitter.shape.formula, emitter.shape.half_weight
    builder, one = emitter.builder, ir.VectorType(emitter.number, 1)
    rows = [gradient, *states]
    # Values that are the same across a row are computed once, as vectors of one.
    narrow = {k: emitter.load(scalars, _I64(k - len(rows)), one) for k in range(len(rows), program.inputs)}
    narrow |= {1 + k: emitter.load(state, _I64(0), one) for k, state in enumerate(states) if per_row[k]}

    def evaluate(wanted: list[int], column: Any, vector: Any) -> list[Any]:
        values = {k: emitter.splat(value, vector) for k, value in narrow.items()}
        for k, row in enumerate(rows):
            if k not in narrow:
                values[k] = emitter.load_half(row, column, vector, half if k == _WEIGHT else None)
        for k, (operation, operands) in enumerate(
            program.instructions[: max(wanted) + 1 - program.inputs], program.inputs
        ):
            if k not in values:
                values[k] = emitter.operate(operation, *(values[operand] for operand in operands))
        return [values[k] for k in wanted]

    def reduce_row(operand: int, operation: str, neutral: float) -> Any:
        lanes = min(emitter.lanes, emitter.shape.width)
        partial = cgutils.alloca_once_value(builder, ir.VectorType(emitter.number, lanes)([neutral] * lanes))

        def fold(column: Any, vector: Any) -> None:
            (values,) = evaluate([operand], column, vector)
            emitter.store(
                emitter.operate(operation, emitter.load(partial, _I64(0), vector), values), partial, _I64(0)
            )

        emitter.each_chunk(fold)
        values = [emitter.load(partial, _I64(lane), one) for lane in range(lanes)]
        while len(values) > 1:  # as a tree, so that the steps overlap
            values = [*values[2:], emitter.operate(operation, *values[:2])]
        return values[0]

    for k, (operation, operands) in enumerate(program.instructions, program.inputs):
        if operation == "row_amax":
            narrow[k] = reduce_row(operands[0], "maximum", -math.inf)
        elif operation in ROW_REDUCTIONS:
            count = emitter.shape.width if operation == "row_mean" else 1
            narrow[k] = builder.fdiv(reduce_row(operands[0], "add", 0.0), one([float(count)]))
        elif all(operand in narrow for operand in operands):
            narrow[k] = emitter.operate(operation, *(narrow[operand] for operand in operands))

    wide = [k for k in range(len(states)) if not per_row[k]]

    def write(column: Any, vector: Any) -> None:
        for k, value in zip(wide, evaluate([program.outputs[k] for k in wide], column, vector), strict=True):
            if half and k == 0:
                emitter.store_rounded(value, states[k], column, half, salt)
            else:
                emitter.store(value, states[k], column)

    emitter.each_chunk(write)
    for k in sorted(set(range(len(states))) - set(wide)):
        emitter.store(narrow[program.outputs[k]], states[k], _I64(0))


def _row_operation(result: Any = types.void) -> Callable[[Callable[..., Any]], Any]:
    """Make an intrinsic `(key, (arguments...))` of `emit(emitter, *arguments)`."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def operation(_typing: Any, key: Any, arguments: Any) -> Any:
            def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
                return emit(
                    _Emitter(builder, SHAPES[key.literal_value]), *cgutils.unpack_tuple(builder, values[1])
                )

            return (result(key, arguments), generate) if isinstance(key, types.IntegerLiteral) else None

        return intrinsic(prefer_literal=True)(operation)

    return decorate


@_row_operation(types.voidptr)
def zero_row(emitter: _Emitter) -> Any:
    """A row on the stack. The compiler keeps it in registers if it fits."""
    vector = ir.VectorType(emitter.number, emitter.lanes)
    row = cgutils.alloca_once(emitter.builder, ir.ArrayType(vector, -(-emitter.shape.width // emitter.lanes)))
    emitter.each_chunk(lambda column, vector: emitter.store(vector(None), row, column))
    return emitter.builder.bitcast(row, _I8.as_pointer())


@_row_operation()
def add_row(emitter: _Emitter, total: Any, address: Any, gain: Any) -> None:
    gain = emitter.builder.fptrunc(gain, emitter.number)

    def add(column: Any, vector: Any) -> None:
        term = emitter.load_half(address, column, vector, emitter.shape.half_terms)
        scaled = emitter.operate("mul", term, emitter.splat(gain, vector))
        emitter.store(emitter.operate("add", emitter.load(total, column, vector), scaled), total, column)

    emitter.each_chunk(add)


@_row_operation()
def prefetch_row(emitter: _Emitter, address: Any) -> None:
    emitter.prefetch(
        address, emitter.shape.width * (2 if emitter.shape.half_terms else emitter.shape.itemsize)
    )


@_row_operation()
def prefetch_targets(emitter: _Emitter, targets: Any, row: Any) -> None:
    width, itemsize, formula, _, half = emitter.shape
    for state, address in enumerate(emitter.target_rows(targets, row)):
        size = 2 if half and state == 0 else itemsize
        emitter.prefetch(address, size * (1 if formula.per_row[state] else width))


@_row_operation()
def apply_formula(emitter: _Emitter, gradient: Any, targets: Any, row: Any, scalars: Any, salt: Any) -> None:
    _emit_formula(emitter, gradient, emitter.target_rows(targets, row), scalars, salt)
