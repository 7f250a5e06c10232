"""One plan on its way to the shards that hold its rows, and its gradient on the way back."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from torchtpuemb.backends import backend_of
from torchtpuemb.distributed.exchange import Requests
from torchtpuemb.distributed.team import Tag
from torchtpuemb.gradient.space import RowSpace
from torchtpuemb.gradient.sparse import RowValues, SparseGradient
from torchtpuemb.plan import route
from torchtpuemb.plan.plan import Block, Plan


class Lookup:
    """A lookup that each local shard answers from its own rows, by its plan in `answers`."""

    def __init__(self, space: RowSpace, answers: list[Plan], needs_gradient: bool) -> None:
        self.space, self.answers, self.needs_gradient = space, answers, needs_gradient
        self._backend = backend_of(space.device)
        self._answering = self._backend.pooling(space, answers, of_replies=False, training=needs_gradient)
        self.padding = self._answering.padding

    def pool(self, weights: Mapping[int, Tensor]) -> list[Tensor]:
        """The blocks of the plan."""
        return self._answering.pool(weights)

    def gradient(self, blocks: Sequence[Tensor]) -> SparseGradient:
        """The gradient of this process's rows, from that of the blocks."""
        return self._answering.gradient(blocks)

    def touched(self) -> SparseGradient:
        """A gradient of 0 for each of this process's rows that is read."""
        return self._backend.touched(self.space, self.answers)


def start_lookup(
    space: RowSpace,
    plan: Plan,
    tag: Tag | None = None,
    routes: list[route.Route] | None = None,
    *,
    needs_gradient: bool,
    keep_repeats: bool,
) -> Lookup:
    """Tell the shards what a plan asks of them. To keep repeats apart, even one shard is asked this way."""
    exchange = space.exchange
    if not (exchange.is_sharded or (keep_repeats and needs_gradient)):
        return Lookup(space, [plan], needs_gradient)
    routes = routes or route.routes_of(
        plan, space.partition, len(exchange.local_shards), keep_repeats, space.runtime.fixed_shapes
    )
    requests = exchange.swap([one.requests for one in routes], tag or Tag())
    return ShardedLookup(space, plan, routes, requests, needs_gradient, keep_repeats)


class ServingLookup(Lookup):
    """The answer to other processes' requests, in a process that has none of its own."""

    def __init__(self, space: RowSpace, requests: Requests) -> None:
        self._sent = [request.bags for request in requests[0]]
        super().__init__(space, [route.answer(requests[0], self._sent)], needs_gradient=False)

    def pool(self, weights: Mapping[int, Tensor]) -> list[Tensor]:
        self.space.exchange.all_to_all(super().pool(weights)[0], self._sent, [0] * len(self._sent))
        return []


class ShardedLookup(Lookup):
    """A lookup in which each shard answers requests, exchanges the replies, and combines its own."""

    def __init__(
        self,
        space: RowSpace,
        plan: Plan,
        routes: list[route.Route],
        requests: Requests,
        needs_gradient: bool,
        keep_repeats: bool,
    ) -> None:
        self._plan, self._requests, self._keep_repeats = plan, requests, keep_repeats
        self._sent = [request.bags for request in requests[0]]
        self._received = [request.bags for request in routes[0].requests]
        if space.runtime.fixed_shapes:
            most = max(request.bags for row in requests for request in row)
            self._sent = self._received = [*space.fit("replies", [most])] * space.partition.shards
        answers = [route.answer(row, self._sent) for row in requests]
        super().__init__(space, answers, needs_gradient and not keep_repeats)
        combines = [route.combine(one, self._received) for one in routes]
        self._combining = self._backend.pooling(space, combines, of_replies=True, training=needs_gradient)
        self._shard_blocks, self.needs_gradient = combines[0].blocks, needs_gradient
        self.padding += self._combining.padding

    def pool(self, weights: Mapping[int, Tensor]) -> list[Tensor]:
        replies = self.space.exchange.all_to_all(super().pool(weights)[0], self._sent, self._received)
        blocks = self._combining.combine(replies)
        if self._shard_blocks is self._plan.blocks:
            return blocks
        return [self._join(part, block) for part, block in zip(blocks, self._plan.blocks, strict=True)]

    def gradient(self, blocks: Sequence[Tensor]) -> SparseGradient:
        exchange = self.space.exchange
        if self._shard_blocks is not self._plan.blocks:
            blocks = [
                self._split(whole, block) for whole, block in zip(blocks, self._shard_blocks, strict=True)
            ]
        replies = self._combining.reply_gradient(blocks, sum(self._received))
        if exchange.gradient_scale != 1:
            replies.mul_(exchange.gradient_scale)
        replies = exchange.all_to_all(replies, self._received, self._sent)
        return self._in_input_order(replies) if self._keep_repeats else super().gradient([replies])

    def _join(self, part: Tensor, block: Block) -> Tensor:
        """The global batch's block, from each device's part of it."""
        whole, hosts = self.space.exchange.to_whole(part), self.space.exchange.hosts_in_whole
        if len(whole) != hosts * block.length:  # the devices do not divide the batch
            whole = whole.view(hosts, -1, whole.shape[1])[:, : block.length]
        shape = (hosts * block.shape[0], *block.shape[1:]) if block.shape else ()
        return whole.reshape(*shape, part.shape[1]).detach()

    def _split(self, whole: Tensor, shard_block: Block) -> Tensor:
        """The inverse of `_join`."""
        exchange = self.space.exchange
        hosts, width = exchange.hosts_in_whole, whole.shape[-1]
        whole = whole.reshape(-1, width)
        if missing := shard_block.length * len(exchange.local_shards) - len(whole) // hosts:
            whole = torch.nn.functional.pad(whole.view(hosts, -1, width), (0, 0, 0, missing)).view(-1, width)
        return exchange.to_shard(whole.clone())  # the model may have given the original another sharding

    def _in_input_order(self, replies: Tensor) -> RowValues:
        space, rows, positions = self.space, [], []
        for requests, answer in zip(self._requests, self.answers, strict=True):
            bags, own_positions = route.input_order(requests, answer)
            rows.append(answer.rows(space.partition.starts)[bags])
            positions.append(own_positions)
        (index,) = space.send_indices([positions], space.fit("repeats", [max(map(len, positions))]), [0])
        values = space.exchange.to_whole(replies.index_select(0, index))
        return RowValues(space, self._plan.tables, rows, values, repeats=True)
