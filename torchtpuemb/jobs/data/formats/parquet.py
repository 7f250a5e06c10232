"""The reader of Parquet files. A field of a struct is the column `outer.inner`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from torchtpuemb._paths import AnyPath
from torchtpuemb.jobs.data.chunk import Chunk, Source, require_columns
from torchtpuemb.jobs.data.formats import streams

_CHUNK_ROWS = 16384


class _Leaf(NamedTuple):
    """A column that is no struct."""

    name: str
    outermost: str  # the file's own column that it is, or is inside
    values: pa.Array


def has_suffix(path: AnyPath) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def starts_file(head: bytes) -> bool:
    return head.startswith(b"PAR1\x15")


def read(source: Source, columns: Sequence[str] | None) -> Iterator[Chunk]:
    with _opened(source, columns) as (file, found):
        needed, bounds = sorted({leaf.outermost for leaf in found.values()}), np.cumsum([0, *_lengths(file)])
        start, stop = source.start, bounds[-1] if source.stop is None else min(source.stop, bounds[-1])
        groups = np.flatnonzero((bounds[1:] > start) & (bounds[:-1] < stop)).tolist()
        if not groups:
            return
        done = bounds[groups[0]]
        # A remote file is read by Python, which Arrow's threads must not call while it exits.
        for whole in file.iter_batches(_CHUNK_ROWS, groups, needed, use_threads=source.is_local):
            first, last = np.clip([start - done, stop - done], 0, len(whole))
            batch, numbers = whole[first:last], np.arange(first, last) + done + 1
            done += len(whole)
            flat = {leaf.name: leaf.values for leaf in _leaves(batch.schema, batch.columns)}
            arrays = {column: flat[leaf.name] for column, leaf in found.items()}
            yield Chunk(source, numbers, arrays, float((min(done, stop) - start) / (stop - start)))


def row_groups(source: Source) -> list[int]:
    """The number of rows in each."""
    with _opened(source, []) as (file, _):
        return _lengths(file)


def _lengths(file: pyarrow.parquet.ParquetFile) -> list[int]:
    return [file.metadata.row_group(number).num_rows for number in range(file.num_row_groups)]


def column_types(source: Source, columns: Sequence[str]) -> dict[str, pa.DataType]:
    with _opened(source, columns) as (_, found):
        return {column: leaf.values.type for column, leaf in found.items()}


@contextmanager
def _opened(
    source: Source, columns: Sequence[str] | None
) -> Iterator[tuple[pyarrow.parquet.ParquetFile, dict[str, _Leaf]]]:
    """The file, and each of the columns in it, without rows."""
    with streams.stored_file(source.path) as stored:
        # Unbuffered, a row group is read whole, and a file may be a single row group.
        file = pyarrow.parquet.ParquetFile(stored, buffer_size=1 << 20, pre_buffer=False)
        schema = file.schema_arrow
        leaves = list(_leaves(schema, [pa.nulls(0, kind) for kind in schema.types]))
        positions = require_columns(source.path, [leaf.name for leaf in leaves], columns)
        yield file, {column: leaves[position] for column, position in positions.items()}


def _leaves(fields: Sequence[pa.Field], arrays: Sequence[pa.Array], outermost: str = "") -> Iterator[_Leaf]:
    for field, values in zip(fields, arrays, strict=True):
        if pa.types.is_struct(field.type):
            yield from _leaves(field.flatten(), values.flatten(), outermost or field.name)
        else:
            yield _Leaf(field.name, outermost or field.name, values)
