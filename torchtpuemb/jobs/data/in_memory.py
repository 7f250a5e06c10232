"""Rows that a program holds, as chunks: a dict of lists, an Arrow table or a pandas DataFrame."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from torchtpuemb.jobs.data.chunk import Chunk, Source, find_columns, folded, require_columns
from torchtpuemb.jobs.data.python_values import UNFIT, Conversion, is_missing, usual_arrays
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.jobs.job import spec
from torchtpuemb.proto.job_pb2 import Job
from torchtpuemb.storage.runtime import fetch_array

_NAME = Path("the input")


def describe_row(index: int) -> str:
    return f"row {index + 1} (index {index})"


class _InMemory(Source):
    def where(self, row: int) -> str:
        return describe_row(row - 1)


class RowReader:
    """The reader of the columns that a job's model takes. Names are matched as those of a file are."""

    def __init__(self, job: Job) -> None:
        self._source, self._wanted = _InMemory(_NAME, job.input), spec.input_columns(job)
        self._conversions = _conversions(job)
        self._find = functools.lru_cache(16)(functools.partial(find_columns, _NAME, wanted=self._wanted))

    def chunks(self, rows: Any, size: int) -> Iterator[Chunk]:
        """The rows in order, at most `size` at a time."""
        names, columns = _names_and_columns(rows)
        if len(positions := self._find(names)) < len(self._wanted):
            names, columns = self._with_inner_columns(names, columns)
            positions = require_columns(_NAME, names, self._wanted)
        given = {name: columns[position] for name, position in positions.items()}
        arrays = usual_arrays({name: values for name, values in given.items() if type(values) is list})
        arrays |= {name: self._array(name, values) for name, values in given.items() if name not in arrays}
        first, length = self._wanted[0], len(arrays[self._wanted[0]])
        for name, values in arrays.items():
            if len(values) != length:
                raise JobError(f"column {name!r} has {len(values)} values, but {first!r} has {length}")
        for start in range(0, length, size):
            own = arrays if length <= size else {n: v.slice(start, size) for n, v in arrays.items()}
            yield Chunk(self._source, np.arange(start, min(start + size, length)) + 1, own, 1.0)

    def _array(self, name: str, values: Any) -> pa.Array:
        if isinstance(values, pa.ChunkedArray):
            return values.chunk(0) if values.num_chunks == 1 else _in_one_piece(values)
        if isinstance(values, pa.Array):
            return values
        if isinstance(values, Tensor):
            values = fetch_array(values)
        if getattr(values, "ndim", 0) == 1 and values.dtype != object:
            with contextlib.suppress(*UNFIT):  # such as categories of several types
                return self._array(name, pa.array(values, from_pandas=True))
        is_column = getattr(values, "ndim", isinstance(values, Sequence))
        if not is_column or isinstance(values, str | bytes):
            raise JobError(
                f"column {name!r} must be a list with a value for each row, got {repr(values)[:60]}; "
                "for one row, give a list of one"
            )
        return self._conversions[name](list(values))

    def _with_inner_columns(self, names: tuple[str, ...], columns: Any) -> tuple[tuple[str, ...], list[Any]]:
        """Also `outer.inner` for each wanted one that is a field of a struct, or a key of dicts."""
        found = [(name, columns[position]) for position, name in enumerate(names)]
        absent = [folded(name) for name in self._wanted if name not in self._find(names)]
        for outer, values in found:  # it grows by the fields, which may have their own
            if any(name.startswith(f"{folded(outer)}.") for name in absent):
                inner = _fields(
                    values, {n.removeprefix(f"{folded(outer)}.").partition(".")[0] for n in absent}
                )
                found += [
                    (f"{outer}.{key}", own) for key, own in inner.items() if f"{outer}.{key}" not in names
                ]
        return tuple(name for name, _ in found), [values for _, values in found]


def _names_and_columns(rows: Any) -> tuple[tuple[str, ...], Sequence[Any]]:
    if isinstance(rows, pa.Table | pa.RecordBatch):
        return tuple(rows.schema.names), rows.columns
    # pandas gives one row far sooner than all the columns. Only a row of objects has each value as it was.
    if hasattr(rows, "iloc") and rows.ndim == 2 and len(rows) == 1 and (row := rows.iloc[0]).dtype == object:
        values = [[None if type(value) is not str and is_missing(value) else value] for value in row.tolist()]
        return tuple(map(str, rows.columns.tolist())), values
    if hasattr(rows, "items"):
        pairs = list(rows.items())
        return tuple([str(name) for name, _ in pairs]), [values for _, values in pairs]
    raise TypeError(f"expected a dict of lists, an Arrow table or a DataFrame, got {type(rows).__name__}")


def _in_one_piece(values: pa.ChunkedArray) -> pa.Array:
    """Categories become their values first, since each piece may have its own."""
    is_coded = pa.types.is_dictionary(values.type)
    return (values.cast(values.type.value_type) if is_coded else values).combine_chunks()


def _fields(values: Any, wanted: set[str]) -> dict[str, Any]:
    """The inner columns of structs or dicts. A `wanted` key is there even if no dict has it."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        is_struct = pa.types.is_struct(values.type)
        return dict(zip(values.type.names, values.flatten(), strict=True)) if is_struct else {}
    if isinstance(values, Mapping):
        return dict(values)
    if not all(isinstance(value, Mapping) or is_missing(value) for value in values):
        return {}
    dicts = [value if isinstance(value, Mapping) else {} for value in values]
    keys = list(dict.fromkeys(key for value in dicts for key in value))
    keys += wanted - {folded(str(key)) for key in keys}
    return {key: [value.get(key) for value in dicts] for key in keys}


def _conversions(job: Job) -> dict[str, Conversion]:
    found = {name: Conversion(name, job.input, describe_row) for name in spec.input_columns(job)}
    for name, block in spec.numbers(job):
        bags = {"holds_ids": True, "holds_bags": True} if block.weight_of else {}
        found[name] = replace(found[name], width=block.width or found[name].width, **bags)  # type: ignore[arg-type]
    for feature in spec.features(job):
        for name in feature.columns if not feature.own_rows else ():
            holds_bags = feature.block.bags or found[name].holds_bags
            found[name] = replace(found[name], holds_ids=True, holds_bags=holds_bags)
    return found
