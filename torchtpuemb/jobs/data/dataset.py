"""Batches from files of any size: shuffled in bounded memory, repeatable, and split between ranks."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa

from torchtpuemb.hashing import hash_ids
from torchtpuemb.jobs.data import files
from torchtpuemb.jobs.data.featurizer import Featurizer
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.proto.job_pb2 import Job

Part = Literal["all", "kept", "held out"]
_HOLDOUT_STEPS = 1_000_000


class Dataset:
    """The rows of some files, or the part of them that the job's `holdout` keeps or holds out.

    Batches depend only on the rows, the job and the epoch, never on how a file is formatted or read.
    """

    def __init__(self, job: Job, paths: Sequence[Path], part: Part = "all", labelled: bool = True) -> None:
        self.job, self.paths, self.part = job, list(paths), part
        self.featurizer = Featurizer(job, labelled)

    def check(self) -> None:
        """Read the start of every file, so that a wrong one is found before hours of training."""
        for path in self.paths:
            for chunk in itertools.islice(self._chunks(path), 1):
                self.featurizer(chunk)
        if self.featurizer.labelled and next(self._records(range(len(self.paths))), None) is None:
            advice = "" if self.part == "all" else f" that a holdout of {self.job.holdout} leaves {self.part}"
            raise JobError(f"{', '.join(map(str, self.paths))}: there are no rows{advice}")

    def estimate_rows(self) -> int:
        share = {"all": 1, "kept": 1 - self.job.holdout, "held out": self.job.holdout}[self.part]
        return round(share * sum(files.estimate_rows(path, self.job.input) for path in self.paths))

    def batches(
        self, epoch: int | None = None, start: int = 0, rank: int = 0, ranks: int = 1
    ) -> Iterator[tuple[pa.RecordBatch, int]]:
        """Yield this rank's slice of each batch, and how many of its first rows are real.

        The last batch is filled up by repeating its own rows, so that it has the usual shape and touches
        no other table rows. Every rank therefore gets the same number of equal batches.

        Args:
            epoch: Which shuffle to make. None keeps the order of the files.
            start: How many batches to leave out, to resume an epoch.
        """
        size = self.job.batch_size
        if size % ranks or not 0 <= rank < ranks:
            raise JobError(f"rank {rank} of {ranks} has no equal share of a batch of {size}")
        if epoch is None or not self.job.shuffle_rows:
            records = self._records(range(len(self.paths)))
        else:
            random = np.random.default_rng([self.job.seed % 2**64, epoch])
            records = _shuffled(
                self._records(random.permutation(len(self.paths))), self.job.shuffle_rows, random
            )
        share = size // ranks
        for batch in itertools.islice(regrouped(records, size), start, None):
            real = len(batch)
            if real < size:
                batch = batch.take(np.arange(size) % real)
            yield batch.slice(rank * share, share), min(max(real - rank * share, 0), share)

    def _chunks(self, path: Path) -> Iterator[files.Chunk]:
        unused_label = None if self.featurizer.labelled else self.job.label.column
        return files.read_chunks(path, self.job.input, self.featurizer.columns, unused_label)

    def _records(self, order: Iterable[int]) -> Iterator[pa.RecordBatch]:
        for index in order:
            position = 0
            for chunk in self._chunks(self.paths[index]):
                records = self.featurizer(chunk)
                if self.part != "all":
                    # A hash of the position, because every nth row could be in step with the data.
                    draws = hash_ids(
                        np.arange(len(chunk)) + position, rows=_HOLDOUT_STEPS, seed=index
                    ).numpy()
                    held_out = draws < self.job.holdout * _HOLDOUT_STEPS
                    records = records.filter(held_out == (self.part == "held out"))
                position += len(chunk)
                if len(records):
                    yield records


def regrouped(records: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.RecordBatch]:
    """The same rows in groups of exactly `size`, but for the last."""
    waiting: list[pa.RecordBatch] = []
    room = size
    for group in records:
        start = 0
        while len(group) - start >= room:
            ending = group.slice(start, room)
            yield _joined([*waiting, ending]) if waiting else ending
            waiting, start, room = [], start + room, size
        if start < len(group):
            waiting.append(group.slice(start))
            room -= len(group) - start
    if waiting:
        yield _joined(waiting)


def _joined(records: list[pa.RecordBatch]) -> pa.RecordBatch:
    return pa.Table.from_batches(records).combine_chunks().to_batches()[0]


def _shuffled(
    records: Iterable[pa.RecordBatch], capacity: int, random: np.random.Generator
) -> Iterator[pa.RecordBatch]:
    """Mix each half buffer of new rows with the half that stayed, and let a random half go."""
    half = (capacity + 1) // 2
    stayed = None
    for arrived in regrouped(records, half):
        if stayed is None:
            stayed = arrived
            continue
        pool = _joined([stayed, arrived])
        order = random.permutation(len(pool))
        stayed = pool.take(order[-half:])
        yield pool.take(order[:-half])
    if stayed is not None:
        yield stayed.take(random.permutation(len(stayed)))
