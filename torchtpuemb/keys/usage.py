"""Which rows were used least, without a scan of the table.

A row's score is its latest lookup, and for LFU its count in the bits above that. Scores only rise, so a tree
of lower bounds stays valid without being told: a use costs one write, and eviction corrects what it meets.
"""

from typing import Any

import numpy as np
from numba import prange

from torchtpuemb._jit import inline, kernel, prefetch
from torchtpuemb._parallel import threaded, threads_for

_CLOCK_BITS, _COUNT_BITS = 40, 22
_MOST_USES = (1 << _COUNT_BITS) - 1
_KEPT = 1 << (_CLOCK_BITS + _COUNT_BITS)  # set in a score while that row may not be chosen
_BLOCK = 32  # rows under one leaf of the tree
_AHEAD, _AT_ONCE = 64, 4096
_ELEMENTS_PER_USE = 16  # what a use costs, in the terms of `threads_for`


class Usage:
    """The scores of all rows. Of equal scores, the lowest row goes first."""

    def __init__(self, capacity: int, counts_uses: bool) -> None:
        self.scores, self._counts_uses = np.zeros(capacity, np.int64), counts_uses
        leaves = 1 << ((capacity - 1) // _BLOCK).bit_length()
        self._bounds = np.zeros(2 * leaves, np.int64)  # node n has the children 2n and 2n + 1

    @property
    def nbytes(self) -> int:
        return self.scores.nbytes + self._bounds.nbytes

    def use(self, rows: np.ndarray, clock: int) -> None:
        """Count one use for each entry of `rows` that is not negative."""
        _use(threads_for(len(rows) * _ELEMENTS_PER_USE), self.scores, rows, clock, self._counts_uses)

    def restart(self, rows: np.ndarray, uses: np.ndarray, clock: int) -> None:
        """Give rows to new keys, which have been used `uses` times."""
        self.assign(rows, np.minimum(uses, _MOST_USES) << _CLOCK_BITS | clock)

    def assign(self, rows: np.ndarray, scores: np.ndarray) -> None:
        """Set scores, which may be those of the other policy."""
        self.scores[rows] = scores if self._counts_uses else scores & ((1 << _CLOCK_BITS) - 1)
        _release(self.scores, self._bounds, rows)

    def least_used(self, count: int, size: int, kept: np.ndarray) -> np.ndarray:
        """Up to `count` of the first `size` rows, least used first, but none of `kept`. No score changes."""
        chosen = _least_used(self.scores[:size], self._bounds, kept, count)
        for rows in (kept, chosen):
            _release(self.scores, self._bounds, rows)
        return chosen


@kernel
def _use_share(
    thread: int, queues: np.ndarray, scores: np.ndarray, rows: np.ndarray, clock: int, counts: bool
) -> None:
    """To count, the cache lines of `scores` are dealt over the threads, so that no two write the same one.

    Otherwise all would write the same score, and each thread takes some of the rows.
    """
    threads, address = len(queues), np.int64(scores.ctypes.data)
    if not counts:
        rows = rows[len(rows) * thread // threads : len(rows) * (thread + 1) // threads]
        thread, threads = 0, 1
    own = np.zeros(_AT_ONCE + _AHEAD, np.uint32)
    for start in range(0, len(rows), _AT_ONCE):
        count = np.uint64(0)
        for row in rows[start : start + _AT_ONCE]:
            own[count] = row
            count += np.uint64((row >= 0) & ((row >> 3 & 255) * threads >> 8 == thread))
        for k in range(np.int64(count)):
            prefetch(address + 8 * np.int64(own[k + _AHEAD]))
            uses = min((scores[own[k]] >> _CLOCK_BITS) + 1, _MOST_USES) if counts else 0
            scores[own[k]] = uses << _CLOCK_BITS | clock


@threaded(_use_share)
def _use(queues: np.ndarray, scores: np.ndarray, rows: np.ndarray, clock: int, counts: bool) -> None:
    for thread in prange(len(queues)):
        _use_share(np.int64(thread), queues, scores, rows, clock, counts)


@kernel
def _release(scores: np.ndarray, bounds: np.ndarray, rows: np.ndarray) -> None:
    """Let `rows` be chosen again, and lower the bounds above them to their scores."""
    for row in rows:
        if row >= 0:
            score = scores[row] = scores[row] & ~_KEPT
            node = len(bounds) // 2 + row // _BLOCK
            while node and bounds[node] > score:
                bounds[node], node = score, node // 2


@inline
def _lowest(scores: np.ndarray, leaf: int) -> Any:
    """The lowest score under a leaf, and its first row."""
    block = scores[leaf * _BLOCK : (leaf + 1) * _BLOCK]
    lowest, place = _KEPT, 0
    for k in range(len(block)):
        lowest = min(lowest, block[k])
    while lowest < _KEPT and block[place] != lowest:
        place += 1
    return lowest, leaf * _BLOCK + place


@kernel
def _least_used(scores: np.ndarray, bounds: np.ndarray, kept: np.ndarray, count: int) -> np.ndarray:
    for row in kept:
        if row >= 0:
            scores[row] |= _KEPT
    leaves, chosen, found, node = len(bounds) // 2, np.empty(count, np.int64), 0, 1
    while found < count and bounds[1] < _KEPT:
        while node < leaves:
            node = 2 * node + (bounds[2 * node + 1] < bounds[2 * node])
        lowest, row = _lowest(scores, node - leaves)
        while lowest == bounds[1] and found < count:  # the bound was exact, so no row scores lower
            chosen[found], found = row, found + 1
            scores[row] |= _KEPT
            lowest, row = _lowest(scores, node - leaves)
        bounds[node] = lowest
        while node > 1:
            node //= 2
            bounds[node] = min(bounds[2 * node], bounds[2 * node + 1])
    return chosen[:found]
