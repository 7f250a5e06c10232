"""Applying an update to tensors, by the fastest way that their gradient and storage allow."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtpuemb.config import Feature
from torchtpuemb.engines import choice
from torchtpuemb.engines.cpu.engine import is_addressable, update_flat
from torchtpuemb.engines.engine import Engine
from torchtpuemb.engines.exchange import UNSHARDED
from torchtpuemb.engines.gradient import RowGradient, Value
from torchtpuemb.engines.hosts import Tag
from torchtpuemb.engines.lookup import start_lookup
from torchtpuemb.engines.rows import Rows, RowValues
from torchtpuemb.engines.stack import TableView, exchange_of, form_of, local_part
from torchtpuemb.optim.slots import slot_dtype, slot_shape
from torchtpuemb.plan import inputs
from torchtpuemb.plan.layout import lone_layout
from torchtpuemb.plan.planner import Source, make_plan
from torchtpuemb.rules.rule import Rule, Settings, is_lazy
from torchtpuemb.rules.update import Update
from torchtpuemb.traits import traits_of


@functools.lru_cache(maxsize=256)
def _lone_engine(kind: Any, rows: int, dim: int, dtype: torch.dtype, device: torch.device) -> Engine:
    return kind(lone_layout(rows), dim, dtype, device, UNSHARDED)


def _engine_of(table: Tensor) -> Engine:
    return _lone_engine(choice.engine_class(table.device), *table.shape, table.dtype, table.device)


def gradient_of_ids(table: Tensor, ids: Any, values: Tensor, keep_repeats: bool) -> Value:
    """The gradient of a matrix that gives `values[k]` to the row `ids[k]`."""
    feature = Feature("ids", "weight", combine=False)
    plan = make_plan([Source(feature, 0, len(table), "sum")], [inputs.read(feature, ids)])
    if values.numel() != len(plan.ids) * table.shape[1]:
        count = len(plan.ids)
        raise ValueError(f"{count} ids need {count} rows of width {table.shape[1]}, not {list(values.shape)}")
    lookup = start_lookup(_engine_of(table), plan, Tag(0, 0, 0), training=True, keep_repeats=keep_repeats)
    return Value(
        lookup.engine, 0, lookup.gradient([values.reshape(-1, table.shape[1]).to(table.device, table.dtype)])
    )


def as_matrix(tensor: Tensor) -> Tensor:
    return (
        tensor
        if tensor.dim() == 2
        else tensor.view(tensor.shape[0] if tensor.dim() else 1, math.prod(tensor.shape[1:]))
    )


def describe(parameter: Tensor) -> str:
    traits = traits_of(parameter)
    return f"table {traits.name!r}" if traits else f"the parameter of shape {list(parameter.shape)}"


class Batch:
    """Tensors that take the same update. They are gathered first, so that many cost about what one does."""

    def __init__(self, rule: Rule, settings: Settings, update: Update) -> None:
        self._slots, self._lazy, self._update = rule.slots.values(), is_lazy(settings), update
        self._flat: dict[Any, list[Sequence[Tensor]]] = defaultdict(list)
        self._by_rows: dict[Rows, dict[int, Sequence[Tensor]]] = defaultdict(dict)
        self._dense: list[Sequence[Tensor]] = []

    def _check_fit(self, gradient: Tensor, states: Sequence[Tensor]) -> None:
        """The kernels work by address, so nothing may differ from what they assume."""
        weight = states[0]
        if type(gradient) is RowGradient:
            engine = gradient.value.engine
            shape, dtype, device = form = engine.forms[gradient.value.table]
            exchange = engine.exchange
        else:
            shape, dtype, device = gradient.shape, slot_dtype(weight), gradient.device
            form, exchange = (shape, weight.dtype, device), exchange_of(weight)
        fits = form_of(weight) == form and exchange_of(weight) is exchange
        for position, slot in enumerate(self._slots, 1):
            wanted = slot_shape(weight, slot) if slot.per_row else shape, dtype, device
            fits = fits and form_of(states[position]) == wanted and exchange_of(states[position]) is exchange
        if not fits:
            raise RuntimeError(
                f"{describe(weight)} no longer has the shape, type, device or sharding of its gradient and "
                "slots; after changing a parameter, call zero_grad() and build the optimizer again"
            )

    def add(self, gradient: Tensor, states: Sequence[Tensor]) -> None:
        """`states` are a weight and its slots. A table's rows that have no gradient are left alone."""
        weight = states[0]
        if type(gradient) is Tensor and not traits_of(weight) and self._add_flat((gradient, *states)):
            return
        self._check_fit(gradient, states)
        if type(gradient) is RowGradient:
            self.add_rows(gradient.value, states)
        elif gradient.is_sparse and gradient.sparse_dim() == 1 and weight.dtype in choice.TABLE_DTYPES:
            gradient, states = gradient.coalesce(), [as_matrix(state) for state in states]
            self.add_rows(
                gradient_of_ids(states[0], gradient.indices()[0], gradient.values(), keep_repeats=False),
                states,
            )
        elif self._lazy and traits_of(weight):
            if isinstance(weight, TableView) and weight.is_copy:
                raise RuntimeError("a sharded table cannot be trained from a dense gradient")
            value = Value(_engine_of(weight), 0, None)
            value.dense = gradient.to_dense()
            self.add_rows(value, states)
        else:
            self._add_dense(gradient.to_dense(), states)

    def _add_dense(self, gradient: Tensor, states: Sequence[Tensor]) -> None:
        job = [gradient, *map(local_part, states)]
        if not self._add_flat(job):
            self._dense.append(job)

    def _add_flat(self, job: Sequence[Tensor]) -> bool:
        """Take a gradient, a weight and its slots, if the CPU kernel can run over their elements."""
        _, dtype, device = form = form_of(job[0])
        if (kind := (dtype, device)) not in self._flat and not (
            dtype in choice.TABLE_DTYPES and choice.is_fused(device) and self._update.is_elementwise
        ):
            return False
        for tensor in job:
            if not (is_addressable(tensor) and form_of(tensor) == form and tensor.is_contiguous()):
                return False
        self._flat[kind].append(job)
        return True

    def add_rows(self, gradient: Value, states: Sequence[Tensor]) -> None:
        if self._lazy:
            rows = gradient.settled()
        elif gradient.engine.exchange.is_sharded:
            rows = _with_every_row(gradient)
        else:
            return self._add_dense(RowGradient(gradient.copy()).read(), states)
        if rows is not None:
            if gradient.table in self._by_rows[rows]:  # one gradient was assigned to two parameters
                rows = rows.summed().replaced(torch.clone)
            self._by_rows[rows][gradient.table] = states

    def run(self) -> None:
        for rows, states in self._by_rows.items():
            rows.engine.update(rows, states, self._update)
        for jobs in self._flat.values():
            update_flat(self._update, jobs)
        if self._dense:
            _update_dense(self._update, self._dense)


def _update_dense(update: Update, jobs: Sequence[Sequence[Tensor]]) -> None:
    """Each job is a gradient, a weight and its slots."""
    scalars = {}
    for job in jobs:
        dtype, device = slot_dtype(job[1]), job[0].device
        if (dtype, device) not in scalars:
            sent = update.scalars_as(dtype, device)
            scalars[dtype, device] = [sent[k : k + 1] for k in range(len(sent))]
        values = [tensor.to(dtype) for tensor in job]
        if not (update.is_elementwise and job[0].dim()):
            values = [as_matrix(value.contiguous()) for value in values]
        results = update.run(values[0], values[1:], scalars[dtype, device])
        # A rule may return one of its inputs, which must not be overwritten before it is read.
        results = [new.clone() if any(new is value for value in values) else new for new in results]
        for state, new in zip(job[1:], results, strict=True):
            state.copy_(new if new.shape == state.shape else new.view(state.shape))


def _with_every_row(gradient: Value) -> Rows:
    engine, table = gradient.engine, gradient.table
    rows = np.arange(*engine.layout.starts[table : table + 2])
    zeros = engine.exchange.empty(len(rows), engine.dim, engine.dtype, engine.device).zero_()
    every_row = RowValues(engine, frozenset([table]), [rows] * len(engine.exchange.local_shards), zeros)
    return (
        every_row
        if gradient.rows is None
        else engine.add(every_row, gradient.rows.summed().of_tables([table]))
    )
