"""What a format's reader is given, and what it yields."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from torchtpuemb._paths import AnyPath
from torchtpuemb.jobs.data.column import Column, clean
from torchtpuemb.jobs.errors import JobError, listed
from torchtpuemb.jobs.job import spec
from torchtpuemb.proto.job_pb2 import Job


@dataclass(frozen=True)
class Source:
    """One file, and how to read it.

    `unused_label` is the label's column, when predicting. The file may then lack it although the layout
    lists it, and a row of nothing but separators is a row whose values are all missing. With `as_written`,
    JSON's numbers come as their texts, as those of delimited text always do.
    """

    path: AnyPath
    layout: Job.Input
    unused_label: str | None = None
    unused_weight: str | None = None  # the same, of a column of sample weights that is no input
    as_written: bool = False
    start: int = 0  # with `stop`, the rows to read of a Parquet file
    stop: int | None = None

    @property
    def is_local(self) -> bool:
        return isinstance(self.path, Path)

    @classmethod
    def of(cls, path: AnyPath, layout: Job.Input, job: Job, labelled: bool) -> "Source":
        weight = job.label.weight_column
        is_needless = weight and weight not in spec.input_columns(job)
        return (
            cls(path, layout)
            if labelled
            else cls(path, layout, job.label.column, weight if is_needless else None)
        )

    def where(self, row: int) -> str:
        return f"{self.path}, row {row}"

    def error(self, row: int, problem: str) -> JobError:
        return JobError(f"{self.where(row)}: {problem}")


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one file."""

    source: Source
    row_numbers: np.ndarray  # from 1, counting the header and blank rows, as an editor or spreadsheet does
    arrays: dict[str, pa.Array]  # where each row names its own columns, those that none has are absent
    progress: float  # about how much of the file has been read

    def __len__(self) -> int:
        return len(self.row_numbers)

    def filtered(self, keep: np.ndarray) -> "Chunk":
        mask = pa.array(keep)
        arrays = {name: values.filter(mask) for name, values in self.arrays.items()}
        return Chunk(self.source, self.row_numbers[keep], arrays, self.progress)

    def column(self, name: str) -> Column:
        layout = self.source.layout
        values = clean(self.arrays[name], layout) if name in self.arrays else pa.nulls(len(self))
        return Column(name, values, layout, lambda index: self.source.where(self.row_numbers[index]))


# A format's reader yields the file's rows with the given columns, under the given names, or with all.
Reader = Callable[[Source, Sequence[str] | None], Iterator[Chunk]]


def folded(name: str) -> str:
    """A column's name without the differences that people do not see."""
    return unicodedata.normalize("NFC", name.strip(" \t\r\n\xa0\ufeff")).casefold()


def find_columns(path: AnyPath, names: Sequence[str], wanted: Sequence[str] | None) -> dict[str, int]:
    """The position of each wanted column that is in `names`. Letter case counts only in a choice."""
    alike = defaultdict(list)
    for position, name in enumerate(names):
        alike[folded(name)].append(position)
    positions = {}
    for column in filter(None, names) if wanted is None else wanted:
        found = alike[folded(column)]
        found = [position for position in found if names[position] == column] or found
        if len(found) > 1:
            raise JobError(f"{path}: {len(found)} columns are named {column!r}; rename all but one")
        if found:
            positions[column] = found[0]
    return positions


def require_columns(
    path: AnyPath, names: Sequence[str], wanted: Sequence[str] | None, advice: str = ""
) -> dict[str, int]:
    """As `find_columns`, for a file that names all its columns once."""
    positions = find_columns(path, names, wanted)
    for column in wanted or ():
        if column not in positions:
            raise JobError(f"{path}: there is no column {column!r} among {listed(names)}{advice}")
    return positions
