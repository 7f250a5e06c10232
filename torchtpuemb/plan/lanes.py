"""The order in which tensor operations compute a plan's output vectors.

A *lane* is one column of one block, as a rule one feature. Lanes are sorted by the size of their bags, so
that all those of one size can be summed along an axis. The ragged ones come last.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from torchtpuemb.plan.plan import BAG_SIZE, BLOCK, COLUMN, Block

RAGGED = 0  # in place of a bag size


class Stretch(NamedTuple):
    """Adjacent lanes of one block."""

    block: int
    vectors: int


class Lanes(NamedTuple):
    """The lanes of some blocks."""

    blocks: tuple[Block, ...]
    stretches: dict[int, list[Stretch]]  # by bag size, in order
    columns: list[list[int]]  # of each block, in the order of their lanes
    fixed_ids: int  # in all the lanes that are not ragged
    # For each segment: its lane's bag size and first place. That counts ids, but vectors among ragged lanes.
    sizes: np.ndarray
    firsts: np.ndarray

    def vectors(self, size: int) -> int:
        return sum(stretch.vectors for stretch in self.stretches[size])


def lanes_of(segments: np.ndarray, blocks: tuple[Block, ...], all_ragged: bool) -> Lanes:
    return _lanes(segments[:, [BLOCK, COLUMN, BAG_SIZE]].tobytes(), blocks, all_ragged)


@functools.lru_cache(maxsize=256)
def _lanes(described: bytes, blocks: tuple[Block, ...], all_ragged: bool) -> Lanes:
    segments = np.frombuffer(described, np.int64).reshape(-1, 3).tolist()
    sizes: dict[tuple[int, int], int] = {}  # in the order of the segments, which ragged ids then keep
    for block, column, size in segments:
        is_ragged = all_ragged or sizes.get((block, column), size) != size
        sizes[block, column] = 1 if not blocks[block].length else RAGGED if is_ragged else size
    for block, (_, count) in enumerate(blocks):  # one that answers no request has no segment
        sizes |= {(block, column): 1 for column in range(count) if (block, column) not in sizes}

    lanes = sorted(sizes, key=lambda lane: -sizes[lane])
    firsts, ids, ragged_vectors = {}, 0, 0
    for lane in lanes:
        firsts[lane] = ragged_vectors if sizes[lane] == RAGGED else ids
        ids += sizes[lane] * blocks[lane[0]].length
        ragged_vectors += (sizes[lane] == RAGGED) * blocks[lane[0]].length
    stretches: dict[int, list[Stretch]] = {}
    for (size, number), adjacent in itertools.groupby(lanes, key=lambda lane: (sizes[lane], lane[0])):
        stretches.setdefault(size, []).append(Stretch(number, len([*adjacent]) * blocks[number].length))
    columns: list[list[int]] = [[] for _ in blocks]
    for number, column in lanes:
        columns[number].append(column)
    by_segment = [
        np.array([of_lanes[block, column] for block, column, _ in segments], np.int64)
        for of_lanes in (sizes, firsts)
    ]
    return Lanes(blocks, stretches, columns, ids, *by_segment)
