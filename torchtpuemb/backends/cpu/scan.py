"""The best rows for each query, by a product whose scores are tested before they leave the registers."""

import math
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import binding
from numba.cpython.unsafe.numbers import trailing_zeros

from torchtpuemb._jit import inline, kernel, last_at_most, prefetch
from torchtpuemb._parallel import threaded, threads_for
from torchtpuemb.backends.cpu.tiles import NARROW, TILE_ROWS, WIDE, score_alone, score_narrow, score_wide
from torchtpuemb.backends.scan import Scan

_HAS_WIDE_REGISTERS = binding.get_host_cpu_features().get("avx512f", False)
_CACHED_BYTES = 1 << 16  # of rows that meet every panel before the next are read
_COPIED_ELEMENTS = 1 << 20  # at a time, of a table that cannot be read where it lies
_LINE, _AHEAD = 64, 4096  # bytes


class CpuScan(Scan):
    """A scan whose slabs stay in the cache, and whose `best` needs none."""

    slab_elements = 1 << 20

    def best(self, k: int) -> list[tuple[np.ndarray, np.ndarray]]:
        (length,), (left_out,), stack = self.lengths, self.left_out, self.span.stack
        k, panels = min(k, max(length, 1)), _panels(self.queries.numpy())
        threads = threads_for(length * stack.dim * len(panels) // 8)
        groups = math.gcd(threads, len(panels))  # the threads share out the panels, and then the rows
        shape = threads // groups, self.count, 2 * k + 16
        scores, rows = np.empty(shape, panels.dtype), np.empty(shape, np.int64)
        bars = np.full((shape[0], len(panels) * panels.shape[2]), np.inf, panels.dtype)
        bars[:, : self.count] = -np.inf
        kept = scores, rows, np.zeros(shape[:2], np.int64), bars
        order = np.lexsort((left_out.rows, left_out.queries))
        barred = np.searchsorted(left_out.queries[order], np.arange(self.count + 1)), left_out.rows[order]

        stored = stack.stored(self.span.number).detach()[:length]
        is_at_hand = stored.is_contiguous() and not stack.is_half
        step = max(length if is_at_hand else _COPIED_ELEMENTS // stack.dim, 1)
        copy = (
            None if is_at_hand else torch.empty(min(step, length), stack.dim, dtype=stack.dtype, device="cpu")
        )
        for start in range(0, max(length, 1), step):
            values = stored[start : start + step]
            if copy is not None:
                values = copy[: len(values)].copy_(values.view(stack.storage_dtype))
            _select(threads, (values.numpy(), start, start + step >= length, panels, groups, k), kept, barred)
        return [(np.concatenate(scores[:, :, :k], axis=1), np.concatenate(rows[:, :, :k], axis=1))]


def _panels(queries: np.ndarray) -> np.ndarray:
    """`[panels, dim, lanes]`: the queries side by side, and then zeros."""
    count, dim = queries.shape
    is_wide = _HAS_WIDE_REGISTERS and count * queries.itemsize > 2 * NARROW
    lanes = (WIDE if is_wide else NARROW) // queries.itemsize
    if count <= min(dim // 16, 3):  # most lanes would be idle, so each is a panel of its own
        return queries.copy().reshape(count, dim, 1)
    padded = np.zeros((-(-count // lanes) * lanes, dim), queries.dtype)
    padded[:count] = queries
    memory = torch.empty(padded.nbytes, dtype=torch.uint8, device="cpu")  # which begins on a cache line
    panels = memory.numpy().view(queries.dtype).reshape(-1, dim, lanes)
    panels[:] = padded.reshape(-1, lanes, dim).transpose(0, 2, 1)
    return panels


@inline
def _rank(score: Any) -> Any:
    return score if score == score else np.float32(np.inf)


@inline
def _kth_largest(ranks: np.ndarray, count: int, k: int) -> Any:
    """That of the first `count`, which are reordered. Its passes have no branch to mispredict."""
    low, high, state = np.int64(0), np.int64(count), np.uint64(count)
    while True:
        state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
        pivot = ranks[low + np.int64(((state >> np.uint64(32)) * np.uint64(high - low)) >> np.uint64(32))]
        above, equal = np.uint64(low), 0
        for place in range(np.uint64(low), np.uint64(high)):
            rank = ranks[place]
            ranks[place], ranks[above] = ranks[above], rank
            above += np.uint64(rank > pivot)
            equal += rank == pivot
        if k <= np.int64(above):
            high = np.int64(above)
        elif k <= np.int64(above) + equal:
            return pivot
        else:  # the equal ones go before the smaller
            low = np.int64(above)
            for place in range(above, np.uint64(high)):
                rank = ranks[place]
                ranks[place], ranks[low] = ranks[low], rank
                low += rank == pivot


@kernel
def _thin_out(scores: np.ndarray, rows: np.ndarray, count: int, k: int, ranks: np.ndarray) -> Any:
    """Keep the best `k` of the first `count` in their order, and return the rank of the worst."""
    for place in range(count):
        ranks[place] = _rank(scores[place])
    bar, ties, kept = _kth_largest(ranks, count, k), k, np.uint64(0)
    for place in range(count):
        ties -= ranks[place] > bar
    for place in range(count):
        rank = _rank(scores[place])
        scores[kept], rows[kept] = scores[place], rows[place]
        kept += np.uint64((rank > bar) | ((rank == bar) & (ties > 0)))
        ties -= rank == bar
    return bar


@kernel
def _select_share(thread: int, queues: np.ndarray, work: Any, kept: Any, barred: Any) -> None:
    """Offer one part of the rows to one group of the queries. Each keeps those that pass its bar.

    A query's list has room for twice `k`. When that is full, the worse half goes, and the bar rises.
    """
    values, first_row, is_last, panels, groups, k = work
    part, group = thread // groups, thread % groups
    scores, rows, counts, bars = kept[0][part], kept[1][part], kept[2][part], kept[3][part]
    offsets, barred_rows = barred
    lanes, size, room, row_bytes = (
        panels.shape[2],
        values.itemsize,
        scores.shape[1],
        values.shape[1] * values.itemsize,
    )
    tile, marks = np.empty((TILE_ROWS, lanes), values.dtype), np.empty(TILE_ROWS, np.int64)
    ranks = np.empty(room, values.dtype)
    low, high = len(values) * part // len(kept[0]), len(values) * (part + 1) // len(kept[0])
    first_panel, last_panel = len(panels) * group // groups, len(panels) * (group + 1) // groups
    step = TILE_ROWS * max(_CACHED_BYTES // (TILE_ROWS * row_bytes), 8)
    for start in range(low, high, step):
        for panel in range(first_panel, last_panel):
            own = np.int64(panels.ctypes.data) + panel * panels.strides[0]
            own_bars = np.int64(bars.ctypes.data) + panel * lanes * size
            for row in range(start, min(start + step, high), TILE_ROWS):
                if panel == first_panel:
                    coming = (
                        np.int64(values.ctypes.data) + row * row_bytes + max(_AHEAD, TILE_ROWS * row_bytes)
                    )
                    for address in range(coming, coming + TILE_ROWS * row_bytes, _LINE):
                        prefetch(address)
                if lanes == 1:
                    has_marks = score_alone(values, row, high - 1, own, own_bars, tile, marks)
                elif lanes * size == WIDE:
                    has_marks = score_wide(values, row, high - 1, own, own_bars, tile, marks)
                else:
                    has_marks = score_narrow(values, row, high - 1, own, own_bars, tile, marks)
                for offset in range(min(TILE_ROWS, high - row) * has_marks):
                    bits, found = marks[offset], first_row + row + offset
                    while bits:
                        lane = trailing_zeros(bits)
                        bits &= bits - 1
                        query, score = panel * lanes + lane, tile[offset, lane]
                        if _rank(score) <= bars[query]:
                            continue
                        begin, end = offsets[query], offsets[query + 1]
                        if begin < end and barred_rows[last_at_most(barred_rows, found, begin, end)] == found:
                            continue
                        scores[query, counts[query]], rows[query, counts[query]] = score, found
                        counts[query] += 1
                        if counts[query] == room:
                            bars[query] = _thin_out(scores[query], rows[query], room, k, ranks)
                            counts[query] = k
    for query in range(first_panel * lanes, min(last_panel * lanes, len(counts)) * is_last):
        if counts[query] > k:
            _thin_out(scores[query], rows[query], counts[query], k, ranks)
        for place in range(counts[query], k):
            scores[query, place], rows[query, place] = -np.inf, 0


@threaded(_select_share)
def _select(queues: np.ndarray, work: Any, kept: Any, barred: Any) -> None:
    for thread in numba.prange(len(queues)):
        _select_share(np.int64(thread), queues, work, kept, barred)
