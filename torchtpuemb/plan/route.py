"""A sharded lookup as two plain ones: owners answer requests, and the source combines the replies."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from torchtpuemb.plan.capacity import Sizing
from torchtpuemb.plan.demand import Demand
from torchtpuemb.plan.partition import Partition
from torchtpuemb.plan.pieces import Pieces
from torchtpuemb.plan.plan import (
    BAG_SIZE,
    BLOCK,
    COLUMN,
    FIRST_BAG,
    NO_GAINS,
    START,
    TABLE,
    Block,
    Plan,
    concatenate,
)

_IDS_PER_PARTIAL_SUM = 4  # with fewer, there are usually fewer distinct rows than partial sums
_MOST_IMBALANCE = 1.2


class Route(NamedTuple):
    """One source's plan, as what it asks each owner for and how it combines the replies."""

    requests: list[Plan]  # for each owner; each bag is answered by one vector
    combine: Plan  # its ids number the replies of all owners, end to end


def routes_of(plan: Plan, sizing: Sizing, keep_repeats: bool, partial_sums: bool = True) -> list[Route]:
    """The route of each local shard's part of a plan.

    It asks for each distinct row once, or, where that moves less and `partial_sums` allows, for each
    owner's sum of each bag.
    """
    partition, pieces = sizing.partition, Pieces(plan, sizing.local_shards)
    if keep_repeats:
        return [_ask_for_each_id(pieces.plan_of(k, plan.ids), partition) for k in range(pieces.sources)]
    # Partial sums suit only some batches, and a compiled program must be the same for all.
    is_open = partial_sums and not sizing.fixed_shapes
    if is_open and len(plan.ids) > _IDS_PER_PARTIAL_SUM * partition.shards * plan.bags:
        owners, rows = _located(plan, partition)
        if np.bincount(owners).max() * partition.shards <= _MOST_IMBALANCE * len(owners):
            return [_ask_for_partial_sums(plan.with_ids(rows), owners, partition.shards)]
    return _ask_for_distinct_rows(pieces, partition)


def _located(plan: Plan, partition: Partition) -> tuple[np.ndarray, np.ndarray]:
    return partition.locate_segments(plan.segments[:, TABLE].copy(), plan.ids_in_segments(), plan.ids)


def _ask_for_distinct_rows(pieces: Pieces, partition: Partition) -> list[Route]:
    demand, tables = Demand(pieces, partition), pieces.plan.segments[:, TABLE]
    counts, asked = demand.asked, np.empty(demand.asked.sum(), np.int64)
    starts = counts.cumsum().reshape(counts.shape) - counts
    demand.write_rows(asked, np.empty((len(counts), 0), np.int64), starts, to_positions=0)
    replies, routes = demand.places(counts.cumsum(0) - counts, np.int64), []
    for source in range(pieces.sources):
        requests = []
        for owner, by_segment in enumerate(demand.asked_by_segment[:, :, source]):
            segment_tables, segment_counts = np.tile(tables, len(by_segment)), by_segment.ravel()
            rows = asked[starts[owner, source] :][: counts[owner, source]]
            rows -= np.repeat(partition.starts[segment_tables], segment_counts)
            requests.append(Plan.of_single_ids(rows, segment_tables, segment_counts))
        routes.append(Route(requests, pieces.plan_of(source, replies).with_table(0)))
    return routes


def _ask_for_each_id(plan: Plan, partition: Partition) -> Route:
    (owners, rows), tables = _located(plan, partition), plan.segments[:, TABLE]
    segments, requests = np.repeat(np.arange(len(tables)), plan.ids_in_segments()), []
    for owner in range(partition.shards):
        counts = np.bincount(segments[owners == owner], minlength=len(tables))
        requests.append(Plan.of_single_ids(rows[owners == owner], tables, counts))
    return Route(requests, plan.with_ids(np.argsort(np.argsort(owners, kind="stable"))).with_table(0))


def _ask_for_partial_sums(plan: Plan, owners: np.ndarray, shards: int) -> Route:
    replies = (np.arange(plan.bags)[:, None] + plan.bags * np.arange(shards)).ravel()
    segments = plan.segments.copy()
    segments[:, BAG_SIZE] = shards
    combine = Plan(replies, shards * np.arange(plan.bags + 1), NO_GAINS, segments, plan.blocks)
    return Route([plan.only(owners == owner) for owner in range(shards)], combine.with_table(0))


def answer(requests: Sequence[Plan], sizes: Sequence[int]) -> Plan:
    """An owner's plan for the requests of all sources, leaving room for `sizes[source]` replies to each."""
    plan = concatenate(requests)
    gaps = np.subtract(sizes, [request.bags for request in requests])
    segments = plan.segments.copy()
    segments[:, START] = segments[:, FIRST_BAG] + np.repeat(
        np.cumsum(gaps) - gaps, [len(r.segments) for r in requests]
    )
    segments[:, BLOCK] = segments[:, COLUMN] = 0
    return replace(plan, segments=segments, blocks=(Block((sum(sizes),)),))


def combine(route: Route, sizes: Sequence[int]) -> Plan:
    """A source's plan for replies that arrive with room for `sizes[owner]` from each owner."""
    counts = [request.bags for request in route.requests]
    if counts == list(sizes):
        return route.combine
    gaps = np.subtract(sizes, counts)
    moved = np.arange(sum(counts)) + np.repeat(np.cumsum(gaps) - gaps, counts)
    return route.combine.with_ids(moved[route.combine.ids])


def input_order(requests: Sequence[Plan], answer: Plan) -> tuple[np.ndarray, np.ndarray]:
    """An owner's single-id requests in the order of the global batch: their bags, and their replies' rows."""
    feature = np.concatenate([np.arange(len(request.segments)) for request in requests])
    counts = answer.ids_in_segments()
    bags = np.argsort(np.repeat(feature, counts), kind="stable")
    return bags, bags + np.repeat(answer.segments[:, START] - answer.segments[:, FIRST_BAG], counts)[bags]
