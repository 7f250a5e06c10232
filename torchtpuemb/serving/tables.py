"""The tables of an exported model."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from torchtpuemb import _torch
from torchtpuemb.config import Feature, KeyedTable, Table
from torchtpuemb.lookup.plain import LookedUp, Rows, is_real_id, look_up_feature, positions, unpack_bags
from torchtpuemb.nn.stored import StoredTables
from torchtpuemb.serving.formats import FORMATS, Quantize, dense


class Packed(NamedTuple):
    """A table's rows in one of the `FORMATS`. A keyed table's follow its keys, and end in one of zeros."""

    stored: Tensor
    quantize: Quantize | None
    largest: float
    sorted_keys: Tensor | None  # with one more at the end, for that row


class ServingTable(nn.Module):
    """One table. Its tensors are plain attributes, which `torch.export` takes only if the program reads them.

    They move with `to()` and are in the `state_dict`, as buffers would be.
    """

    def __init__(self, config: Table | KeyedTable, packed: Packed, dtype: torch.dtype) -> None:
        super().__init__()
        self.config, self.dtype = dataclasses.replace(config, initializer=None), dtype  # that of its outputs
        self.stored, self.quantize, self.largest, self.sorted_keys = packed
        self.like = self.stored.new_zeros(1, dtype=torch.float32) if self.quantize == "float16" else None
        # Models ask their first parameter for their device and type.
        self.marker = nn.Parameter(self.stored.new_zeros(1, dtype=dtype), requires_grad=False)

    @property
    def weight(self) -> Any:
        return self.stored if self.quantize is None else QuantizedWeight(self._rows())

    def keys(self) -> Tensor:
        if self.sorted_keys is None:
            raise TypeError(f"table {self.config.name!r} is not keyed")
        return self.sorted_keys[:-1]

    def _rows(self) -> Rows:
        if self.quantize is None and _torch.is_transforming():
            return Rows(self.stored)
        return FORMATS[self.quantize].rows(self.stored, self.config.dim, self.largest, self.like)

    def look_up(self, feature: Feature, combiner: str, given: Any) -> LookedUp:
        values, offsets, weights = unpack_bags(given)
        values = _integers(feature, "ids", values)
        if offsets is not None:
            offsets = _checked_offsets(feature, _integers(feature, "offsets", offsets), values)
        if weights is not None and (combiner == "max" or not feature.is_combined):
            raise ValueError(f"feature {feature.name!r} is not a weighted sum, so it takes no weights")
        if (keys := self.sorted_keys) is not None:
            rows = torch.searchsorted(keys, values := dense(values))
            rows = torch.where(keys[rows] == values, rows, keys.shape[0] - 1)
            if feature.padding_id is not None:
                rows = torch.where(is_real_id(values, feature.padding_id), rows, -1)
                feature = dataclasses.replace(feature, padding_id=-1)
            values = rows
        vectors, mask = look_up_feature(self._rows(), feature, combiner, (values, offsets, weights))
        return vectors if vectors.dtype is self.dtype else vectors.to(self.dtype), mask

    def _tensors(self) -> dict[str, Tensor]:
        """Those that torch does not know of. Rows that are tied to a dense layer are a parameter."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        self.dtype = fn(self.stored.new_empty(0, dtype=self.dtype)).dtype
        for name, tensor in self._tensors().items():
            probe = fn(tensor.new_empty(0))  # another type changes only the outputs
            setattr(self, name, fn(tensor) if probe.dtype is tensor.dtype else tensor.to(probe.device))
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: tensor for name, tensor in self._tensors().items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        *_, missing, _, errors = args
        state_dict.setdefault(f"{prefix}marker", self.marker)  # commit ca46169 had none
        for name, own in self._tensors().items():
            if (given := state_dict.pop(prefix + name, None)) is None:
                missing.append(prefix + name)
            elif (given.shape, given.dtype) != (own.shape, own.dtype):
                errors.append(
                    f"{prefix}{name} must be {own.dtype} of shape {list(own.shape)}, "
                    f"not {given.dtype} of shape {list(given.shape)}"
                )
            else:
                own.copy_(given)
        super()._load_from_state_dict(state_dict, prefix, *args)
        if self.stored.is_floating_point():
            self.largest = largest_of(self.stored)

    def extra_repr(self) -> str:
        return f"{self.stored.shape[0]}, {self.config.dim}, quantize={self.quantize!r}"


def largest_of(values: Tensor) -> float:
    """The size of the largest value, which is infinite if any is not finite."""
    return float(torch.stack(values.aminmax()).abs().max().nan_to_num(torch.inf, torch.inf))


def _integers(feature: Feature, role: str, given: Any) -> Tensor:
    given = given if isinstance(given, Tensor) else torch.as_tensor(given)
    if given.is_floating_point() or given.dtype is torch.bool:
        raise TypeError(f"feature {feature.name!r}: {role} must be integers, not {given.dtype}")
    return given if given.dtype is torch.int64 else given.long()


def _checked_offsets(feature: Feature, offsets: Tensor, ids: Tensor) -> Tensor:
    """Torch's operators would pass over ids, or read beyond their end."""
    if not _torch.is_transforming():
        # The steps add up to at least the number of ids less what the ends miss, and to more if one is down.
        steps = offsets.diff().abs().sum() + 2 * (offsets[0].abs() + (offsets[-1] - ids.shape[0]).abs())
        message = f"feature {feature.name!r}: offsets must rise from 0 to the number of ids"
        _torch.assert_in_program(steps == ids.shape[0], message)
    return dense(offsets)


class ServingTables(StoredTables):
    """A collection's tables by name, and its features. A table that is given as None was left out."""

    features: dict[str, Feature] = {}  # noqa: RUF012  (a table of that name must not take the attribute)

    def __init__(self, tables: Mapping[str, Any], features: Mapping[str, Feature]) -> None:
        self._names = list(tables)
        self._left_out = [name for name, table in tables.items() if table is None]
        super().__init__([table for table in tables.values() if table is not None])
        self.features = dict(features)

    def __getitem__(self, name: str) -> Any:
        if name in self._left_out:
            raise KeyError(f"table {name!r} was left out of the export, as no feature reads it; give it one")
        return super().__getitem__(name)

    def rename_format_1(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Give today's names to a collection's entries from commit ca46169, which numbered its tables."""
        children = {child: name for name, child in self.named_children()}
        for number, name in enumerate(self._names):
            for old, new in ((f"weights.{number}", "stored"), (f"maps.{number}.keys", "sorted_keys")):
                if (value := state_dict.pop(prefix + old, None)) is not None and name not in self._left_out:
                    state_dict[f"{prefix}tables.{children[self[name]]}.{new}"] = value

    def look_up(self, batch: Mapping[str, Any]) -> Iterator[tuple[str, LookedUp]]:
        for name, feature in self.features.items():
            if name in batch:
                table = self[feature.table]
                yield name, table.look_up(feature, table.config.combiner, batch[name])


class QuantizedWeight:
    """A quantized table's `weight`. Only what needs its values unpacks them."""

    requires_grad, ndim = False, 2

    def __init__(self, rows: Rows) -> None:
        self._rows, self.dtype, self.device = rows, rows.dtype, rows.stored.device
        self.shape = torch.Size([rows.stored.shape[0], rows.dim])

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __len__(self) -> int:
        return self.shape[0]

    def _unpacked(self) -> Tensor:
        return self._rows.vectors(positions(self._rows.stored))

    def __getitem__(self, index: Any) -> Tensor:
        if isinstance(index, Tensor) and index.dtype is torch.int64:
            return self._rows.vectors(torch.where(index < 0, index + len(self), index))
        return self._unpacked()[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._unpacked(), name)

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _torch.tree_map_only(cls, cls._unpacked, (args, kwargs or {}))
        return function(*args, **kwargs)


def _once_unpacked(special: str) -> Callable[..., Any]:
    return lambda weight, *others: getattr(weight._unpacked(), special)(*others)


# Python looks these up on the class, past `__getattr__`.
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_OTHERS = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "bool", "iter", "contains", "array")
for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_OTHERS):
    setattr(QuantizedWeight, f"__{_name}__", _once_unpacked(f"__{_name}__"))
