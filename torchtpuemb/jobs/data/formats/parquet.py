"""The reader of Parquet files."""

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
        names = file.schema_arrow.names
        found = {column: names[i] for column, i in require_columns(source.path, names, columns).items()}
        done = 0
        for batch in file.iter_batches(_CHUNK_ROWS, columns=sorted(set(found.values()))):
            arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
            numbers = np.arange(len(batch)) + done + 1
            done += len(batch)
            progress = done / file.metadata.num_rows
            yield Chunk(source, numbers, {column: arrays[name] for column, name in found.items()}, progress)
