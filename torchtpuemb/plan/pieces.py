"""A plan's ids, dealt over the local shards and cut into pieces that threads can work on."""

from dataclasses import replace
from typing import Any

import numpy as np

from torchtpuemb._jit import inline, kernel
from torchtpuemb._parallel import claim_one
from torchtpuemb.plan.plan import BAGS, FIRST_BAG, SEGMENT_FIELDS, Block, Plan

# A portion is one source's part of a segment. It has a segment's fields, and these.
SOURCE, SEGMENT, FIRST_ID, IDS = range(SEGMENT_FIELDS, SEGMENT_FIELDS + 4)
# A piece is some adjacent ids of one portion.
PORTION, PIECE_START, PIECE_STOP = range(3)
PIECE_IDS = 1 << 15  # at most: their hash table fits a core's cache, and their positions 16 bits


class Pieces:
    """A plan of which each of `sources` shards has an equal part of every block.

    The last parts may end in positions that have no bag. Portions and pieces are in the order of the sources.
    """

    def __init__(self, plan: Plan, sources: int = 1) -> None:
        self.plan, self.sources = plan, sources
        self.portions, self.bounds = _cut(plan.offsets, plan.segments, sources)
        self.blocks = parts_of(plan.blocks, sources)

    def plan_of(self, source: int, ids: np.ndarray) -> Plan:
        """A source's bags as a plan of their own, with `ids` in place of all the plan's."""
        plan, portions = self.plan, self.portions[self.portions[:, SOURCE] == source]
        if self.sources == 1:
            return plan.with_ids(ids)
        ids, gains = (
            np.concatenate(
                [values[first : first + count] for first, count in portions[:, FIRST_ID:].tolist()]
            )
            for values in (ids, plan.gains)
        )
        sizes = [np.diff(plan.offsets[portion[FIRST_BAG] :][: portion[BAGS] + 1]) for portion in portions]
        segments = portions[:, :SEGMENT_FIELDS].copy()
        segments[:, FIRST_BAG] = np.cumsum(portions[:, BAGS]) - portions[:, BAGS]
        offsets = np.concatenate([[0], *sizes]).cumsum()
        return Plan(ids, offsets, gains, segments, self.blocks, plan.weighted, plan.has_gaps)


def parts_of(blocks: tuple[Block, ...], sources: int) -> tuple[Block, ...]:
    """Each source's part of some blocks."""
    if sources == 1:
        return blocks
    return tuple(Block((-(-block.length // sources),), block.columns) for block in blocks)


@inline
def claim_piece(queues: np.ndarray, thread: int, pieces: np.ndarray) -> tuple[int, int, int, int]:
    """A piece that no thread has taken, with its portion and the bounds of its ids. All are -1 at the end."""
    piece = claim_one(queues, thread, len(pieces))
    if piece < 0:
        return -1, -1, -1, -1
    return piece, pieces[piece, PORTION], pieces[piece, PIECE_START], pieces[piece, PIECE_STOP]


def ids_of_sources(plan: Plan, sources: int) -> np.ndarray:
    """How many ids each source has, if they have equal parts of the bags."""
    return np.diff(plan.offsets[(np.arange(sources + 1) * -(-plan.bags // sources)).clip(max=plan.bags)])


def places_of_ids(counts: np.ndarray, room: int) -> np.ndarray:
    """Where the ids of sources that have `counts` of them go, if each source has the same `room`."""
    return np.flatnonzero(np.arange(room) < counts[:, None])


def one_by_one(plan: Plan, table: int, counts: np.ndarray, room: int) -> Plan:
    """A bag for each of a plan's ids. Each source has `room` bags: its `counts` of ids, then empty ones."""
    padded = Plan.of_single_ids(np.zeros(len(counts) * room, np.int64), [table], [len(counts) * room])
    offsets = np.append(0, np.cumsum(np.arange(room) < counts[:, None]))
    return replace(padded, ids=plan.ids, offsets=offsets, has_gaps=True)


@kernel
def _cut(offsets: np.ndarray, segments: np.ndarray, sources: int) -> Any:
    portions = np.empty((sources * len(segments), IDS + 1), np.int64)
    pieces, count = np.empty((len(portions) + offsets[-1] // PIECE_IDS, PIECE_STOP + 1), np.int64), 0
    for number, portion in enumerate(portions):
        portion[SOURCE], portion[SEGMENT] = divmod(number, len(segments))
        for field in range(SEGMENT_FIELDS):
            portion[field] = segments[portion[SEGMENT], field]
        share = (portion[BAGS] + sources - 1) // sources
        skipped = min(portion[SOURCE] * share, portion[BAGS])
        portion[FIRST_BAG], portion[BAGS] = portion[FIRST_BAG] + skipped, min(share, portion[BAGS] - skipped)
        portion[FIRST_ID] = offsets[portion[FIRST_BAG]]
        portion[IDS] = offsets[portion[FIRST_BAG] + portion[BAGS]] - portion[FIRST_ID]
        cuts = (portion[IDS] + PIECE_IDS - 1) // PIECE_IDS
        for cut in range(cuts):
            pieces[count, PORTION] = number
            pieces[count, PIECE_START] = portion[FIRST_ID] + portion[IDS] * cut // cuts
            pieces[count, PIECE_STOP] = portion[FIRST_ID] + portion[IDS] * (cut + 1) // cuts
            count += 1
    return portions, pieces[:count]
