"""A tensor that is stored in some other form, and yields its plain value to operations that need it."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from torchtpuemb import _torch

_DETACH = torch.ops.aten.detach.default
# What a proxy answers from its own shape and autograd state.
_VALUE_PROPERTIES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_METADATA = {
    *("size", "dim", "ndimension", "numel", "nelement", "stride", "storage_offset", "element_size"),
    *("is_floating_point", "is_complex", "is_contiguous", "is_inference", "is_shared", "get_device"),
    *("requires_grad_", "detach_", "retain_grad", "register_hook", "register_post_accumulate_grad_hook"),
    *("backward", "grad", "has_names", "_is_view", "__len__", "__hash__", "__dir__", "__delete__"),
    *("_has_compatible_shallow_copy_type", "is_conj", "is_neg"),
}


class Proxy(Tensor):
    """Subclasses give `read()`, and `forms`: operations, by name, that can do without the plain value.

    Both of torch's hooks are needed. Python callers are caught by `__torch_function__`, before XLA rewrites
    in-place operations. Autograd and DDP call from C++, and reach only `__torch_dispatch__`.
    """

    forms: ClassVar[dict[str, Callable[..., Any]]] = {}

    def read(self) -> Tensor:
        """The plain value. Unless `is_copy`, changing it changes this tensor."""
        raise NotImplementedError

    @property
    def is_copy(self) -> bool:
        return False

    def write(self, value: Tensor) -> None:
        """Store a changed copy."""
        raise NotImplementedError

    def stays(self, *args: Any, **kwargs: Any) -> bool:
        """Whether `to` with these arguments has nothing to do."""
        probe = torch.empty(0, dtype=self.dtype, device=self.device)
        return probe.to(*args, **kwargs) is probe

    def detached_by_autograd(self) -> Tensor:
        return self.forms["detach"](self)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name in ("__get__", "__set__"):
            attribute = getattr(function.__self__, "__name__", "")
            name = f"{name[2:5]}_{attribute}" if attribute in _VALUE_PROPERTIES else "size"
        if name in _METADATA:
            with _torch.without_subclasses():
                return function(*args, **kwargs)
        # The functions of `nn.init` come here before they turn autograd off.
        with torch.no_grad() if getattr(function, "__module__", "") == "torch.nn.init" else nullcontext():
            return _call(function, name, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is _DETACH:
            return args[0].detached_by_autograd()
        name = function.overloadpacket.__name__
        return _torch.dispatch_on_xla(
            lambda args, kwargs: _call(function, name, args, kwargs), args, kwargs or {}
        )


def _call(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if args and isinstance(args[0], Proxy):
        form = args[0].forms.get(name)
    else:  # an operation on a list of tensors
        leaves = _torch.tree_leaves((args, kwargs))
        form = next(leaf for leaf in leaves if isinstance(leaf, Proxy)).forms.get(name)
        form = form if name.startswith(("_foreach_", "_amp_foreach_")) else None
    if form and kwargs.get("out") is None and (result := form(*args, **kwargs)) is not NotImplemented:
        return result
    return _call_on_values(function, args, kwargs)


def _call_on_values(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    values: dict[int, tuple[Proxy, Tensor, int]] = {}

    def read(proxy: Proxy) -> Tensor:
        if id(proxy) not in values:
            value = proxy.read()
            values[id(proxy)] = proxy, value, _torch.version(value)
        return values[id(proxy)][1]

    plain_args, plain_kwargs = _torch.tree_map_only(Proxy, read, (tuple(args), kwargs))
    result = function(*plain_args, **plain_kwargs)
    # On XLA the in-place operations on lists leave the versions as they were.
    name = getattr(function, "__name__", "")
    listed = args[0] if name.startswith("_foreach_") and name.endswith("_") else ()
    for proxy, value, version in values.values():
        if _torch.version(value) != version or any(proxy is member for member in listed):
            if value.requires_grad and torch.is_grad_enabled():
                raise RuntimeError(
                    "a table that requires grad can be changed in place only under torch.no_grad()"
                )
            if proxy.is_copy:
                proxy.write(value)
            result = proxy if result is value else result
        elif proxy.is_copy:
            result = _torch.tree_map_only(Tensor, functools.partial(_guard, copy=value), result)
    return result


def _guard(result: Tensor, copy: Tensor) -> Tensor:
    is_view = not isinstance(result, Proxy) and _torch.is_view_of(result, copy)
    return ReadOnly(result) if is_view and not result.requires_grad else result


class ReadOnly(Proxy):
    """A view of a copy. A change to it would be lost, so it refuses changes."""

    value: Tensor

    @staticmethod
    def __new__(cls: Any, value: Tensor) -> Any:
        self = _torch.wrapper(cls, value.shape, dtype=value.dtype, device=value.device)
        self.value = value
        return self

    def read(self) -> Tensor:
        with torch.inference_mode(False):
            return self.value.clone()

    @property
    def is_copy(self) -> bool:
        return True

    def write(self, value: Tensor) -> NoReturn:
        raise RuntimeError(
            "a slice of a sharded table is a copy, so changing it would change nothing; "
            "write `table[index] = value`, or use te.load"
        )

    forms: ClassVar[dict[str, Callable[..., Any]]] = dict.fromkeys(
        ("detach", "get_data"), lambda self: ReadOnly(self.value)
    )
