"""A sharded lookup as two plain ones: owners answer requests, and the source combines the replies."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from torchtpuemb._jit import kernel
from torchtpuemb.plan.distinct import distinct
from torchtpuemb.plan.partition import Partition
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


def routes_of(
    plan: Plan, partition: Partition, local_shards: int, keep_repeats: bool, fixed_shapes: bool
) -> list[Route]:
    """The route of each local shard's part of a plan."""
    # Partial sums suit only some batches, and a compiled program must be the same for all.
    return [_route(part, partition, keep_repeats, not fixed_shapes) for part in plan.split(local_shards)]


def _route(plan: Plan, partition: Partition, keep_repeats: bool, allow_partial_sums: bool) -> Route:
    """Ask for each distinct row once, or, where that moves less, for each owner's part of each bag."""
    tables, counts = plan.segments[:, TABLE].copy(), plan.ids_in_segments()
    owners, rows = partition.locate_runs(tables, counts, plan.ids)
    if allow_partial_sums and not keep_repeats and _suits_partial_sums(plan, owners, partition.shards):
        return _ask_for_partial_sums(plan.with_ids(rows), owners, partition.shards)

    if keep_repeats:
        positions = np.arange(len(rows))
    else:
        _, positions = distinct(plan.with_ids(rows).rows(partition.starts) * partition.shards + owners)
    asked, asked_counts, replies = _sort_by_owner(owners, rows, positions, counts, partition.shards)
    by_owner = np.split(asked, np.cumsum(asked_counts.sum(1))[:-1])
    requests = [
        Plan.of_single_ids(ids, tables, count) for ids, count in zip(by_owner, asked_counts, strict=True)
    ]
    return Route(requests, plan.with_ids(replies, table=0))


def _suits_partial_sums(plan: Plan, owners: np.ndarray, shards: int) -> bool:
    if len(owners) <= _IDS_PER_PARTIAL_SUM * shards * plan.bags:
        return False
    return bool(np.bincount(owners).max() * shards <= _MOST_IMBALANCE * len(owners))


def _ask_for_partial_sums(plan: Plan, owners: np.ndarray, shards: int) -> Route:
    replies = (np.arange(plan.bags)[:, None] + plan.bags * np.arange(shards)).ravel()
    segments = plan.segments.copy()
    segments[:, BAG_SIZE] = shards
    combine = Plan(replies, shards * np.arange(plan.bags + 1), NO_GAINS, segments, plan.blocks)
    return Route([plan.only(owners == owner) for owner in range(shards)], combine.with_ids(replies, table=0))


@kernel
def _sort_by_owner(
    owners: np.ndarray, rows: np.ndarray, positions: np.ndarray, counts: np.ndarray, shards: int
) -> Any:
    """The distinct rows by owner, how many of each owner's are in each segment, and each id's place."""
    asked_counts = np.zeros((shards, len(counts)), np.int64)
    firsts = np.empty(len(rows) + 1, np.int64)
    found = start = 0
    for segment in range(len(counts)):
        for k in range(start, start + counts[segment]):
            is_first = positions[k] == found
            firsts[found] = k
            asked_counts[owners[k], segment] += is_first
            found += is_first
        start += counts[segment]

    cursors = np.zeros(shards, np.int64)
    for owner in range(1, shards):
        cursors[owner] = cursors[owner - 1] + asked_counts[owner - 1].sum()
    asked, places, replies = np.empty(found, np.int64), np.empty(found, np.int64), np.empty_like(rows)
    for position in range(found):
        k = firsts[position]
        places[position] = cursors[owners[k]]
        asked[places[position]] = rows[k]
        cursors[owners[k]] += 1
    for k in range(len(rows)):
        replies[k] = places[positions[k]]
    return asked, asked_counts, replies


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
