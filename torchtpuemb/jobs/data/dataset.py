"""Batches from files of any size: shuffled in bounded memory, repeatable, and split between ranks."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

import numpy as np
import pyarrow as pa

from torchtpuemb._paths import AnyPath
from torchtpuemb.hashing import hash_ids
from torchtpuemb.jobs.data import formats, shuffling
from torchtpuemb.jobs.data.chunk import Chunk, Source
from torchtpuemb.jobs.data.featurizer import Featurizer
from torchtpuemb.jobs.errors import DataError, JobError, listed
from torchtpuemb.proto.job_pb2 import Job

Split = Literal["all", "kept", "held out"]
_HOLDOUT_STEPS = 1_000_000


class Dataset:
    """The rows of some files, or the split of them that the job's `holdout` keeps or holds out.

    Batches depend only on the rows, the job and the epoch, never on how a file is formatted or read.
    `layouts` has one for each file, where they are not the job's.
    """

    def __init__(
        self,
        job: Job,
        paths: Sequence[AnyPath],
        split: Split = "all",
        labelled: bool = True,
        layouts: Sequence[Job.Input] = (),
    ) -> None:
        self.job, self.paths, self.split = job, list(paths), split
        self.featurizer = Featurizer(job, labelled)
        self.sources = [
            Source(path, layout, None if labelled else job.label.column)
            for path, layout in zip(paths, layouts or [job.input] * len(paths), strict=True)
        ]
        self._rows: int | None = None
        self._deck: shuffling.Deck | None = None

    def check(self) -> None:
        """Read the start of every file, so that a wrong one is found at once."""
        starts = (chunk for source in self.sources for chunk in itertools.islice(self._chunks(source), 1))
        rows = 0.0
        for chunk in starts:
            self.featurizer(chunk)
            rows += len(chunk) / chunk.progress
        self._rows = round(
            rows * {"all": 1, "kept": 1 - self.job.holdout, "held out": self.job.holdout}[self.split]
        )
        self._check_columns_occur()
        if self.featurizer.labelled and next(self._featurized(), None) is None:
            advice = (
                "" if self.split == "all" else f" that a holdout of {self.job.holdout} leaves {self.split}"
            )
            raise JobError(f"{self._files()}: there are no rows{advice}")

    def estimate_rows(self) -> int:
        """About how many rows there are. Good enough for a progress bar."""
        if self._rows is None:
            self.check()
        return self._rows or 0

    def read_through(self, progress: Callable[[int], object], to_shuffle: bool = False) -> None:
        """Read every row, so that a bad one is found before training.

        Args:
            progress: It is told how many more rows have been read.
            to_shuffle: Keep the rows in a deck, if they are more than the shuffle buffer holds. Without
                this, a row moves no further than the buffer lets it.
        """

        def counted() -> Iterator[pa.RecordBatch]:
            rows = 0
            for part in self._featurized():
                progress(len(part))
                rows += len(part)
                yield part
            self._rows = rows

        if to_shuffle:
            random = np.random.default_rng([self.job.seed % 2**64, 0, 1])
            self._deck = shuffling.Deck.if_needed(counted(), self.job.shuffle_rows, random)
        else:
            for _ in counted():
                pass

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
            parts = self._featurized()
        else:
            random = np.random.default_rng([self.job.seed % 2**64, epoch])
            parts = (
                self._deck.deal(random)
                if self._deck
                else self._featurized(random.permutation(len(self.paths)))
            )
            parts = shuffling.through_buffer(parts, self.job.shuffle_rows, random)
        share = size // ranks
        for batch in itertools.islice(shuffling.regrouped(parts, size), start, None):
            real = len(batch)
            if real < size:
                batch = batch.take(np.arange(size) % real)
            yield batch.slice(rank * share, share), min(max(real - rank * share, 0), share)

    def _chunks(self, source: Source) -> Iterator[Chunk]:
        return formats.read_chunks(source, self.featurizer.columns)

    def _check_columns_occur(self) -> None:
        """Where each row names its own columns, a wrong name would read as a value that is always missing."""
        absent = None
        for chunk in itertools.chain.from_iterable(map(self._chunks, self.sources)):
            absent = [name for name in absent or self.featurizer.columns if name not in chunk.arrays]
            if not absent:
                return
        if absent:
            names = list(next(formats.read_chunks(chunk.source)).arrays)
            raise JobError(f"{self._files()}: no row has a column {absent[0]!r}; there are {listed(names)}")

    def _files(self) -> str:
        return ", ".join(map(str, self.paths[:3])) + ", ..." * (len(self.paths) > 3)

    def _featurized(self, order: Iterable[int] | None = None) -> Iterator[pa.RecordBatch]:
        for index in range(len(self.paths)) if order is None else order:
            position = 0
            try:
                for chunk in self._chunks(self.sources[index]):
                    rows = self.featurizer(chunk)
                    part = rows if self.split == "all" else self._own_rows(rows, index, position)
                    position += len(rows)
                    if len(part):
                        yield part
            except JobError as error:
                raise DataError(str(error)) from error

    def _own_rows(self, rows: pa.RecordBatch, file: int, position: int) -> pa.RecordBatch:
        # A hash of the position, because every nth row could be in step with the data.
        draws = hash_ids(np.arange(len(rows)) + position, rows=_HOLDOUT_STEPS, seed=file).numpy()
        return rows.filter((draws < self.job.holdout * _HOLDOUT_STEPS) == (self.split == "held out"))
