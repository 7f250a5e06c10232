"""One plan on its way through an engine, forward and back."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from torchtpuemb.engines.engine import Engine
from torchtpuemb.engines.hosts import Requests, Tag
from torchtpuemb.engines.rows import Rows, RowValues
from torchtpuemb.plan import route
from torchtpuemb.plan.layout import Layout
from torchtpuemb.plan.plan import Block, Plan


class Lookup:
    """A lookup that each local shard answers from its own rows, by its plan in `answers`."""

    def __init__(self, engine: Engine, answers: list[Plan], training: bool) -> None:
        self.engine, self.answers = engine, answers
        self._answering = engine.pooling(answers, of_replies=False, training=training)

    @property
    def padding(self) -> int:
        return self._answering.padding

    def pool(self, tables: Mapping[int, Tensor]) -> list[Tensor]:
        return self._answering.pool(tables)

    def gradient(self, blocks: Sequence[Tensor]) -> Rows:
        return self._answering.gradient(blocks)

    def touched(self) -> Rows:
        return self.engine.touched(self.answers)


def start_lookup(engine: Engine, plan: Plan, tag: Tag, *, training: bool, keep_repeats: bool) -> Lookup:
    if not (engine.exchange.is_sharded or (keep_repeats and training)):
        return Lookup(engine, [plan], training)
    routes = routes_of(plan, engine.layout, len(engine.exchange.local_shards), keep_repeats, engine.is_static)
    requests = engine.exchange.swap([one.requests for one in routes], tag)
    return ShardedLookup(engine, plan, routes, requests, training, keep_repeats)


def routes_of(
    plan: Plan, layout: Layout, local_shards: int, keep_repeats: bool, is_static: bool
) -> list[route.Route]:
    if "routes" not in plan.cache:
        # Partial sums suit only some batches, and a compiled program must be the same for all.
        plan.cache["routes"] = [
            route.route(part, layout, keep_repeats=keep_repeats, allow_partial_sums=not is_static)
            for part in plan.split(local_shards)
        ]
    return plan.cache["routes"]


class ServingLookup(Lookup):
    """Other processes' requests, in a process that has none of its own."""

    def __init__(self, engine: Engine, requests: Requests) -> None:
        self._sent = [request.bags for request in requests[0]]
        super().__init__(engine, [route.answer(requests[0], self._sent)], training=False)

    def pool(self, tables: Mapping[int, Tensor]) -> list[Tensor]:
        self.engine.exchange.all_to_all(super().pool(tables)[0], self._sent, [0] * len(self._sent))
        return []


class ShardedLookup(Lookup):
    """The program of each shard: answer requests, exchange the replies, combine them."""

    def __init__(
        self,
        engine: Engine,
        plan: Plan,
        routes: list[route.Route],
        requests: Requests,
        training: bool,
        keep_repeats: bool,
    ) -> None:
        self._plan, self._requests, self._keep_repeats = plan, requests, keep_repeats
        self._sent = [request.bags for request in requests[0]]
        self._received = [request.bags for request in routes[0].requests]
        if engine.is_static:
            most = max(request.bags for row in requests for request in row)
            self._sent = self._received = [*engine.fit("replies", [most])] * engine.layout.shards
        super().__init__(
            engine, [route.answer(row, self._sent) for row in requests], training and not keep_repeats
        )
        combines = [route.combine(one, self._received) for one in routes]
        self._combining = engine.pooling(combines, of_replies=True, training=training)
        self._shard_blocks = combines[0].blocks

    @property
    def padding(self) -> int:
        return super().padding + self._combining.padding

    def pool(self, tables: Mapping[int, Tensor]) -> list[Tensor]:
        exchange = self.engine.exchange
        replies = exchange.all_to_all(super().pool(tables)[0], self._sent, self._received)
        blocks = self._combining.combine(replies)
        if self._shard_blocks is self._plan.blocks:
            return blocks
        return [self._join(part, block) for part, block in zip(blocks, self._plan.blocks, strict=True)]

    def gradient(self, blocks: Sequence[Tensor]) -> Rows:
        exchange = self.engine.exchange
        if self._shard_blocks is not self._plan.blocks:
            blocks = [
                self._split(whole, block) for whole, block in zip(blocks, self._shard_blocks, strict=True)
            ]
        replies = self._combining.spread(blocks, sum(self._received))
        if exchange.gradient_scale != 1:
            replies.mul_(exchange.gradient_scale)
        replies = exchange.all_to_all(replies, self._received, self._sent)
        return self._in_input_order(replies) if self._keep_repeats else super().gradient([replies])

    def _join(self, part: Tensor, block: Block) -> Tensor:
        """The global batch's block, from each device's rows of it."""
        exchange = self.engine.exchange
        whole = exchange.to_whole(part)
        hosts = exchange.shards // len(exchange.local_shards)
        if len(whole) != hosts * block.rows:  # the devices do not divide the batch
            whole = whole.view(hosts, -1, whole.shape[1])[:, : block.rows]
        shape = (hosts * block.shape[0], *block.shape[1:]) if block.shape else ()
        return whole.reshape(*shape, part.shape[1]).detach()

    def _split(self, whole: Tensor, shard_block: Block) -> Tensor:
        exchange = self.engine.exchange
        hosts, width = exchange.shards // len(exchange.local_shards), whole.shape[-1]
        whole = whole.reshape(-1, width)
        if missing := shard_block.rows * len(exchange.local_shards) - len(whole) // hosts:
            whole = torch.nn.functional.pad(whole.view(hosts, -1, width), (0, 0, 0, missing)).view(-1, width)
        return exchange.to_shard(whole.clone())  # the model may have given the original another sharding

    def _in_input_order(self, replies: Tensor) -> RowValues:
        engine, rows, positions = self.engine, [], []
        for requests, answer in zip(self._requests, self.answers, strict=True):
            bags, places = route.input_order(requests, answer)
            rows.append(answer.stacked_ids(engine.layout.starts)[bags])
            positions.append(places)
        (index,) = engine.send_indices(
            [positions], engine.fit("repeats", [max(map(len, positions))]), padding=[0]
        )
        values = engine.exchange.to_whole(replies.index_select(0, index))
        return RowValues(engine, self._plan.tables, rows, values, repeats=True)
