"""A plan's ids, dealt over the local shards and cut into pieces that threads can work on."""

from typing import Any

import numpy as np

from torchtpuemb._jit import kernel
from torchtpuemb.plan.plan import BAGS, FIRST_BAG, SEGMENT_FIELDS, Block, Plan

# A run is one source's part of a segment. It has a segment's fields, and these.
SOURCE, SEGMENT, FIRST_ID, IDS = range(SEGMENT_FIELDS, SEGMENT_FIELDS + 4)
# A piece is some adjacent ids of one run.
RUN, PIECE_START, PIECE_STOP = range(3)
PIECE_IDS = 1 << 15  # at most: their hash table fits a core's cache, and their positions 16 bits


class Pieces:
    """A plan of which each of `sources` shards has an equal part of every block.

    The last parts may end in positions that have no bag. Runs and pieces are in the order of the sources.
    """

    def __init__(self, plan: Plan, sources: int = 1) -> None:
        self.plan, self.sources = plan, sources
        self.runs, self.bounds = _cut(plan.offsets, plan.segments, sources)
        self.blocks = parts_of(plan.blocks, sources)

    def plan_of(self, source: int, ids: np.ndarray) -> Plan:
        """A source's bags as a plan of their own, with `ids` in place of all the plan's."""
        plan, runs = self.plan, self.runs[self.runs[:, SOURCE] == source]
        if self.sources == 1:
            return plan.with_ids(ids)
        ids, gains = (
            np.concatenate([values[first : first + count] for first, count in runs[:, FIRST_ID:].tolist()])
            for values in (ids, plan.gains)
        )
        sizes = [np.diff(plan.offsets[run[FIRST_BAG] :][: run[BAGS] + 1]) for run in runs]
        segments = runs[:, :SEGMENT_FIELDS].copy()
        segments[:, FIRST_BAG] = np.cumsum(runs[:, BAGS]) - runs[:, BAGS]
        offsets = np.concatenate([[0], *sizes]).cumsum()
        return Plan(ids, offsets, gains, segments, self.blocks, plan.weighted, plan.has_gaps)


def parts_of(blocks: tuple[Block, ...], sources: int) -> tuple[Block, ...]:
    """Each source's part of some blocks."""
    if sources == 1:
        return blocks
    return tuple(Block((-(-block.length // sources),), block.columns) for block in blocks)


@kernel
def _cut(offsets: np.ndarray, segments: np.ndarray, sources: int) -> Any:
    runs = np.empty((sources * len(segments), IDS + 1), np.int64)
    pieces, count = np.empty((len(runs) + offsets[-1] // PIECE_IDS, PIECE_STOP + 1), np.int64), 0
    for number, run in enumerate(runs):
        run[SOURCE], run[SEGMENT] = divmod(number, len(segments))
        for field in range(SEGMENT_FIELDS):
            run[field] = segments[run[SEGMENT], field]
        share = (run[BAGS] + sources - 1) // sources
        skipped = min(run[SOURCE] * share, run[BAGS])
        run[FIRST_BAG], run[BAGS] = run[FIRST_BAG] + skipped, min(share, run[BAGS] - skipped)
        run[FIRST_ID] = offsets[run[FIRST_BAG]]
        run[IDS] = offsets[run[FIRST_BAG] + run[BAGS]] - run[FIRST_ID]
        parts = (run[IDS] + PIECE_IDS - 1) // PIECE_IDS
        for part in range(parts):
            pieces[count, RUN] = number
            pieces[count, PIECE_START] = run[FIRST_ID] + run[IDS] * part // parts
            pieces[count, PIECE_STOP] = run[FIRST_ID] + run[IDS] * (part + 1) // parts
            count += 1
    return runs, pieces[:count]
