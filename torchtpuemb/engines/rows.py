"""The gradient of the rows that were looked up, for all the tables of one engine."""

import functools
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from torchtpuemb.engines.engine import Engine


class Rows(ABC):
    """It never changes: each operation gives a new one.

    Many tables share it, and torch applies an operation to each table's gradient in turn. So the latest
    result is remembered, and only the first table pays for it.
    """

    def __init__(self, engine: "Engine") -> None:
        self.engine = engine
        self._latest: tuple[Any, Any, Callable[[], Rows | None]] = None, None, lambda: None

    @abstractmethod
    def summed(self) -> "RowValues":
        """With each row once."""

    def _remembered(self, key: Any, operand: Any, compute: Callable[[], "Rows"]) -> "Rows":
        latest_key, latest_operand, latest = self._latest
        result = latest() if latest_key == key and latest_operand is operand else None
        if result is None:
            result = compute()
            self._latest = key, operand, weakref.ref(result)
        return result

    def plus(self, other: "Rows") -> "Rows":
        return self._remembered("plus", other, lambda: self.engine.add(self, other))

    def mapped(self, function: Callable[[Tensor], Tensor], key: Any, operand: Any = None) -> "Rows":
        """Apply an elementwise function that keeps 0 at 0. `key` and `operand` identify it."""
        return self._remembered(key, operand, lambda: self.summed().replaced(function))

    def scaled(self, function: Callable[[Tensor], Tensor], key: Any, operand: Any) -> "Rows":
        """`mapped`, for a linear function."""
        return self.mapped(function, key, operand)


class RowValues(Rows):
    """`values[k]` is the gradient of the row `rows[k]` of the stack, on each local shard.

    On XLA each shard's values end in padding, which may hold anything. With `repeats`, a row has an entry
    for each time that it was looked up, in order.
    """

    def __init__(
        self,
        engine: "Engine",
        tables: frozenset[int],
        rows: list[np.ndarray],
        values: Tensor,
        repeats: bool = False,
        sent_rows: Callable[[], Tensor] | None = None,
    ) -> None:
        super().__init__(engine)
        self.sent_rows = sent_rows  # gives `rows` if they are on the device already, padded out of range
        self.tables, self.rows, self.values, self.repeats = tables, rows, values, repeats
        self._norms: dict[float, Tensor] = {}

    @property
    def capacity(self) -> int:
        """The number of values on each shard, padding included."""
        return len(self.values) // (self.engine.layout.shards if self.engine.is_static else 1)

    def summed(self) -> "RowValues":
        return self._without_repeats if self.repeats else self

    @functools.cached_property
    def _without_repeats(self) -> "RowValues":
        return self.engine.merge([self], keep_repeats=False)

    def replaced(self, function: Callable[[Tensor], Tensor]) -> "RowValues":
        return RowValues(
            self.engine, self.tables, self.rows, function(self.values), self.repeats, self.sent_rows
        )

    def scaled(self, function: Callable[[Tensor], Tensor], key: Any, operand: Any) -> Rows:
        return self._remembered(key, operand, lambda: self.replaced(function))

    def take(self, positions: list[np.ndarray], purpose: Any, repeats: bool = False) -> "RowValues":
        engine = self.engine
        sizes = engine.fit(purpose, [max(map(len, positions))])
        (index,) = engine.send_indices([positions], sizes, padding=[0])
        values = engine.exchange.to_whole(engine.exchange.to_shard(self.values).index_select(0, index))
        rows = [rows[chosen] for rows, chosen in zip(self.rows, positions, strict=True)]
        return RowValues(engine, self.tables, rows, values, repeats)

    def of_tables(self, tables: Collection[int]) -> "RowValues":
        if self.tables.issubset(tables):
            return self
        wanted = np.zeros(len(self.engine.layout.rows), bool)
        wanted[list(tables)] = True
        positions = [np.flatnonzero(wanted[self.engine.layout.tables_of(rows)]) for rows in self.rows]
        taken = self.take(positions, frozenset(tables), self.repeats)
        taken.tables = self.tables.intersection(tables)
        return taken

    def moved(self, table: int, engine: "Engine", new_table: int) -> "RowValues":
        """One table's share, as another engine numbers it. Two modules may share a table."""
        own = self.of_tables([table])
        shift = engine.layout.starts[new_table] - self.engine.layout.starts[table]
        return RowValues(
            engine, frozenset([new_table]), [rows + shift for rows in own.rows], own.values, own.repeats
        )

    def rounds(self) -> "list[list[np.ndarray]]":
        """The positions of each row's first entry, then of each row's second, and so on."""
        by_shard = []
        for rows in self.rows:
            order = np.argsort(rows, kind="stable")
            turn = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
            by_shard.append(
                np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1])
            )
        (count,) = self.engine.exchange.agree([max(map(len, by_shard))])
        nothing = np.empty(0, np.int64)
        return [
            [turns[turn] if turn < len(turns) else nothing for turns in by_shard] for turn in range(count)
        ]

    def dense(self, table: int) -> Tensor:
        engine, own = self.engine, self.of_tables([table])
        size, start = engine.layout.rows[table], engine.layout.starts[table]
        (index,) = engine.send_indices([[own.rows[0] - start]], [own.capacity], padding=[size])
        return own.values.new_zeros(size, engine.dim).index_add_(0, index, own.values)

    def norms(self, order: float) -> Tensor:
        """The norm of each table's gradient, over all shards. `order` is above 0."""
        if order not in self._norms:
            by_row = torch.linalg.vector_norm(self.values, order, dim=1)
            if order == math.inf:
                self._norms[order] = self.engine.exchange.gather(self._by_table(by_row, "amax")).amax(0)
            else:
                totals = self.engine.exchange.gather(self._by_table(by_row**order, "sum")).sum(0)
                self._norms[order] = totals ** (1 / order)
        return self._norms[order]

    def _by_table(self, by_row: Tensor, reduction: str) -> Tensor:
        engine, count = self.engine, len(self.engine.layout.rows)
        (tables,) = engine.send_indices(
            [[engine.layout.tables_of(rows) for rows in self.rows]], [self.capacity], [count]
        )
        tables = engine.exchange.to_whole(tables)
        if engine.is_static:  # XLA fuses the mask into the reduction, and a TPU has no float64
            is_member = tables[None] == torch.arange(count, dtype=tables.dtype, device=tables.device)[:, None]
            return getattr(torch.where(is_member, by_row[None], 0), reduction)(1)
        totals = by_row.new_zeros(count, dtype=torch.float64)
        return totals.scatter_reduce_(0, tables.long(), by_row.double(), reduction).to(by_row.dtype)
