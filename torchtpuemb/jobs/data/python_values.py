"""A column of Python's values as an Arrow array. What a value means does not depend on those beside it."""

import contextlib
import datetime
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from torchtpuemb.jobs.data import ids, numbers, times
from torchtpuemb.jobs.data.column import Column, clean, is_text, try_cast
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.proto.job_pb2 import Job
from torchtpuemb.storage.runtime import fetch_array

_USUAL_TYPES = {
    str: pa.string(),
    int: pa.int64(),
    float: pa.float64(),
    np.int64: pa.int64(),
    np.float64: pa.float64(),
    NoneType: pa.null(),
}
_FRACTIONS = (float, np.floating, Decimal)
_LISTS = (list, tuple, set, frozenset, range, np.ndarray, Tensor, Mapping)
# What Arrow raises about a value. Its own errors are of these kinds too.
UNFIT = (TypeError, ValueError, OverflowError, NotImplementedError)

type _Part = tuple[list[int], Column]  # the values of one type, and their positions


def usual_arrays(columns: Mapping[str, Sequence[Any]]) -> dict[str, pa.Array]:
    """The quick way, for those of the columns whose values are None or of one usual type.

    All of one type are converted in one call.
    """
    groups, arrays = defaultdict[type, list[str]](list), {}
    for name, values in columns.items():
        if len(values) == 1:
            groups[type(values[0])].append(name)
            continue
        if len(kinds := set(map(type, values))) > 1:
            kinds.discard(NoneType)
        if len(kinds) == 1:
            groups[kinds.pop()].append(name)
    for kind in groups.keys() & _USUAL_TYPES.keys():
        with contextlib.suppress(*UNFIT):
            joined = list(itertools.chain.from_iterable(map(columns.__getitem__, groups[kind])))
            whole, start = (
                pa.nulls(len(joined)) if kind is NoneType else pa.array(joined, _USUAL_TYPES[kind]),
                0,
            )
            for name in groups[kind]:
                arrays[name] = whole.slice(start, length := len(columns[name]))
                start += length
    return arrays


@dataclass(frozen=True)
class Conversion:
    """How the values of one column become an array, which takes knowing what the job reads them as."""

    name: str
    layout: Job.Input
    where: Callable[[int], str]  # the row of the value at an index
    holds_ids: bool = False
    holds_bags: bool = False
    width: int = 0  # of its vectors

    def __call__(self, values: Sequence[Any]) -> pa.Array:
        if arrays := usual_arrays({self.name: values}):
            return arrays[self.name]
        values = list(map(_plain, values))
        if any(isinstance(value, _LISTS) for value in values):
            return self._lists(values)
        parts = [part for part in self._by_type(values) if part[1].values.null_count < len(part[1])]
        if not parts:
            return pa.nulls(len(values))
        alike = _of_one_type([column.values for _, column in parts]) or [self._texts(c) for _, c in parts]
        order = np.full(len(values), -1)
        order[np.concatenate([positions for positions, _ in parts])] = np.arange(sum(map(len, alike)))
        return pa.concat_arrays(alike).take(pa.array(order, mask=order < 0))

    def _error(self, index: int, value: Any, problem: str) -> JobError:
        return JobError(f"{self.where(index)}, column {self.name!r}: {repr(value)[:60]} {problem}")

    def _by_type(self, values: Sequence[Any]) -> list[_Part]:
        groups = defaultdict[object, list[int]](list)
        for position, value in enumerate(values):
            is_wide = type(value) is int and not -(2**63) <= value < 2**63
            groups[str if is_wide else getattr(value, "dtype", type(value))].append(position)
        parts = []
        for kind, positions in groups.items():
            own = [str(values[position]) if kind is str else values[position] for position in positions]
            at = replace(self, where=_through(self.where, positions))
            parts.append((positions, Column(self.name, at._array(own), self.layout, at.where)))
        return parts

    def _array(self, values: list[Any]) -> pa.Array:
        """Of values that have one type."""
        try:
            return clean(pa.array(values, from_pandas=True), self.layout)
        except UNFIT:
            index = next((n for n, value in enumerate(values) if not _is_fit(value)), 0)
            problem = "is not a text, number, time or list that can be read"
            raise self._error(index, values[index], problem) from None

    def _texts(self, column: Column) -> pa.Array:
        """Values as a text file in the job's layout would have them."""
        values, kind = column.values, column.values.type
        if pa.types.is_duration(kind) or (pa.types.is_boolean(kind) and not self.holds_ids):
            values = pa.array(numbers.numbers(column), from_pandas=True)
        elif pa.types.is_floating(kind):
            values = ids.hashable(column) if self.holds_ids else values.cast(pa.float64())
        texts = column.holding(values).texts()
        is_fraction = pa.types.is_floating(values.type) or pa.types.is_decimal(kind)
        if is_fraction and numbers.uses_decimal_comma(column) and not column.spelling.time_format:
            return pc.replace_substring(texts, ".", ",")
        return texts

    def _lists(self, values: list[Any]) -> pa.Array:
        """As lists, or as lists of ids with weights if any value has those."""
        lists = [_items(value) if isinstance(value, _LISTS) else [] for value in values]
        single = [None if isinstance(value, _LISTS) else value for value in values]
        for positions, column in self._by_type(single):
            for position, items in zip(positions, self._split(column), strict=True):
                lists[position] += items
        offsets = np.cumsum([0, *map(len, lists)], dtype=np.int32)
        rows = np.repeat(np.arange(len(lists)), np.diff(offsets))
        inner = replace(self, where=_through(self.where, rows), holds_bags=False, width=0)
        items = list(itertools.chain.from_iterable(lists))
        if not any(issubclass(kind, _LISTS) for kind in set(map(type, items))):
            return pa.ListArray.from_arrays(offsets, inner(items))
        names, weights = zip(*itertools.starmap(inner._pair, enumerate(items)), strict=True)
        fields = [replace(inner, holds_ids=True)(names), replace(inner, holds_ids=False)(weights)]
        return pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays(fields, ["id", "weight"]))

    def _split(self, column: Column) -> list[list[Any]]:
        """Values that stand beside lists, as lists."""
        if self.width and is_text(column.values):
            return numbers.vectors(column, self.width).tolist()
        if self.holds_bags:
            found = ids.bag_items(column)
            return pa.LargeListArray.from_arrays(found.offsets, found.ids.values).to_pylist()
        return [[value] * (value is not None) for value in column.values.to_pylist()]

    def _pair(self, index: int, item: Any) -> tuple[Any, Any]:
        match item:
            case {"id": name, "weight": weight} | tuple([name, weight]) if self.holds_bags or self.holds_ids:
                if not isinstance(name, _LISTS) and not isinstance(weight, _LISTS):
                    return name, weight
            case _ if not isinstance(item, _LISTS):
                return item, 1
        raise self._error(index, item, "is inside a list, and is neither a single value nor (id, weight)")


def _through(where: Callable[[int], str], positions: Any) -> Callable[[int], str]:
    return lambda index: where(int(positions[index]))


def _plain(value: Any) -> Any:
    """The value in a form that Arrow takes by itself. A time keeps the clock that it was written by."""
    if isinstance(value, Tensor):
        value = fetch_array(value)
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if isinstance(value, pa.Scalar):
        value = value.as_py()
    if isinstance(value, datetime.datetime | datetime.time) and value.tzinfo:
        return value.replace(tzinfo=None)
    if isinstance(value, np.datetime64 | np.timedelta64):  # Arrow has few of their units
        is_day = value.dtype == "datetime64[D]"
        return (value if is_day else value.astype(f"{value.dtype.char}8[us]")).item()
    return None if is_missing(value) else value


def is_missing(value: Any) -> bool:
    if isinstance(value, _FRACTIONS):
        return bool(value != value)
    return value is None or value is np.ma.masked or type(value).__name__ in ("NAType", "NaTType")  # pandas's


def _items(value: Any) -> list[Any]:
    if isinstance(value, Tensor):
        value = fetch_array(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "iuU":
        return value.tolist()
    return list(value.items() if isinstance(value, Mapping) else value)


def _is_fit(value: Any) -> bool:
    with contextlib.suppress(*UNFIT):
        pa.array([value], from_pandas=True)
        return True
    return False


def _of_one_type(arrays: list[pa.Array]) -> list[pa.Array] | None:
    """The arrays in a type that changes none of their values, if there is one beside text."""
    if len({array.type for array in arrays}) == 1:
        return arrays
    if all(map(times.is_time, arrays)):
        found = [try_cast(array, pa.timestamp("us")) for array in arrays]
        return None if None in found else found
    return None
