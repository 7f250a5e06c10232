"""De-duplication by hashing, several times faster than by sorting."""

from typing import Any

import numpy as np

from torchtpuemb._jit import inline, kernel, prefetch
from torchtpuemb.plan.partition import quotient

_MULTIPLIER = np.uint64(0xD6E8FEB86659FD93)
_CACHED_CELLS = 1 << 17  # so many stay in a core's cache
_HASHED_TOGETHER, _AHEAD = 512, 16


@inline
def _spread_bits(key: Any) -> Any:
    """A quick hash, to be read from its high bits."""
    bits = np.uint64(key) * _MULTIPLIER
    return (bits ^ (bits >> np.uint64(32))) * _MULTIPLIER


@inline
def bin_of(key: Any, bins: int) -> Any:
    """One of `bins`, by other bits of the hash than choose a cell. Or each bin would crowd into a few."""
    return ((_spread_bits(key) >> np.uint64(8)) & np.uint64(0xFFFF)) * np.uint64(bins) >> np.uint64(16)


@inline
def cells_for(count: int) -> int:
    """The size of a hash table for `count` keys. Each collision costs as much as ten keys do."""
    return max(min(8 * count, _CACHED_CELLS), 3 * count) + 1


@kernel
def number_keys(keys: np.ndarray, cells: np.ndarray, found: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """`distinct` in the caller's memory. It gives a slice of `found`, which is one longer than `keys`."""
    cells[:] = 0  # each has a place in `found`, or 0
    size, count = np.uint64(len(cells)), np.uint64(1)
    first_cells, address = np.zeros(_HASHED_TOGETHER + _AHEAD, np.uint64), np.int64(cells.ctypes.data)
    for start in range(0, len(keys), _HASHED_TOGETHER):
        coming, own_positions = keys[start : start + len(first_cells)], positions[start:]
        for k in range(len(coming)):  # a loop of its own, so that it is vectorised
            first_cells[k] = ((_spread_bits(coming[k]) >> np.uint64(33)) * size) >> np.uint64(31)
        for k in range(min(len(coming), _HASHED_TOGETHER)):
            prefetch(address + cells.itemsize * np.int64(first_cells[k + _AHEAD]))
            key = found[0] = coming[k]  # an empty cell now matches, so that only collisions take a branch
            cell = first_cells[k]
            while found[cells[cell]] != key:
                cell = (cell if cell else size) - np.uint64(1)
            place = np.uint64(cells[cell])
            is_new, found[count] = np.uint64(place == 0), key
            place |= count & (np.uint64(0) - is_new)
            count, cells[cell], own_positions[k] = count + is_new, place, place - np.uint64(1)
    return found[1:count]


@kernel
def distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct keys in order of first appearance, and the position of each key among them."""
    found, positions = np.empty(len(keys) + 1, np.int64), np.empty(len(keys), np.int64)
    return number_keys(keys, np.empty(cells_for(len(keys)), np.uint32), found, positions), positions


@kernel
def write_leaders(rows: np.ndarray, per_line: int, shift: int, out: np.ndarray) -> None:
    """Write for each of `rows` the position, plus `shift`, of the first of them that is in its line."""
    lines, positions = np.empty_like(rows), np.empty(len(rows), np.uint32)
    for k in range(len(rows)):
        lines[k] = quotient(rows[k], per_line)
    cells, found = np.empty(cells_for(len(rows)), np.uint32), np.empty(len(rows) + 1, rows.dtype)
    firsts = np.empty(len(number_keys(lines, cells, found, positions)), np.uint32)
    for k in range(len(rows) - 1, -1, -1):
        firsts[positions[np.uint64(k)]] = k
    for k in range(len(rows)):
        out[k] = shift + firsts[positions[k]]
