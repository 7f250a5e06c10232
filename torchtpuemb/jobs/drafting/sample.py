"""A fair sample of the rows of some files."""

import copy
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchtpuemb._paths import AnyPath
from torchtpuemb.jobs.data import formats
from torchtpuemb.jobs.data.chunk import Chunk, Source, require_columns
from torchtpuemb.jobs.data.column import Column, clean, is_list, list_lengths, try_cast
from torchtpuemb.jobs.data.formats.dialect import Dialect
from torchtpuemb.jobs.data.labels import means_no_label
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.jobs.progress import progress_bar
from torchtpuemb.proto.job_pb2 import Job

MOST_CLASSES = 1000
_ROWS, _FEWEST_ROWS, _BYTES = 100_000, 1000, 128 << 20
_ALWAYS = -1.0  # a draw that keeps its row in the sample


class Sample:
    """Rows drawn evenly from all of some files, since a file may be sorted, in the files' order.

    The last row is among them, and the first row of each class. With `label_only`, no other column is read.
    A `weight` column is among the `inputs` until `take_weights` is called.
    """

    def __init__(
        self,
        paths: Sequence[AnyPath],
        layout: Job.Input,
        label: str,
        label_only: bool = False,
        weight: str | None = None,
    ) -> None:
        self.path, self.files, self.layout = paths[0], len(paths), layout
        self.file_rows = 0  # of all the files
        self._label, self._labels = label, set[str | None]()
        self._chunks: list[Chunk] = []
        self._draws: list[np.ndarray] = []
        self._positions: list[np.ndarray] = []
        self._most_rows = 0
        self._highest_draw, self._random = 1.0, np.random.default_rng(0)
        self._read(paths, [label] if label_only else None)
        if not self.file_rows:
            raise JobError(f"{self.path}: there are no rows")

        self.positions = np.concatenate(self._positions)  # of each row, among all the files' rows
        names = self._names()
        row_numbers = np.concatenate([chunk.row_numbers for chunk in self._chunks])
        sources = [chunk.source for chunk in self._chunks for _ in range(len(chunk))]

        def column(name: str, stored: str) -> Column:
            parts = [clean(c.arrays.get(stored, pa.nulls(len(c))), layout) for c in self._chunks]
            whole = Column(name, _joined(parts), layout, lambda i: sources[i].where(row_numbers[i]))
            return whole.holding(whole.scalars()) if _has_lists_of_one(whole.values) else whole

        self.label = column(label, self._label)
        self.inputs = [column(name, name) for name in names if name != self._label]
        self.label_position = names.index(self._label)
        others = [column.name for column in self.inputs]
        self._weight_position = require_columns(self.path, others, [weight])[weight] if weight else None

    def __len__(self) -> int:
        return len(self.positions)

    def keep(self, is_kept: np.ndarray) -> None:
        """Leave the other rows out."""
        if not is_kept.all():
            kept = np.flatnonzero(is_kept)
            self.positions, self.label = self.positions[kept], self.label.taken(kept)
            self.inputs = [column.taken(kept) for column in self.inputs]

    def take_weights(self) -> Column | None:
        """Remove the column of sample weights from the inputs, if there is one, and return it."""
        position, self._weight_position = self._weight_position, None
        return None if position is None else self.inputs.pop(position)

    def final_layout(self) -> Job.Input:
        """The layout for a job. The default separator is left out, so that .csv and .tsv can mix."""
        layout = copy.deepcopy(self.layout)
        if layout.separator == Dialect.of(Source(self.path, Job.Input())).separator:
            layout.ClearField("separator")
        return layout

    def _names(self) -> list[str]:
        return list(dict.fromkeys(name for chunk in self._chunks for name in chunk.arrays))

    def _read(self, paths: Sequence[AnyPath], columns: list[str] | None) -> None:
        # Without a header, the first row may repeat a value. The missing label is the better error.
        next(formats.read_chunks(Source(paths[0], self.layout), [self._label]), None)
        last = None
        with progress_bar("sampling", None, leave=False) as bar:
            for path in paths:
                for chunk in formats.read_chunks(Source(path, self.layout), columns):
                    if last:
                        self._add(last, is_last=False)
                    else:
                        names = list(chunk.arrays)
                        self._label = names[require_columns(path, names, [self._label])[self._label]]
                    last = chunk
                    bar.update(len(chunk))
                if last and not columns:  # the first file says which there are
                    columns = list(dict.fromkeys([*self._names(), *last.arrays]))
        if last:
            self._add(last, is_last=True)
            self._thin_out(slack=1)

    def _add(self, chunk: Chunk, is_last: bool) -> None:
        draws = self._random.random(len(chunk))
        draws[self._new_labels(chunk)] = _ALWAYS
        if is_last:
            draws[-1] = _ALWAYS
        is_kept = draws <= self._highest_draw
        if is_kept.any():
            self._chunks.append(chunk if is_kept.all() else chunk.filtered(is_kept))
            self._draws.append(draws[is_kept])
            self._positions.append(np.flatnonzero(is_kept) + self.file_rows)
        self.file_rows += len(chunk)
        self._thin_out(slack=2)

    def _new_labels(self, chunk: Chunk) -> list[int]:
        """The first rows of the labels that were not seen before. Past too many, only of the missing ones."""
        texts = chunk.column(self._label).texts()
        new = pc.unique(texts)
        if len(self._labels) > MOST_CLASSES:
            new = new.filter(means_no_label(new))
        else:
            new = pa.concat_arrays([new[: MOST_CLASSES + 1], new.filter(means_no_label(new))])
        unseen = [text for text in new.to_pylist() if text not in self._labels]
        self._labels.update(unseen)
        return pc.index_in(pa.array(unseen, pa.string()), texts).to_pylist() if unseen else []

    def _thin_out(self, slack: int) -> None:
        """Keep the rows of the lowest draws, once there are `slack` times too many."""
        if not self._most_rows:
            first = self._chunks[0]
            row_bytes = sum(values.nbytes for values in first.arrays.values()) / len(first)
            self._most_rows = int(np.clip(_BYTES / max(row_bytes, 1), _FEWEST_ROWS, _ROWS))
        drawn = np.concatenate(self._draws)
        drawn = drawn[drawn != _ALWAYS]
        if len(drawn) <= slack * self._most_rows:
            return
        self._highest_draw = np.partition(drawn, self._most_rows - 1)[self._most_rows - 1]
        masks = [draws <= self._highest_draw for draws in self._draws]
        self._chunks = [
            chunk.filtered(mask) for chunk, mask in zip(self._chunks, masks, strict=True) if mask.any()
        ]
        for arrays in (self._draws, self._positions):
            arrays[:] = [array[mask] for array, mask in zip(arrays, masks, strict=True) if mask.any()]


def _has_lists_of_one(values: pa.Array) -> bool:
    return (
        is_list(values) and not pa.types.is_nested(values.type.value_type) and list_lengths(values).max() == 1
    )


def _joined(parts: list[pa.Array]) -> pa.Array:
    """One array, although chunks of JSON, or files of two formats, may differ in their types."""
    kinds = {part.type for part in parts if part.null_count < len(part)} or {parts[0].type}
    if len(kinds) > 1:
        items = [kind.value_type if pa.types.is_list(kind) else kind for kind in kinds]
        are_numbers = all(
            pa.types.is_integer(item) or item in (pa.float32(), pa.float64(), pa.null()) for item in items
        )
        item = pa.float64() if are_numbers and any(map(pa.types.is_floating, items)) else pa.string()
        kinds = {pa.list_(item) if any(map(pa.types.is_list, kinds)) else item}
    (kind,) = kinds
    return pa.concat_arrays([part if part.type == kind else _as_kind(part, kind) for part in parts])


def _as_kind(part: pa.Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_list(kind) and not is_list(part):
        part = pa.ListArray.from_arrays(np.arange(len(part) + 1, dtype=np.int32), part, mask=part.is_null())
    return try_cast(part, kind) or pa.nulls(len(part), kind)
