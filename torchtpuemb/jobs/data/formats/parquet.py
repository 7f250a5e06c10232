"""The reader of Parquet files. A field of a struct is the column `outer.inner`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from torchtpuemb.jobs.data.chunk import Chunk, Source, require_columns

_CHUNK_ROWS = 16384


def has_suffix(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def starts_file(head: bytes) -> bool:
    return head.startswith(b"PAR1\x15")


def read(source: Source, columns: Sequence[str] | None) -> Iterator[Chunk]:
    with pa.OSFile(bytes(source.path)) as stored:
        # Unbuffered, a row group is read whole, and a file may be a single row group.
        file = pyarrow.parquet.ParquetFile(stored, buffer_size=1 << 20, pre_buffer=False)
        pairs = [(name, field.name) for field in file.schema_arrow for name in _flat_names(field)]
        names, outer = [name for name, _ in pairs], dict(pairs)
        found = {column: names[i] for column, i in require_columns(source.path, names, columns).items()}
        done = 0
        for batch in file.iter_batches(_CHUNK_ROWS, columns=sorted({outer[name] for name in found.values()})):
            arrays = dict(
                pair for named in zip(batch.schema, batch.columns, strict=True) for pair in _flattened(*named)
            )
            numbers = np.arange(len(batch)) + done + 1
            done += len(batch)
            progress = done / file.metadata.num_rows
            yield Chunk(source, numbers, {column: arrays[name] for column, name in found.items()}, progress)


def _flat_names(field: pa.Field) -> list[str]:
    if not pa.types.is_struct(field.type):
        return [field.name]
    return [name for inner in field.flatten() for name in _flat_names(inner)]


def _flattened(field: pa.Field, values: pa.Array) -> list[tuple[str, pa.Array]]:
    if not pa.types.is_struct(field.type):
        return [(field.name, values)]
    return [
        pair for inner in zip(field.flatten(), values.flatten(), strict=True) for pair in _flattened(*inner)
    ]
