"""Turns a function written with torch operations into programs, by calling it on symbols."""

import builtins
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NoReturn

from torchtpuemb.rules.program import ROW_REDUCTIONS, Instruction, Program

_LOGIC = {"logical_and", "logical_or", "logical_not"}
_MASK_OPERATIONS = {"lt", "le", "gt", "ge", "eq", "ne", *_LOGIC}
# What torch's arithmetic means between masks.
_ON_MASKS = {"add": "logical_or", "maximum": "logical_or", "mul": "logical_and", "minimum": "logical_and"}


class Scope(IntEnum):
    """How many numbers a value holds: one, one for each row, or one for each element."""

    SCALAR = 0
    ROW = 1
    ELEMENT = 2


def _method(operation: str) -> Callable[..., "Symbol"]:
    return lambda *operands: Symbol.apply(operation, *operands)


def _reflected(operation: str) -> Callable[..., "Symbol"]:
    return lambda right, left: Symbol.apply(operation, left, right)


class Symbol:
    """A stand-in for a tensor or a setting, which records what is done to it."""

    def __init__(
        self,
        scope: Scope,
        operation: str = "",
        operands: Sequence["Symbol"] = (),
        value: builtins.float = 0.0,
    ) -> None:
        self.scope, self.operation, self.operands, self.value = scope, operation, operands, value

    @staticmethod
    def of(value: "Operand") -> "Symbol":
        return value if isinstance(value, Symbol) else Symbol(Scope.SCALAR, value=float(value))

    @staticmethod
    def apply(operation: str, *operands: "Operand") -> "Symbol":
        symbols = [Symbol.of(operand) for operand in operands]
        scope = Scope.ROW if operation in ROW_REDUCTIONS else max(symbol.scope for symbol in symbols)
        if scope > Scope.SCALAR and all(symbol._is_mask for symbol in symbols):
            operation = _ON_MASKS.get(operation, operation)
        masks = len(symbols) if operation in _LOGIC else operation == "where"  # how many it takes
        taken = [s._as_mask(scope) if k < masks else s.float() for k, s in enumerate(symbols)]
        return Symbol(scope, operation, taken)

    @property
    def _is_mask(self) -> bool:
        return self.operation in _MASK_OPERATIONS

    def _as_mask(self, scope: Scope) -> "Symbol":
        # Scalars reach a back end as floats, so a condition on settings is formed again there.
        if self._is_mask and (self.scope > Scope.SCALAR or scope == Scope.SCALAR):
            return self
        return Symbol(self.scope or scope, "ne", [self.float(), Symbol.of(0)])

    def _filled(self, value: "Operand") -> "Symbol":
        """`value` in this symbol's shape, which a sum over a row depends on."""
        return Symbol.apply("where", self != self, value, value)

    add = __add__ = _method("add")
    sub = __sub__ = _method("sub")
    mul = __mul__ = _method("mul")
    div = __truediv__ = _method("div")
    __radd__, __rsub__ = _reflected("add"), _reflected("sub")
    __rmul__, __rtruediv__, __rpow__ = _reflected("mul"), _reflected("div"), _reflected("pow")
    neg = __neg__ = _method("neg")
    abs = __abs__ = _method("abs")
    lt = __lt__ = _method("lt")
    le = __le__ = _method("le")
    gt = __gt__ = _method("gt")
    ge = __ge__ = _method("ge")
    eq = __eq__ = _method("eq")  # type: ignore[assignment]
    ne = __ne__ = _method("ne")  # type: ignore[assignment]
    logical_and = __and__ = _method("logical_and")
    logical_or = __or__ = _method("logical_or")
    logical_not = __invert__ = _method("logical_not")
    sqrt, exp, log = _method("sqrt"), _method("exp"), _method("log")
    floor, sign, tanh = _method("floor"), _method("sign"), _method("tanh")
    maximum, minimum = _method("maximum"), _method("minimum")
    __hash__ = object.__hash__

    def pow(self, exponent: "Operand") -> "Symbol":
        """Small whole and half exponents avoid `pow`, which is many times slower."""
        if isinstance(exponent, Symbol) or abs(exponent) not in (0, 0.25, 0.5, 1, 2):
            return Symbol.apply("pow", self, exponent)
        if exponent < 0:
            return 1 / self.pow(-exponent)
        root = self.sqrt()
        return {0: self._filled(1), 0.25: root.sqrt(), 0.5: root, 1: self.float(), 2: self.square()}[exponent]

    __pow__ = pow

    def square(self) -> "Symbol":
        return self.float() * self

    def reciprocal(self) -> "Symbol":
        return 1 / self

    def rsqrt(self) -> "Symbol":
        return 1 / self.sqrt()

    def sigmoid(self) -> "Symbol":
        return 1 / (1 + (-self).exp())

    def __mod__(self, divisor: "Operand") -> "Symbol":
        if max(self.scope, Symbol.of(divisor).scope) > Scope.SCALAR:
            raise TypeError("a rule can use % only between settings and step counts")
        return Symbol.apply("remainder", self, divisor)

    def clamp(self, min: "Operand | None" = None, max: "Operand | None" = None) -> "Symbol":
        raised = self if min is None else self.maximum(min)
        return raised if max is None else raised.minimum(max)

    def lerp(self, end: "Symbol", weight: "Operand") -> "Symbol":
        """From the nearer end, as torch does, so that a weight of 1 gives `end` exactly."""
        weight, gap = Symbol.of(weight), end - self
        return (self + weight * gap).where(weight.abs() < 0.5, end - gap * (1 - weight))

    def where(self, condition: "Symbol", other: "Operand") -> "Symbol":
        return Symbol.apply("where", condition, self, other)

    def sum(self, dim: int | None = None, keepdim: bool = False) -> "Symbol":
        return self._reduce("sum", dim, keepdim)

    def mean(self, dim: int | None = None, keepdim: bool = False) -> "Symbol":
        return self._reduce("mean", dim, keepdim)

    def amax(self, dim: int | None = None, keepdim: bool = False) -> "Symbol":
        return self._reduce("amax", dim, keepdim)

    def _reduce(self, name: str, dim: int | None, keepdim: bool) -> "Symbol":
        if dim not in (1, -1) or not keepdim:
            raise TypeError(f"a rule sees one row at a time: write {name}(-1, keepdim=True)")
        return Symbol.apply(f"row_{name}", self) if self.scope == Scope.ELEMENT else self.float()

    def float(self) -> "Symbol":
        if not self._is_mask:
            return self
        return Symbol(self.scope, "where", [self, Symbol.of(1), Symbol.of(0)])

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> "Symbol":
        if function.__name__ == "where":
            condition, chosen, other = args
            return cls.of(chosen).where(condition, other)
        if function.__name__ in ("zeros_like", "ones_like"):
            filled = args[0]._filled(function.__name__ == "ones_like")
            return filled != 0 if args[0]._is_mask else filled
        return getattr(cls.of(args[0]), function.__name__)(*args[1:], **(kwargs or {}))

    def __getattr__(self, name: str) -> NoReturn:
        known = sorted(set(vars(Symbol)) - {"of", "apply"})
        choices = ", ".join(operation for operation in known if not operation.startswith("_"))
        raise AttributeError(f"a rule cannot use {name!r}; it can use {choices}")

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a rule cannot branch on a value: use torch.where, or annotate the setting as te.optim.Fixed"
        )


Operand = Symbol | float


def ancestry(outputs: Sequence[Symbol], within: Callable[[Symbol], bool] = lambda _: True) -> list[Symbol]:
    """What `outputs` are computed from, operands first, looking only `within` the given symbols."""
    seen: dict[Symbol, None] = {}

    def visit(symbol: Symbol) -> None:
        if symbol not in seen:
            for operand in symbol.operands if within(symbol) else ():
                visit(operand)
            seen[symbol] = None

    for output in outputs:
        visit(output)
    return list(seen)


def to_program(inputs: Sequence[Symbol], outputs: Sequence[Symbol]) -> Program:
    numbers = {symbol: number for number, symbol in enumerate(inputs)}
    instructions = []
    for symbol in ancestry(outputs, within=lambda symbol: symbol not in numbers):
        if symbol not in numbers:
            numbers[symbol] = len(numbers)
            instructions.append(Instruction(symbol.operation, tuple(numbers[o] for o in symbol.operands)))
    return Program(len(inputs), tuple(instructions), tuple(numbers[output] for output in outputs))
