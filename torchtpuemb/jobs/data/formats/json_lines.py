"""The reader of JSON Lines: one object on each line.

A key inside an inner object is the column `outer.inner`.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from torchtpuemb.jobs.data.chunk import Chunk, Source, find_columns, folded
from torchtpuemb.jobs.data.column import is_list
from torchtpuemb.jobs.data.formats import streams


def read(source: Source, columns: Sequence[str] | None) -> Iterator[Chunk]:
    def wanted(table: pa.Table) -> dict[str, pa.Array]:
        positions = find_columns(source.path, table.column_names, columns)
        return {column: table.column(i).combine_chunks() for column, i in positions.items()}

    for block in streams.text_blocks(source):
        table = _parse_quickly(block.text)
        numbers = np.arange(block.lines) + block.first_line
        if table is None or len(table) != block.lines:
            numbers = numbers[[bool(line.strip()) for line in block.text.splitlines()]]
        arrays = wanted(table) if table is not None and len(table) == len(numbers) else None
        is_inexact = _may_be_respelled if source.as_written else _may_be_rounded
        if arrays is None or any(map(is_inexact, arrays.values())) or _wants_object(source, columns, table):
            arrays = wanted(_parse_slowly(source, block))
        yield Chunk(source, numbers, arrays, block.progress)


def _wants_object(source: Source, columns: Sequence[str] | None, table: pa.Table) -> bool:
    """Whether a column that is wanted as it is written holds objects, of which `table` has the keys."""
    prefixes = tuple(f"{folded(column)}." for column in columns or ()) if source.as_written else ()
    return bool(prefixes) and any(folded(name).startswith(prefixes) for name in table.column_names)


def _parse_quickly(text: bytes) -> pa.Table | None:
    """The rows as Arrow reads them. None if a line is wrong or very long, or a key has several types."""
    reading = pyarrow.json.ReadOptions(block_size=max(len(text) // pa.cpu_count() + 1, 1 << 20))
    try:
        table = pyarrow.json.read_json(pa.BufferReader(text), reading)
        # Arrow would turn texts that look like times into UTC, and they may be ids or local times.
        if texts := [(f.name, _with_texts(f.type)) for f in table.schema if "timestamp[" in str(f.type)]:
            parsing = pyarrow.json.ParseOptions(explicit_schema=pa.schema(texts))
            table = pyarrow.json.read_json(pa.BufferReader(text), reading, parsing).select(table.column_names)
    except pa.ArrowInvalid:
        return None
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    return table


def _with_texts(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _with_texts(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_with_texts(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _may_be_rounded(values: pa.Array) -> bool:
    """Arrow makes a float of an integer above 2**63, as many ids are."""
    if is_list(values):
        return _may_be_rounded(values.flatten())
    if pa.types.is_struct(values.type):
        return any(map(_may_be_rounded, values.flatten()))
    return pa.types.is_floating(values.type) and (pc.max(pc.abs(values)).as_py() or 0) >= 2**53


def _may_be_respelled(values: pa.Array) -> bool:
    """Arrow would give 1.5 for 1.50, and 2.0 for a 2 beside it."""
    return pa.types.is_floating(values.type) or pa.types.is_nested(values.type)


class _Written(float):
    """A number with a fraction or an exponent, and its text."""

    def __init__(self, text: str) -> None:
        self.text = text


def _as_written(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return value.text if isinstance(value, _Written) else json.dumps(value, ensure_ascii=False)


def _parse_slowly(source: Source, block: streams.Block) -> pa.Table:
    """The rows as Python reads them. A key whose values have no one exact type holds texts."""
    rows, decoder = [], json.JSONDecoder(parse_float=_Written if source.as_written else None)
    for number, line in enumerate(block.text.splitlines(), block.first_line):
        if not line.strip():
            continue
        try:
            row = decoder.decode(line.decode().removeprefix("\ufeff"))
            if not isinstance(row, dict):
                raise ValueError("it is not in braces")
            rows.append(dict(_flattened(row, keeps_objects=source.as_written)))
        except (ValueError, RecursionError) as error:
            reason = re.sub(r": line 1 column (\d+).*", r" at character \1", str(error))
            raise source.error(number, f"each line must be one whole JSON object: {reason}") from None
    names = dict.fromkeys(name for row in rows for name in row)
    if source.as_written:
        return pa.table({n: pa.array([_as_written(row.get(n)) for row in rows], pa.string()) for n in names})
    own = {folded(name): spelling.bag_separator for name, spelling in source.layout.spellings.items()}
    separators = {name: own.get(folded(name)) or source.layout.bag_separator or "|" for name in names}
    return pa.table({name: _array([row.get(name) for row in rows], separators[name]) for name in names})


def _flattened(row: dict[str, Any], keeps_objects: bool, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        if isinstance(value, dict):
            yield from _flattened(value, keeps_objects, f"{prefix}{key}.")
        if keeps_objects or not isinstance(value, dict):
            yield prefix + key, value


def _array(values: list[Any], separator: str) -> pa.Array:
    """One key's values. A text beside lists is split here, since the texts of a list are single ids."""
    if any(isinstance(value, list) for value in values):
        values = [value.split(separator) if isinstance(value, str) else value for value in values]
    return _nested(values)


def _nested(values: list[Any]) -> pa.Array:
    """Values in the shape that Arrow gives them. A lone one beside lists or weighted ids becomes one too."""
    kinds = {type(value) for value in values} - {type(None)}
    if list in kinds:
        lists = [value if isinstance(value, list) else [value] * (value is not None) for value in values]
        offsets = np.cumsum([0, *map(len, lists)], dtype=np.int32)
        return pa.ListArray.from_arrays(offsets, _nested([item for items in lists for item in items]))
    if dict in kinds:
        objects = [value if isinstance(value, dict) else {"id": value, "weight": 1} for value in values]
        keys = list(dict.fromkeys(key for one in objects for key in one))
        fields = [_nested([one.get(key) for one in objects]) for key in keys]
        return pa.StructArray.from_arrays(fields, keys, mask=pa.array([value is None for value in values]))
    if kinds in ({bool}, {int}, {float}, {int, float}):
        with contextlib.suppress(pa.ArrowInvalid, OverflowError):
            return pa.array(values)
    texts = (value if value is None or isinstance(value, str) else json.dumps(value) for value in values)
    return pa.array(texts, pa.string())
