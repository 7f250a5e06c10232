"""The tensors of a keyed table, which keep its rows and its keys one state wherever torch takes them.

Weight averaging, by torch, by Lightning or by hand, is arithmetic between a table and an older copy of it.
The copy lacks the keys that came since, so its rows for them are unused or another key's. In the result
those rows start from the newer table's, and the keys are the newer table's.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from torchtpuemb import _torch
from torchtpuemb.keys.keys import Keys
from torchtpuemb.keys.map import KeyMap, SavedMap
from torchtpuemb.storage import proxy
from torchtpuemb.storage.proxy import Proxy, Shortcuts
from torchtpuemb.storage.span import Span
from torchtpuemb.storage.stack import TABLE_DTYPES
from torchtpuemb.storage.view import TableView, span_of

_ASSIGNMENTS = {proxy.SET_DATA} | proxy.functions("copy_", "_foreach_copy_", "__setitem__")
_COPIES = proxy.functions("clone", "to", "cpu", "cuda", "float", "double")
_SUMS = proxy.functions("add", "lerp", "_foreach_add", "_foreach_lerp")


class KeyedView(TableView):
    """The rows of a keyed table, or values that were computed from them, with the keys that they are for."""

    __slots__ = ("row_keys",)

    row_keys: Keys

    @staticmethod
    def __new__(cls: Any, span: Span, keys: Keys) -> Any:
        self = TableView.__new__(cls, span)
        self.row_keys = keys
        return self

    def _companions(self) -> tuple[Any, ...]:
        return (self.row_keys,)

    def _leave_for(self, span: Span) -> None:
        super()._leave_for(span)
        self.row_keys = _ComputedKeys(self.row_keys, origin=None)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if proxy.is_metadata(function):
            return super().__torch_function__(function, types, args, kwargs)
        out = (kwargs or {}).get("out")
        if is_listed := proxy.is_for_lists(function):
            calls = list(zip(*(given for given in args if isinstance(given, list | tuple)), strict=False))
        else:
            calls = [(*args, *(given for given in (kwargs or {}).values() if given is not out))]
        mixtures = [_Mixture.of(function, operands, out) for operands in calls]
        result = super().__torch_function__(function, types, args, kwargs)
        results = [
            mixture.finish(own) if mixture else own
            for mixture, own in zip(mixtures, (result or calls) if is_listed else [result], strict=True)
        ]
        return (result and results) if is_listed else results[0]


class _ComputedKeys(Keys):
    """The keys of values that were computed from a keyed table, as they were at the time.

    Args:
        origin: The tensor that has the rows themselves, unless these values are a plain copy of them.
        is_mixed: Whether some rows were computed from those of two keys.
    """

    def __init__(self, keys: Keys, origin: KeyedView | None, is_mixed: bool = False) -> None:
        super().__init__(keys.config, keys.lock, keys.saved())
        self.origin, self.is_mixed = origin, is_mixed


class _Mixture:
    """What one operation does to keys. It is made before the operation runs, and finished after.

    Args:
        keyed: Its operands that have keys, in order.
        changed: The tensor that it writes to, if any.
    """

    def __init__(self, function: Any, keyed: Sequence[KeyedView], changed: KeyedView | None) -> None:
        self._changed, self._is_copy = changed, function in _COPIES
        self._is_mixed = any(getattr(one.row_keys, "is_mixed", False) for one in keyed)
        self._restart: tuple[np.ndarray, Tensor] | None = None
        self._newest = keyed[-1]
        if len(keyed) < 2 or (function in _ASSIGNMENTS and not self._is_mixed):
            return
        saved = [one.row_keys.saved() for one in keyed]
        if function not in _ASSIGNMENTS:
            self._newest = max(keyed, key=lambda one: one.row_keys.saved().totals.admissions)
        rows = np.unique(np.concatenate([self._newest.row_keys.saved().rows_unlike(one) for one in saved]))
        self._is_mixed |= len(rows) > 0
        if len(rows) and (changed is not None or function in _SUMS):
            self._restart, self._is_mixed = (rows, self._newest_values(rows, saved)), False

    @classmethod
    def of(cls, function: Any, operands: Sequence[Any], out: Any) -> Self | None:
        """None if the operation has no keys to pass on, or nowhere to put them."""
        changed = operands[0] if function in _ASSIGNMENTS or proxy.is_in_place(function) else out
        keyed = [one for one in operands if isinstance(one, KeyedView)]
        if not keyed or not isinstance(changed, KeyedView | None):
            return None
        shape = (keyed[0] if changed is None else changed).shape
        return cls(function, alike, changed) if (alike := [k for k in keyed if k.shape == shape]) else None

    @property
    def _origin(self) -> KeyedView:
        origin = getattr(self._newest.row_keys, "origin", None)
        return self._newest if origin is None else origin

    def _newest_values(self, rows: np.ndarray, saved: Sequence[SavedMap]) -> Tensor:
        newest, origin = self._newest.row_keys.saved(), self._origin
        if not all(map(newest.can_follow, saved)) or len(newest.rows_unlike(origin.row_keys.saved())):
            raise RuntimeError(
                f"these copies of the keyed table {origin.row_keys.config.name!r} have given their rows to "
                "different keys, so their weights cannot be combined. Keep a running average in eval(), "
                "where it admits no keys of its own; or match the rows by the keys from te.retrieve"
            )
        return origin.span.read(rows)

    def finish(self, result: Any) -> Any:
        """Give the keys to the tensor that was changed, or to a result that is like the table."""
        newest, changed = self._newest, self._changed
        if changed is None:
            if not _is_computed_from(result, newest):
                return result
            origin = None if self._is_copy and self._origin is newest else self._origin
            changed = result = KeyedView(
                span_of(result), _ComputedKeys(newest.row_keys, origin, self._is_mixed)
            )
        elif changed.row_keys is not newest.row_keys:
            saved = newest.row_keys.saved()
            if not np.array_equal(changed.row_keys.saved().keys, saved.keys):
                changed.row_keys.replace(KeyMap.from_saved(changed.row_keys.config, saved))
        if self._restart:
            changed.span.write(self._restart[0], self._restart[1].to(changed.dtype))
            if isinstance(changed.row_keys, _ComputedKeys):
                changed.row_keys.origin, changed.row_keys.is_mixed = None, False
        return result


def _is_computed_from(result: Any, table: KeyedView) -> bool:
    """Whether `result` is new values in the shape of `table`, outside any autograd graph."""
    is_alike = type(result) is Tensor and result.shape == table.shape and result.dtype in TABLE_DTYPES
    return is_alike and not (result.requires_grad or result.is_meta or table.span.stack.holds(result))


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

    def write(self, value: Tensor) -> None:
        raise RuntimeError(
            f"the keys of table {self.row_keys.config.name!r} can be copied, but not computed; "
            "average only the floating-point entries of a state_dict"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.read().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    shortcuts: ClassVar[Shortcuts] = proxy.by_function(copy_=_copy) | dict.fromkeys(
        [proxy.GET_DATA, *proxy.functions("detach", "cpu")], lambda self: MapTensor(self.row_keys)
    )


def keys_of(tensor: Tensor) -> Keys | None:
    """The keys that a tensor's rows are for, if it knows."""
    return tensor.row_keys if isinstance(tensor, KeyedView) else None


torch.serialization.add_safe_globals([KeyedView])
