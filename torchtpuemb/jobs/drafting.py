"""Guess from the start of a file what each column is, and draft a job for it."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchtpuemb.jobs import files, values
from torchtpuemb.jobs.encoding import signed_log
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.proto.job_pb2 import Job

HOLDOUT = 0.1
_SAMPLE_ROWS = 100_000
_MOST_CLASSES = 1000
_DIM = 16
_ID_NAME = re.compile(r"(^|[^A-Za-z])(?i:id)$|[a-z]I[dD]$")


class Sample:
    """The first rows of a file."""

    def __init__(self, path: Path, layout: Job.Input, label: str) -> None:
        self.layout, self.label = layout, label
        names = files.column_names(path, layout)
        # A column without a name is the row numbers that pandas writes.
        self.inputs = [name for name in names if name and name.strip().casefold() != label.casefold()]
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
        except JobError:
            return None
        return numbers[~np.isnan(numbers)]

    def labels(self) -> list[str]:
        """The different labels: numbers by size, texts in alphabetical order."""
        texts = pc.unique(values.texts(self.chunk, self.label)).drop_null().to_pylist()
        return sorted(texts, key=float if all(re.fullmatch(r"-?\d+", text) for text in texts) else str)


def draft_job(sample: Sample, as_classes: bool) -> tuple[Job, list[str]]:
    """A job for the file, and notes on the guesses that its user should know about."""
    # Small batches give a small file enough steps: more epochs would overfit its rare ids.
    batch_size = int(np.clip(2 ** np.floor(np.log2(sample.file_rows / 300)), 32, 2048))
    job = Job(label=draft_label(sample, as_classes), holdout=HOLDOUT, batch_size=batch_size)
    job.input.CopyFrom(sample.layout)
    job.epochs = int(np.clip(300 * batch_size // sample.file_rows, 1, 20))
    notes = [note for column in sample.inputs if (note := _add_column(job, sample, column))]
    if job.label.regression:
        notes.append(
            f"{sample.label!r} is taken for a quantity. If it holds classes, draft again with --classes."
        )
    network = job.dcn_v2 if job.embedding else job.perceptron
    network.layers.extend([Job.Layer(size=128), Job.Layer(size=64)])
    job.dense_optimizer.learning_rate = 0.003
    return job, notes


def draft_label(sample: Sample, as_classes: bool) -> Job.Label:
    label = Job.Label(column=sample.label)
    found = sample.labels()
    if not {text.lower() for text in found} <= values.BINARY_CLASSES.keys():
        if len(found) > 2 and not as_classes and sample.numbers(sample.label) is not None:
            label.regression = True
        elif 2 <= len(found) <= _MOST_CLASSES:
            label.classes.extend(found)
        else:
            raise JobError(
                f"{sample.chunk.path}: the label {sample.label!r} has {len(found)} different values in the "
                f"first {sample.rows} rows, and a draft needs quantities or 2 to {_MOST_CLASSES} classes"
            )
    values.labels(sample.chunk, label)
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
    is_quantity = (
        numbers is not None and not _ID_NAME.search(column) and np.abs(numbers).max(initial=0) < 2**32
    )
    if numbers is not None and is_quantity:
        job.numeric.append(draft_numeric(column, numbers))
        if distinct > sample.rows / 10:
            return None
    elif distinct == sample.rows and not is_bag:
        return f"{column!r} is left out: no value repeats, so there is nothing to learn from it."
    _add_embedding(job, sample, column, hashable, bool(is_bag))
    if is_quantity:
        return f"{column!r} holds integers, and is used both as a number and as an id."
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
