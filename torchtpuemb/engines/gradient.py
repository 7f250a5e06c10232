"""`RowGradient`: what `backward()` leaves on a table's `grad`."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from torchtpuemb import _torch
from torchtpuemb.engines.engine import Engine
from torchtpuemb.engines.proxy import Proxy
from torchtpuemb.engines.rows import Rows, RowValues

NO_DENSE_FORM = (
    "the gradient of a sharded table has no dense form. Train the table with te.optim, and wrap the model "
    "with te.distributed_data_parallel; scaling, clipping, norms and checks for finite values work on it"
)


class Value:
    """What a gradient and its detached aliases share.

    `rows` is the gradient, or None for zero, until something asks for `dense`. From then on that is the
    gradient, since it may be changed, and `rows` only says which rows were looked up.
    """

    __slots__ = ("dense", "engine", "is_magnitude", "rows", "table")

    def __init__(self, engine: Engine, table: int, rows: Rows | None, is_magnitude: bool = False) -> None:
        self.engine, self.table, self.rows, self.is_magnitude = engine, table, rows, is_magnitude
        self.dense: Tensor | None = None

    def copy(self) -> "Value":
        twin = Value(self.engine, self.table, self.rows, self.is_magnitude)
        twin.dense = None if self.dense is None else self.dense.clone()
        return twin

    def add_rows(self, other: "Value") -> None:
        rows = other.rows
        if rows is not None and (other.engine, other.table) != (self.engine, self.table):
            rows = rows.summed().moved(other.table, self.engine, self.table)
        if rows is not None:
            self.rows, self.is_magnitude = rows if self.rows is None else self.rows.plus(rows), False

    def settled(self) -> Rows | None:
        """The gradient of the rows to update: those looked up, and any that a dense value reaches."""
        if self.dense is None:
            return self.rows
        touched = (self.dense != 0).any(1).cpu().numpy()
        start = self.engine.layout.starts[self.table]
        if self.rows is not None:
            touched[self.rows.summed().of_tables([self.table]).rows[0] - start] = True
        ids = np.flatnonzero(touched)
        (index,) = self.engine.send_indices([[ids]], self.engine.fit("dense", [len(ids)]), padding=[0])
        return RowValues(
            self.engine, frozenset([self.table]), [ids + start], self.dense.index_select(0, index)
        )


class RowGradient(Proxy):
    """The gradient of a table, which holds only the rows that were looked up.

    It can be used as any `[rows, dim]` tensor. Accumulating, scaling, clipping, norms, `clone` and checks
    for finite values cost only those rows. Anything else makes it dense, or raises if it is sharded.
    """

    value: Value

    @staticmethod
    def __new__(cls: Any, value: Value) -> Any:
        shape, dtype, device = value.engine.forms[value.table]
        self = _torch.wrapper(cls, shape, dtype=dtype, device=device)
        self.value = value
        return self

    def read(self) -> Tensor:
        value = self.value
        if value.engine.exchange.is_sharded:
            raise RuntimeError(NO_DENSE_FORM)
        if value.dense is None:
            with torch.inference_mode(False), torch.no_grad():
                if value.rows is None:
                    value.dense = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
                else:
                    value.dense = value.rows.summed().dense(value.table)
        return value.dense

    def detached_by_autograd(self) -> Tensor:
        return self  # it has no history to lose, and this happens twice for each table and step

    def to_sparse(self, *args: Any, **kwargs: Any) -> Tensor:
        """A coalesced sparse tensor. Not for XLA, which has none."""
        value = self.value
        if (
            args
            or kwargs
            or value.dense is not None
            or value.rows is None
            or value.engine.exchange.is_sharded
        ):
            return self.read().to_sparse(*args or ([] if kwargs else [1]), **kwargs)
        own = value.rows.summed().of_tables([value.table])
        ids = torch.from_numpy(own.rows[0] - value.engine.layout.starts[value.table]).to(self.device)
        return torch.sparse_coo_tensor(ids[None], own.values, self.shape, check_invariants=False).coalesce()

    def __deepcopy__(self, memo: dict[int, Any]) -> "RowGradient":
        return RowGradient(self.value.copy())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"RowGradient(shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    forms: ClassVar[dict[str, Callable[..., Any]]] = {}


class RowTest(Proxy):
    """`isfinite`, `isnan` or `isinf` of a gradient, so that `all()` and `any()` need no dense value."""

    gradient: RowGradient
    test: Callable[[Tensor], Tensor]

    @staticmethod
    def __new__(cls: Any, gradient: RowGradient, test: Callable[[Tensor], Tensor]) -> Any:
        self = _torch.wrapper(cls, gradient.shape, dtype=torch.bool, device=gradient.device)
        self.gradient, self.test = RowGradient(gradient.value.copy()), test
        return self

    def read(self) -> Tensor:
        return self._dense

    @functools.cached_property
    def _dense(self) -> Tensor:
        return self.test(self.gradient.read())

    def _reduce(self, wanted: bool, *args: Any, **kwargs: Any) -> Any:
        """`all` (`wanted` is True) where zeros pass the test, and `any` where they fail it."""
        if args or kwargs or "_dense" in vars(self) or wanted != (self.test is torch.isfinite):
            return NotImplemented
        marked = self.gradient.clone()
        _map(marked, lambda values: (self.test(values) != wanted).to(values.dtype), self.test)
        return (_norm(marked, math.inf) > 0) != wanted

    forms: ClassVar[dict[str, Callable[..., Any]]] = {
        "detach": lambda self: RowTest(self.gradient, self.test),
        "all": lambda self, *args, **kwargs: self._reduce(True, *args, **kwargs),
        "any": lambda self, *args, **kwargs: self._reduce(False, *args, **kwargs),
        "_is_any_true": lambda self: self._reduce(False),  # what anomaly detection asks
    }


def _is_sparse(gradient: Any) -> bool:
    return isinstance(gradient, RowGradient) and gradient.value.dense is None


def _map(gradient: Any, function: Callable[[Tensor], Tensor], key: Any, is_magnitude: bool = False) -> Any:
    if not _is_sparse(gradient):
        return NotImplemented
    value = gradient.value
    value.rows, value.is_magnitude = value.rows and value.rows.mapped(function, key), is_magnitude
    return gradient


def _scale(operation: Callable[[Tensor, Any], Tensor], gradient: Any, factor: Any, **options: Any) -> Any:
    is_tensor = type(factor) is Tensor and factor.numel() == 1 and factor.dim() <= 2
    if not _is_sparse(gradient) or any(options.values()) or not (is_tensor or isinstance(factor, Real)):
        return NotImplemented
    value = gradient.value
    # A tensor is recognised by what it is and when it was last changed, so that the device is not asked.
    key = (operation, _torch.version(factor)) if is_tensor else (operation, factor)
    operand = (object() if factor.is_inference() else factor) if is_tensor else None
    value.rows = value.rows and value.rows.scaled(lambda v: operation(v, factor).to(v.dtype), key, operand)
    value.is_magnitude = False
    return gradient


def _clamp(gradient: Any, min: Any = None, max: Any = None) -> Any:
    if (
        not all(limit is None or isinstance(limit, Real) for limit in (min, max))
        or (min or 0) > 0
        or (max or 0) < 0
    ):
        return NotImplemented
    return _map(gradient, lambda values: values.clamp(min, max), ("clamp", min, max))


def _power(gradient: Any, exponent: Any) -> Any:
    if not isinstance(exponent, Real) or float(exponent) <= 0:
        return NotImplemented
    return _map(
        gradient, lambda values: values ** float(exponent), ("pow", exponent), is_magnitude=exponent % 2 == 0
    )


def _add(gradient: RowGradient, other: Any, *, alpha: Any = 1) -> Any:
    if not isinstance(other, RowGradient) or other.shape != gradient.shape or other.dtype != gradient.dtype:
        return NotImplemented
    other = other if alpha == 1 else other * alpha
    if not (_is_sparse(gradient) and _is_sparse(other)):
        gradient.read().add_(other.clone().read())
    gradient.value.add_rows(other.value)
    return gradient


def _zero(gradient: RowGradient) -> RowGradient:
    gradient.value.rows = gradient.value.dense = None
    return gradient


def _set_data(gradient: RowGradient, data: Tensor) -> None:
    if isinstance(data, RowGradient):
        source = data.value.copy()
        _zero(gradient).value.add_rows(source)
        gradient.value.dense = source.dense
    else:
        gradient.read().copy_(data)


def _norm(gradient: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    order = options.pop("p", ord)
    order = 2 if order in (None, "fro") else order
    dtype = options.get("dtype") or gradient.dtype
    if (
        not _is_sparse(gradient)
        or dim not in (None, [], ())
        or keepdim
        or isinstance(order, str)
        or order <= 0
    ):
        return NotImplemented
    rows, table = gradient.value.rows, gradient.value.table
    if rows is None:
        return torch.zeros((), dtype=dtype, device=gradient.device)
    return rows.summed().norms(float(order))[table].to(dtype, copy=True)


def _reduce_magnitudes(order: float, gradient: RowGradient, *args: Any, **kwargs: Any) -> Any:
    return (
        _norm(gradient, order) if gradient.value.is_magnitude and not args and not kwargs else NotImplemented
    )


def _unscale(gradients: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """What `GradScaler` calls."""
    if dense := [g.read() if isinstance(g, RowGradient) else g for g in gradients if not _is_sparse(g)]:
        _torch.unscale_(dense, found_inf, inverse_scale)
    for gradient in filter(_is_sparse, gradients):
        overflowed = ~torch.isfinite(_norm(gradient, math.inf))
        found_inf.copy_(torch.maximum(found_inf, overflowed.to(found_inf.dtype)))
        gradient.mul_(inverse_scale)


def _on_a_copy(form: Callable[..., Any]) -> Callable[..., Any]:
    return lambda gradient, *args, **kwargs: form(RowGradient(gradient.value.copy()), *args, **kwargs)


def _on_each(name: str) -> Callable[..., Any]:
    def form(tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(argument, list | tuple) for argument in args):
            return NotImplemented
        kwargs = {"p" if key == "ord" else key: value for key, value in kwargs.items()}
        return [getattr(tensor, name)(*args, **kwargs) for tensor in tensors]

    return form


def _register_forms(forms: dict[str, Callable[..., Any]]) -> None:
    in_place: dict[str, Callable[..., Any]] = {
        "add": _add,
        "mul": functools.partial(_scale, operator.mul),
        "div": functools.partial(_scale, operator.truediv),
        "neg": lambda gradient: _scale(operator.mul, gradient, -1),
        "clamp": _clamp,
        "clip": _clamp,
        "clamp_min": lambda gradient, min: _clamp(gradient, min=min),
        "clamp_max": lambda gradient, max: _clamp(gradient, max=max),
        "abs": lambda gradient: _map(gradient, torch.abs, "abs", is_magnitude=True),
        "square": lambda gradient: _power(gradient, 2),
        "pow": _power,
    }
    for name, form in in_place.items():
        forms[f"{name}_"], forms[name], forms[f"_foreach_{name}_"] = (
            form,
            _on_a_copy(form),
            _on_each(f"{name}_"),
        )
    for test in (torch.isfinite, torch.isnan, torch.isinf):
        forms[test.__name__] = lambda gradient, test=test: (
            RowTest(gradient, test) if _is_sparse(gradient) else NotImplemented
        )
    forms |= {
        "detach": lambda gradient: RowGradient(gradient.value),
        "get_data": lambda gradient: RowGradient(gradient.value),
        "set_data": _set_data,
        "clone": lambda gradient, **_options: RowGradient(gradient.value.copy()),
        "zero_": _zero,
        "float": lambda gradient: gradient if gradient.dtype is torch.float32 else NotImplemented,
        "to": lambda gradient, *args, **kwargs: (
            gradient if gradient.stays(*args, **kwargs) else NotImplemented
        ),
        "linalg_norm": lambda gradient, *args, **kwargs: (
            NotImplemented if args or kwargs else _norm(gradient)
        ),
        "norm": _norm,
        "linalg_vector_norm": _norm,
        "max": functools.partial(_reduce_magnitudes, math.inf),
        "sum": functools.partial(_reduce_magnitudes, 1),
        "_foreach_zero_": _on_each("zero_"),
        "_foreach_norm": _on_each("norm"),
        "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    }


_register_forms(RowGradient.forms)
