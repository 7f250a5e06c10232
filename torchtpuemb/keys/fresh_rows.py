"""Giving newly admitted keys their starting weights and slots, on any back end."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtpuemb import _torch
from torchtpuemb.backends import backend_of
from torchtpuemb.gradient.space import RowSpace
from torchtpuemb.gradient.sparse import RowValues
from torchtpuemb.init import Fill, FromFunction, naming
from torchtpuemb.keys.keys import Keys
from torchtpuemb.rules.tracing import Scope, Symbol, to_program
from torchtpuemb.rules.update import Formula, Update
from torchtpuemb.storage.rounding import check_range
from torchtpuemb.storage.view import stack_id

# Where shapes are fixed, each shard is written this many values at a time, so one program serves all counts.
_FIXED_ELEMENTS = 1 << 17


class Admitted(NamedTuple):
    """The new keys of the table `number` of a row space."""

    number: int
    weight: Tensor
    state: Keys
    keys: np.ndarray
    rows: np.ndarray
    fill: Fill


def starting_fill(state: Keys, keys: np.ndarray) -> Fill:
    """What writes the weights of some of the sorted new `keys`.

    A user's function is called now, before the map changes, and for all the keys: if it raises, it does so
    on every rank, and no key is left without weights.
    """
    config, initializer = state.config, state.config.starting_values()
    if not isinstance(initializer, FromFunction):
        return initializer.filler(config.capacity, config.dim, state.map.seed)
    if not len(keys):
        return lambda own, out: None
    with naming(config.name):
        values = initializer.rows_of(keys, config.dim, state.map.seed + state.map.totals.clock)
        check_range("the initializer's result", values, config.storage_dtype or torch.float32)
    return lambda own, out: out.copy_(values[np.searchsorted(keys, own)])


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
def start_rows(space: RowSpace, tables: Sequence[Admitted]) -> None:
    """Write the new rows, together for tables whose weights and slots are stored and started alike."""
    backend = backend_of(space.device)
    alike: dict[Any, list[tuple[Admitted, list[Tensor]]]] = defaultdict(list)
    for table in tables:
        slots = [slot for keeper in table.state.keepers for slot in keeper.slot_starts()]
        tensors = [table.weight, *(start.slot for start in slots)]
        stacks = tuple(map(stack_id, tensors)) if backend.stacks_tables else None
        alike[tuple(start[1:] for start in slots), stacks].append((table, tensors))
    versions = [_torch.version(table.weight) for table in tables]
    for (starts, _), members in alike.items():
        states = {table.number: tensors for table, tensors in members}
        for values in _chunks(space, [table for table, _ in members]):
            backend.update(values, states, _restart(starts))
            backend.launch()  # a program that both writes a table and looks it up may copy it
    for table, version in zip(tables, versions, strict=True):
        table.state.admitting_writes += _torch.version(table.weight) - version


def _chunks(space: RowSpace, tables: Sequence[Admitted]) -> Iterator[RowValues]:
    partition, exchange = space.partition, space.exchange
    located = [partition.locate(table.number, table.rows) for table in tables]
    most = int(np.bincount(np.concatenate([keepers for keepers, _ in located]), minlength=1).max())
    shards = [_of_shard(space, tables, located, shard) for shard in exchange.local_shards]
    numbers = frozenset(table.number for table in tables)
    if not space.runtime.fixed_shapes:
        ((rows, values),) = shards
        if len(rows):
            yield RowValues(space, numbers, [rows], space.send([values]))
        return
    size = min(partition.shard_length, max(_FIXED_ELEMENTS // space.runtime.layout(space.dim).width, 1))
    for start in range(0, most, size):
        parts = [values[start : start + size] for _, values in shards]
        padded = [torch.nn.functional.pad(part, (0, 0, 0, size - len(part))) for part in parts]
        targets = [rows[start : start + size] for rows, _ in shards]
        yield RowValues(space, numbers, targets, space.send(padded))


def _of_shard(
    space: RowSpace, tables: Sequence[Admitted], located: Sequence[tuple[np.ndarray, np.ndarray]], shard: int
) -> tuple[np.ndarray, Tensor]:
    """The new rows of a shard's stack, and their values."""
    stacked_rows, values = [], []
    for table, (keepers, rows) in zip(tables, located, strict=True):
        is_own = keepers == shard
        stacked_rows.append(rows[is_own] + space.partition.starts[table.number])
        values.append(torch.empty(len(stacked_rows[-1]), space.dim, dtype=space.dtype, device="cpu"))
        table.fill(table.keys[is_own], values[-1])
    return np.concatenate(stacked_rows), values[0] if len(values) == 1 else torch.cat(values)
