"""The gradient of the rows that were looked up, for all the tables of one row space."""

import functools
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtpuemb.gradient.space import RowSpace
from torchtpuemb.plan.distinct import distinct

Scaling = Callable[[Tensor, Any], Tensor]  # multiplies or divides


class SparseGradient(ABC):
    """The gradient of some rows of a row space. It is immutable: each operation gives a new one.

    Many tables share it, and torch applies an operation to each table's gradient in turn. So the latest
    result is remembered, and only the first table pays for it.
    """

    repeats = False  # whether a row has an entry for each time that it was looked up, in order
    is_elsewhere = False  # whether `at_hand` may have to wait for a device

    def __init__(self, space: RowSpace) -> None:
        self.space = space
        self._latest: tuple[Any, Callable[[], Any]] = None, lambda: None

    @abstractmethod
    def listed(self) -> "RowValues":
        """The same gradient as a list of rows, which may have `repeats`."""

    def at_hand(self) -> "SparseGradient":
        """The same gradient, fetched if it was left on another device."""
        return self

    def summed(self) -> "RowValues":
        """The same gradient with each row once."""
        return self.listed().without_repeats

    def plus(self, other: "SparseGradient") -> "SparseGradient":
        return self._remembered(other, lambda: self._plus(other))

    def _plus(self, other: "SparseGradient") -> "SparseGradient":
        return other.added_to(self)

    def added_to(self, earlier: "SparseGradient") -> "SparseGradient":
        """`earlier.plus(self)`, for an `earlier` that has no way of its own to add."""
        if earlier.repeats and self.repeats:
            return merged([earlier.listed(), self.listed()], repeats=True)
        return merged([earlier.summed(), self.summed()], repeats=False)

    def mapped(self, function: Callable[[Tensor], Tensor], key: Hashable) -> "SparseGradient":
        """The result of an elementwise function that keeps 0 at 0. `key` identifies the function."""
        return self._remembered(key, lambda: self.summed().replaced(function))

    def scaled(self, scaling: Scaling, factor: Any) -> "SparseGradient":
        """The result of multiplying or dividing by a number."""
        key = scaling, factor
        return self._remembered(key, lambda: self.listed().replaced(lambda values: scaling(values, factor)))

    def scaled_on_device(self, scaling: Scaling, table: int, factor: Tensor) -> "SparseGradient":
        """A gradient whose rows of `table` are scaled by a number that only the device knows."""
        if not (result := self._remembered(scaling, lambda: _Scaled(self, scaling))).takes(table):
            self._latest = scaling, weakref.ref(result := _Scaled(self, scaling))
        result.factors[table] = factor.detach().to(self.space.device, self.space.dtype, copy=True).view(1)
        return result

    def _remembered(self, key: Any, compute: Callable[[], Any]) -> Any:
        latest_key, latest = self._latest
        if latest_key != key or (result := latest()) is None:
            self._latest = key, weakref.ref(result := compute())
        return result


class _Scaled(SparseGradient):
    """A gradient with a factor for each table, which are collected so that one operation applies them all.

    The host cannot tell whether a tensor still has the value that it had for the table before.
    """

    def __init__(self, base: SparseGradient, scaling: Scaling) -> None:
        super().__init__(base.space)
        self._base, self._scaling, self.repeats = base.listed(), scaling, base.repeats
        self.factors: dict[int, Tensor] = {}
        self._result: RowValues | None = None

    def takes(self, table: int) -> bool:
        return self._result is None and table not in self.factors

    def listed(self) -> "RowValues":
        if self._result is None:
            by_row = any_factor = next(iter(self.factors.values()))
            if len(self.factors) > 1:  # the rows of tables that have no factor are never read
                tables = range(len(self.space.partition.lengths))
                factors = torch.cat([self.factors.get(table, any_factor) for table in tables])
                by_row = factors.index_select(0, self._base.tables_on_device())
            self._result = self._base.replaced(lambda values: self._scaling(values, by_row[:, None]))
        return self._result


class RowValues(SparseGradient):
    """A gradient as a list: on each local shard, `values[k]` belongs to the row `rows[k]`.

    Where shapes are fixed, each shard's values end in padding, which may hold anything.
    """

    def __init__(
        self,
        space: RowSpace,
        tables: frozenset[int],
        rows: list[np.ndarray],
        values: Tensor,
        repeats: bool = False,
        sent: Mapping[int, Callable[[], Tensor]] | None = None,
    ) -> None:
        super().__init__(space)
        # What the device has already, by the rows in a line: for 1 `rows`, and for more their leaders.
        self.sent = sent or {}
        self.tables, self.rows, self.values, self.repeats = tables, rows, values, repeats
        self._norms: dict[float, Tensor] = {}
        space.runtime.note_gradient(self)

    @property
    def capacity(self) -> int:
        """The number of values on each shard, padding included."""
        return len(self.values) // self.space.exchange.shards_in_whole

    def widen(self) -> None:
        """Change the padding, and nothing else, so that the buffer has the size of an accumulated one."""
        exchange = self.space.exchange
        if missing := self.space.fit_sum(max(map(len, self.rows))) - self.capacity:
            values = torch.nn.functional.pad(exchange.to_shard(self.values), (0, 0, 0, missing))
            self.values, self.sent = exchange.to_whole(values), {}

    def listed(self) -> "RowValues":
        return self

    @property
    def without_repeats(self) -> "RowValues":
        return self._merged if self.repeats else self

    @functools.cached_property
    def _merged(self) -> "RowValues":
        return merged([self], repeats=False)

    def replaced(self, function: Callable[[Tensor], Tensor]) -> "RowValues":
        """The same rows with `function(values)`."""
        return RowValues(self.space, self.tables, self.rows, function(self.values), self.repeats, self.sent)

    def take(self, positions: list[np.ndarray], purpose: Hashable, repeats: bool = False) -> "RowValues":
        """Some entries of each local shard."""
        space = self.space
        (index,) = space.send_indices(
            [positions], space.fit(purpose, [max(map(len, positions))]), padding=[0]
        )
        values = space.exchange.to_whole(space.exchange.to_shard(self.values).index_select(0, index))
        rows = [rows[chosen] for rows, chosen in zip(self.rows, positions, strict=True)]
        return RowValues(space, self.tables, rows, values, repeats)

    def of_tables(self, tables: Collection[int]) -> "RowValues":
        """The entries of some tables."""
        if self.tables.issubset(tables):
            return self
        wanted = np.zeros(len(self.space.partition.lengths), bool)
        wanted[list(tables)] = True
        positions = [np.flatnonzero(wanted[self.space.partition.tables_of(rows)]) for rows in self.rows]
        taken = self.take(positions, frozenset(tables), self.repeats)
        taken.tables = self.tables.intersection(tables)
        return taken

    def moved(self, table: int, space: RowSpace, new_table: int) -> "RowValues":
        """One table's entries, as another row space numbers them. Two modules may share a table."""
        own = self.of_tables([table])
        shift = space.partition.starts[new_table] - self.space.partition.starts[table]
        return RowValues(
            space, frozenset([new_table]), [rows + shift for rows in own.rows], own.values, own.repeats
        )

    def rounds(self) -> list[list[np.ndarray]]:
        """The positions of each row's first entry, then of each row's second, and so on."""
        by_shard = []
        for rows in self.rows:
            order = np.argsort(rows, kind="stable")
            turn = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
            by_shard.append(
                np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1])
            )
        (count,) = self.space.exchange.agree([max(map(len, by_shard))])
        nothing = np.empty(0, np.int64)
        return [
            [turns[turn] if turn < len(turns) else nothing for turns in by_shard] for turn in range(count)
        ]

    def dense(self, table: int, elsewhere: float = 0.0) -> Tensor:
        """The `[rows, dim]` gradient of a table that is not sharded. `elsewhere` is 0 of either sign."""
        space, own = self.space, self.of_tables([table])
        length, start = space.partition.lengths[table], space.partition.starts[table]
        (index,) = space.send_indices([[own.rows[0] - start]], [own.capacity], padding=[length])
        # Adding 0 turns -0 into 0, so that only the other rows can have it.
        return own.values.new_full((length, space.dim), elsewhere).index_add_(0, index, own.values + 0.0)

    def tables_on_device(self) -> Tensor:
        """A whole tensor with the table of each value. Padding has the number after the last table's."""
        space = self.space
        tables = [space.partition.tables_of(rows) for rows in self.rows]
        return space.pack_indices([tables], [self.capacity], [len(space.partition.lengths)])

    def norms(self, order: float) -> Tensor:
        """The norm of each table's gradient, over all shards. `order` is above 0."""
        if order not in self._norms:
            by_row = torch.linalg.vector_norm(self.values, order, dim=1)
            if order == math.inf:
                self._norms[order] = self.space.exchange.gather(self._by_table(by_row, "amax")).amax(0)
            else:
                totals = self.space.exchange.gather(self._by_table(by_row**order, "sum")).sum(0)
                self._norms[order] = totals ** (1 / order)
        return self._norms[order]

    def _by_table(self, by_row: Tensor, reduction: str) -> Tensor:
        tables, count = self.tables_on_device(), len(self.space.partition.lengths)
        if self.space.runtime.fixed_shapes:  # the compiler fuses the mask into the reduction
            is_member = tables[None] == torch.arange(count, dtype=tables.dtype, device=tables.device)[:, None]
            return getattr(torch.where(is_member, by_row[None], 0), reduction)(1)
        totals = by_row.new_zeros(count, dtype=torch.float64)
        return totals.scatter_reduce_(0, tables.long(), by_row.double(), reduction).to(by_row.dtype)


def zeros_at(space: RowSpace, tables: frozenset[int], rows: list[np.ndarray], size: int) -> RowValues:
    """A gradient of 0 for `rows`, in a buffer of `size`."""
    zeros = space.exchange.empty(size, space.dim, space.dtype, space.device).zero_()
    return RowValues(space, tables, rows, zeros)


def merged(terms: Sequence[RowValues], *, repeats: bool) -> RowValues:
    """The sum of gradients, or with `repeats` their entries one after another."""
    space, rows, targets = terms[0].space, [], []
    for shard in range(len(space.exchange.local_shards)):
        joined = np.concatenate([term.rows[shard] for term in terms])
        own_rows, positions = (joined, np.arange(len(joined))) if repeats else distinct(joined)
        rows.append(own_rows)
        targets.append(
            np.split(positions, np.cumsum([len(term.rows[shard]) for term in terms[:-1]], dtype=int))
        )
    capacities = [term.capacity for term in terms]
    size = space.fit_sum(max(map(len, rows)))
    indices = space.send_indices(list(zip(*targets, strict=True)), capacities, padding=[size] * len(terms))
    values = space.zeros(size)
    for term, index in zip(terms, indices, strict=True):
        values = values.index_add_(0, index, space.exchange.to_shard(term.values))
    tables = frozenset().union(*(term.tables for term in terms))
    return RowValues(space, tables, rows, space.exchange.to_whole(values), repeats)
