"""The distinct rows that each source needs from each owner, found by all threads together.

First each piece of the ids is de-duplicated alone, which leaves a few *entries* however skewed the ids are.
The entries are sorted into *bins*, of which each owner has several, by a hash of their row. Then each bin is
de-duplicated alone, both for each source and over all of them. The sizes are now known, and the results are
written straight into the buffers that are sent. Neither pieces nor bins depend on the threads.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import prange

from torchtpuemb._jit import copy_values, inline, kernel, prefetch
from torchtpuemb._parallel import claim_one, threaded, threads_for
from torchtpuemb._recycling import FOR_PLANS
from torchtpuemb.plan.distinct import bin_of, cells_for, number_keys, write_leaders
from torchtpuemb.plan.partition import Partition, place_of, quotient
from torchtpuemb.plan.pieces import FIRST_ID, PIECE_IDS, PORTION, SOURCE, Pieces, claim_piece
from torchtpuemb.plan.plan import TABLE

_IDS_PER_BIN, _MOST_BINS = 1 << 13, 128
_PIECES_AHEAD = 4
_ELEMENTS_PER_ID = 1  # what an id costs, in the terms of `threads_for`


class _Work(NamedTuple):
    """What the passes hand on. In each array, a piece's values begin at its first id."""

    portions: np.ndarray
    pieces: np.ndarray
    bins_per_owner: int
    # By piece.
    positions: np.ndarray  # of each id among the piece's distinct ones
    entries: np.ndarray  # their rows, sorted by bin; later their places in the request of that bin
    origins: np.ndarray  # the position of each entry before that sorting
    bounds: np.ndarray  # [piece, bin + 1], of each bin's entries
    # By bin. Its values begin at `starts[bin]`.
    starts: np.ndarray
    rows: np.ndarray  # the distinct ones
    row_counts: np.ndarray
    asked: np.ndarray  # each source's request in turn, as positions among the bin's rows
    asked_counts: np.ndarray  # [bin, portion]


class Demand:
    """What the sources of some `Pieces` ask of the owners of `partition`.

    Args:
        per_lines: Rows share a line of so many in some buffer. `write_rows` finds their leaders.
    """

    def __init__(self, pieces: Pieces, partition: Partition, per_lines: Sequence[int] = ()) -> None:
        ids, owners = pieces.plan.ids, partition.shards
        self._threads, self.per_lines = threads_for(len(ids) * _ELEMENTS_PER_ID), per_lines
        per_owner = max(min(len(ids) // _IDS_PER_BIN, _MOST_BINS) // owners, 1)
        bins = owners * per_owner
        row_type = np.int32 if partition.shard_length < 2**31 else np.int64
        self._work = work = _Work(
            pieces.portions,
            pieces.bounds,
            per_owner,
            positions=FOR_PLANS.empty(ids.shape, np.uint16),
            entries=FOR_PLANS.empty(ids.shape, row_type),
            origins=FOR_PLANS.empty(ids.shape, np.uint16),
            bounds=np.empty((len(pieces.bounds), bins + 1), np.int32),
            starts=np.empty(bins, np.int64),
            rows=FOR_PLANS.empty(ids.shape, row_type),
            row_counts=np.empty(bins, np.int64),
            asked=FOR_PLANS.empty(ids.shape, np.int32),
            asked_counts=np.zeros((bins, len(pieces.portions)), np.int32),
        )
        _sift(self._threads, work, ids, partition.length_array, partition.starts, math.lcm(*per_lines))
        _merge(self._threads, work)

        segments = len(pieces.plan.segments)
        # [owner, bin, source, segment], which is also the order within a request
        self.asked_by_segment = work.asked_counts.reshape(owners, per_owner, pieces.sources, segments)
        self._asked_by_bin = self.asked_by_segment.sum(3)
        self.asked: np.ndarray = self._asked_by_bin.sum(1)  # [owner, source]
        self.rows: list[int] = work.row_counts.reshape(owners, -1).sum(1).tolist()  # of each owner

    def write_places(self, out: np.ndarray, portion_starts: np.ndarray, reply_starts: np.ndarray) -> None:
        """Write for each id the place of its reply, with each portion's ids at `portion_starts[portion]`.

        Args:
            reply_starts: `[owner, source]`, the place of the first reply to each request.
        """
        _write_places(self._threads, self._work, out, portion_starts, self._by_bin(reply_starts))

    def places(self, reply_starts: np.ndarray, dtype: type[np.integer]) -> np.ndarray:
        """`write_places` in the order of the plan's ids."""
        out = FOR_PLANS.empty(self._work.positions.shape, dtype)
        self.write_places(out, self._work.portions[:, FIRST_ID].copy(), reply_starts)
        return out

    def write_rows(
        self, out: np.ndarray, row_starts: np.ndarray, request_starts: np.ndarray, to_positions: int
    ) -> None:
        """Write each owner's distinct rows and their leaders, and the rows that each request asks for.

        Args:
            row_starts: `[owner, 1 + len(per_lines)]`, or with no columns to leave those out.
            request_starts: `[owner, source]`, or with no columns.
            to_positions: How far beyond each request to write its positions among the distinct rows.
        """
        firsts = self._by_bin(request_starts) if request_starts.size else request_starts
        counts = self._asked_by_bin.reshape(len(self._work.starts), -1)
        per_lines = np.array(self.per_lines, np.int64)
        _write_rows(self._threads, self._work, out, row_starts, per_lines, firsts, counts, to_positions)

    def _by_bin(self, starts: np.ndarray) -> np.ndarray:
        """`[bin, source]`, from the start of each request."""
        before = self._asked_by_bin.cumsum(1) - self._asked_by_bin
        return (starts[:, None] + before).reshape(len(self._work.starts), -1)


@kernel
def _sift_pieces(
    thread: int,
    queues: np.ndarray,
    work: _Work,
    ids: np.ndarray,
    lengths: np.ndarray,
    starts: np.ndarray,
    line: int,
) -> None:
    """De-duplicate each piece, and sort its entries by bin. Each `line` adjacent rows go to one bin."""
    most, per_owner = min(len(ids), PIECE_IDS), work.bins_per_owner
    shards = len(work.starts) // per_owner
    cells, found = np.empty(cells_for(most), np.uint16), np.empty(most + 1, ids.dtype)
    rows, bins, order = np.empty(most, work.rows.dtype), np.empty(most, np.uint32), np.empty(most, np.uint16)
    while True:
        piece, portion, start, stop = claim_piece(queues, thread, work.pieces)
        if portion < 0:
            return
        table = work.portions[portion, TABLE]
        length, first_row = lengths[table], starts[table]
        own_cells = cells[: cells_for(min(stop - start, 2 * length))]
        keys = number_keys(ids[start:stop], own_cells, found, work.positions[start:stop])
        for k in range(len(keys)):
            owner, row = place_of(keys[k], length, shards)
            rows[k] = first_row + row
            bins[k] = owner * per_owner + np.int64(bin_of(quotient(first_row + row, line), per_owner))
        # Sorted in this thread's own memory, which is in the cache, and only then written out in order.
        _sort_by_bin(bins[: len(keys)], order, work.bounds[piece], start)
        entries, origins = work.entries[start:], work.origins[start:]
        for k in range(len(keys)):
            entries[k], origins[k] = rows[order[k]], order[k]


@inline
def _sort_by_bin(bins: np.ndarray, order: np.ndarray, bounds: np.ndarray, start: int) -> None:
    cursors, total = np.zeros(len(bounds), np.uint32), 0
    for k in range(len(bins)):
        cursors[bins[k]] += 1
    for number in range(len(bounds)):
        bounds[number], cursors[number], total = start + total, total, total + cursors[number]
    for k in range(len(bins)):
        place = cursors[bins[k]]
        cursors[bins[k]], order[place] = place + 1, k


@threaded(_sift_pieces)
def _sift(
    queues: np.ndarray, work: _Work, ids: np.ndarray, lengths: np.ndarray, starts: np.ndarray, line: int
) -> None:
    for thread in prange(len(queues)):
        _sift_pieces(np.int64(thread), queues, work, ids, lengths, starts, line)


@kernel
def _merge_bins(thread: int, queues: np.ndarray, work: _Work) -> None:
    """De-duplicate each bin, and replace each of its entries by its place in its source's request."""
    entries, bounds = work.entries, work.bounds
    while True:
        number = claim_one(queues, thread, len(work.starts))
        if number < 0:
            return
        start = count = 0
        for piece in range(len(bounds)):
            start += bounds[piece, number] - bounds[piece, 0]
            count += bounds[piece, number + 1] - bounds[piece, number]
        keys, done = np.empty(count, entries.dtype), np.uint64(0)
        for piece in range(len(bounds)):
            _prefetch_entries(entries, bounds, piece + _PIECES_AHEAD, number)
            for k in _entries_of(bounds, piece, number):
                keys[done], done = entries[k], done + np.uint64(1)
        cells, found = np.empty(cells_for(count), np.uint32), np.empty(count + 1, keys.dtype)
        positions = np.empty(count, np.uint32)
        rows = number_keys(keys, cells, found, positions)
        work.starts[number], work.row_counts[number] = start, copy_values(rows, work.rows[start:])
        _number_requests(work, number, positions, work.asked[start:])


@inline
def _entries_of(bounds: np.ndarray, piece: int, number: int) -> range:
    """Those of a piece in a bin. They are few, and all threads would count a slice's references together."""
    return range(np.uint64(bounds[piece, number]), np.uint64(bounds[piece, number + 1]))


@inline
def _prefetch_entries(entries: np.ndarray, bounds: np.ndarray, piece: int, number: int) -> None:
    address = np.int64(entries.ctypes.data) + entries.itemsize * bounds[min(piece, len(bounds) - 1), number]
    for line in range(4):
        prefetch(address + 64 * line)


@inline
def _number_requests(work: _Work, number: int, positions: np.ndarray, asked: np.ndarray) -> None:
    """List in `asked` the rows that each source asks of a bin, and give each entry its place in that request.

    The sources come in turn, so a row is new to a source if it was last listed before that source's `first`.
    This is arithmetic on `is_new`, since a branch would be mispredicted for a third of the entries.
    """
    latest = np.zeros(work.row_counts[number], np.uint32)  # for each row, 1 + its latest place in `asked`
    count = first = done = np.uint64(0)
    source, entries, bounds = -1, work.entries, work.bounds
    for piece in range(len(bounds)):
        portion, before = work.pieces[piece, PORTION], count
        if work.portions[portion, SOURCE] != source:
            source, first = work.portions[portion, SOURCE], count
        for k in _entries_of(bounds, piece, number):
            position = asked[count] = positions[done]
            is_new = np.uint64(latest[position] <= first)
            count, done = count + is_new, done + np.uint64(1)
            latest[position] = place = max(np.uint64(latest[position]), count * is_new)
            entries[k] = place - first - np.uint64(1)
        work.asked_counts[number, portion] += count - before


@threaded(_merge_bins)
def _merge(queues: np.ndarray, work: _Work) -> None:
    for thread in prange(len(queues)):
        _merge_bins(np.int64(thread), queues, work)


@kernel
def _places_of_pieces(
    thread: int,
    queues: np.ndarray,
    work: _Work,
    out: np.ndarray,
    portion_starts: np.ndarray,
    firsts: np.ndarray,
) -> None:
    entries, origins, bounds, pieces = work.entries, work.origins, work.bounds, work.pieces
    places = np.empty(min(len(entries), PIECE_IDS), out.dtype)
    while True:
        piece, portion, start, stop = claim_piece(queues, thread, pieces)
        if portion < 0:
            return
        for number in range(len(firsts)):
            first = firsts[number, work.portions[portion, SOURCE]]
            for k in _entries_of(bounds, piece, number):
                places[origins[k]] = first + entries[k]
        positions, target = (
            work.positions[start:stop],
            out[portion_starts[portion] + start - work.portions[portion, FIRST_ID] :],
        )
        for k in range(len(positions)):
            target[k] = places[positions[k]]


@threaded(_places_of_pieces)
def _write_places(
    queues: np.ndarray, work: _Work, out: np.ndarray, portion_starts: np.ndarray, firsts: np.ndarray
) -> None:
    for thread in prange(len(queues)):
        _places_of_pieces(np.int64(thread), queues, work, out, portion_starts, firsts)


@kernel
def _rows_of_bins(
    thread: int, queues: np.ndarray, work: _Work, out: np.ndarray, row_starts: np.ndarray,
    per_lines: np.ndarray, firsts: np.ndarray, counts: np.ndarray, to_positions: int,
) -> None:  # fmt: skip
    while True:
        number = claim_one(queues, thread, len(work.starts))
        if number < 0:
            return
        owner, start = number // work.bins_per_owner, work.starts[number]
        rows, before = work.rows[start : start + work.row_counts[number]], 0
        for earlier in range(owner * work.bins_per_owner, number):
            before += work.row_counts[earlier]
        for column in range(row_starts.shape[1]):
            target = out[row_starts[owner, column] + before :]
            if column:
                write_leaders(rows, per_lines[column - 1], before, target)
            else:
                copy_values(rows, target)
        for source in range(firsts.shape[1]):
            asked, target = work.asked[start : start + counts[number, source]], out[firsts[number, source] :]
            for k in range(len(asked)):
                target[k] = rows[np.uint32(asked[k])]
            target = target[to_positions:]
            for k in range(len(asked) if to_positions else 0):
                target[k] = before + asked[k]
            start += len(asked)


@threaded(_rows_of_bins)
def _write_rows(
    queues: np.ndarray, work: _Work, out: np.ndarray, row_starts: np.ndarray,
    per_lines: np.ndarray, firsts: np.ndarray, counts: np.ndarray, to_positions: int,
) -> None:  # fmt: skip
    for thread in prange(len(queues)):
        _rows_of_bins(
            np.int64(thread), queues, work, out, row_starts, per_lines, firsts, counts, to_positions
        )
