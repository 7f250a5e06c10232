"""Applying an update to tensors, by the fastest way that their gradient and storage allow."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from torchtpuemb.backends import backend_of
from torchtpuemb.backends.backend import Backend, as_matrix, slot_dtype
from torchtpuemb.config import Feature
from torchtpuemb.distributed.dtensors import is_dtensor
from torchtpuemb.distributed.exchange import UNSHARDED
from torchtpuemb.gradient.row_gradient import RowGradient
from torchtpuemb.gradient.space import RowSpace
from torchtpuemb.gradient.sparse import SparseGradient, zeros_at
from torchtpuemb.gradient.table_gradient import TableGradient
from torchtpuemb.lookup.routing import Router, start_lookup
from torchtpuemb.optim.slots import slot_shape
from torchtpuemb.plan import inputs
from torchtpuemb.plan.partition import lone_partition
from torchtpuemb.plan.planner import BoundFeature, make_plan
from torchtpuemb.rules.rule import Rule, Settings, is_lazy, sums_repeats
from torchtpuemb.rules.update import Update
from torchtpuemb.storage.span import Span
from torchtpuemb.storage.stack import TABLE_DTYPES, signature_of
from torchtpuemb.storage.view import exchange_of, half_span_of, local_values
from torchtpuemb.table import EmbeddingTable, table_of


class Updates:
    """Tensors that take the same update. They are collected first, so that many cost about what one does."""

    def __init__(self, rule: Rule, settings: Settings, update: Update) -> None:
        self._slots, self._update = rule.slots, update
        self._is_lazy, self._sums_repeats = is_lazy(settings), sums_repeats(settings)
        self._sparse: dict[SparseGradient, dict[int, Sequence[Tensor]]] = {}
        self._dense: dict[torch.device, list[Sequence[Tensor]]] = {}
        self._masked: list[tuple[Tensor, Sequence[Tensor]]] = []
        # Tables in half precision, and the copies that are updated.
        self._widened: list[tuple[Span, Tensor]] = []

    def add(
        self, gradient: Tensor, states: Sequence[Tensor], table: EmbeddingTable | None, checked: list[Any]
    ) -> None:
        """Collect a weight and its slots. If it is a `table`, rows that have no gradient are left alone.

        Args:
            checked: What was last found to fit for this weight, which is updated. It may start empty.
        """
        value = gradient.value if type(gradient) is RowGradient else None
        found: list[Any] = [signature_of(gradient)] if value is None else [value.space, value.table]
        for state in states:
            found += id(state), state.shape, state.dtype, state.device
        if checked != found:
            self._check_fit(gradient, states)
            checked[:] = found

        if value is not None:
            sparse = value.sparse
            is_usual = self._is_lazy and value.dense is None and sparse is not None and not sparse.repeats
            if is_usual and value.table not in (others := self._sparse.setdefault(sparse, {})):  # type: ignore[arg-type]
                others[value.table] = states
            else:
                self.add_rows(value, states)
        elif table is None and type(states[0]) is Parameter and gradient.layout is torch.strided:
            self._dense.setdefault(gradient.device, []).append([gradient, *states])
        elif gradient.is_sparse and gradient.sparse_dim() == 1 and states[0].dtype in TABLE_DTYPES:
            gradient, states = gradient.coalesce(), list(map(as_matrix, states))
            self.add_rows(gradient_of_ids(states[0], gradient.indices()[0], gradient.values()), states)
        elif table and self._is_lazy:
            if exchange_of(states[0]).is_sharded:
                raise RuntimeError("a sharded table cannot be trained from a dense gradient")
            own = TableGradient(_space_of(states[0]), 0, None)
            own.dense = gradient.to_dense()
            self.add_rows(own, states)
        else:
            self._add_dense(gradient.to_dense(), states)

    def add_rows(self, gradient: TableGradient, states: Sequence[Tensor]) -> None:
        if self._is_lazy and gradient.dense is None:
            sparse = gradient.sparse
        elif self._is_lazy and gradient.space.runtime.is_host:
            sparse = gradient.touched_rows()
        elif self._is_lazy:  # the host would have to wait to learn which rows to update
            return self._masked.append((gradient.touched(), [gradient.densified(), *self._values(states)]))
        elif gradient.space.exchange.is_sharded:
            sparse = _with_every_row(gradient)
        else:
            return self._add_dense(gradient.copy().densified(), states)
        if sparse is not None:
            if sparse.repeats and self._sums_repeats:  # they were kept for another optimizer
                sparse = sparse.summed()
            if gradient.table in self._sparse.get(sparse, ()):  # one gradient was assigned to two parameters
                sparse = sparse.summed().replaced(torch.clone)
            self._sparse.setdefault(sparse, {})[gradient.table] = states

    def _add_dense(self, gradient: Any, states: Sequence[Any]) -> None:
        if is_dtensor(gradient):
            if not self._update.is_elementwise:
                raise TypeError(
                    "a rule that combines a row's values cannot train a DTensor; give the dense layers "
                    "another optimizer, through te.optim.Combined"
                )
            gradient, states = gradient.to_local(), [state.to_local() for state in states]
        self._dense.setdefault(gradient.device, []).append([gradient, *self._values(states)])

    def _values(self, states: Sequence[Tensor]) -> list[Tensor]:
        """The states as plain tensors that can be updated whole."""
        values = list(map(local_values, states))
        if (span := half_span_of(states[0])) is not None:
            self._widened.append((span, values[0]))
        return values

    def _check_fit(self, gradient: Tensor, states: Sequence[Tensor]) -> None:
        """Raise unless all is as the kernels assume, since they work by address."""
        weight = states[0]
        if type(gradient) is RowGradient:
            space = gradient.value.space
            shape, dtype, device = signature = space.signatures[gradient.value.table]
            exchange = space.exchange
        else:
            shape, dtype, device = gradient.shape, slot_dtype(weight), gradient.device
            signature, exchange = (shape, weight.dtype, device), exchange_of(weight)
        fits = signature_of(weight) == signature and exchange_of(weight) is exchange
        for state, slot in zip(states[1:], self._slots.values(), strict=True):
            wanted = slot_shape(weight, slot) if slot.per_row else shape, dtype, device
            fits = fits and signature_of(state) == wanted and exchange_of(state) is exchange
        if not fits:
            raise RuntimeError(
                f"{name_of(weight)} no longer has the shape, type, device or sharding of its gradient and "
                "slots; after changing a parameter, call zero_grad() and build the optimizer again"
            )

    def run(self) -> None:
        for sparse, states in self._sparse.items():
            backend_of(sparse.space.device).update(sparse, states, self._update)
        for device, operands in self._dense.items():
            backend_of(device).update_dense(self._update, operands)
        for mask, tensors in self._masked:
            backend_of(mask.device).update_masked(self._update, tensors, mask)
        for span, values in self._widened:
            span.stack.assign(span.number, values)


def name_of(parameter: Tensor) -> str:
    """What an error calls a parameter."""
    table = table_of(parameter)
    return f"table {table.name!r}" if table else f"the parameter of shape {list(parameter.shape)}"


def gradient_of_ids(matrix: Tensor, ids: Any, values: Tensor, keep_repeats: bool = False) -> TableGradient:
    """The gradient of a matrix that gives `values[k]` to the row `ids[k]`."""
    feature, (length, dim) = Feature("ids", "weight", combine=False), matrix.shape
    plan = make_plan([BoundFeature(feature, 0, length, "sum")], [inputs.read(feature, ids)])
    if values.numel() != (count := len(plan.ids)) * dim:
        raise ValueError(f"{count} ids need {count} rows of width {dim}, not {list(values.shape)}")
    routed = Router.of(space := _space_of(matrix), keep_repeats).route(plan, training=True)
    lookup = start_lookup(space, plan, routed, needs_gradient=True, keep_repeats=keep_repeats)
    sparse = lookup.gradient([values.reshape(-1, dim).to(matrix.device, matrix.dtype)], are_own=False)
    return TableGradient(lookup.space, 0, sparse)


def _space_of(matrix: Tensor) -> RowSpace:
    return _lone_space(backend_of(matrix.device), *matrix.shape, matrix.dtype)


@functools.lru_cache(maxsize=256)
def _lone_space(backend: Backend, length: int, dim: int, dtype: torch.dtype) -> RowSpace:
    return backend.space_class(lone_partition(length), dim, dtype, backend, UNSHARDED)


def _with_every_row(gradient: TableGradient) -> SparseGradient:
    space, table = gradient.space, gradient.table
    rows = np.arange(*space.partition.starts[table : table + 2])
    every_row = zeros_at(space, frozenset([table]), [rows] * len(space.exchange.local_shards), len(rows))
    return (
        every_row if gradient.sparse is None else every_row.plus(gradient.sparse.summed().of_tables([table]))
    )
