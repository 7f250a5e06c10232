"""The base of the tensors that stand for a table or for its gradient."""

import functools
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from types import MethodWrapperType
from typing import Any, ClassVar, NoReturn

import numpy as np
import torch
from torch import Tensor

from torchtpuemb import _torch

Shortcuts = dict[Any, Any]  # from torch's function to ours

GET_DATA, SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]


def functions(*names: str) -> set[Any]:
    """Every spelling of some of torch's operations: method, operator, function and ATen operation."""
    found = set()
    for name in names:
        operator = f"__i{name[:-1]}__" if name.endswith("_") else f"__{name}__"
        spellings = [getattr(owner, name, None) for owner in (Tensor, torch, torch.ops.aten)]
        if not any(spellings):  # it would otherwise cost a whole table, unnoticed
            warnings.warn(f"torch {torch.__version__} has no operation {name!r}", stacklevel=2)
        found |= set(filter(callable, [*spellings, getattr(Tensor, operator, None)]))
    return found


def by_function(**shortcuts: Callable[..., Any]) -> Shortcuts:
    """`shortcuts`, under each of the `functions` that their names stand for."""
    return {function: shortcut for name, shortcut in shortcuts.items() for function in functions(name)}


_RESHAPES = functions("view", "reshape", "flatten")
_DETACH = torch.ops.aten.detach.default
# The properties that have values, and the functions that a proxy answers from its shape and autograd state.
_VALUE_PROPERTIES = {getattr(Tensor, name) for name in ("data", "T", "mT", "H", "mH", "real", "imag")}
_METADATA = {torch.autograd.backward, torch.autograd.grad} | functions(
    *("size", "dim", "ndimension", "numel", "nelement", "stride", "storage_offset", "element_size"),
    *("is_floating_point", "is_complex", "is_contiguous", "is_inference", "is_shared", "get_device"),
    *("requires_grad_", "detach_", "retain_grad", "register_hook", "register_post_accumulate_grad_hook"),
    *("backward", "_is_view", "__len__", "__hash__", "__dir__", "is_conj", "is_neg"),
    "_has_compatible_shallow_copy_type",
)


def is_metadata(function: Any) -> bool:
    """Whether `function` needs none of a tensor's values."""
    if type(function) is MethodWrapperType:  # it gets, sets or deletes a property
        return function.__self__ not in _VALUE_PROPERTIES
    return function in _METADATA


def is_for_lists(function: Any) -> bool:
    """Whether `function` treats each tensor of a list, by torch's convention for names."""
    return getattr(function, "__name__", "").startswith(("_foreach_", "_amp_foreach_", "_fused_"))


def is_in_place(function: Any) -> bool:
    """Whether `function` changes its first argument, by torch's convention for names."""
    name = getattr(function, "__name__", "")
    return name.endswith("_") and not name.endswith("__")


class Proxy(Tensor):
    """A tensor that is stored in some other way, and yields its plain value to operations that need it.

    Subclasses give `read()`, and `shortcuts`: operations that can do without the plain value, or else return
    `NotImplemented`. Both of torch's hooks are needed. Python callers are caught by `__torch_function__`,
    before in-place operations are rewritten for a device that records them. Autograd and DDP call from C++,
    and reach only `__torch_dispatch__`.
    """

    shortcuts: ClassVar[Shortcuts] = {}
    is_own_alias: ClassVar[bool] = False  # whether autograd may take it as it is for its detached self

    def read(self) -> Tensor:
        """The plain value. Unless `is_copy`, changing it changes this tensor."""
        raise NotImplementedError

    @property
    def is_copy(self) -> bool:
        return False

    def write(self, value: Tensor) -> None:
        """Store a changed copy."""
        raise NotImplementedError

    def run_on_own_rows(
        self, function: Any, operation: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """The result of a function that has this among its arguments, or `NotImplemented`."""
        return NotImplemented

    def stays(self, *args: Any, **kwargs: Any) -> bool:
        """Whether `to` with these arguments has nothing to do."""
        probe = torch.empty(0, dtype=self.dtype, device=self.device)
        return probe.to(*args, **kwargs) is probe

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if is_metadata(function):
            with _torch.without_subclasses():
                return function(*args, **kwargs or {})
        # The functions of `nn.init` come here before they turn autograd off.
        with torch.no_grad() if getattr(function, "__module__", "") == "torch.nn.init" else nullcontext():
            return _call(function, function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is _DETACH:
            return args[0] if args[0].is_own_alias else args[0].shortcuts[Tensor.detach](args[0])
        return _torch.outside_dispatch(
            lambda args, kwargs: _call(function, function.overloadpacket, args, kwargs), args, kwargs or {}
        )


def _call(function: Any, operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    subjects = _torch.tree_leaves((args, kwargs)) if is_for_lists(operation) else args[:1]
    shortcut = next((one.shortcuts.get(operation) for one in subjects if isinstance(one, Proxy)), None)
    if shortcut and kwargs.get("out") is None and (result := shortcut(*args, **kwargs)) is not NotImplemented:
        return result
    for proxy in [one for one in _torch.tree_leaves((args, kwargs)) if isinstance(one, Proxy)]:
        if (result := proxy.run_on_own_rows(function, operation, args, kwargs)) is not NotImplemented:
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
    # On some devices the in-place operations on lists leave the versions as they were.
    listed = args[0] if is_for_lists(function) and is_in_place(function) else ()
    if _is_collective(function) and (copies := [entry for entry in values.values() if entry[0].is_copy]):
        _torch.wait_for_collectives(result)  # which leave the versions too, and may not have finished
        listed = [proxy for proxy, value, _ in copies if not torch.equal(value, proxy.read())]
    for proxy, value, version in values.values():
        if _torch.version(value) != version or any(proxy is member for member in listed):
            if proxy.requires_grad and torch.is_grad_enabled():
                raise RuntimeError(
                    "a table that requires grad can be changed in place only under torch.no_grad()"
                )
            if proxy.is_copy:
                proxy.write(value)
            result = proxy if result is value else result
        elif proxy.is_copy:
            result = _torch.tree_map_only(Tensor, functools.partial(_guard, function, proxy, value), result)
            if isinstance(result, np.ndarray) and proxy.is_floating_point():
                result.setflags(write=False)  # a change to it would be lost
    return result


def _is_collective(function: Any) -> bool:
    is_operation = getattr(function, "namespace", None) == "c10d"
    return is_operation or (getattr(function, "__module__", None) or "").startswith("torch.distributed")


def _guard(function: Any, proxy: Proxy, copy: Tensor, result: Tensor) -> Tensor:
    """`result`, unless it is a view of the `copy` of `proxy`, to which a change would be lost."""
    if isinstance(result, Proxy) or not _torch.is_view_of(result, copy) or result.requires_grad:
        return result
    # By the operation, since on XLA a transposed tensor has the strides of a reshaped one.
    is_reshaped = getattr(function, "overloadpacket", function) in _RESHAPES and result.dtype is copy.dtype
    return Reshaped(proxy, result.shape) if is_reshaped else ReadOnly(result)


class Reshaped(Proxy):
    """All of a proxy that reads as a copy, in another shape. DDP broadcasts a parameter as one."""

    whole: Proxy

    @staticmethod
    def __new__(cls: Any, whole: Proxy, shape: torch.Size) -> Any:
        self = _torch.wrapper(cls, shape, dtype=whole.dtype, device=whole.device)
        self.whole = whole.detach()
        return self

    def read(self) -> Tensor:
        return self.whole.read().view(self.shape)

    @property
    def is_copy(self) -> bool:
        return True

    def write(self, value: Tensor) -> None:
        self.whole.write(value.view(self.whole.shape))

    shortcuts: ClassVar[Shortcuts] = dict.fromkeys(
        [GET_DATA, *functions("detach")], lambda self: Reshaped(self.whole, self.shape)
    )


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
            self._latest = self.value.clone()  # kept, so that an address that was read stays valid
        return self._latest

    @property
    def is_copy(self) -> bool:
        return True

    def write(self, value: Tensor) -> NoReturn:
        raise RuntimeError(
            "a slice of a sharded or half-precision table is a copy, so changing it would change nothing; "
            "write `table[index] = value`, or use te.load"
        )

    shortcuts: ClassVar[Shortcuts] = dict.fromkeys(
        [GET_DATA, *functions("detach")], lambda self: ReadOnly(self.value)
    )
