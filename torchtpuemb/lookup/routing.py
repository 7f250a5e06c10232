"""One plan on its way to the shards that hold its rows, and its gradient on the way back."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from torchtpuemb.backends import backend_of
from torchtpuemb.backends.backend import Backend
from torchtpuemb.distributed.exchange import Requests
from torchtpuemb.distributed.team import Tag
from torchtpuemb.gradient.space import RowSpace
from torchtpuemb.gradient.sparse import RowValues, SparseGradient
from torchtpuemb.lookup.joining import Joining
from torchtpuemb.plan import route
from torchtpuemb.plan.capacity import Sizing
from torchtpuemb.plan.lining_up import line_up_exchange
from torchtpuemb.plan.plan import Plan


@dataclass(slots=True)
class Routed:
    """The host's work for a lookup, as far as it needs no other process.

    An unsharded lookup has only `answering`. One whose shards are all local has `combining` too. Any other
    has only `routes`, from which the two are made once the requests have been swapped.
    """

    answering: Any = None  # a back end's lineup of the rows that each local shard reads
    combining: Any = None  # and that of the replies, if there are any
    routes: list[route.Route] | None = None  # of each local shard


@dataclass(frozen=True, slots=True)
class Router:
    """What does that work for one cohort. It can be pickled."""

    backend: type[Backend]
    sizing: Sizing
    is_sharded: bool
    spans_processes: bool
    keep_repeats: bool
    is_half: bool  # replies then travel in half precision, which holds rows exactly, but not their sums

    @classmethod
    def of(cls, space: RowSpace, keep_repeats: bool) -> Self:
        exchange, backend = space.exchange, type(backend_of(space.device))
        return cls(
            backend,
            space.sizing,
            exchange.is_sharded,
            exchange.spans_processes,
            keep_repeats,
            space.storage_dtype is not space.dtype,
        )

    def route(self, plan: Plan, training: bool) -> Routed:
        """To keep repeats apart, even one shard is sent requests."""
        if self.spans_processes or (self.keep_repeats and training):
            return Routed(routes=route.routes_of(plan, self.sizing, self.keep_repeats, not self.is_half))
        if self.is_sharded:
            return Routed(*line_up_exchange(plan, self.sizing, training=training))
        return Routed(self.backend.line_up([plan], self.sizing, of_replies=False, training=training))


class Lookup:
    """A lookup that each local shard answers from its own rows."""

    def __init__(self, space: RowSpace, answering: Any, needs_gradient: bool) -> None:
        self.space, self.needs_gradient = space, needs_gradient
        self.answering = backend_of(space.device).pooling(space, answering, needs_gradient)
        self.ids, self.padding = self.answering.ids, self.answering.padding  # that the devices handle

    def pool(self, weights: Mapping[int, Tensor]) -> list[Tensor]:
        """The blocks of the plan."""
        return self.answering.pool(weights)

    def gradient(self, blocks: Sequence[Tensor], are_own: bool) -> SparseGradient:
        """The gradient of this process's rows, from that of the blocks."""
        return self.answering.gradient(blocks, are_own)


def start_lookup(
    space: RowSpace,
    plan: Plan,
    routed: Routed,
    tag: Tag | None = None,
    *,
    needs_gradient: bool,
    keep_repeats: bool,
) -> Lookup:
    """Tell the shards what a plan asks of them."""
    answering, routes = routed.answering, routed.routes
    if routes is None and routed.combining is None:
        return Lookup(space, answering, needs_gradient)
    if routes is None:
        rooms = [answering.size // space.partition.shards] * space.partition.shards
        return ShardedLookup(space, plan, routed, rooms, rooms, needs_gradient)

    requests = space.exchange.swap([one.requests for one in routes], tag or Tag())
    return answer_requests(space, plan, routes, requests, needs_gradient, keep_repeats)


def answer_requests(
    space: RowSpace,
    plan: Plan,
    routes: Sequence[route.Route],
    requests: Requests,
    needs_gradient: bool,
    keep_repeats: bool,
) -> Lookup:
    """The lookup of a plan that has these `routes`, once the local shards have all `requests`."""
    sent, received = ([request.bags for request in row] for row in (requests[0], routes[0].requests))
    if space.runtime.fixed_shapes:
        most = max(request.bags for row in requests for request in row)
        sent = received = [*space.fit("replies", [most])] * space.partition.shards
    answers = [route.answer(row, sent) for row in requests]
    line_up = functools.partial(backend_of(space.device).line_up, sizing=space.sizing)
    routed = Routed(
        line_up(answers, of_replies=False, training=needs_gradient and not keep_repeats),
        line_up([route.combine(one, received) for one in routes], of_replies=True, training=needs_gradient),
    )
    repeats = list(zip(requests, answers, strict=True)) if keep_repeats else None
    return ShardedLookup(space, plan, routed, sent, received, needs_gradient, repeats)


class ServingLookup(Lookup):
    """The answer to other processes' requests, in a process that has none of its own."""

    def __init__(self, space: RowSpace, requests: Requests) -> None:
        self._sent = [request.bags for request in requests[0]]
        answers = [route.answer(requests[0], self._sent)]
        answering = backend_of(space.device).line_up(answers, space.sizing, of_replies=False, training=False)
        super().__init__(space, answering, needs_gradient=False)

    def pool(self, weights: Mapping[int, Tensor]) -> list[Tensor]:
        _exchanged(self.space, super().pool(weights)[0], self._sent, [0] * len(self._sent))
        return []


class ShardedLookup(Lookup):
    """A lookup in which each shard answers requests, exchanges the replies, and combines its own.

    Args:
        sent, received: The room for the replies to each shard, and from each.
        repeats: Each local shard's requests and its answer, if the gradient has to keep repeats apart.
        joining: The way to the blocks of the global batch, if other hosts have parts of them.
    """

    def __init__(
        self,
        space: RowSpace,
        plan: Plan,
        routed: Routed,
        sent: Sequence[int],
        received: Sequence[int],
        needs_gradient: bool,
        repeats: Sequence[tuple[list[Plan], Plan]] | None = None,
        joining: Joining | None = None,
    ) -> None:
        super().__init__(space, routed.answering, needs_gradient)
        self._tables, self._sent, self._received, self._repeats = plan.tables, sent, received, repeats
        joining = joining or Joining(space.exchange, plan.blocks)
        self._combining = Combining(space, joining, routed.combining, needs_gradient)
        self.ids += self._combining.pooling.ids
        self.padding += self._combining.pooling.padding

    def pool(self, weights: Mapping[int, Tensor]) -> list[Tensor]:
        return self._combining.blocks(
            _exchanged(self.space, super().pool(weights)[0], self._sent, self._received)
        )

    def gradient(self, blocks: Sequence[Tensor], are_own: bool) -> SparseGradient:
        exchange, replies = self.space.exchange, self._combining.reply_gradient(blocks, sum(self._received))
        if exchange.gradient_scale != 1:
            replies.mul_(exchange.gradient_scale)
        replies = exchange.all_to_all(replies, self._received, self._sent)
        if self._repeats:
            return self._in_input_order(replies, self._repeats)
        return super().gradient([replies], are_own=True)

    def _in_input_order(self, replies: Tensor, repeats: Sequence[tuple[list[Plan], Plan]]) -> RowValues:
        space, rows, positions = self.space, [], []
        for requests, answer in repeats:
            bags, own_positions = route.input_order(requests, answer)
            rows.append(answer.rows(space.partition.starts)[bags])
            positions.append(own_positions)
        (index,) = space.send_indices([positions], space.fit("repeats", [max(map(len, positions))]), [0])
        values = space.exchange.to_whole(replies.index_select(0, index))
        return RowValues(space, self._tables, rows, values, repeats=True)


def _exchanged(space: RowSpace, replies: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
    return space.exchange.all_to_all(replies.to(space.storage_dtype), sent, received).to(space.dtype)


class Combining:
    """The stage in which each local shard makes its part of a plan's blocks from the replies that it has."""

    def __init__(self, space: RowSpace, joining: Joining, lineup: Any, needs_gradient: bool) -> None:
        self.pooling = backend_of(space.device).pooling(space, lineup, needs_gradient)
        self._joining = joining

    def blocks(self, replies: Tensor) -> list[Tensor]:
        return self._joining.join(self.pooling.combine(replies))

    def reply_gradient(self, blocks: Sequence[Tensor], length: int) -> Tensor:
        return self.pooling.reply_gradient(self._joining.split(blocks), length)
