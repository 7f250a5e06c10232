"""Putting a value for each of a plan's ids in that id's place in a lineup."""

from typing import Any

import numpy as np
from numba import prange

from torchtpuemb._jit import inline, kernel, last_at_most
from torchtpuemb._parallel import threaded, threads_for
from torchtpuemb.plan.capacity import OUTSIDE
from torchtpuemb.plan.demand import Demand
from torchtpuemb.plan.lanes import RAGGED, Lanes
from torchtpuemb.plan.lineup import BAG_OF, Lineup
from torchtpuemb.plan.pieces import FIRST_ID, IDS, SEGMENT, SOURCE, Pieces, claim_piece
from torchtpuemb.plan.plan import BAGS, FIRST_BAG, START, TABLE

_ELEMENTS_PER_ID = 1  # what placing an id costs, in the terms of `threads_for`
# A portion's seat: its first id's place on its shard, its lane's bag size, and if ragged its first vector.
_FIRST, _SIZE, _VECTOR = range(3)


class Seating:
    """The places of one plan's ids in a lineup, where its sources are the shards from `first_shard` on."""

    def __init__(self, pieces: Pieces, lanes: Lanes, first_shard: int) -> None:
        self.pieces, self._first_shard = pieces, first_shard
        self._seats, ragged_ids, self._is_full = _seats(
            pieces.portions, lanes.sizes, lanes.firsts, lanes.fixed_ids, pieces.sources
        )
        self.ragged_ids: list[int] = ragged_ids.tolist()  # of each source
        self._threads = threads_for(len(pieces.plan.ids) * _ELEMENTS_PER_ID)

    def put_bags(self, lineup: Lineup) -> None:
        """Write all that does not depend on the values of the ids."""
        plan, no_shifts = self.pieces.plan, np.zeros(len(self.pieces.portions), np.int64)
        lineup.ids += len(plan.ids)
        if lineup.gains is not None:
            self._pad(lineup.gains, lineup.lanes.fixed_ids, 0)
            self._put(lineup.gains, 0, plan.gains, no_shifts)
        if BAG_OF in lineup.extents:
            self._pad(lineup[BAG_OF], 0, OUTSIDE)
            starts = self._starts(lineup.indices, lineup.extents[BAG_OF][0] - lineup.lanes.fixed_ids)
            _put_bag_of(self._threads, self._job(lineup.indices, starts))

    def put_ids(
        self, lineup: Lineup, name: str, ids: np.ndarray, table_starts: np.ndarray | None = None
    ) -> None:
        portions = self.pieces.portions
        self._pad(lineup[name], lineup.lanes.fixed_ids, OUTSIDE)
        shifts = (
            np.zeros(len(portions), np.int64) if table_starts is None else table_starts[portions[:, TABLE]]
        )
        self._put(lineup.indices, lineup.extents[name][0], ids, shifts)

    def put_places(self, lineup: Lineup, name: str, demand: Demand, reply_starts: np.ndarray) -> None:
        """`put_ids` of the places that `demand` has for them."""
        if lineup.has_gaps:
            self.put_ids(lineup, name, demand.places(reply_starts, np.int32))
        else:
            self._pad(lineup[name], lineup.lanes.fixed_ids, OUTSIDE)
            starts = self._starts(lineup.indices, lineup.extents[name][0])
            demand.write_places(lineup.indices.reshape(-1), starts, reply_starts)

    def _pad(self, by_shard: np.ndarray, fixed_ids: int, filler: int) -> None:
        for source, ragged_ids in enumerate(self.ragged_ids):
            by_shard[self._first_shard + source, (fixed_ids + ragged_ids) :] = filler
            if not self._is_full[source]:
                by_shard[self._first_shard + source, :fixed_ids] = filler

    def _starts(self, out: np.ndarray, start: int) -> np.ndarray:
        """Where each portion begins in the flat `out`, if each shard's ids begin at `start`."""
        return (
            (self.pieces.portions[:, SOURCE] + self._first_shard) * out.shape[1]
            + start
            + self._seats[:, _FIRST]
        )

    def _job(self, out: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, ...]:
        pieces = self.pieces
        return pieces.portions, pieces.bounds, pieces.plan.offsets, self._seats, out.reshape(-1), starts

    def _put(self, out: np.ndarray, start: int, values: np.ndarray, shifts: np.ndarray) -> None:
        _put(self._threads, self._job(out, self._starts(out, start)), values, shifts)


@kernel
def _seats(portions: np.ndarray, sizes: np.ndarray, firsts: np.ndarray, fixed_ids: int, sources: int) -> Any:
    """Each portion's seat, and for each source its ragged ids and whether it fills every fixed place."""
    seats = np.zeros((len(portions), 3), np.int64)
    ragged_ids, unfilled = np.zeros(sources, np.int64), np.full(sources, fixed_ids)
    for portion, seat in zip(portions, seats):  # noqa: B905
        size, first = sizes[portion[SEGMENT]], firsts[portion[SEGMENT]]
        if size == RAGGED:
            seat[_FIRST], seat[_VECTOR] = fixed_ids + ragged_ids[portion[SOURCE]], first + portion[START]
            ragged_ids[portion[SOURCE]] += portion[IDS]
        else:
            seat[_FIRST], seat[_SIZE] = first + portion[START] * size, size
            unfilled[portion[SOURCE]] -= portion[IDS]
    return seats, ragged_ids, unfilled == 0


@inline
def _bag_of(offsets: np.ndarray, portion: np.ndarray, position: int) -> int:
    """The bag of a portion that holds the id at `position`."""
    return last_at_most(offsets, position, portion[FIRST_BAG], portion[FIRST_BAG] + portion[BAGS])


@kernel
def _put_pieces(thread: int, queues: np.ndarray, job: Any, values: np.ndarray, shifts: np.ndarray) -> None:
    """Put the value of each id, plus its portion's shift, in its place."""
    portions, pieces, offsets, seats, out, starts = job
    while True:
        _, number, start, stop = claim_piece(queues, thread, pieces)
        if number < 0:
            return
        portion, size, shift = portions[number], seats[number, _SIZE], shifts[number]
        if size == RAGGED or portion[IDS] == size * portion[BAGS]:
            own, target = values[start:stop], out[starts[number] + start - portion[FIRST_ID] :]
            for k in range(len(own)):
                target[k] = own[k] + shift
        else:  # some bags have gaps
            bag = _bag_of(offsets, portion, start)
            while start < stop:
                first, end = (
                    starts[number] + (bag - portion[FIRST_BAG]) * size - offsets[bag],
                    offsets[bag + 1],
                )
                for k in range(start, min(end, stop)):
                    out[np.uint64(first + k)] = values[np.uint64(k)] + shift
                start, bag = end, bag + 1


@threaded(_put_pieces)
def _put(queues: np.ndarray, job: Any, values: np.ndarray, shifts: np.ndarray) -> None:
    for thread in prange(len(queues)):
        _put_pieces(np.int64(thread), queues, job, values, shifts)


@kernel
def _bag_of_pieces(thread: int, queues: np.ndarray, job: Any) -> None:
    """Put each ragged id's vector in its place, as a running sum: a loop for each bag would mispredict."""
    portions, pieces, offsets, seats, out, starts = job
    while True:
        _, number, start, stop = claim_piece(queues, thread, pieces)
        if number < 0:
            return
        if seats[number, _SIZE] != RAGGED:
            continue
        portion, bag = portions[number], _bag_of(offsets, portions[number], start)
        target = out[starts[number] + start - portion[FIRST_ID] :][: stop - start]
        target[:], vector = 0, seats[number, _VECTOR] + bag - portion[FIRST_BAG]
        while offsets[bag + 1] < stop:
            bag += 1
            target[np.uint64(offsets[bag] - start)] += 1
        for k in range(len(target)):
            target[k] = vector = vector + target[k]


@threaded(_bag_of_pieces)
def _put_bag_of(queues: np.ndarray, job: Any) -> None:
    for thread in prange(len(queues)):
        _bag_of_pieces(np.int64(thread), queues, job)
