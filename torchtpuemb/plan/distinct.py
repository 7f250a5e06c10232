"""De-duplication by hashing, several times faster than by sorting."""

from typing import Any

import numpy as np

from torchtpuemb._jit import inline, kernel

_MULTIPLIER = np.uint64(0xD6E8FEB86659FD93)


@inline
def spread_bits(key: Any) -> Any:
    """A quick hash, to be read from its high bits."""
    bits = np.uint64(key) * _MULTIPLIER
    return (bits ^ (bits >> np.uint64(32))) * _MULTIPLIER


@kernel
def distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct keys in order of first appearance, and the position of each key among them."""
    size = np.uint64(3 * len(keys) + 1)
    cells = np.zeros(size, np.uint32)  # 1 + a position in `found`, or 0
    found, positions = np.empty(len(keys) + 1, np.int64), np.empty(len(keys), np.int64)
    count = np.uint32(0)
    for k in range(len(keys)):
        key = found[0] = keys[k]  # an empty cell now matches, so that only collisions take a branch
        cell = ((spread_bits(key) >> np.uint64(33)) * size) >> np.uint64(31)
        while found[cells[cell]] != key:
            cell = (cell if cell else size) - np.uint64(1)
        is_new = cells[cell] == 0
        count = np.uint32(count + is_new)
        position = np.uint32(cells[cell] + count * is_new)
        cells[cell], found[position], positions[k] = position, key, position - 1
    return found[1 : count + 1], positions
