"""Shuffling of any number of rows in bounded memory, however they are sorted."""

import itertools
import os
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from torchtpuemb.jobs.errors import JobError

_PIECES_IN_BUFFER = 512
_SMALLEST_PIECE = 16


def regrouped(parts: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.RecordBatch]:
    """The same rows in parts of exactly `size`, but for the last."""
    return in_sizes(parts, itertools.repeat(size))


def in_sizes(parts: Iterable[pa.RecordBatch], sizes: Iterator[int]) -> Iterator[pa.RecordBatch]:
    """The same rows in parts of these sizes, but for the last. A size may be 0."""
    waiting: list[pa.RecordBatch] = []
    room = next(sizes)
    for part in parts:
        start = 0
        while len(part) - start >= max(room, 1):
            ending = part.slice(start, room)
            yield pa.concat_batches([*waiting, ending]) if waiting else ending
            waiting, start, room = [], start + room, next(sizes)
        if start < len(part):
            waiting.append(part.slice(start))
            room -= len(part) - start
    if waiting:
        yield pa.concat_batches(waiting)


def through_buffer(
    parts: Iterable[pa.RecordBatch], capacity: int, random: np.random.Generator
) -> Iterator[pa.RecordBatch]:
    """Mix each half buffer of new rows with the half that stayed, and let a random half go."""
    half = (capacity + 1) // 2
    stayed = None
    for arrived in regrouped(parts, half):
        if stayed is None:
            stayed = arrived
            continue
        pool = pa.concat_batches([stayed, arrived])
        order = random.permutation(len(pool))
        stayed = pool.take(order[-half:])
        yield pool.take(order[:-half])
    if stayed is not None:
        yield stayed.take(random.permutation(len(stayed)))


class Deck:
    """Rows that are too many for the buffer, kept in a temporary file as small pieces.

    Each stretch of half a buffer is shuffled and cut into pieces. A deal spreads the pieces of every stretch
    evenly over the epoch, so that the buffer always holds a fair sample of all the rows.
    """

    @staticmethod
    def if_needed(
        parts: Iterable[pa.RecordBatch], capacity: int, random: np.random.Generator
    ) -> "Deck | None":
        """Read all the rows. None if they fit the buffer."""
        stretches = regrouped(parts, (capacity + 1) // 2)
        first = list(itertools.islice(stretches, 3))
        if len(first) < 3:
            return None
        deck = Deck(first[0].schema, max(capacity // _PIECES_IN_BUFFER, _SMALLEST_PIECE))
        for stretch in itertools.chain((first.pop(0) for _ in range(3)), stretches):
            deck._add(stretch.take(random.permutation(len(stretch))))
        return deck

    def __init__(self, schema: pa.Schema, piece_rows: int) -> None:
        self._schema, self._piece_rows = schema, piece_rows
        # It has no name, so even a crash leaves nothing behind.
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets, self._pieces_of_stretch = array("q", [0]), array("q")

    def deal(self, random: np.random.Generator) -> Iterator[pa.RecordBatch]:
        """Every row once."""
        turns = [
            (random.permutation(count) + random.random(count)) / count for count in self._pieces_of_stretch
        ]
        for piece in np.concatenate(turns).argsort():
            start, stop = self._offsets[piece], self._offsets[piece + 1]
            content = os.pread(self._file.fileno(), stop - start, start)
            yield pa.ipc.read_record_batch(pa.py_buffer(content), self._schema)

    def _add(self, stretch: pa.RecordBatch) -> None:
        starts = range(0, len(stretch), self._piece_rows)
        self._pieces_of_stretch.append(len(starts))
        try:
            with open(self._file.fileno(), "wb", closefd=False) as file:
                for start in starts:
                    size = file.write(stretch.slice(start, self._piece_rows).serialize())
                    self._offsets.append(self._offsets[-1] + size)
        except OSError as error:
            raise JobError(
                f"the rows cannot be shuffled in {tempfile.gettempdir()}: {error.strerror} after "
                f"{self._offsets[-1]:,} bytes; set TMPDIR to a folder with more room or, for files that are "
                "shuffled already, shuffle_rows: 0"
            ) from error
