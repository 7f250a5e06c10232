"""From plans to their lineups: find the sizes, make the buffers, and fill them."""

from collections.abc import Callable, Sequence

import numpy as np

from torchtpuemb._jit import kernel
from torchtpuemb.plan.capacity import OUTSIDE, Sizing
from torchtpuemb.plan.demand import Demand
from torchtpuemb.plan.distinct import write_leaders
from torchtpuemb.plan.lanes import RAGGED, lanes_of
from torchtpuemb.plan.lineup import ADDS, READS, ROWS, Lineup
from torchtpuemb.plan.partition import Partition
from torchtpuemb.plan.pieces import Pieces
from torchtpuemb.plan.plan import TABLE, Block, Plan
from torchtpuemb.plan.seating import Seating

_FEW_IDS = 1 << 16  # so many are de-duplicated quicker in one pass than a `Demand` is set up


def line_up(plans: Sequence[Plan], sizing: Sizing, *, of_replies: bool, training: bool) -> Lineup:
    """The lineup of each local shard's own plan, whose ids are of tables or `of_replies`."""
    unsized = UnsizedLineup(plans, sizing, of_replies=of_replies, training=training)
    return unsized.sized(unsized.ragged_ids, unsized.distinct_rows)


class UnsizedLineup:
    """The first half of `line_up`, which finds the most `ragged_ids` and `distinct_rows` of a local shard."""

    def __init__(self, plans: Sequence[Plan], sizing: Sizing, *, of_replies: bool, training: bool) -> None:
        self._plan, self._sizing, self._of_replies, self._training = plans[0], sizing, of_replies, training
        all_ragged, self._seatings = plans[0].has_gaps and not sizing.fixed_shapes, []
        for shard, plan in enumerate(plans):
            self._lanes = lanes_of(plan.segments, plan.blocks, all_ragged)
            self._seatings.append(Seating(Pieces(plan), self._lanes, shard))
        self._per_lines, self._found = sizing.per_lines, []
        if training and not of_replies:
            partition = sizing.shard_partition
            self._found = [_distinct_rows(one.pieces, partition, self._per_lines) for one in self._seatings]
        self.ragged_ids = max(one.ragged_ids[0] for one in self._seatings)
        self.distinct_rows = max((count for count, _ in self._found), default=0)

    def sized(self, ragged_ids: int, distinct_rows: int) -> Lineup:
        """The lineup, with room for at least so many. Hosts that run one program must give the same."""
        sizing, is_ragged = self._sizing, RAGGED in self._lanes.stretches
        purpose, needs = (self._of_replies, self._training, is_ragged), [ragged_ids, distinct_rows]
        ragged_ids, distinct_rows = sizing.fit_agreed(purpose, needs)
        rows = distinct_rows if self._found else None
        lineup = Lineup(self._lanes, self._plan, sizing, ragged_ids * is_ragged, rows, self._per_lines)
        lineup.fitted.append((purpose, needs))
        starts = None if self._of_replies else sizing.partition.starts
        for seating in self._seatings:
            seating.put_bags(lineup)
            seating.put_ids(lineup, READS, seating.pieces.plan.ids, starts)
        for shard, (count, write) in enumerate(self._found):
            write(lineup, self._seatings[shard], shard)
            lineup.end_rows(shard, count)
        return lineup


def _distinct_rows(
    pieces: Pieces, partition: Partition, per_lines: Sequence[int]
) -> tuple[int, Callable[[Lineup, Seating, int], None]]:
    """How many rows one shard's plan reads, and what writes them, their leaders and `ADDS` into a lineup."""
    if len(pieces.plan.ids) > _FEW_IDS:
        demand = Demand(pieces, partition, per_lines)

        def write_demand(lineup: Lineup, seating: Seating, shard: int) -> None:
            # One source asks for each distinct row once, so a reply's place is that row's position.
            seating.put_places(lineup, ADDS, demand, np.zeros((1, 1), np.int64))
            lineup.write_rows(demand, shard)

        return demand.rows[0], write_demand
    rows, positions = pieces.plan.distinct_rows(partition.starts)

    def write(lineup: Lineup, seating: Seating, shard: int) -> None:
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
    seating, is_ragged = Seating(pieces, lanes, 0), RAGGED in lanes.stretches
    needs = [int(demand.asked.max()), max(demand.rows), max(seating.ragged_ids) * is_ragged]
    room, distinct_rows, ragged_ids = sizing.fit(purpose := ("exchange", is_ragged), needs)
    rooms = room * np.arange(shards)  # each shard has the same room for each other

    replies = lanes_of(plan.segments[:0], (Block((shards * room,)),), all_ragged=False)
    requests = Plan.of_single_ids(plan.ids[:0], plan.segments[:, TABLE], np.zeros(len(plan.segments), int))
    answering = Lineup(replies, requests, sizing, 0, distinct_rows if training else None, demand.per_lines)
    answering.ids = int(demand.asked.sum())
    answering.fitted.append((purpose, needs))
    answering.write_rows(demand, 0, answering.starts([READS], range(shards)) + rooms)
    for shard, count in enumerate(demand.rows):
        answering.end_rows(shard, count)
    for name in answering.extents.keys() & {READS, ADDS}:
        _pad_requests(answering.indices, answering.extents[name][0], room, demand.asked)

    combining = Lineup(lanes, plan, sizing, ragged_ids * is_ragged, None)
    seating.put_bags(combining)
    seating.put_places(combining, READS, demand, np.repeat(rooms[:, None], shards, 1))
    return answering, combining


@kernel
def _pad_requests(indices: np.ndarray, start: int, room: int, asked: np.ndarray) -> None:
    for owner in range(len(asked)):
        for source in range(len(asked)):
            first = start + source * room
            indices[owner, first + asked[owner, source] : first + room] = OUTSIDE
