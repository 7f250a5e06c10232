"""The reader of libsvm and libFM rows, `label id:weight ...`, and libffm rows, `label field:id:weight ...`.

The columns are `label`, perhaps `qid`, and weighted bags: `features`, or `field_0`, `field_1` and so on.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchtpuemb.jobs.data.chunk import Chunk, Source, require_columns
from torchtpuemb.jobs.data.column import Column, as_mask, list_lengths
from torchtpuemb.jobs.data.formats import streams

_MAY_BE_EMPTY = re.compile(r"features|qid|field_\d+")


def read(source: Source, columns: Sequence[str] | None) -> Iterator[Chunk]:
    for block in streams.text_blocks(source):
        text = re.sub(rb"\r\n?", b"\n", block.text) if b"\r" in block.text else block.text
        text = re.sub(rb"#.*", b"", text) if b"#" in text else text
        lines = pc.ascii_trim_whitespace(pc.split_pattern(pa.array([text]), "\n").flatten().view(pa.string()))
        filled = np.flatnonzero(pc.binary_length(lines).to_numpy())
        if not len(filled):
            continue
        chunk = Chunk(source, filled + block.first_line, {}, block.share)
        arrays = _parse(chunk.column("features").holding(pc.ascii_split_whitespace(lines.take(filled))))
        # A row lists only the features that it has.
        stored = (
            None if columns is None else [c for c in columns if c in arrays or not _MAY_BE_EMPTY.fullmatch(c)]
        )
        values = list(arrays.values())
        chunk.arrays.update(
            {c: values[i] for c, i in require_columns(source.path, list(arrays), stored).items()}
        )
        yield chunk


def _parse(lines: Column) -> dict[str, pa.Array]:
    words, rows = lines.items()
    parts = pc.split_pattern(words.values, ":")
    sizes, starts, pieces = list_lengths(parts), parts.offsets.to_numpy()[:-1], parts.values

    def for_each_row(chosen: np.ndarray, piece: int) -> pa.Array:
        positions = np.full(len(lines), -1)
        positions[rows[chosen]] = starts[chosen] + piece
        return pieces.take(pa.array(positions, mask=positions < 0))

    firsts = lines.values.offsets.to_numpy()[:-1]
    labels = firsts[sizes[firsts] == 1]  # rows to predict for may have none
    queries = np.flatnonzero(as_mask(pc.starts_with(words.values, "qid:")))
    arrays = {"label": for_each_row(labels, 0)} | ({"qid": for_each_row(queries, 1)} if len(queries) else {})

    is_feature = np.ones(len(words), bool)
    is_feature[labels] = is_feature[queries] = False
    has_fields = bool(is_feature.any() and sizes[is_feature.argmax()] == 3)
    problem = f"is not {'field:id:weight' if has_fields else 'id:weight'}, in numbers"
    words.refuse(is_feature & (sizes != 2 + has_fields), problem)

    def numbers(chosen: np.ndarray, piece: int, kind: pa.DataType) -> pa.Array:
        texts = pieces.take(starts[chosen] + piece)
        try:
            return texts.cast(kind)
        except pa.ArrowInvalid:
            return words.taken(chosen).cast(texts, kind, problem)

    features = np.flatnonzero(is_feature)
    names, bounds = ["features"], np.array([0, len(features)])
    if has_fields:
        fields = numbers(features, 0, pa.uint16()).to_numpy()
        features, counts = features[np.argsort(fields, kind="stable")], np.bincount(fields)
        names = [f"field_{field}" for field in np.flatnonzero(counts)]
        bounds = np.append(0, counts[counts > 0].cumsum())
    ids, weights = numbers(features, has_fields, pa.uint64()), numbers(features, has_fields + 1, pa.float64())
    pairs, rows = pa.StructArray.from_arrays([ids, weights], ["id", "weight"]), rows[features]
    for name, start, stop in zip(names, bounds, bounds[1:], strict=False):
        offsets = np.append(0, np.bincount(rows[start:stop], minlength=len(lines)).cumsum())
        arrays[name] = pa.ListArray.from_arrays(offsets.astype(np.int32), pairs[start:stop])
    return arrays
