"""The best rows of a table for each query."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchtpuemb import _torch
from torchtpuemb.backends.scan import LeftOut, Scan
from torchtpuemb.bags import Bags
from torchtpuemb.config import MAX_KEYS, Feature, check_size
from torchtpuemb.keys.index import NOTHING
from torchtpuemb.plan import inputs
from torchtpuemb.plan.packing import ANY_KEY
from torchtpuemb.plan.planner import BoundFeature, make_plan
from torchtpuemb.retrieval.meeting import Meeting
from torchtpuemb.retrieval.scored import ScoredTable
from torchtpuemb.storage.runtime import fetch

NO_ID = -1


@_torch.never_compiled
def top_k(
    model: nn.Module, queries: Tensor, k: int, *, exclude: Any = None, table_name: str | None = None
) -> tuple[Tensor, Tensor]:
    """The `k` rows with the largest dot product with each query: their scores, and their ids or keys.

    Both are `[B, k]`, best first, on the device of the queries and without a gradient. Of equal scores the
    lower id comes first, or in a keyed table the earlier row. NaN ranks as infinity does. Where fewer than
    `k` rows remain, the rest have the score `-inf` and the id -1. The padding row is never among them.

    If the table is sharded, every process must call it.

    Args:
        queries: `[B, dim]`.
        exclude: For each query a bag of ids or keys to leave out, in any form that a lookup takes, or as
            lists of any lengths.
        table_name: Needed if the model has several tables.
    """
    table = ScoredTable(model, table_name)
    with table.lock, torch.no_grad():
        with table.module_exchange.team.failing_together():
            table.check_queries(queries)
            if queries.dim() != 2:
                raise ValueError(f"queries must be [B, {table.space.dim}], not {list(queries.shape)}")
            check_size("top_k", "k", k, MAX_KEYS)
            bags = _read_bags(table, exclude, len(queries))
        meeting = Meeting(table, len(queries), ("top_k", int(k)), bags)
        scores = torch.full((len(queries), k), -torch.inf, dtype=table.space.dtype, device="cpu")
        ids = torch.full(scores.shape, NO_ID, device="cpu")
        if meeting.total:
            scan = table.scan(meeting.to_shards(queries.to(table.space.dtype)), _left_out(table, meeting))
            found, rows = _best_first(*meeting.from_processes(*_candidates(scan, k)), k)
            is_found, width = found != -np.inf, found.shape[1]
            scores.numpy()[:, :width] = found
            ids.numpy()[:, :width][is_found] = table.ids_at(rows[is_found])
    return table.cohort.output_backend.send(scores), table.cohort.output_backend.send(ids)


def _read_bags(table: ScoredTable, exclude: Any, count: int) -> list[np.ndarray]:
    """The length of each of this process's bags, and the rows in them."""
    exchange = table.module_exchange
    is_whole = exchange.hosts_in_whole == 1  # or the bags are for some of the queries
    if exclude is None:
        return [np.zeros(count * is_whole, np.int64), NOTHING]
    if isinstance(exclude, list | tuple):
        lists = [bag.tolist() if isinstance(bag, Tensor | np.ndarray) else bag for bag in exclude]
        exclude = Bags.from_lists(lists) if all(isinstance(bag, list | tuple) for bag in lists) else lists
    bags, padding_id, length = inputs.as_bags(exclude), table.padding_id, len(table.weight)
    if not table.keys and (padding_id is None or 0 <= padding_id < length):
        padding_id = NO_ID
    feature = Feature("exclude", table.name, padding_id=padding_id)
    given = inputs.read(feature, Bags(*exchange.own_bags(bags.values, bags.offsets)[:2]), fetch)
    if len(given.shape) != 1 or (is_whole and given.shape[0] != count):
        raise ValueError(f"exclude must have a bag for each of the {count} queries, not {list(given.shape)}")
    plan = make_plan([BoundFeature(feature, 0, ANY_KEY if table.keys else length, "sum")], [given])
    return [np.diff(plan.offsets), table.rows_of(plan.ids)]


def _left_out(table: ScoredTable, meeting: Meeting) -> LeftOut:
    lengths, rows = meeting.joined()
    if len(lengths) not in (0, meeting.total):
        raise ValueError(
            f"exclude has {len(lengths)} bags on all hosts together, for {meeting.total} queries"
        )
    queries = np.arange(len(lengths)).repeat(lengths)
    if (padding_id := table.padding_id) is None:
        return LeftOut(queries, rows)
    padding = table.rows_of(np.full(meeting.total, padding_id))
    return LeftOut(np.concatenate([queries, np.arange(meeting.total)]), np.concatenate([rows, padding]))


def _candidates(scan: Scan, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The best of this process's shards, with rows as the whole table numbers them."""
    (stack, number), (scores, rows) = scan.span, zip(*scan.best(k), strict=True)
    if not stack.exchange.is_sharded:
        return scores[0], rows[0].astype(np.int64, copy=False)
    first, stop = stack.partition.starts[number : number + 2]
    ids = [  # an empty place may name any row
        stack.partition.ids_at(np.minimum(first + own.ravel(), stop - 1), shard)[1].reshape(own.shape)
        for own, shard in zip(rows, stack.exchange.local_shards, strict=True)
    ]
    return _best_first(np.hstack(scores), np.hstack(ids), k)


def _best_first(scores: np.ndarray, rows: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The best `k` of each query's candidates, in order."""
    costs = np.fmax(-scores, -np.inf)  # which NaN becomes
    order, starts = costs.argsort(), np.arange(len(scores))[:, None] * scores.shape[1]
    leading = costs.take(order[:, : k + 1] + starts)
    # Sorting by two keys takes ten times as long, so it is kept for the queries that need it.
    is_tied = ((leading[:, 1:] == leading[:, :-1]) & (leading[:, 1:] != np.inf)).any(1)
    if is_tied.any():
        order[is_tied] = np.lexsort((rows[is_tied], costs[is_tied]))
    places = order[:, :k] + starts
    return scores.take(places), rows.take(places)
