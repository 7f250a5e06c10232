"""The rows that one rank reads: featurized, split by the holdout, and shuffled."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import pyarrow as pa

from torchtpuemb.hashing import hash_ids
from torchtpuemb.jobs.data import formats, shuffling
from torchtpuemb.jobs.data.chunk import Chunk, Source
from torchtpuemb.jobs.data.featurizer import Featurizer
from torchtpuemb.jobs.data.labels import labels
from torchtpuemb.jobs.errors import DataError, JobError

Split = Literal["all", "kept", "held out"]
_HOLDOUT_STEPS = 1_000_000


class Share:
    """Some files, or parts of them.

    Args:
        holdout_seeds: For each source, the number by which its file's holdout is drawn.
        seed: What makes its shuffles differ from those of other shares.
    """

    def __init__(
        self,
        featurizer: Featurizer,
        split: Split,
        sources: Sequence[Source],
        holdout_seeds: Sequence[int],
        seed: Sequence[int],
    ) -> None:
        self.sources, self._holdout_seeds, self._seed = sources, holdout_seeds, seed
        self._job, self._featurizer, self._split = featurizer.job, featurizer, split
        self._rows: int | None = None  # once they have been read through
        self._deck: shuffling.Deck | None = None
        self._first_positions: dict[int, int] = {}

    def estimate_rows(self, progress: Callable[[int], object]) -> float:
        """From the start of every file, so that a wrong one is found at once."""
        rows, holdout = 0.0, self._job.holdout
        for source in self.sources:
            for chunk in itertools.islice(self._chunks(source), 1):
                self._featurizer(chunk)
                rows += len(chunk) / chunk.progress
            progress(0)
        return rows * {"all": 1, "kept": 1 - holdout, "held out": holdout}[self._split]

    def has_rows(self) -> bool:
        return next(self._featurized(), None) is not None

    def read_through(self, progress: Callable[[int], object], to_shuffle: bool) -> int:
        """Count the rows, unless that has been done. See `Dataset.read_through`."""
        if self._rows is not None and not (to_shuffle and self._deck is None):
            progress(self._rows)
            return self._rows
        rows = 0

        def counted() -> Iterator[pa.RecordBatch]:
            nonlocal rows
            for part in self._featurized():
                progress(len(part))
                rows += len(part)
                yield part

        if to_shuffle:
            self._deck = shuffling.Deck.if_needed(counted(), self._job.shuffle_rows, self._random(0, 1))
        else:
            for _ in counted():
                pass
        self._rows = rows
        return rows

    def rows(self, epoch: int | None) -> Iterator[pa.RecordBatch]:
        """Every row once, in parts of any size: shuffled for an epoch, or with None in the files' order."""
        if epoch is None or not self._job.shuffle_rows:
            return self._featurized()
        random = self._random(epoch)
        parts = (
            self._deck.deal(random) if self._deck else self._featurized(random.permutation(len(self.sources)))
        )
        return shuffling.through_buffer(parts, self._job.shuffle_rows, random)

    def _random(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([self._job.seed % 2**64, *purpose, *self._seed])

    def _chunks(self, source: Source) -> Iterator[Chunk]:
        return formats.read_chunks(source, self._featurizer.columns)

    def _featurized(self, order: Iterable[int] | None = None) -> Iterator[pa.RecordBatch]:
        for index in range(len(self.sources)) if order is None else order:
            try:
                position = 0 if self._split == "all" else self._first_position(index)
                for chunk in self._chunks(self.sources[index]):
                    rows = self._featurizer(chunk)
                    seed = self._holdout_seeds[index]
                    part = rows if self._split == "all" else self._of_split(rows, seed, position)
                    position += len(rows)
                    if len(part):
                        yield part
            except JobError as error:
                raise DataError(str(error)) from error

    def _first_position(self, index: int) -> int:
        """How many labelled rows the file has before the source's. Rows that are dropped do not count."""
        source, label = self.sources[index], self._job.label
        if not (source.start and label.drop_missing):
            return source.start
        if index not in self._first_positions:
            earlier = formats.read_chunks(replace(source, start=0, stop=source.start), [label.column])
            found = (labels(chunk.column(label.column), label) for chunk in earlier)
            self._first_positions[index] = sum(int(np.count_nonzero(~np.isnan(part))) for part in found)
        return self._first_positions[index]

    def _of_split(self, rows: pa.RecordBatch, seed: int, position: int) -> pa.RecordBatch:
        # A hash of the position, because every nth row could be in step with the data.
        draws = hash_ids(np.arange(len(rows)) + position, rows=_HOLDOUT_STEPS, seed=seed).numpy()
        return rows.filter((draws < self._job.holdout * _HOLDOUT_STEPS) == (self._split == "held out"))
