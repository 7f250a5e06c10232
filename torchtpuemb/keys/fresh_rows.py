"""Giving newly admitted keys their starting weights and slots, on any engine."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtpuemb import _xla
from torchtpuemb.engines.engine import Engine
from torchtpuemb.engines.rows import RowValues
from torchtpuemb.keys.state import Keys
from torchtpuemb.rules.tracing import Scope, Symbol, to_program
from torchtpuemb.rules.update import Formula, Update

# XLA writes this many values to each shard at a time, so one program serves any number of new keys.
_STATIC_ELEMENTS = 1 << 17


class Admitted(NamedTuple):
    """The new keys of the table `number` of an engine."""

    number: int
    weight: Tensor
    state: Keys
    keys: np.ndarray
    rows: np.ndarray


@functools.lru_cache(maxsize=256)
def _restart(starts: tuple[tuple[bool, float | None], ...]) -> Update:
    """Copy the "gradient" to the weight. Each slot is (per_row, its start or None for the weight)."""
    fresh, per_row = Symbol(Scope.ELEMENT), (False, *(narrow for narrow, _ in starts))
    states = [Symbol(Scope.ROW if narrow else Scope.ELEMENT) for narrow in per_row]
    results = [fresh if start is None else Symbol(Scope.SCALAR, value=start) for _, start in starts]
    scalars = [result for result in results if result is not fresh]
    return Update(
        Formula(to_program([fresh, *states, *scalars], [fresh, *results]), per_row),
        torch.tensor([scalar.value for scalar in scalars], dtype=torch.float64, device="cpu"),
    )


@torch.no_grad()
def start_rows(engine: Engine, tables: Sequence[Admitted]) -> None:
    """Tables whose weights and slots are stored and started alike are written together."""
    alike: dict[Any, list[tuple[Admitted, list[Tensor]]]] = defaultdict(list)
    for table in tables:
        slots = [slot for optimizer in table.state.optimizers for slot in optimizer.slot_starts(table.weight)]
        tensors = [table.weight, *(tensor for tensor, _, _ in slots)]
        stacks = tuple(id(getattr(tensor, "stack", None)) for tensor in tensors)
        alike[tuple(slot[1:] for slot in slots), stacks].append((table, tensors))
    for (starts, _), members in alike.items():
        states = {table.number: tensors for table, tensors in members}
        for values in _batches(engine, [table for table, _ in members]):
            engine.update(values, states, _restart(starts))
            if engine.is_static:
                _xla.sync()  # XLA copies a table that one program both writes and looks up


def _batches(engine: Engine, tables: Sequence[Admitted]) -> Iterator[RowValues]:
    layout, exchange = engine.layout, engine.exchange
    located = [layout.locate(table.number, table.rows) for table in tables]
    most = int(np.bincount(np.concatenate([owners for owners, _ in located]), minlength=1).max())
    shards = [_of_shard(engine, tables, located, shard) for shard in exchange.local_shards]
    numbers = frozenset(table.number for table in tables)
    if not engine.is_static:
        ((rows, values),) = shards
        if len(rows):
            yield RowValues(engine, numbers, [rows], values.to(engine.device))
        return
    size = min(layout.shard_rows, max(_STATIC_ELEMENTS // engine.dim, 1))
    for start in range(0, most, size):
        parts = [values[start : start + size] for _, values in shards]
        padded = [torch.nn.functional.pad(part, (0, 0, 0, size - len(part))) for part in parts]
        targets = [rows[start : start + size] for rows, _ in shards]
        yield RowValues(engine, numbers, targets, exchange.from_host(padded, engine.device))


def _of_shard(
    engine: Engine, tables: Sequence[Admitted], located: Sequence[tuple[np.ndarray, np.ndarray]], shard: int
) -> tuple[np.ndarray, Tensor]:
    """The new rows of a shard's stack, and their values."""
    stacked_rows, values = [], []
    for table, (owners, rows) in zip(tables, located, strict=True):
        is_own, config = owners == shard, table.state.table
        stacked_rows.append(rows[is_own] + engine.layout.starts[table.number])
        values.append(torch.empty(len(stacked_rows[-1]), engine.dim, dtype=engine.dtype, device="cpu"))
        fill = config.starting_values().filler(config.capacity, config.dim, table.state.map.seed)
        fill(table.keys[is_own], values[-1])
    return np.concatenate(stacked_rows), values[0] if len(values) == 1 else torch.cat(values)
