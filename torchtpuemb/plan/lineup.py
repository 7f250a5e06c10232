"""A lookup as the arrays that a device is sent: every id in its place, padded to sizes that rarely change."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numba import prange

from torchtpuemb._jit import inline, kernel
from torchtpuemb._parallel import claim_one, threaded, threads_for
from torchtpuemb._recycling import FOR_PLANS
from torchtpuemb.plan.capacity import OUTSIDE, Sizing
from torchtpuemb.plan.demand import Demand
from torchtpuemb.plan.distinct import write_leaders
from torchtpuemb.plan.lanes import RAGGED, Lanes, lanes_of
from torchtpuemb.plan.partition import Partition
from torchtpuemb.plan.pieces import FIRST_ID, IDS, PIECE_START, PIECE_STOP, RUN, SEGMENT, SOURCE, Pieces
from torchtpuemb.plan.plan import BAGS, FIRST_BAG, START, TABLE, Block, Plan

# The names of a lineup's indices. Leaders are named by the number of rows in a line.
READS = "reads"  # for each id, the row or the reply that it reads
BAG_OF = "bag of"  # for each id of a ragged lane, its vector among those lanes'
ADDS = "adds"  # for each id, its position among `ROWS`
ROWS = "rows"  # the distinct rows

_FEW_IDS = 1 << 16  # so many are de-duplicated quicker in one pass than a `Demand` is set up
_NO_STARTS = np.empty((0, 0), np.int64)
_ELEMENTS_PER_ID = 1  # what placing an id costs, in the terms of `threads_for`


class Lineup:
    """All the indices and gains of one pooling, with a row for each local shard, ready to be sent.

    Ids are in the order of their `lanes`. An index of padding is `OUTSIDE`.

    Args:
        ragged_ids, distinct_rows: How many there is room for. Without `distinct_rows` it has no gradient.
        per_lines: Those of the `Demand` that will write the leaders. A step may add to `sizing`'s meanwhile.
    """

    def __init__(
        self,
        lanes: Lanes,
        plan: Plan,
        sizing: Sizing,
        ragged_ids: int,
        distinct_rows: int | None,
        per_lines: Sequence[int] = (),
    ) -> None:
        self.lanes, self.tables, self.size = lanes, plan.tables, lanes.fixed_ids + ragged_ids
        self.has_gaps = plan.has_gaps and sizing.fixed_shapes  # no other device takes padding
        orders = {("columns", block): own for block, own in enumerate(lanes.columns) if own != sorted(own)}
        orders |= {("lanes", block): np.argsort(own).tolist() for (_, block), own in orders.items()}
        sizes: dict[Any, int] = {READS: self.size, **{name: len(own) for name, own in orders.items()}}
        if RAGGED in lanes.stretches:
            sizes[BAG_OF] = ragged_ids
        self.forward_length = sum(sizes.values())  # the rest is for the gradient and the update
        self._row_names: list[Hashable] = [] if distinct_rows is None else [ROWS, *per_lines]
        if distinct_rows is not None:
            sizes |= {ADDS: self.size} | dict.fromkeys(self._row_names, distinct_rows)
        starts = itertools.accumulate(sizes.values(), initial=0)
        # The start and the size of each index. Those that reorder a block are named (what they give, block).
        self.extents: Mapping[Hashable, tuple[int, int]] = dict(zip(sizes, zip(starts, sizes.values())))  # noqa: B905

        self.indices = FOR_PLANS.empty((sizing.local_shards, sum(sizes.values())), np.int32)
        for name, own in orders.items():
            self[name][:] = own
        self.gains = None
        if plan.weighted:
            self.gains = FOR_PLANS.empty((sizing.local_shards, self.size), sizing.gain_type)
        self.ids = 0  # of all shards, without padding
        self.row_counts = [0] * sizing.local_shards
        self.fitted: list[tuple[Hashable, Sequence[int]]] = []  # the arguments of `Sizing.fit`

    def __getitem__(self, name: Hashable) -> np.ndarray:
        start, size = self.extents[name]
        return self.indices[:, start : start + size]

    def rows(self) -> list[np.ndarray]:
        """The distinct rows that each shard reads."""
        if ROWS in self.extents:
            return [rows[:count] for rows, count in zip(self[ROWS], self.row_counts, strict=True)]
        return [np.unique(reads[reads != OUTSIDE]) for reads in self[READS]]

    def starts(self, names: Sequence[Hashable], shards: Any) -> np.ndarray:
        """`[shard, name]`: where those begin in the flat `indices`."""
        return np.add.outer(np.multiply(shards, self.indices.shape[1]), [self.extents[n][0] for n in names])

    def write_rows(self, demand: Demand, first_shard: int, request_starts: np.ndarray = _NO_STARTS) -> None:
        """Write the distinct rows of the demand's owners, and what they read and add to for each request."""
        shards = range(first_shard, first_shard + len(demand.rows))
        names = self._row_names
        to_positions = self.extents[ADDS][0] - self.extents[READS][0] if names else 0
        row_starts = self.starts(names, shards).astype(np.int64)
        demand.write_rows(self.indices.reshape(-1), row_starts, request_starts, to_positions)

    def end_rows(self, shard: int, count: int) -> None:
        """Pad a shard's `count` distinct rows, and their leaders."""
        self.row_counts[shard] = count
        for name in self._row_names:
            self[name][shard, count:] = OUTSIDE


class _Seating:
    """The places of one plan's ids in a lineup, where its sources are the shards from `first_shard` on."""

    def __init__(self, pieces: Pieces, lanes: Lanes, first_shard: int) -> None:
        self.pieces, self._first_shard = pieces, first_shard
        self._seats, ragged_ids, self._is_full = _seats(
            pieces.runs, lanes.sizes, lanes.firsts, lanes.fixed_ids, pieces.sources
        )
        self.ragged_ids: list[int] = ragged_ids.tolist()  # of each source
        self._threads = threads_for(len(pieces.plan.ids) * _ELEMENTS_PER_ID)

    def put_bags(self, lineup: Lineup) -> None:
        """Write all that does not depend on the values of the ids."""
        plan, no_shifts = self.pieces.plan, np.zeros(len(self.pieces.runs), np.int64)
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
        runs = self.pieces.runs
        self._pad(lineup[name], lineup.lanes.fixed_ids, OUTSIDE)
        shifts = np.zeros(len(runs), np.int64) if table_starts is None else table_starts[runs[:, TABLE]]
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
        """Where each run begins in the flat `out`, if each shard's ids begin at `start`."""
        return (
            (self.pieces.runs[:, SOURCE] + self._first_shard) * out.shape[1] + start + self._seats[:, _FIRST]
        )

    def _job(self, out: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, ...]:
        pieces = self.pieces
        return pieces.runs, pieces.bounds, pieces.plan.offsets, self._seats, out.reshape(-1), starts

    def _put(self, out: np.ndarray, start: int, values: np.ndarray, shifts: np.ndarray) -> None:
        _put(self._threads, self._job(out, self._starts(out, start)), values, shifts)


def line_up(plans: Sequence[Plan], sizing: Sizing, *, of_replies: bool, training: bool) -> Lineup:
    """The lineup of each local shard's own plan, whose ids are of tables or `of_replies`."""
    all_ragged, seatings = plans[0].has_gaps and not sizing.fixed_shapes, []
    for shard, plan in enumerate(plans):
        lanes = lanes_of(plan.segments, plan.blocks, all_ragged)
        seatings.append(_Seating(Pieces(plan), lanes, shard))
    per_lines, found = sizing.per_lines, []
    if training and not of_replies:
        found = [_distinct_rows(one.pieces, sizing.shard_partition, per_lines) for one in seatings]

    is_ragged = RAGGED in lanes.stretches
    needs = [max(one.ragged_ids[0] for one in seatings), max((count for count, _ in found), default=0)]
    ragged_ids, distinct_rows = sizing.fit(purpose := (of_replies, training, is_ragged), needs)
    lineup = Lineup(
        lanes, plans[0], sizing, ragged_ids * is_ragged, distinct_rows if found else None, per_lines
    )
    lineup.fitted.append((purpose, needs))
    for seating in seatings:
        seating.put_bags(lineup)
        seating.put_ids(
            lineup, READS, seating.pieces.plan.ids, None if of_replies else sizing.partition.starts
        )
    for shard, (count, write) in enumerate(found):
        write(lineup, seatings[shard], shard)
        lineup.end_rows(shard, count)
    return lineup


def _distinct_rows(
    pieces: Pieces, partition: Partition, per_lines: Sequence[int]
) -> tuple[int, Callable[[Lineup, _Seating, int], None]]:
    """How many rows one shard's plan reads, and what writes them, their leaders and `ADDS` into a lineup."""
    if len(pieces.plan.ids) > _FEW_IDS:
        demand = Demand(pieces, partition, per_lines)

        def write_demand(lineup: Lineup, seating: _Seating, shard: int) -> None:
            # One source asks for each distinct row once, so a reply's place is that row's position.
            seating.put_places(lineup, ADDS, demand, np.zeros((1, 1), np.int64))
            lineup.write_rows(demand, shard)

        return demand.rows[0], write_demand
    rows, positions = pieces.plan.distinct_rows(partition.starts)

    def write(lineup: Lineup, seating: _Seating, shard: int) -> None:
        seating.put_ids(lineup, ADDS, positions)
        lineup[ROWS][shard, : len(rows)] = rows
        for per_line in per_lines:
            write_leaders(rows, per_line, 0, lineup[per_line][shard])

    return len(rows), write


def line_up_exchange(plan: Plan, sizing: Sizing, *, training: bool) -> tuple[Lineup, Lineup]:
    """For shards that are all local and have fixed shapes: the lineups that answer, and that combine."""
    shards = sizing.local_shards
    pieces = Pieces(plan, shards)
    demand = Demand(pieces, sizing.partition, sizing.per_lines if training else ())
    lanes = lanes_of(plan.segments, pieces.blocks, all_ragged=False)
    seating, is_ragged = _Seating(pieces, lanes, 0), RAGGED in lanes.stretches
    needs = [int(demand.asked.max()), max(demand.rows), max(seating.ragged_ids) * is_ragged]
    room, distinct_rows, ragged_ids = sizing.fit(purpose := ("exchange", is_ragged), needs)
    slots = room * np.arange(shards)  # each shard has the same room for each other

    replies = lanes_of(plan.segments[:0], (Block((shards * room,)),), all_ragged=False)
    requests = Plan.of_single_ids(plan.ids[:0], plan.segments[:, TABLE], np.zeros(len(plan.segments), int))
    answering = Lineup(replies, requests, sizing, 0, distinct_rows if training else None, demand.per_lines)
    answering.ids = int(demand.asked.sum())
    answering.fitted.append((purpose, needs))
    answering.write_rows(demand, 0, answering.starts([READS], range(shards)) + slots)
    for shard, count in enumerate(demand.rows):
        answering.end_rows(shard, count)
    for name in answering.extents.keys() & {READS, ADDS}:
        _pad_requests(answering.indices, answering.extents[name][0], room, demand.asked)

    combining = Lineup(lanes, plan, sizing, ragged_ids * is_ragged, None)
    seating.put_bags(combining)
    seating.put_places(combining, READS, demand, np.repeat(slots[:, None], shards, 1))
    return answering, combining


# The seat of a run: its first id's place on its shard, its lane's bag size, and if ragged its first vector.
_FIRST, _SIZE, _VECTOR = range(3)


@kernel
def _seats(runs: np.ndarray, sizes: np.ndarray, firsts: np.ndarray, fixed_ids: int, sources: int) -> Any:
    """Each run's seat, and for each source its ragged ids and whether it fills every fixed place."""
    seats = np.zeros((len(runs), 3), np.int64)
    ragged_ids, unfilled = np.zeros(sources, np.int64), np.full(sources, fixed_ids)
    for run, seat in zip(runs, seats):  # noqa: B905
        size, first = sizes[run[SEGMENT]], firsts[run[SEGMENT]]
        if size == RAGGED:
            seat[_FIRST], seat[_VECTOR] = fixed_ids + ragged_ids[run[SOURCE]], first + run[START]
            ragged_ids[run[SOURCE]] += run[IDS]
        else:
            seat[_FIRST], seat[_SIZE] = first + run[START] * size, size
            unfilled[run[SOURCE]] -= run[IDS]
    return seats, ragged_ids, unfilled == 0


@kernel
def _pad_requests(indices: np.ndarray, start: int, room: int, asked: np.ndarray) -> None:
    for owner in range(len(asked)):
        for source in range(len(asked)):
            indices[owner, start + source * room + asked[owner, source] : start + (source + 1) * room] = (
                OUTSIDE
            )


@inline
def _bag_of(offsets: np.ndarray, run: np.ndarray, position: int) -> int:
    """The bag of a run that holds the id at `position`."""
    low, high = run[FIRST_BAG], run[FIRST_BAG] + run[BAGS]
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if offsets[middle] <= position else (low, middle)
    return low


@kernel
def _put_pieces(thread: int, queues: np.ndarray, job: Any, values: np.ndarray, shifts: np.ndarray) -> None:
    """Put the value of each id, plus its run's shift, in its place."""
    runs, pieces, offsets, seats, out, starts = job
    while True:
        piece = claim_one(queues, thread, len(pieces))
        if piece < 0:
            return
        number, start, stop = pieces[piece, RUN], pieces[piece, PIECE_START], pieces[piece, PIECE_STOP]
        run, size, shift = runs[number], seats[number, _SIZE], shifts[number]
        if size == RAGGED or run[IDS] == size * run[BAGS]:
            own, target = values[start:stop], out[starts[number] + start - run[FIRST_ID] :]
            for k in range(len(own)):
                target[k] = own[k] + shift
        else:  # some bags have gaps
            bag = _bag_of(offsets, run, start)
            while start < stop:
                first, end = starts[number] + (bag - run[FIRST_BAG]) * size - offsets[bag], offsets[bag + 1]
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
    runs, pieces, offsets, seats, out, starts = job
    while True:
        piece = claim_one(queues, thread, len(pieces))
        if piece < 0:
            return
        number, start, stop = pieces[piece, RUN], pieces[piece, PIECE_START], pieces[piece, PIECE_STOP]
        if seats[number, _SIZE] != RAGGED:
            continue
        run, bag = runs[number], _bag_of(offsets, runs[number], start)
        target = out[starts[number] + start - run[FIRST_ID] :][: stop - start]
        target[:], vector = 0, seats[number, _VECTOR] + bag - run[FIRST_BAG]
        while offsets[bag + 1] < stop:
            bag += 1
            target[np.uint64(offsets[bag] - start)] += 1
        for k in range(len(target)):
            target[k] = vector = vector + target[k]


@threaded(_bag_of_pieces)
def _put_bag_of(queues: np.ndarray, job: Any) -> None:
    for thread in prange(len(queues)):
        _bag_of_pieces(np.int64(thread), queues, job)
