"""The reader of libsvm and libFM rows, `label id:weight ...`, and libffm rows, `label field:id:weight ...`.

The columns are `label`, perhaps `qid`, and weighted bags: `features`, or `field_0`, `field_1` and so on.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from torchtpuemb import _jit
from torchtpuemb.jobs.data.chunk import Chunk, Source, require_columns
from torchtpuemb.jobs.data.column import Column, matches, may_contain, try_cast
from torchtpuemb.jobs.data.formats import streams
from torchtpuemb.jobs.data.formats.gathering import gather_strings

_MAY_BE_EMPTY = re.compile(r"features|qid|field_\d+")
_MOST_FIELDS = 1 << 16
# What a word is. From 0 up, it is a feature of that field.
_NO_FIELD, _LABEL, _QUERY, _MALFORMED = -1, -2, -3, -4
_NEWLINE, _RETURN, _SPACE, _HASH, _COLON, _ZERO = b"\n\r #:0"
_QID = tuple(b"qid:")


def read(source: Source, columns: Sequence[str] | None) -> Iterator[Chunk]:
    for block in streams.text_blocks(source):
        words = _Words(source, block)
        arrays = words.columns()
        if source.unused_label is None and may_contain(arrays["label"], ","):
            row = words.row_numbers[matches(arrays["label"], ",").argmax()]
            raise source.error(row, "it has several labels, and a job predicts one; keep only that")
        # A row lists only the features that it has.
        if source.unused_label and "field_" in list(arrays)[-1]:  # so a few may all lack a field
            fields = [name for name in columns or () if re.fullmatch(r"field_\d+", name)]
            arrays = dict.fromkeys(fields, pa.nulls(len(words.row_numbers))) | arrays
        needed = columns and [name for name in columns if name in arrays or not _MAY_BE_EMPTY.fullmatch(name)]
        positions, values = require_columns(source.path, list(arrays), needed), list(arrays.values())
        yield Chunk(
            source, words.row_numbers, {name: values[i] for name, i in positions.items()}, block.progress
        )


class _Words:
    """The words of a block: each one's row and kind, and where its id and its weight lie."""

    def __init__(self, source: Source, block: streams.Block) -> None:
        self.source, self.buffer = source, np.frombuffer(block.text, np.uint8)
        found, lines = np.empty((7, len(block.text) // 2 + 1), np.int32), np.empty(block.lines, np.int64)
        words, rows = _find_words(self.buffer, found, lines)
        self.rows, self.kinds, self.whole_weights = found[:3, :words]  # most weights are whole; else -1
        self.starts, self.id_starts, self.weight_starts, self.stops = found[3:, :words]
        self.row_numbers = lines[:rows] + block.first_line

    def columns(self) -> dict[str, pa.Array]:
        arrays = {"label": self._one_for_each_row(_LABEL)}  # rows to predict for may have none
        if (self.kinds == _QUERY).any():
            arrays["qid"] = self._one_for_each_row(_QUERY)
        is_feature = self.kinds >= _NO_FIELD
        has_fields = is_feature.any() and self.kinds[is_feature.argmax()] >= 0
        problem = f"is not {'field:id:weight' if has_fields else 'id:weight'}"
        if (is_wrong := (self.kinds == _MALFORMED) | (is_feature & ((self.kinds >= 0) != has_fields))).any():
            raise self._shown(np.flatnonzero(is_wrong)).error(0, problem)

        features, sizes = _by_field(self.kinds)
        pairs, rows, start = self._pairs(features, problem), self.rows[features], 0
        for field in np.flatnonzero(sizes) if has_fields else [0]:
            own, start = slice(start, start + sizes[field]), start + sizes[field]
            offsets = np.append(0, np.bincount(rows[own], minlength=len(self.row_numbers)).cumsum())
            bags = pa.ListArray.from_arrays(offsets.astype(np.int32), pairs[own])
            arrays[f"field_{field}" if has_fields else "features"] = bags
        return arrays

    def _pairs(self, features: np.ndarray, problem: str) -> pa.Array:
        """The id and the weight of each of these words."""
        weight_starts = self.weight_starts[features]
        weights = self.whole_weights[features].astype(np.float64)
        if len(others := features[is_other := weights < 0]):
            texts = self._texts(self.weight_starts[others], self.stops[others])
            found = try_cast(texts, pa.float64()) or self._shown(others).cast(texts, pa.float64(), problem)
            weights[is_other] = found.to_numpy()
        ids = self._texts(self.id_starts[features], weight_starts - 1)
        return pa.StructArray.from_arrays([ids, weights], ["id", "weight"])

    def _texts(self, starts: np.ndarray, stops: np.ndarray) -> pa.Array:
        return gather_strings(self.buffer, starts, stops, pa.string())

    def _one_for_each_row(self, kind: int) -> pa.Array:
        """What follows the last colon of each row's word of this kind, or an empty text."""
        chosen = np.flatnonzero(self.kinds == kind)
        bounds = np.zeros((2, len(self.row_numbers)), np.int32)
        bounds[:, self.rows[chosen]] = self.weight_starts[chosen], self.stops[chosen]
        return self._texts(*bounds)

    def _shown(self, chosen: np.ndarray) -> Column:
        """Whole words, for an error."""
        words, numbers = (
            self._texts(self.starts[chosen], self.stops[chosen]),
            self.row_numbers[self.rows[chosen]],
        )
        return Column("features", words, self.source.layout, lambda index: self.source.where(numbers[index]))


@_jit.inline
def _whole_number(text: np.ndarray, start: int, stop: int) -> int:
    """The number that a few digits make, or -1."""
    number = 0
    for at in range(start, stop):
        digit = int(text[np.uint64(at)]) - _ZERO
        if not 0 <= digit <= 9:
            return -1
        number = 10 * number + digit
    return number if 0 < stop - start < 10 else -1


@_jit.kernel
def _by_field(kinds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the features, ordered by field, and how many each field has. No field counts as 0."""
    sizes = np.zeros(_MOST_FIELDS, np.int64)
    for kind in kinds:
        sizes[max(kind, 0)] += kind >= _NO_FIELD
    places, features = sizes.cumsum() - sizes, np.empty(sizes.sum(), np.int64)
    for index, kind in enumerate(kinds):
        if kind >= _NO_FIELD:
            features[places[max(kind, 0)]] = index
            places[max(kind, 0)] += 1
    return features, sizes


@_jit.kernel
def _find_words(text: np.ndarray, found: np.ndarray, lines: np.ndarray) -> tuple[int, int]:
    """Fill in what `_Words` holds, and the line of each row. Return how many words and rows there are."""
    words = rows = line = at = 0
    is_first, is_comment, size = True, False, len(text)
    while at < size:
        byte = text[at]
        if byte == _NEWLINE or (byte == _RETURN and (at + 1 == size or text[at + 1] != _NEWLINE)):
            line, is_first, is_comment = line + 1, True, False
        is_comment |= byte == _HASH
        if byte <= _SPACE or is_comment:
            at += 1
            continue
        start = id_start = weight_start = at
        colons = 0
        while at < size:
            byte = text[np.uint64(at)]
            if byte <= _SPACE or byte == _HASH:
                break
            at += 1
            if byte == _COLON:
                id_start, weight_start, colons = weight_start, at, colons + 1
        if colons == 0:
            kind = _LABEL if is_first else _MALFORMED
        elif colons == 1:
            is_short = weight_start - start == len(_QID)
            is_query = is_short and (text[start], text[start + 1], text[start + 2], text[start + 3]) == _QID
            kind = _QUERY if is_query else _NO_FIELD
        else:
            field = _whole_number(text, start, id_start - 1)
            kind = field if 0 <= field < _MOST_FIELDS else _MALFORMED
        if is_first:
            lines[rows] = line
            rows, is_first = rows + 1, False
        whole_weight = _whole_number(text, weight_start, at)
        for position, value in enumerate((rows - 1, kind, whole_weight, start, id_start, weight_start, at)):
            found[position, np.uint64(words)] = value
        words += 1
    return words, rows
