"""What each column of a sample is to the model. `RULES` decides."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchtpuemb.jobs.data import ids, numbers, times
from torchtpuemb.jobs.data.column import (
    FEW_VALUES,
    Column,
    is_list,
    is_text,
    list_lengths,
    matches,
    may_contain,
)
from torchtpuemb.jobs.drafting import scales
from torchtpuemb.jobs.drafting.notes import Notes
from torchtpuemb.jobs.drafting.sample import Sample
from torchtpuemb.jobs.drafting.spellings import holds_vectors, is_named_as_id
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.proto.job_pb2 import Job

DIM = 16
PANDAS_INDEX = re.compile(r"Unnamed: \d+|__index_level_\d+__")
_INDEX_NAME = re.compile(r"index|idx|row([ _]?(no|num|number|id))?|#", re.IGNORECASE)
_MOST_COLUMNS_OF_BOTH = 200  # in a wider file, a table for each column of integers costs more than it gives
_DAY = 86400
_SHORTENED = r"^\d([.,]\d+)?[eE]\+\d\d$"


class Evidence:
    """What a sample shows of one column."""

    def __init__(self, sample: Sample, column: Column) -> None:
        self.sample, self.column, self.name, self.values = sample, column, column.name, column.values

    @cached_property
    def numbers(self) -> np.ndarray | None:
        """The values without the missing ones, or None if they are not all numbers."""
        try:
            numbers.numbers(self.column.holding(self.values[:FEW_VALUES]))  # which fails sooner
            found = numbers.numbers(self.column)
        except JobError:
            return None
        return found[~np.isnan(found)]

    @cached_property
    def integers(self) -> np.ndarray | None:
        found = self.numbers
        return found if found is not None and len(found) and (found == np.round(found)).all() else None

    @cached_property
    def is_bag(self) -> bool:
        is_separated = is_text(self.values) and may_contain(self.values, "|")
        return is_list(self.values) or is_separated or bool(self.column.spelling.bag_separator)

    @cached_property
    def id_counts(self) -> np.ndarray | None:
        """How often each id occurs, or None if the values cannot be ids."""
        try:
            hashable = ids.hashable(ids.bag_items(self.column).ids if self.is_bag else self.column)
        except JobError:
            return None
        return pc.value_counts(hashable).field("counts").to_numpy()

    def is_constant(self) -> bool:
        if self.is_bag or pa.types.is_nested(self.values.type):
            return self.id_counts is not None and not len(self.id_counts)
        return self.values.null_count == len(self.values) or len(pc.unique(self.values)) < 2

    def is_time(self) -> bool:
        return bool(self.column.spelling.time_format) or times.is_time(self.values)

    def is_vector(self) -> bool:
        """Whether the values are lists of one length: of floats, of bytes, or of 0 and 1."""
        if not is_list(self.values):
            return holds_vectors(self.column)
        item = self.values.type.value_type
        is_dense = pa.types.is_floating(item) or item in (pa.int8(), pa.uint8(), pa.bool_())
        is_one_hot = pa.types.is_integer(item) and pc.min_max(self.values.flatten()).as_py() == {
            "min": 0,
            "max": 1,
        }
        return (is_dense or is_one_hot) and len(set(list_lengths(self.values)) - {0}) == 1

    def counts_rows(self) -> bool:
        """Whether the values number the rows, also after the rows were sorted or filtered."""
        if PANDAS_INDEX.fullmatch(self.name):
            return True
        found = self.integers
        if found is None or len(found) < max(len(self.sample), 3):
            return False
        distinct = len(np.unique(found))
        if (np.diff(found) == np.diff(self.sample.positions)).mean() > 0.9:
            return distinct * self.sample.files >= len(found)  # each file may count from the start
        is_dense = len(found) >= 20 and np.ptp(found) <= 1.1 * self.sample.file_rows
        return distinct == len(found) and bool(is_dense or _INDEX_NAME.fullmatch(self.name))

    def is_quantity(self) -> bool:
        """Whether the values are numbers, and neither their name nor their looks say that they are ids."""
        if self.numbers is None or self.is_bag or (is_named_as_id(self.name) and self.id_counts is not None):
            return False
        if self.integers is None or self.name.endswith(":float") or self.column.spelling.unit:
            return True
        if is_text(self.values) and matches(self.values, r"^0\d+$").any():
            return False
        size = np.median(np.abs(self.integers))
        return bool(size < 2**32 or (size < 2**53 and not self.repeats()))

    def repeats(self) -> bool:
        return self.id_counts is not None and len(self.id_counts) <= len(self.sample) / 2

    def is_count_or_code(self) -> bool:
        is_plain = not (self.column.spelling.unit or self.name.endswith(":float"))
        is_narrow = len(self.sample.inputs) <= _MOST_COLUMNS_OF_BOTH
        return self.integers is not None and is_plain and is_narrow and self.is_quantity() and self.repeats()

    def never_repeats(self) -> bool:
        return self.id_counts is not None and self.id_counts.max() == 1

    def was_rounded(self) -> bool:
        """Whether these are long integers that a spreadsheet cut to a few digits, or to 15."""
        if is_text(self.values) and is_named_as_id(self.name) and may_contain(self.values, "+"):
            return bool(matches(self.values, _SHORTENED).any())  # shorter ids beside them stay whole
        if self.integers is None or np.median(self.integers) < 1e11 or self.is_time():
            return False
        if not is_text(self.values):
            return (
                pa.types.is_floating(self.values.type)
                and is_named_as_id(self.name)
                and self.integers.max() > 2**53
            )
        return bool(matches(self.values, rf"{_SHORTENED}|^\d{{15}}0+$").sum() > len(self.integers) / 2)


def _as_number(job: Job, found: Evidence) -> None:
    job.numeric.append(scales.draft_numeric(found.name, numbers.numbers(found.column)))


def _as_vector(job: Job, found: Evidence) -> None:
    lists = numbers.split_vectors(found.values) if is_text(found.values) else found.values
    width = int(list_lengths(lists).max())
    job.numeric.append(scales.draft_vector(found.name, numbers.vectors(found.column, width)))


def _as_time(job: Job, found: Evidence) -> None:
    seconds = numbers.numbers(found.column)
    job.numeric.append(scales.draft_trend(found.name, seconds))
    parts = [Job.Embedding.HOUR, Job.Embedding.WEEKDAY]
    # Within one year, the month says no more than the time itself.
    for part in parts + [Job.Embedding.MONTH] * bool(np.nanmax(seconds) - np.nanmin(seconds) > 330 * _DAY):
        if len(np.unique(times.calendar_part(seconds[~np.isnan(seconds)], part))) > 1:
            _add_embedding(job, found.name, Job.Embedding(ids=part))


def _as_ids(job: Job, found: Evidence, **settings: object) -> None:
    counts, sample = np.asarray(found.id_counts), found.sample
    # Values seen once show how fast new ones still turn up. Ten rows for each keep collisions rare.
    expected = len(counts) + (counts == 1).sum() * (np.sqrt(sample.file_rows / len(sample)) - 1)
    rows = int(np.clip(10 ** np.ceil(np.log10(10 * max(expected, 1))), 10_000, 10_000_000))
    _add_embedding(job, found.name, Job.Embedding(rows=rows, bags=found.is_bag, **settings))  # type: ignore[arg-type]


def _as_both(job: Job, found: Evidence) -> None:
    _as_number(job, found)
    _as_ids(job, found)


def _as_weighted_bag(job: Job, found: Evidence) -> None:
    """The weights of its commonest ids are also numbers, if they vary: such files hold dense columns too."""
    items, rows = ids.bag_items(found.column), len(found.sample)
    weights, encoded = np.asarray(items.weights), items.ids.texts().dictionary_encode(null_encoding="encode")
    kind = Job.Embedding.LOG if np.abs(weights).max() > 10 else Job.Embedding.AS_GIVEN
    _as_ids(job, found, weights=kind, combiner="sum")
    codes = encoded.indices.to_numpy()
    counts = np.bincount(codes)
    for code in np.argsort(-counts, kind="stable")[:_MOST_COLUMNS_OF_BOTH]:
        if (
            counts[code] >= rows / 10
            and np.ptp(weights[codes == code])
            and (text := encoded.dictionary[code].as_py())
        ):
            job.numeric.append(scales.draft_numeric(found.name, ids.weights_of(items, text)))
            job.numeric[-1].weight_of = text


def _add_embedding(job: Job, column: str, block: Job.Embedding) -> None:
    def settings(own: Job.Embedding) -> tuple[object, ...]:
        return own.ids, own.rows, own.bags, own.weights

    if (alike := next((own for own in job.embedding if settings(own) == settings(block)), None)) is None:
        block.dim, block.initializer.random_normal.stddev = DIM, 0.01
        job.embedding.append(block)
        alike = job.embedding[-1]
    alike.columns.append(column)


class Rule(NamedTuple):
    """For the columns that it `fits`: how to `use` them, if at all, and what to say."""

    fits: Callable[[Evidence], bool]
    use: Callable[[Job, Evidence], None] | None
    note: str = ""


# The first that fits a column decides.
RULES = (
    Rule(Evidence.is_constant, None, "left out: there is only one value"),
    Rule(Evidence.is_time, _as_time, "taken for times"),
    Rule(Evidence.is_vector, _as_vector),
    Rule(Evidence.counts_rows, None, "left out: the values only count the rows"),
    Rule(Evidence.is_count_or_code, _as_both, "used both as a number and as an id"),
    Rule(Evidence.is_quantity, _as_number),
    Rule(lambda found: found.id_counts is None, None, "left out: the values are neither numbers nor ids"),
    Rule(Evidence.never_repeats, None, "left out: no value repeats, so there is nothing to learn"),
    Rule(lambda found: ids.is_weighted(found.values), _as_weighted_bag),
    Rule(lambda found: found.is_bag, _as_ids, "taken for lists of ids"),
    Rule(lambda found: True, _as_ids),
)


def add_column(job: Job, sample: Sample, column: Column, notes: Notes) -> None:
    """Add the blocks that the first fitting rule calls for."""
    found = Evidence(sample, column)
    rule = next(rule for rule in RULES if rule.fits(found))
    if rule.use:
        rule.use(job, found)
    elif column.name in sample.layout.spellings:
        del sample.layout.spellings[column.name]
    if rule.note:
        notes.add(rule.note, column.name)
    if found.was_rounded():
        notes.add(
            "rounded, as a spreadsheet does to long ids; if they are ids, export them as text", column.name
        )
