"""Scoring queries against all of a table's rows, one slab of each shard's rows at a time."""

import math
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchtpuemb._autocast import without_autocast
from torchtpuemb.gradient.space import RowSpace
from torchtpuemb.plan.capacity import OUTSIDE
from torchtpuemb.storage.span import Span

_SHORTEST_SLAB = 128


class LeftOut(NamedTuple):
    """Pairs that are not scored: the query `queries[k]` with the row `rows[k]`."""

    queries: np.ndarray
    rows: np.ndarray


class Slab(NamedTuple):
    """Adjacent rows of each shard, scored. What is left out, or is not in use, scores minus infinity."""

    rows: Tensor  # counted from the table's first
    values: Tensor
    queries: Tensor
    scores: Tensor  # [queries, rows]


class Scan:
    """The dot products of some queries with a table's first `used` ids. They are never all in memory.

    On a device that compiles, each slab is one run of the same program, which gets its place as data.

    Args:
        queries: A whole tensor, of which each shard has all the queries.
        left_out: With ids as its rows. It is the same in every process.
    """

    slab_elements: ClassVar[int] = 1 << 24  # scores at a time on each shard

    def __init__(self, space: RowSpace, span: Span, used: int, queries: Tensor, left_out: LeftOut) -> None:
        self.space, self.span, self.queries, self.exchange = space, span, queries, space.exchange
        partition, shards = span.stack.partition, self.exchange.local_shards
        self.count = len(queries) // self.exchange.shards_in_whole
        # A shard's ids ascend, so those in use are its first rows.
        even, rest = divmod(used, partition.shards)
        self.lengths, self.left_out = [even] * len(shards), [left_out] * len(shards)
        if rest:
            holders = partition.locate(span.number, np.arange(used - rest, used))[0]
            self.lengths = [even + (shard in holders) for shard in shards]
        if self.exchange.is_sharded:
            owners, rows = partition.locate(span.number, left_out.rows)
            self.left_out = [LeftOut(left_out.queries[owners == one], rows[owners == one]) for one in shards]
        self._pairs, self._longest = len(left_out.rows), even + (rest > 0)

        self._first, stop = partition.starts[span.number : span.number + 2].tolist()
        most = max(self.slab_elements // max(self.count, span.stack.layout.width), _SHORTEST_SLAB)
        self._slabs = math.ceil((stop - self._first) / most)  # if every row is in use
        self._slab_length = math.ceil((stop - self._first) / self._slabs)

    def best(self, k: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each local shard, scores and rows, `[queries, any]`, among which are each query's best `k`.

        NaN ranks as infinity, and of equal scores the earlier row is the better.
        """
        k = min(k, self._slabs * self._slab_length)

        def keep_best(slab: Slab, scores: Tensor, rows: Tensor) -> Sequence[Tensor]:
            new_scores, new_rows = _contenders(slab, k)
            scores, rows = torch.cat([scores, new_scores], 1), torch.cat([rows, new_rows], 1)
            columns = _best_columns(_ranks(scores), k)
            return _taken(scores, columns), _taken(rows, columns)

        start = self._full(self.count, k, -math.inf), self._full(self.count, k, 0, torch.int32)
        scores, rows = self.exchange.all_to_host(self._fold(keep_best, *start))
        return [(one.numpy(), other.numpy()) for one, other in zip(scores, rows, strict=True)]

    def log_sums(self) -> Tensor:
        """A whole tensor with each shard's `[queries, 1]` logarithms of the sums of `exp(score)`."""
        lowest = torch.finfo(self.space.dtype).min

        def add(slab: Slab, earlier: Tensor) -> Sequence[Tensor]:
            shift = torch.maximum(earlier, slab.scores.amax(1, keepdim=True))
            total = slab.scores.sub_(shift).exp_().sum(1, keepdim=True) + (earlier - shift).exp()
            return [shift + total.log()]

        return self._fold(add, self._full(self.count, 1, lowest))[0]

    def gradients(self, by_query: Tensor, *, of_queries: bool, of_rows: bool) -> tuple[Tensor, Tensor | None]:
        """Whole tensors with each shard's term of the queries' gradient, and the gradient of its rows.

        Args:
            by_query: A whole tensor like the queries: the log-sum over all shards, and its gradient.
        """
        space, exchange = self.space, self.exchange
        length = self._slabs * self._slab_length if space.runtime.fixed_shapes else self.lengths[0]
        by_row = None
        if of_rows:
            by_row = space.runtime.allocate(length, space.dim, space.dtype, exchange)

        def add(slab: Slab, earlier: Tensor) -> Sequence[Tensor]:
            own = exchange.to_shard(by_query)
            chances, factor = slab.scores.sub_(own[:, :1]).exp_(), own[:, 1:]
            if by_row is not None:
                values = chances.T @ (slab.queries * (factor * exchange.gradient_scale))
                space.runtime.write_adjacent(by_row, exchange, slab.rows, values)
            return [earlier + (chances @ slab.values) * factor if of_queries else earlier.clone()]

        return self._fold(add, self._full(self.count, space.dim, 0))[0], by_row

    def _full(self, length: int, width: int, value: float, dtype: torch.dtype | None = None) -> Tensor:
        return self.exchange.empty(length, width, dtype or self.space.dtype, self.space.device).fill_(value)

    def _fold(self, step: Callable[..., Sequence[Tensor]], *state: Tensor) -> Sequence[Tensor]:
        """Pass some whole tensors through `step(slab, *each shard's part of them)`, for each slab."""
        space, exchange = self.space, self.exchange
        launch = space.runtime.launch if self._slabs > 1 else lambda: None
        by_row = [LeftOut(*(one[np.argsort(own.rows)] for one in own)) for own in self.left_out]
        (room,) = space.sizing.fit_agreed("left out", [max(self._pairs, self.count)])

        def advance(start: int) -> tuple[Tensor, ...]:  # what outlived it would be an output of the program
            slab = self._slab(start, by_row, room)
            return tuple(map(exchange.to_whole, step(slab, *map(exchange.to_shard, state))))

        stop = self._longest if space.runtime.fixed_shapes else self.lengths[0]
        launch()
        with without_autocast(space.device.type):
            for start in range(0, stop, self._slab_length):
                state = advance(start)
                launch()
        return state

    def _slab(self, start: int, by_row: Sequence[LeftOut], room: int) -> Slab:
        space, is_padded = self.space, self.space.runtime.fixed_shapes
        stop = start + self._slab_length if is_padded else min(start + self._slab_length, self.lengths[0])
        inside = [slice(*np.searchsorted(own.rows, (start, stop))) for own in by_row]
        queries = [own.queries[part] for own, part in zip(by_row, inside, strict=True)]
        columns = [own.rows[part] - start for own, part in zip(by_row, inside, strict=True)]
        bounds = [np.array([self._first, length]) for length in self.lengths]
        room = room if is_padded else len(queries[0])
        rows, bound, *pairs = space.send_indices(
            [[np.arange(start, stop)] * len(by_row), bounds, queries, columns],
            [stop - start, 2, room, room],
            [OUTSIDE] * 4,
        )
        values, own_queries = self.span.stack.gather(rows + bound[:1]), self.exchange.to_shard(self.queries)
        if is_padded:  # the rows beyond may hold anything
            is_used = rows < bound[1:]
            values = torch.where(is_used[:, None], values, 0)
            scores = torch.where(is_used, own_queries @ values.T, -math.inf)
        else:
            scores = own_queries @ values.T
        if room:
            scores.index_put_([one.long() for one in pairs], scores.new_full((room,), -math.inf))
        return Slab(rows, values, own_queries, scores)


def _contenders(slab: Slab, k: int) -> tuple[Tensor, Tensor]:
    """Some of each query's scores and their rows, in order, among which are its best `k`.

    Those lie in the `k` runs of adjacent rows that have the best maxima, which cost far less than a sort.
    """
    count, width = slab.scores.shape
    first, run = slab.rows[:1].int(), math.isqrt(width // k)
    if run < 4:
        return slab.scores, slab.rows.int().expand(count, -1)
    runs = nn.functional.pad(slab.scores, (0, -width % run), value=-math.inf).view(count, -1, run)
    chosen = _best_columns(_ranks(runs).amax(2), k).sort().values
    rows = first + (chosen[:, :, None] * run + torch.arange(run, device=chosen.device)).int()
    return _taken(runs, chosen).view(count, -1), rows.view(count, -1)


def _ranks(scores: Tensor) -> Tensor:
    return torch.where(scores != scores, math.inf, scores)


def _best_columns(ranks: Tensor, k: int) -> Tensor:
    """The columns of each query's best `k`. Equal ones keep their order.

    `topk` may take any of several equals, so it only finds the bar. A second one takes the earliest.
    """
    width, bar = ranks.shape[1], ranks.topk(k).values.amin(1, keepdim=True)
    exact = torch.float32 if width < 1 << 23 else torch.int32  # devices are quickest with floats
    earliness = torch.arange(width, 0, -1, dtype=exact, device=ranks.device)
    claims = torch.where(ranks > bar, earliness + width, torch.where(ranks == bar, earliness, 0))
    return claims.topk(k).indices


def _taken(values: Tensor, columns: Tensor) -> Tensor:
    """Each query's `columns` of its `values`. On XLA, `gather` may compare each with every column."""
    count, width, *rest = values.shape
    places = columns + torch.arange(count, device=columns.device)[:, None] * width
    return values.flatten(0, 1).index_select(0, places.view(-1)).view(*columns.shape, *rest)
