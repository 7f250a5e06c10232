"""The reader of TFRecord files of `tf.train.Example`.

Each record is a row, and each feature a column of lists.
"""

import struct
from collections.abc import Iterator, Sequence

import google_crc32c
import numpy as np
import pyarrow as pa

from torchtpuemb.jobs.data.chunk import Chunk, Source, find_columns
from torchtpuemb.jobs.data.column import try_cast
from torchtpuemb.jobs.data.formats import streams, wire
from torchtpuemb.jobs.data.formats.gathering import gather, gather_strings
from torchtpuemb.tensorflow.leveldb_table import masked

_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")  # a length with its checksum; the record's
_BYTES, _FLOATS, _INTEGERS = 1, 2, 3  # the fields of a tf.train.Feature


def starts_record(head: bytes) -> bool:
    return len(head) >= _HEADER.size and masked(google_crc32c.value(head[:8])) == _HEADER.unpack_from(head)[1]


def read(source: Source, columns: Sequence[str] | None) -> Iterator[Chunk]:
    first = 1
    for records, progress in _record_blocks(source):
        chunk = Chunk(source, np.arange(len(records)) + first, {}, progress)
        try:
            chunk.arrays.update(_parse(chunk, records, columns))
        except wire.Malformed as error:
            raise source.error(first + error.args[0], "this record is not a tf.train.Example") from None
        yield chunk
        first += len(records)


def _record_blocks(source: Source) -> Iterator[tuple[list[bytes], float]]:
    """The file's records, with their checksums tested, and the share of the file that has been read."""
    records: list[bytes] = []
    content, number, size = b"", 1, 0
    with streams.opened(source.path) as stream:
        while more := stream.content.read(max(streams.BLOCK_BYTES, len(content))):
            content, at = content + more, 0
            while at + _HEADER.size <= len(content):
                length, start = _HEADER.unpack_from(content, at)[0], at + _HEADER.size
                stop = start + length
                if length > streams.LONGEST_ROW or stop + _FOOTER.size > len(content):
                    _check_length(source, number, content[at:start])
                    break
                record = content[start:stop]  # a wrong length gives a wrong checksum too
                if masked(google_crc32c.value(record)) != _FOOTER.unpack_from(content, stop)[0]:
                    raise source.error(number, "this record is damaged: its checksum is wrong")
                records.append(record)
                number, at = number + 1, stop + _FOOTER.size
            content, size = content[at:], size + at
            if streams.is_block(size, len(records)):
                yield records, stream.progress
                records, size = [], 0
    if content:
        raise source.error(number, "the file ends inside this record, so it was cut short")
    if records:
        yield records, 1


def _check_length(source: Source, number: int, header: bytes) -> None:
    if not starts_record(header):
        raise source.error(number, "no TFRecord starts here: the checksum of its length is wrong")
    if _HEADER.unpack(header)[0] > streams.LONGEST_ROW:
        raise streams.too_long(source, number)


def _parse(chunk: Chunk, records: list[bytes], columns: Sequence[str] | None) -> dict[str, pa.Array]:
    buffer, rows = np.frombuffer(b"".join(records), np.uint8), np.arange(len(records), dtype=np.int32)
    bounds = np.cumsum([0, *map(len, records)], dtype=np.int32)
    parts = wire.fields(buffer, wire.Spans(bounds[:-1], bounds[1:], rows, rows, rows))
    if len(other := parts.rows[parts.numbers != 1]):
        problem = "this record is not a tf.train.Example; a SequenceExample or other message cannot be read"
        raise chunk.source.error(chunk.row_numbers[other[0]], problem)

    # An Example holds a map, whose entries have a key and a Feature, which holds one list.
    entries = wire.fields(buffer, parts)
    halves = wire.fields(buffer, entries)
    keys, features = halves.numbered(1), halves.numbered(2)
    lists = wire.fields(buffer, features)
    if len(other := lists.rows[lists.numbers > _INTEGERS]):
        raise wire.Malformed(other[0])
    encoded = gather_strings(buffer, keys.starts, keys.stops, pa.binary()).dictionary_encode()
    names = [name.decode(errors="replace") for name in encoded.dictionary.to_pylist()]
    key_of_entry = np.full(len(entries.rows), len(names), np.min_scalar_type(len(names)))
    key_of_entry[keys.parents] = encoded.indices.to_numpy()
    key_of_list = key_of_entry[features.parents[lists.parents]]
    order = np.argsort(key_of_list, kind="stable")
    starts = np.searchsorted(key_of_list[order], np.arange(len(names) + 1))
    # TensorFlow writes the keys of a map in no fixed order.
    return {
        column: _column(chunk, column, buffer, lists.taken(order[starts[key] : starts[key + 1]]))
        for column, key in sorted(find_columns(chunk.source.path, names, columns).items())
    }


def _column(chunk: Chunk, name: str, buffer: np.ndarray, lists: wire.Spans) -> pa.Array:
    items = wire.fields(buffer, lists).numbered(1)
    if not len(items.rows):
        return pa.nulls(len(chunk))
    kinds = lists.numbers[items.parents]
    if len(other := items.rows[kinds != kinds[0]]):
        problem = f"{name!r} is another kind of list (bytes, float or int64) than in the rows before"
        raise chunk.source.error(chunk.row_numbers[other[0]], problem)
    if kinds[0] == _BYTES:
        values = gather_strings(buffer, items.starts, items.stops, pa.binary())
        values, offsets = try_cast(values, pa.string()) or values, np.arange(len(values) + 1, dtype=np.int32)
    elif kinds[0] == _FLOATS:
        content, offsets = gather(buffer, items.starts, items.stops)
        if len(other := items.rows[offsets[1:] % 4 != 0]):
            raise wire.Malformed(other[0])
        values, offsets = content.view("<f4"), offsets // 4
    else:
        values, offsets = wire.integers(buffer, items)
    items_before = np.append(0, np.bincount(items.rows, minlength=len(chunk)).cumsum())
    return pa.ListArray.from_arrays(offsets[items_before], values)
