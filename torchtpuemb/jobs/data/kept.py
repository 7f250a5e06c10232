"""The columns that `predict --keep` carries from its files to its output, as they are written there."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from torchtpuemb.jobs.data import formats
from torchtpuemb.jobs.data.chunk import Chunk, Source
from torchtpuemb.jobs.data.column import is_list, list_lengths, try_cast
from torchtpuemb.jobs.data.formats import delimited, parquet, tfrecord
from torchtpuemb.jobs.peers import ALONE, Peers


class KeptColumns:
    """Some columns of all the rows of some files. A column that the files lack is an error at once.

    Each of the `peers` gives its own sources.

    Attributes:
        schema: A column has its own type if all the files are Parquet and agree on it. Otherwise it is text.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        names: Sequence[str],
        model_reads: Sequence[str],
        peers: Peers = ALONE,
    ) -> None:
        self._sources = [dataclasses.replace(source, as_written=True) for source in sources]
        self._names, self._model_reads = list(dict.fromkeys(names)), model_reads
        types = [
            own for theirs in peers.each(lambda: list(map(self._types_in, self._sources))) for own in theirs
        ]
        formats.require_occurring(self._sources, self._names, peers)
        self.schema = pa.schema(
            (name, _shared({own.get(name, pa.string()) for own in types})) for name in self._names
        )

    def batches(self) -> Iterator[pa.RecordBatch]:
        for source in self._sources:
            has_only_lists = formats.reader_of(source) is tfrecord.read
            for chunk in self._chunks(source):
                yield pa.record_batch([_values(chunk, f, has_only_lists) for f in self.schema], self.schema)

    def _chunks(self, source: Source) -> Iterator[Chunk]:
        # A header is known by the names that are asked for, so it takes the model's to get the model's rows.
        others = self._model_reads if formats.reader_of(source) is delimited.read else []
        return formats.read_chunks(source, list(dict.fromkeys([*others, *self._names])))

    def _types_in(self, source: Source) -> dict[str, pa.DataType]:
        with formats.explained(source.path):
            if formats.reader_of(source) is parquet.read:
                return parquet.column_types(source, self._names)
        next(self._chunks(source), None)  # checks its header
        return {}


def _shared(types: set[pa.DataType]) -> pa.DataType:
    """One type that loses nothing of any of these. Each file has its own numbering of categories."""
    types = {kind.value_type if pa.types.is_dictionary(kind) else kind for kind in types} - {pa.null()}
    if len(types) == 1:
        return types.pop()
    return pa.int64() if types and all(map(pa.types.is_signed_integer, types)) else pa.string()


def _values(chunk: Chunk, field: pa.Field, has_only_lists: bool) -> pa.Array:
    values = chunk.arrays.get(field.name)
    if values is None or pa.types.is_null(values.type):
        return pa.nulls(len(chunk), field.type)
    if has_only_lists:
        lengths = list_lengths(values)
        firsts = values.flatten().take(pa.array(lengths.cumsum() - 1, mask=lengths != 1))
        return (
            pc.if_else(lengths > 1, as_texts(values), as_texts(firsts))
            if lengths.max() > 1
            else as_texts(firsts)
        )
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    return as_texts(values) if field.type == pa.string() else values.cast(field.type)


def as_texts(values: pa.Array) -> pa.Array:
    """Values of any type as texts. Lists and maps become JSON, and bytes that are no text become hex."""
    if is_list(values) and values.type.value_type == pa.float32():  # 0.1, and not 0.10000000149011612
        values = values.cast(pa.list_(pa.string())).cast(pa.list_(pa.float64()))
    if not isinstance(values, pa.ExtensionArray) and (texts := try_cast(values, pa.string())) is not None:
        return texts
    return pa.array([value if value is None else _text(value) for value in values.to_pylist()], pa.string())


def _text(value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=_text)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return value.hex()
    return str(value)
