"""Guess from the start of a file what each column is, and draft a job for it."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchtpuemb.jobs.data import files, values
from torchtpuemb.jobs.data.featurizer import signed_log
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.proto.job_pb2 import Job

HOLDOUT = 0.1
_SAMPLE_ROWS = 100_000
_MOST_CLASSES = 1000
_DIM = 16
_STEPS = 300  # about what a small network needs
_ID_NAME = re.compile(r"(^|[^A-Za-z])(?i:id)$|[a-z]I[dD]$")
_INDEX_NAME = re.compile(r"|Unnamed: \d+|__index_level_\d+__")  # the row numbers that pandas writes
_LIKE_A_NUMBER = r"^\PL*\pN\PL*$"  # digits and no letters, as in $1,200


class Sample:
    """The first rows of a file."""

    def __init__(self, path: Path, layout: Job.Input, label: str) -> None:
        self.layout, self.label = layout, label
        self.not_numbers: dict[str, JobError] = {}  # why, for each column that `numbers` refused
        names = files.column_names(path, layout)
        others = [name for name in names if name.strip().casefold() != label.casefold()]
        self.inputs = [name for name in others if not _INDEX_NAME.fullmatch(name)]
        chunks, self.rows = [], 0
        for chunk in files.read_chunks(path, layout, [label, *self.inputs]):
            chunks.append(chunk)
            self.rows += len(chunk)
            if self.rows >= _SAMPLE_ROWS:
                break
        if not self.rows:
            raise JobError(f"{path}: there are no rows")
        columns = {name: pa.concat_arrays([c.columns[name] for c in chunks]) for name in chunks[0].columns}
        self.chunk = files.Chunk(path, np.concatenate([chunk.row_numbers for chunk in chunks]), columns)
        self.file_rows = max(files.estimate_rows(path, layout), self.rows)

    def numbers(self, column: str) -> np.ndarray | None:
        """The column's values without the missing ones, or None if they are not all numbers."""
        try:
            numbers = values.numbers(self.chunk, column)
        except JobError as error:
            self.not_numbers[column] = error
            return None
        return numbers[~np.isnan(numbers)]

    def is_mostly_numbers(self, column: str) -> bool:
        """Whether most of a column of text looks like numbers, even if not all of it can be read so."""
        raw = self.chunk.columns[column]
        if raw.type != pa.string():
            return False
        return (pc.mean(pc.match_substring_regex(raw, _LIKE_A_NUMBER)).as_py() or 0) > 0.5

    def labels(self) -> list[str]:
        """The different labels, whatever their letter case: numbers by size, texts in alphabetical order."""
        spellings = pc.unique(values.texts(self.chunk, self.label)).drop_null().to_pylist()
        texts = {text.lower(): text for text in reversed(spellings)}
        are_integers = all(re.fullmatch(r"-?\d+", text) for text in texts)
        return [texts[text] for text in sorted(texts, key=float if are_integers else str)]


def draft_job(sample: Sample, as_classes: bool) -> tuple[Job, list[str]]:
    """A job for the file, and notes on the guesses that its user should know about."""
    # Small batches give a small file enough steps, where more epochs would overfit it.
    batch_size = int(np.clip(2 ** np.floor(np.log2(sample.file_rows / _STEPS)), 16, 2048))
    job = Job(label=draft_label(sample, as_classes), holdout=HOLDOUT, batch_size=batch_size)
    job.input.CopyFrom(sample.layout)
    notes = [note for column in sample.inputs if (note := _add_column(job, sample, column))]
    # From the second epoch on, tables let the model recognise a row by its ids and recall its label.
    job.epochs = 1 if job.embedding else int(np.clip(_STEPS * batch_size // sample.file_rows, 1, 3))
    if job.label.regression:
        notes.append(
            f"{sample.label!r} is taken for a quantity. If it holds classes, draft again with --classes."
        )
    elif len(classes := job.label.classes) == 2:
        notes.append(f"Predictions are the probability of {classes[1]!r}, against {classes[0]!r}.")
    elif classes:
        notes.append(f"{sample.label!r} has the {len(classes)} classes {values.listed(classes)}.")
    network = job.dcn_v2 if job.embedding else job.perceptron
    network.layers.extend([Job.Layer(size=128), Job.Layer(size=64)])
    job.dense_optimizer.learning_rate = 0.003
    return job, notes


def draft_label(sample: Sample, as_classes: bool) -> Job.Label:
    label = Job.Label(column=sample.label)
    found = sample.labels()
    if not {text.lower() for text in found} <= values.BINARY_CLASSES.keys():
        are_numbers = sample.is_mostly_numbers(sample.label) or sample.numbers(sample.label) is not None
        if len(found) > 2 and are_numbers and not as_classes:
            label.regression = True  # so a stray text among them is an error below, and not one more class
        elif 2 <= len(found) <= _MOST_CLASSES:
            label.classes.extend(found)
        else:
            raise JobError(
                f"{sample.chunk.path}: the label {sample.label!r} has {len(found)} different values in the "
                f"first {sample.rows} rows, and a draft needs quantities or 2 to {_MOST_CLASSES} classes"
            )
    try:
        values.labels(sample.chunk, label)
    except JobError as error:
        if not label.regression:
            raise
        raise JobError(f"{error}. If the labels are classes, pass --classes") from error
    return label


def draft_numeric(column: str, numbers: np.ndarray) -> Job.Numeric:
    """A block that gives the column mean 0 and deviation 1, after a logarithm if it has a long tail."""
    if not len(numbers):
        return Job.Numeric(columns=[column])
    has_tail = bool(np.mean((numbers - numbers.mean()) ** 3) > 2 * numbers.std() ** 3 > 0)
    numbers = signed_log(numbers) if has_tail else numbers
    scale = float(f"{numbers.std():.3g}") or 1
    center = round(float(numbers.mean()), 2 - int(np.floor(np.log10(scale))))
    return Job.Numeric(columns=[column], log=has_tail, center=center, scale=scale)


def _add_column(job: Job, sample: Sample, column: str) -> str | None:
    """Add the blocks for one column, and return a note if the guess is a doubtful one."""
    raw = sample.chunk.columns[column]
    is_bag = values.is_list(raw) or (raw.type == pa.string() and pc.any(pc.match_substring(raw, "|")).as_py())
    try:
        ids = values.bags(sample.chunk, column, job.input)[0] if is_bag else sample.chunk
        numbers = None if is_bag else sample.numbers(column)
        if numbers is not None and (numbers != np.round(numbers)).any():
            job.numeric.append(draft_numeric(column, numbers))
            return None
        hashable = values.hashable(ids, column)
    except JobError:
        return f"{column!r} is left out: its {raw.type} values are neither numbers nor ids."
    distinct = len(pc.unique(hashable))
    if distinct < 2 and not is_bag:
        return f"{column!r} is left out: it has one value."
    if numbers is not None and len(numbers) > 2 and (np.diff(numbers) == 1).all():
        return f"{column!r} is left out: it only counts the rows."
    is_quantity = (
        numbers is not None and not _ID_NAME.search(column) and np.abs(numbers).max(initial=0) < 2**32
    )
    doubt = ""
    if column in sample.not_numbers and sample.is_mostly_numbers(column):
        doubt = f" It looks like numbers, but see {sample.not_numbers[column]}."
    if numbers is not None and is_quantity:
        job.numeric.append(draft_numeric(column, numbers))
        if distinct > sample.rows / 2:
            return None
    elif distinct == sample.rows and not is_bag:
        return f"{column!r} is left out: no value repeats, so there is nothing to learn from it.{doubt}"
    _add_embedding(job, sample, column, hashable, bool(is_bag))
    if is_quantity:
        return f"{column!r} holds integers, and is used both as a number and as an id."
    if doubt:
        return f"{column!r} is taken for ids.{doubt}"
    return f"{column!r} is taken for lists of ids." if is_bag else None


def _add_embedding(job: Job, sample: Sample, column: str, ids: pa.Array, is_bag: bool) -> None:
    counts = pc.value_counts(ids).field("counts").to_numpy()
    # Values seen once show how fast new ones still turn up. Ten rows for each keep collisions rare.
    expected = len(counts) + (counts == 1).sum() * (np.sqrt(sample.file_rows / sample.rows) - 1)
    rows = int(np.clip(10 ** np.ceil(np.log10(10 * max(expected, 1))), 10_000, 10_000_000))
    for block in job.embedding:
        if (block.rows, block.bags) == (rows, is_bag):
            block.columns.append(column)
            return
    block = job.embedding.add(columns=[column], rows=rows, dim=_DIM, bags=is_bag)
    block.initializer.random_normal.stddev = 0.01
