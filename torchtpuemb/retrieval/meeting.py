"""The way of one call's queries to every shard, and of the shards' results back."""

import itertools
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from torchtpuemb.distributed.team import Message, Tag
from torchtpuemb.nn.distributed import RETRIEVAL, RETRIEVAL_IS_NOT_SERVED
from torchtpuemb.retrieval.scored import ScoredTable


class Meeting:
    """The processes that share a table, once each has told the others of its queries.

    The ranks of a process group each have queries of their own. Otherwise every process has all of them.

    Args:
        count: How many queries this process has.
        call: What all processes must agree on.
        message: What this one tells the others.
    """

    def __init__(self, table: ScoredTable, count: int, call: Any, message: Message) -> None:
        self._table, self._exchange, exchange = table, table.space.exchange, table.module_exchange
        self.is_split = exchange.spans_processes and exchange.hosts_in_whole == 1
        self._messages = [[np.array([count]), *message]]
        if exchange.spans_processes:
            described = repr((call, tuple(table.weight.shape), table.space.dtype, table.used))
            self._tag = Tag(table.module._number, RETRIEVAL, zlib.crc32(described.encode()))
            self._messages = exchange.by_host(exchange.team.share(self._messages[0], self._tag))
        if not all(self._messages):
            raise RuntimeError(RETRIEVAL_IS_NOT_SERVED)
        self._counts = [int(heard[0][0]) for heard in self._messages] if self.is_split else [count]
        self._count, self.total = count, sum(self._counts)
        ends = itertools.accumulate(self._counts)
        self._parts = [slice(end - length, end) for end, length in zip(ends, self._counts, strict=True)]
        self.own = self._parts[exchange.team.rank if self.is_split else 0]  # among all the queries

    def joined(self) -> Message:
        """Each array of the messages, end to end in the order of the batch."""
        return [
            np.concatenate(arrays) for arrays in zip(*(heard[1:] for heard in self._messages), strict=True)
        ]

    def to_shards(self, by_query: Tensor) -> Tensor:
        """A whole tensor of which each shard has a row for every query, from those of this process's."""
        exchange, cohort, shards = self._exchange, self._table.cohort, self._exchange.shards
        by_query = by_query.detach()
        if cohort.crossing:
            cohort.output_backend.launch()  # or what leads up to it would be run twice
            by_query = cohort.output_backend.fetch(by_query)
        if self.is_split:
            return exchange.all_to_all(by_query.repeat(shards, 1), [self._count] * shards, self._counts)
        if exchange.shards_in_whole == 1:
            return by_query
        return exchange.to_whole(exchange.to_shard(by_query.expand(shards, -1, -1).clone())[0].clone())

    def from_shards(self, whole: Tensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
        """For this process's queries, `reduce` of their `[shards, queries, width]` results."""
        exchange, cohort, shards = self._exchange, self._table.cohort, self._exchange.shards
        if self.is_split:
            by_shard = exchange.all_to_all(whole, self._counts, [self._count] * shards)
        else:
            by_shard = exchange.gather(whole)
        reduced = reduce(by_shard.reshape(shards, self._count, whole.shape[1]))
        return cohort.output_backend.send(reduced) if cohort.crossing else reduced

    def from_processes(self, scores: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What all processes have found for this one's queries, side by side."""
        if not self._exchange.spans_processes:
            return scores, rows
        team, bits = self._table.module_exchange.team, scores.astype(np.float64).view(np.int64)
        parts = self._parts if self.is_split else self._parts * team.size
        heard = team.swap([[bits[part].ravel(), rows[part].ravel()] for part in parts], self._tag)
        bits, rows = (
            np.hstack([one.reshape(self._count, -1 if self._count else 0) for one in arrays])
            for arrays in zip(*heard, strict=True)
        )
        return bits.view(np.float64).astype(scores.dtype), rows
