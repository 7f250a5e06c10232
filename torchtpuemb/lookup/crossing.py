"""A lookup in tables that stay on the host, whose vectors go to a device, and their gradient back.

The host does an ordinary lookup. What crosses is the sum of each bag, or each distinct row if those are
fewer. The device then combines the rows, as it does the replies of shards.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtpuemb import _torch
from torchtpuemb.backends.backend import Backend
from torchtpuemb.distributed.exchange import Exchange
from torchtpuemb.distributed.team import Tag
from torchtpuemb.gradient.space import RowSpace
from torchtpuemb.gradient.sparse import RowValues, SparseGradient
from torchtpuemb.lookup.joining import HostsJoining, Joining
from torchtpuemb.lookup.routing import Combining, Lookup, Routed, Router, start_lookup
from torchtpuemb.plan import route
from torchtpuemb.plan.capacity import Sizing
from torchtpuemb.plan.distinct import distinct
from torchtpuemb.plan.partition import Partition
from torchtpuemb.plan.plan import Block, Plan

_IDS_SAMPLED_PER_BAG = 4


class Crossed(NamedTuple):
    """The host's work for such a lookup."""

    plan: Plan  # that the host looks up
    routed: Routed
    combining: Any = None  # the device's lineup, if rows cross


class CrossingRouter(NamedTuple):
    """What does that work for one cohort. It can be pickled."""

    on_host: Router
    backend: type[Backend]  # of the device
    sizing: Sizing  # the device's shards are the sources, and the host is the only owner
    sends_sums: bool  # whatever the batch

    def route(self, plan: Plan, training: bool) -> Crossed:
        if self.sends_sums or not _has_fewer_rows_than_bags(plan, self.sizing.partition):
            return Crossed(plan, self.on_host.route(plan, training))
        routes = route.routes_of(plan, self.sizing, keep_repeats=False, partial_sums=False)
        requests = [one.requests[0] for one in routes]
        (room,) = self.sizing.fit("crossing", [max(request.bags for request in requests)])
        rows = route.answer(requests, [room] * len(requests))
        combines = [one.combine for one in routes]
        combining = self.backend.line_up(combines, self.sizing, of_replies=True, training=training)
        return Crossed(rows, self.on_host.route(rows, training), combining)


def _has_fewer_rows_than_bags(plan: Plan, partition: Partition) -> bool:
    if len(plan.ids) <= plan.bags:
        return len(plan.ids) > 0
    rows = plan.rows(partition.starts)
    sample = np.ascontiguousarray(rows[:: max(len(rows) // (_IDS_SAMPLED_PER_BAG * plan.bags), 1)])
    return all(len(distinct(some)[0]) < plan.bags for some in (sample, rows))  # the first mostly settles it


class Crossing:
    """The way between the host's row space `space` and the shards of a device."""

    def __init__(self, space: RowSpace, backend: Backend, exchange: Exchange, keep_repeats: bool) -> None:
        backend.expect_host_tables()
        partition = Partition(space.partition.lengths)
        self.device_space = backend.space_class(partition, space.dim, space.dtype, backend, exchange)
        sends_sums = keep_repeats or exchange.spans_processes  # hosts that run one program cannot each choose
        self.router = CrossingRouter(
            Router.of(space, keep_repeats), type(backend), self.device_space.sizing, sends_sums
        )
        self._coming: ComingList = []

    def start_lookup(
        self, space: RowSpace, plan: Plan, crossed: Crossed, tag: Tag | None, **options: bool
    ) -> "CrossingLookup":
        while self._coming and not _torch.is_in_backward():  # or an accumulation would fill the device
            if gradient := self._coming.pop(0)():
                gradient.at_hand()
        on_host = start_lookup(space, crossed.plan, crossed.routed, tag, **options)
        # Ranks must send each other their gradients in one order, and a gradient must know if it has repeats.
        must_fetch_now = space.exchange.spans_processes or options["keep_repeats"]
        return CrossingLookup(
            on_host, self.device_space, plan, crossed.combining, None if must_fetch_now else self._coming
        )


class CrossingLookup(Lookup):
    """The host's lookup, with its results on a device. Without `coming`, its gradient is fetched at once."""

    def __init__(
        self, on_host: Lookup, device_space: RowSpace, plan: Plan, combining: Any, coming: "ComingList | None"
    ) -> None:
        self.space, self.answering, self.needs_gradient = (
            on_host.space,
            on_host.answering,
            on_host.needs_gradient,
        )
        self.ids, self.padding = on_host.ids, on_host.padding
        self._on_host, self._device_space, self._coming = on_host, device_space, coming
        self._combining = combining and Combining(
            device_space, Joining(device_space.exchange, plan.blocks), combining, self.needs_gradient
        )

    def pool(self, weights: Mapping[int, Tensor]) -> list[Tensor]:
        blocks, exchange = self._on_host.pool(weights), self._device_space.exchange
        if not self._combining:
            return list(map(self._sent, blocks))
        rows = exchange.to_shard(self._sent(blocks[0].to(self.space.storage_dtype)))
        self._rows = len(rows)
        return self._combining.blocks(rows.to(self.space.dtype))

    def _sent(self, values: Tensor) -> Tensor:
        """Each shard gets its part, if they divide the first axis."""
        space, shards = self._device_space, self._device_space.exchange.shards
        if values.dim() < 2 or not len(values) or len(values) % shards:
            return space.runtime.send(values)
        return space.send(values.chunk(shards) if shards > 1 else [values])

    def gradient(self, blocks: Sequence[Tensor], are_own: bool) -> SparseGradient:
        space, on_host = self._device_space, self._on_host
        if self._combining:
            blocks = [space.exchange.to_whole(self._combining.reply_gradient(blocks, self._rows))]
        else:
            blocks = [block.clone() for block in blocks]  # their owner may change them

        @torch.no_grad()
        def fetch() -> SparseGradient:
            # Or the backward pass would be run for each fetch, and then again. But a hook that reads the
            # gradient runs in the host's thread of that pass, while the device's is still recording.
            if self._coming is None or not _torch.is_in_backward():
                space.runtime.launch()
            return on_host.gradient(list(map(space.runtime.fetch, blocks)), are_own=True)

        return fetch() if self._coming is None else _Coming(self.space, fetch, self._coming)


class HostsCrossingLookup(Lookup):
    """One host's lookup in tables that several share, with its `blocks` joined to the others' on a mesh."""

    def __init__(self, on_host: Lookup, blocks: Sequence[Block], joining: HostsJoining) -> None:
        self.space, self.answering = on_host.space, on_host.answering
        self.needs_gradient, self.ids, self.padding = on_host.needs_gradient, on_host.ids, on_host.padding
        self._on_host, self._blocks, self._joining = on_host, blocks, joining

    def pool(self, weights: Mapping[int, Tensor]) -> list[Tensor]:
        return self._joining.from_host(self._on_host.pool(weights))

    def gradient(self, blocks: Sequence[Tensor], are_own: bool) -> SparseGradient:
        fetched = zip(self._joining.to_host(blocks), self._blocks, strict=True)
        own = [vectors.view(*block.shape, vectors.shape[1]) for vectors, block in fetched]
        return self._on_host.gradient(own, are_own=True)


class _Coming(SparseGradient):
    """A gradient that stays on the device until it is needed, so that `backward()` does not wait.

    Args:
        coming: Where all such gradients of a cohort are listed, oldest first.
    """

    is_elsewhere = True

    def __init__(self, space: RowSpace, fetch: Callable[[], SparseGradient], coming: "ComingList") -> None:
        super().__init__(space)
        self._source: SparseGradient | Callable[[], SparseGradient] = fetch
        self._coming = coming
        coming.append(weakref.ref(self))

    def at_hand(self) -> SparseGradient:
        if not isinstance(self._source, SparseGradient):
            self._source = self._source()
        return self._source

    def listed(self) -> RowValues:
        return self.at_hand().listed()

    def _plus(self, other: SparseGradient) -> SparseGradient:
        return _Coming(self.space, lambda: self.at_hand().plus(other.at_hand()), self._coming)

    def added_to(self, earlier: SparseGradient) -> SparseGradient:
        return _Coming(self.space, lambda: earlier.plus(self.at_hand()), self._coming)


type ComingList = list[weakref.ref[_Coming]]
