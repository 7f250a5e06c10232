"""The one form that every lookup takes: bags of ids, each summed into one vector."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from torchtpuemb._jit import kernel
from torchtpuemb.plan.distinct import distinct

# A segment is adjacent bags that read one table. Its bag `b` goes to the position `START + b` of an output
# block, as the vector number `COLUMN` there. `BAG_SIZE` is 0 unless the input's shape fixes it.
TABLE, FIRST_BAG, BAGS, BLOCK, START, COLUMN, BAG_SIZE = range(7)
SEGMENT_FIELDS = 7

NO_GAINS = np.empty(0, np.float64)


class Block(NamedTuple):
    """An output tensor: `columns` vectors side by side, for each position of `shape`."""

    shape: tuple[int, ...]
    columns: int = 1

    @property
    def length(self) -> int:
        return math.prod(self.shape)


@dataclass(slots=True)
class Plan:
    """A lookup, as bags of ids and the outputs that their sums go to.

    Bag `b` is the sum of `gains[k] * table[ids[k]]` for `k` in `offsets[b]:offsets[b + 1]`.
    The segments cover the bags in order. The arrays are the plan's own, and are never changed.
    """

    ids: np.ndarray
    offsets: np.ndarray
    gains: np.ndarray  # empty if all are 1
    segments: np.ndarray
    blocks: tuple[Block, ...]
    weighted: bool = False  # like the next, this follows from the kind of input and not from its values
    has_gaps: bool = False  # whether a bag may have fewer ids than its segment's `BAG_SIZE`

    @classmethod
    def of_single_ids(cls, ids: np.ndarray, tables: Any, counts: Any) -> "Plan":
        """One bag for each id, in one block. The first `counts[0]` ids are of `tables[0]`, and so on."""
        segments = np.zeros((len(counts), SEGMENT_FIELDS), np.int64)
        segments[:, TABLE], segments[:, BAGS], segments[:, BAG_SIZE] = tables, counts, 1
        segments[:, FIRST_BAG] = segments[:, START] = np.cumsum(counts) - counts
        return cls(ids, np.arange(len(ids) + 1), NO_GAINS, segments, (Block((len(ids),)),))

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        return self.ids, self.offsets, self.gains, self.segments

    @property
    def bags(self) -> int:
        return len(self.offsets) - 1

    @property
    def bag_size(self) -> int:
        """How many ids each bag has, if the inputs' shapes make that the same for all; else 0."""
        sizes = set(self.segments[:, BAG_SIZE].tolist())
        return sizes.pop() if len(sizes) == 1 and not self.has_gaps else 0

    @property
    def tables(self) -> frozenset[int]:
        return frozenset(self.segments[:, TABLE].tolist())

    def ids_in_segments(self) -> np.ndarray:
        first = self.segments[:, FIRST_BAG]
        return self.offsets[first + self.segments[:, BAGS]] - self.offsets[first]

    def segment_slices(self) -> list[slice]:
        """Where each segment's ids are."""
        bounds = [*map(self.offsets.item, self.segments[:, FIRST_BAG].tolist()), len(self.ids)]
        return list(map(slice, bounds, bounds[1:]))

    def rows(self, starts: np.ndarray) -> np.ndarray:
        """The row of each id, where the tables lie end to end and begin at `starts`."""
        if len(starts) == 2:
            return self.ids
        return self.ids + np.repeat(starts[self.segments[:, TABLE]], self.ids_in_segments())

    def distinct_rows(self, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The distinct `rows`, and the position of each id among them."""
        return distinct(self.rows(starts))

    def with_ids(self, ids: np.ndarray) -> "Plan":
        """The same bags of other ids."""
        # `replace` would add a fiftieth to a small step of a keyed table.
        return Plan(ids, self.offsets, self.gains, self.segments, self.blocks, self.weighted, self.has_gaps)

    def with_gains(self) -> "Plan":
        """The same sums as a `weighted` plan."""
        return self if self.weighted else replace(self, gains=np.ones(len(self.ids)), weighted=True)

    def with_table(self, table: int) -> "Plan":
        """The same bags and ids, all of one table."""
        segments = self.segments.copy()
        segments[:, TABLE] = table
        return replace(self, segments=segments)

    def only(self, kept: np.ndarray) -> "Plan":
        """The same bags with just the ids where `kept` is true."""
        ids, offsets, gains = _compress(self.ids, self.offsets, self.gains, kept)
        return replace(self, ids=ids, offsets=offsets, gains=gains, has_gaps=True)


def concatenate(plans: Sequence[Plan]) -> Plan:
    """All the bags of `plans`, which keep their own blocks."""
    if len(plans) == 1:
        return plans[0]
    weighted = any(plan.weighted for plan in plans)
    offsets, segments, ids, bags, blocks = [plans[0].offsets[:1]], [], 0, 0, 0
    for plan in plans:
        offsets.append(plan.offsets[1:] + ids)
        segments.append(plan.segments + (0, bags, 0, blocks, 0, 0, 0))  # noqa: RUF005
        ids, bags, blocks = ids + len(plan.ids), bags + plan.bags, blocks + len(plan.blocks)
    gains = [plan.gains if plan.weighted else np.ones(len(plan.ids)) for plan in plans if weighted]
    return Plan(
        np.concatenate([plan.ids for plan in plans]),
        np.concatenate(offsets),
        np.concatenate(gains) if weighted else NO_GAINS,
        np.concatenate(segments),
        tuple(block for plan in plans for block in plan.blocks),
        weighted,
        any(plan.has_gaps for plan in plans),
    )


@kernel
def _compress(ids: np.ndarray, offsets: np.ndarray, gains: np.ndarray, kept: np.ndarray) -> Any:
    new_ids, new_offsets, new_gains = np.empty_like(ids), np.zeros_like(offsets), np.empty_like(gains)
    count = 0
    for bag in range(len(offsets) - 1):
        for k in range(offsets[bag], offsets[bag + 1]):
            new_ids[count] = ids[k]
            if len(gains):
                new_gains[count] = gains[k]
            count += kept[k]
        new_offsets[bag + 1] = count
    return new_ids[:count], new_offsets, new_gains[:count]
