"""The tensors of a keyed table, which keep its rows and its keys one state wherever torch takes them."""

import copy
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from torchtpuemb import _torch
from torchtpuemb.keys import averaging
from torchtpuemb.keys.averaging import Term
from torchtpuemb.keys.keys import Keys
from torchtpuemb.keys.map import KeyMap, SavedMap
from torchtpuemb.storage import proxy
from torchtpuemb.storage.proxy import Proxy, Shortcuts
from torchtpuemb.storage.span import Span
from torchtpuemb.storage.stack import TABLE_DTYPES
from torchtpuemb.storage.view import TableView, span_of

_ASSIGNMENTS = {proxy.SET_DATA} | proxy.functions("copy_", "_foreach_copy_", "__setitem__")
_COPIES = {proxy.GET_DATA} | proxy.functions(
    "clone", "detach", "contiguous", "to", "cpu", "cuda", "float", "double"
)
_PASS_KEYS_ON = _ASSIGNMENTS | _COPIES | averaging.SCALINGS | averaging.SUMS


class Keyed:
    """A tensor with a keyed table's rows, or with a weighted sum of them, that knows their keys.

    Copies and weighted sums of it know them too, and assigning one to a table assigns the keys.
    """

    __slots__ = ()

    row_keys: Keys

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.stack:
            _check_same_keys([one for one in _torch.tree_leaves((args, kwargs)) if isinstance(one, Keyed)])
        if function not in _PASS_KEYS_ON:
            return _run(function, types, args, kwargs)
        if not proxy.is_for_lists(function):
            return _Operation(function, args, kwargs).finish(_run(function, types, args, kwargs))
        operations = [
            _Operation(function, [[one[k]] if isinstance(one, list | tuple) else one for one in args], kwargs)
            for k in range(len(args[0]))
        ]
        result = _run(function, types, args, kwargs)
        finished = [one.finish(own) for one, own in zip(operations, result or args[0], strict=True)]
        return result and finished


class KeyedTensor(Keyed, Tensor):
    """A `Keyed` tensor with memory of its own."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with self.row_keys.lock:
            if not isinstance(self, nn.Parameter):
                return self.detach().clone()
            return _parameter(
                _plain(self).detach().clone(), copy.deepcopy(self.row_keys, memo), self.requires_grad
            )

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A parameter keeps its keys, and so does a running average.

        A model's `state_dict` has an entry for them, and holds plain tables that open without this library.
        """
        if isinstance(self, nn.Parameter):
            return _parameter, (_plain(self).detach(), self.row_keys, self.requires_grad)
        if self.row_keys.is_computed and self.row_keys.is_average:
            return with_keys, (_plain(self), self.row_keys)
        return _plain(self).__reduce_ex__(protocol)


class KeyedView(Keyed, TableView):
    """A `Keyed` tensor that is one table of a stack."""

    __slots__ = ("row_keys",)

    @staticmethod
    def __new__(cls: Any, span: Span, keys: Keys) -> Any:
        self = TableView.__new__(cls, span)
        self.row_keys = keys
        return self

    def _companions(self) -> tuple[Any, ...]:
        return (self.row_keys,)

    def _leave_for(self, span: Span) -> None:
        super()._leave_for(span)
        self.row_keys = self.row_keys.copied()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with self.row_keys.lock:
            return super().__deepcopy__(memo)


def with_keys(tensor: Tensor, keys: Keys | None) -> Tensor:
    """The same rows, as those of `keys`. Without keys or values, `tensor` itself."""
    if keys is None or tensor.is_meta:
        return tensor
    if isinstance(tensor, TableView):
        return KeyedView(tensor.span, keys)
    # A view keeps its base alive, and XLA would copy the table to it in every program that writes rows.
    keyed = (
        tensor.as_subclass(KeyedTensor) if tensor.requires_grad else _torch.detached_as(KeyedTensor, tensor)
    )
    keyed.row_keys = keys
    return keyed


def keys_of(tensor: Tensor) -> Keys | None:
    """The keys that a tensor's rows are for, if it knows."""
    return tensor.row_keys if isinstance(tensor, Keyed) else None


def _plain(tensor: KeyedTensor) -> Tensor:
    with _torch.without_subclasses():
        return tensor.as_subclass(Tensor)


def _parameter(values: Tensor, keys: Keys, requires_grad: bool) -> Tensor:
    return nn.Parameter(with_keys(values, keys), requires_grad)


def _check_same_keys(copies: Sequence[Any]) -> None:
    first = copies[0].row_keys
    if any(not np.array_equal(first.saved().keys, one.row_keys.saved().keys) for one in copies[1:]):
        raise RuntimeError(
            f"these copies of the keyed table {first.config.name!r} have given their rows to different keys, "
            "so they cannot be combined row by row; match the rows by te.retrieve's keys"
        )


def _run(function: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call one of torch's functions as if no tensor had keys."""
    if proxy.is_metadata(function) or not any(issubclass(kind, Proxy) for kind in types):
        with _torch.without_subclasses():
            return function(*args, **kwargs)
    if function == proxy.SET_DATA and isinstance(args[0], KeyedTensor):
        return _run(function, (), (args[0], args[1].read()), kwargs)
    plain_args, plain_kwargs = _torch.tree_map_only(KeyedTensor, _plain, (tuple(args), kwargs))
    result = Proxy.__torch_function__(function, types, plain_args, plain_kwargs)
    return args[0] if args and result is plain_args[0] else result


class _Operation:
    """The keys of one operation's result. They are worked out before it runs, and set after."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        kwargs = dict(kwargs)
        out, operands = kwargs.pop("out", None), _torch.tree_leaves((args, kwargs))
        self._function = function
        self._changed = operands[0] if function in _ASSIGNMENTS or proxy.is_in_place(function) else out
        keyed: list[Any] = [one for one in operands if isinstance(one, Keyed)]
        self._source: Any = keyed[-1] if keyed else None  # whose keys the result has
        self._gain, self._is_sum = 1.0, False
        self._newcomers: averaging.Newcomers | None = None
        if not keyed or any(one.shape != keyed[0].shape for one in keyed):
            self._source = None
        elif function in _ASSIGNMENTS or function in _COPIES:
            if (keys := keyed[-1].row_keys).is_computed:
                self._gain, self._newcomers = keys.gain, keys.newcomers
        elif function in averaging.SCALINGS and len(keyed) > 1:
            self._source = None
        else:
            self._add_up(list(map(self._term, keyed)), args, kwargs)

    def _term(self, tensor: Any) -> Term:
        keys = tensor.row_keys
        # A table's own gain counts only while it is being changed, as by `mul_` and then `add_`.
        gain = keys.gain if keys.is_computed or tensor is self._changed else 1.0
        return Term(tensor, keys.saved(), gain, keys.newcomers)

    def _add_up(self, terms: list[Term], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        gain = averaging.gain_of(self._function, args, kwargs, terms)
        self._source, self._gain = averaging.newest_of(terms).tensor, 1.0 if gain is None else gain
        is_plain = averaging.stays_plain(self._function, terms)
        if averaging.are_related(terms):
            self._newcomers, self._is_sum = averaging.newcomers_of(terms), len(terms) > 1 and not is_plain
        elif is_plain:
            self._source = None
        else:
            _check_same_keys([term.tensor for term in terms])

    def finish(self, result: Any) -> Any:
        """Give the keys to the tensor that was changed, or to a result that is like the table."""
        source, target = self._source, self._changed
        if self._function == proxy.SET_DATA and isinstance(target, KeyedTensor):
            target.row_keys = (
                target.row_keys.handed_over()
            )  # its aliases keep the old rows, and so the old keys
        if source is None:
            return result
        if target is None:
            if not _is_like(result, source):
                return result
            is_alias = span_of(source).stack.holds(result)
            target = result = with_keys(result, source.row_keys if is_alias else source.row_keys.copied())
            if is_alias:
                return result
        elif not isinstance(target, Keyed) or target.shape != source.shape:  # type: ignore[attr-defined]
            return result
        else:
            self._pass_keys_to(target)

        keys, newcomers = target.row_keys, self._newcomers
        if newcomers and (self._is_sum or not keys.is_computed):
            with torch.no_grad():
                span_of(target).write(newcomers.rows, (self._gain * newcomers.values).to(target.dtype))
            newcomers = None
        keys.gain, keys.newcomers, keys.is_average = self._gain, newcomers, keys.is_average or self._is_sum
        return result

    def _pass_keys_to(self, target: Any) -> None:
        theirs = self._source.row_keys
        own = target.row_keys
        if own is not theirs and not np.array_equal(own.saved().keys, (saved := theirs.saved()).keys):
            own.replace(KeyMap.from_saved(own.config, saved))
        own.is_average = theirs.is_average


def _is_like(result: Any, table: Tensor) -> bool:
    """Whether `result` could be a table's rows, and is outside any autograd graph."""
    is_alike = (
        type(result) in (Tensor, TableView) and result.shape == table.shape and result.dtype in TABLE_DTYPES
    )
    return is_alike and not (result.requires_grad or result.is_meta)


class MapTensor(Proxy):
    """A keyed table's map in a `state_dict`. Like the rows, it follows the table until it is copied."""

    __slots__ = ("row_keys", "saved")

    row_keys: Keys
    saved: SavedMap  # kept, so that an address that was read stays valid

    @staticmethod
    def __new__(cls: Any, keys: Keys) -> Any:
        saved = keys.saved()
        self = _torch.wrapper(cls, saved.array.shape, dtype=torch.int64, device="cpu")
        self.row_keys, self.saved = keys, saved
        return self

    @property
    def is_copy(self) -> bool:
        return True

    def read(self) -> Tensor:
        self.saved = self.row_keys.saved()
        with torch.inference_mode(False):
            return torch.from_numpy(self.saved.array)

    def _copy(self, source: Tensor, non_blocking: bool = False) -> Tensor:
        if source.dtype is not torch.int64:
            self.write(source)
        config = self.row_keys.config
        self.row_keys.replace(KeyMap.from_saved(config, SavedMap(config, source.numpy(force=True))))
        return self

    def _to(self, *args: Any, **kwargs: Any) -> Any:
        return self if self.stays(*args, **kwargs) else NotImplemented

    def write(self, value: Tensor) -> None:
        raise RuntimeError(
            f"the keys of table {self.row_keys.config.name!r} can be copied, but not computed; "
            "average only the floating-point entries of a state_dict"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.read().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    shortcuts: ClassVar[Shortcuts] = proxy.by_function(copy_=_copy, to=_to) | dict.fromkeys(
        [proxy.GET_DATA, *proxy.functions("detach", "cpu", "contiguous")],
        lambda self: MapTensor(self.row_keys),
    )


def _for_another_process(tensor: KeyedTensor) -> Any:
    """Send a copy of a `state_dict`'s rows. Torch would share them, and they would outrun their keys."""
    return (tensor if isinstance(tensor, nn.Parameter) else tensor.clone()).__reduce_ex__(2)


ForkingPickler.register(KeyedTensor, _for_another_process)
torch.serialization.add_safe_globals([KeyedView, _parameter, with_keys])
