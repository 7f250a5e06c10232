"""The file that `predict` writes: Parquet, or CSV that is safe to open in a spreadsheet."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from torchtpuemb.jobs.data.formats import parquet
from torchtpuemb.jobs.data.kept import as_texts

_GROUP_ROWS, _GROUP_BYTES = 1 << 17, 64 << 20
_MAY_BE_FORMULA = r"^([\t\r\n]|\s*[=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}])"  # full-width signs count too
_HARMLESS = r"^ *-((\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?)? *$"  # a negative number, or a dash for no value


def write(path: Path, schema: pa.Schema, parts: Iterable[pa.RecordBatch]) -> int:
    """Write the rows in the format that the path's suffix names, and return their number."""
    if parquet.has_suffix(path):
        writer = pyarrow.parquet.ParquetWriter(path, schema)
    else:
        names = _kept_as_text(pa.array(schema.names)).to_pylist()
        schema = pa.schema(
            zip(names, (k if _is_number(k) else pa.string() for k in schema.types), strict=True)
        )
        parts = (pa.record_batch(list(map(_cells, part.columns)), schema) for part in parts)
        writer = pyarrow.csv.CSVWriter(path, schema)
    rows = 0
    with writer:
        for group in _row_groups(parts):
            writer.write_table(group)
            rows += len(group)
    return rows


def _row_groups(parts: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    waiting, rows, size = [], 0, 0
    for part in parts:
        waiting.append(part)
        rows, size = rows + len(part), size + part.nbytes
        if rows >= _GROUP_ROWS or size >= _GROUP_BYTES:
            yield pa.Table.from_batches(waiting)
            waiting, rows, size = [], 0, 0
    if waiting:
        yield pa.Table.from_batches(waiting)


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or kind in (pa.float32(), pa.float64())


def _cells(values: pa.Array) -> pa.Array:
    return values if _is_number(values.type) else _kept_as_text(as_texts(values))


def _kept_as_text(texts: pa.Array) -> pa.Array:
    """With an apostrophe before each text that a spreadsheet would run as a formula, even in quotes."""
    is_formula = pc.and_not(*(pc.match_substring_regex(texts, p) for p in (_MAY_BE_FORMULA, _HARMLESS)))
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", texts, ""), texts)
