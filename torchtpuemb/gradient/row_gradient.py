"""`RowGradient`: what `backward()` leaves on a table's `grad`, and the operations that keep it sparse."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchtpuemb import _torch
from torchtpuemb.gradient.sparse import Scaling
from torchtpuemb.gradient.table_gradient import TableGradient
from torchtpuemb.storage.proxy import GET_DATA, SET_DATA, Proxy, Shortcuts, by_function
from torchtpuemb.storage.runtime import runtime_of


class RowGradient(Proxy):
    """The gradient of a table, which holds only the rows that were looked up.

    It can be used as any `[rows, dim]` tensor. Accumulating, scaling, clipping, norms, `clone` and checks
    for finite values cost only those rows. Anything else makes it dense, or raises if it is sharded.
    """

    value: TableGradient
    is_own_alias = True  # it has no history to lose, and autograd detaches it twice in each step

    @staticmethod
    def __new__(cls: Any, value: TableGradient) -> Any:
        shape, dtype, device = value.space.signatures[value.table]
        self = _torch.wrapper(cls, shape, dtype=dtype, device=device)
        self.value = value
        return self

    def read(self) -> Tensor:
        return self.value.densified()

    def to_sparse(self, *args: Any, **kwargs: Any) -> Tensor:
        """A coalesced sparse tensor. Not for XLA, which has none."""
        value = self.value
        if (
            args
            or kwargs
            or value.dense is not None
            or value.sparse is None
            or value.space.exchange.is_sharded
        ):
            return self.read().to_sparse(*args or ([] if kwargs else [1]), **kwargs)
        own = value.sparse.summed().of_tables([value.table])
        ids = value.space.send([torch.from_numpy(own.rows[0] - value.space.partition.starts[value.table])])
        return torch.sparse_coo_tensor(ids[None], own.values, self.shape, check_invariants=False).coalesce()

    def __deepcopy__(self, memo: dict[int, Any]) -> "RowGradient":
        return RowGradient(self.value.copy())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"RowGradient(shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}')"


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

    shortcuts: ClassVar[Shortcuts] = by_function(
        detach=lambda self: RowTest(self.gradient, self.test),
        all=lambda self, *args, **kwargs: self._reduce(True, *args, **kwargs),
        any=lambda self, *args, **kwargs: self._reduce(False, *args, **kwargs),
        _is_any_true=lambda self: self._reduce(False),  # what anomaly detection asks
    )


def _is_sparse(gradient: Any) -> bool:
    return isinstance(gradient, RowGradient) and gradient.value.dense is None


def _map(gradient: Any, function: Callable[[Tensor], Tensor], key: Any, is_magnitude: bool = False) -> Any:
    if not _is_sparse(gradient):
        return NotImplemented
    value = gradient.value
    value.sparse, value.is_magnitude = value.sparse and value.sparse.mapped(function, key), is_magnitude
    return gradient


def _scale(scaling: Scaling, gradient: Any, factor: Any, **options: Any) -> Any:
    is_tensor = type(factor) is Tensor and factor.numel() == 1 and factor.dim() <= 2
    if not _is_sparse(gradient) or any(options.values()) or not (is_tensor or isinstance(factor, Real)):
        return NotImplemented
    value = gradient.value
    known = runtime_of(factor.device).peek(factor) if is_tensor else [factor]
    if value.sparse and known:
        value.sparse = value.sparse.scaled(scaling, known[0])
    elif value.sparse:
        value.sparse = value.sparse.scaled_on_device(scaling, value.table, factor)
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
    gradient.value.add_sparse(other.value)
    return gradient


def _zero(gradient: RowGradient) -> RowGradient:
    gradient.value.sparse = gradient.value.dense = None
    return gradient


def _set_data(gradient: RowGradient, data: Tensor) -> None:
    if isinstance(data, RowGradient):
        other = data.value.copy()
        _zero(gradient).value.add_sparse(other)
        gradient.value.dense = other.dense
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
    sparse, table = gradient.value.sparse, gradient.value.table
    if sparse is None:
        return torch.zeros((), dtype=dtype, device=gradient.device)
    return sparse.summed().norms(float(order))[table].to(dtype, copy=True)


def _default_norm(gradient: RowGradient, *args: Any, **kwargs: Any) -> Any:
    """The 2-norm, if `linalg.norm` is given no order. Its others are norms of matrices."""
    return NotImplemented if args or kwargs else _norm(gradient)


def _reduce_magnitudes(order: float, gradient: RowGradient, *args: Any, **kwargs: Any) -> Any:
    return (
        _norm(gradient, order) if gradient.value.is_magnitude and not args and not kwargs else NotImplemented
    )


def _test(test: Callable[[Tensor], Tensor], gradient: RowGradient) -> Any:
    return RowTest(gradient, test) if _is_sparse(gradient) else NotImplemented


def _unscale(gradients: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """Undo loss scaling and note overflows, for `GradScaler`."""
    if dense := [g.read() if isinstance(g, RowGradient) else g for g in gradients if not _is_sparse(g)]:
        _torch.unscale_(dense, found_inf, inverse_scale)
    for gradient in filter(_is_sparse, gradients):
        overflowed = ~torch.isfinite(_norm(gradient, math.inf))
        found_inf.copy_(torch.maximum(found_inf, overflowed.to(found_inf.dtype)))
        gradient.mul_(inverse_scale)


def _alias(gradient: RowGradient) -> RowGradient:
    return RowGradient(gradient.value)


def _on_a_copy(shortcut: Callable[..., Any]) -> Callable[..., Any]:
    return lambda gradient, *args, **kwargs: shortcut(RowGradient(gradient.value.copy()), *args, **kwargs)


def _on_each(method: str) -> Callable[..., Any]:
    def shortcut(tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(argument, list | tuple) for argument in args):
            return NotImplemented
        kwargs = {"p" if key == "ord" else key: value for key, value in kwargs.items()}
        return [getattr(tensor, method)(*args, **kwargs) for tensor in tensors]

    return shortcut


_IN_PLACE: dict[str, Callable[..., Any]] = {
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
_FOR_LISTS = ("add_", "mul_", "div_", "neg_", "clamp_min_", "clamp_max_", "abs_", "pow_", "zero_", "norm")

RowGradient.shortcuts = {
    GET_DATA: _alias,
    SET_DATA: _set_data,
    torch.linalg.norm: _default_norm,
    torch.linalg.vector_norm: _norm,
} | by_function(
    **{f"{name}_": shortcut for name, shortcut in _IN_PLACE.items()},
    **{name: _on_a_copy(shortcut) for name, shortcut in _IN_PLACE.items()},
    **{f"_foreach_{name}": _on_each(name) for name in _FOR_LISTS},
    **{test.__name__: functools.partial(_test, test) for test in (torch.isfinite, torch.isnan, torch.isinf)},
    detach=_alias,
    clone=lambda gradient, **_options: RowGradient(gradient.value.copy()),
    zero_=_zero,
    float=lambda gradient: gradient if gradient.dtype is torch.float32 else NotImplemented,
    to=lambda gradient, *args, **kwargs: gradient if gradient.stays(*args, **kwargs) else NotImplemented,
    norm=_norm,
    linalg_norm=_default_norm,
    linalg_vector_norm=_norm,
    max=functools.partial(_reduce_magnitudes, math.inf),
    sum=functools.partial(_reduce_magnitudes, 1),
    _amp_foreach_non_finite_check_and_unscale_=_unscale,
)
