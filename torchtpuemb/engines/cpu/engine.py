"""The engine around the kernels. `backward()` only copies: `step()` sums and updates in one pass."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtpuemb.engines.cpu import kernels
from torchtpuemb.engines.cpu.inner_loop import ASSIGN, inner_loop
from torchtpuemb.engines.cpu.threads import threads_for
from torchtpuemb.engines.engine import Engine, Pooling, States
from torchtpuemb.engines.memory import Recycler
from torchtpuemb.engines.rows import Rows, RowValues
from torchtpuemb.engines.stack import local_part
from torchtpuemb.plan.plan import NO_GAINS, Plan, concatenate
from torchtpuemb.rules.update import Formula, Update

_MOST_PENDING = 8  # lookups whose gradients wait as they are; more are summed, to bound the memory
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class _Pending(NamedTuple):
    plan: Plan
    blocks: list[Tensor]  # their gradients, as matrices with contiguous rows


class BagGradients(Rows):
    """The gradients of some lookups' outputs, with the plans that say which rows they belong to."""

    def __init__(self, engine: "CpuEngine", lookups: list[_Pending]) -> None:
        super().__init__(engine)
        self.engine: CpuEngine = engine
        self.lookups = lookups

    def joined(self) -> tuple[Plan, list[Tensor]]:
        if len(self.lookups) == 1:
            return self.lookups[0]
        plan = concatenate([lookup.plan for lookup in self.lookups])
        return plan, [block for lookup in self.lookups for block in lookup.blocks]

    def summed(self) -> RowValues:
        return self._summed

    @functools.cached_property
    def _summed(self) -> RowValues:
        plan, blocks = self.joined()
        rows, positions = plan.distinct_rows(self.engine.layout.starts)
        values = self.engine.spread(plan.with_ids(positions, table=0), blocks, len(rows))
        return RowValues(self.engine, plan.tables, [rows], values)


class CpuPooling(Pooling):
    def __init__(self, engine: "CpuEngine", plan: Plan) -> None:
        self._engine, self._plan = engine, plan

    def pool(self, tables: Mapping[int, Tensor]) -> list[Tensor]:
        addresses, held = [0] * len(self._engine.layout.rows), []
        for number, table in tables.items():
            held.append(local_part(table).contiguous())
            addresses[number] = held[-1].data_ptr()
        return self._pool(addresses)

    def combine(self, replies: Tensor) -> list[Tensor]:
        return self._pool([replies.data_ptr()])

    def _pool(self, tables: list[int]) -> list[Tensor]:
        engine, plan = self._engine, self._plan
        blocks: list[Tensor] = []
        addresses: list[int] = []
        for shape, columns in plan.blocks:
            blocks.append(engine.output_memory.empty((*shape, columns * engine.dim), engine.dtype))
            addresses += blocks[-1].data_ptr(), columns * engine.row_bytes
        kernels.pool(
            threads_for((len(plan.ids) + plan.bags) * engine.dim),
            (engine.assign, *plan.arrays, np.array(addresses), engine.row_bytes, np.array(tables)),
        )
        return blocks

    def gradient(self, blocks: Sequence[Tensor]) -> Rows:
        # Their owner may change them before `step()`: autograd can make one a dense layer's `grad` as well.
        return BagGradients(self._engine, [_Pending(self._plan, [*map(self._copy, blocks)])])

    def spread(self, blocks: Sequence[Tensor], size: int) -> Tensor:
        return self._engine.spread(self._plan, [*map(self._as_rows, blocks)], size)

    def _as_rows(self, block: Tensor) -> Tensor:
        """`block` as a matrix with contiguous rows."""
        matrix = _as_matrix(block)
        return matrix if is_addressable(matrix) and matrix.stride(1) == 1 else self._copy(matrix)

    def _copy(self, block: Tensor) -> Tensor:
        matrix, memory, dtype = _as_matrix(block), self._engine.memory, self._engine.dtype
        if matrix.stride(0) == 0 and len(matrix):  # the gradient of a sum or a mean: one row is enough
            return memory.empty((1, matrix.shape[1]), dtype).copy_(matrix[:1]).expand(matrix.shape)
        return memory.empty(matrix.shape, dtype).copy_(matrix)


def is_addressable(tensor: Tensor) -> bool:
    """Whether its values lie at its address. The gradient of `sgn` has none, and a view may be negated."""
    is_plain = type(tensor) in _PLAIN_TYPES and tensor.layout is torch.strided
    return is_plain and tensor.data_ptr() != 0 and not tensor.is_neg()


def _as_matrix(block: Tensor) -> Tensor:
    return block if block.dim() == 2 else block.reshape(-1, block.shape[-1])


class CpuEngine(Engine):
    _latest: tuple[Formula, tuple[int, np.ndarray]] | None = None

    @functools.cached_property
    def row_bytes(self) -> int:
        return self.dim * self.dtype.itemsize

    @functools.cached_property
    def output_memory(self) -> Recycler:
        return Recycler()

    @functools.cached_property
    def memory(self) -> Recycler:
        """For gradients. If they took turns with the outputs, each would push the other out of the cache."""
        return Recycler()

    @functools.cached_property
    def assign(self) -> int:
        return inner_loop(self.dim, self.dtype.itemsize, ASSIGN)

    def pooling(self, plans: Sequence[Plan], *, of_replies: bool, training: bool) -> Pooling:
        return CpuPooling(self, plans[0])

    def touched(self, plans: Sequence[Plan]) -> Rows:
        plan = dataclasses.replace(plans[0], gains=NO_GAINS, weighted=False)  # 0 times infinity is not 0
        widths = [block.columns * self.dim for block in plan.blocks]
        zeros = [torch.zeros(width, dtype=self.dtype, device=self.device).expand(2, -1) for width in widths]
        return BagGradients(self, [_Pending(plan, zeros)])  # with a stride of 0, every bag reads one row

    def spread(self, plan: Plan, blocks: list[Tensor], size: int) -> Tensor:
        """The gradient of a table of `size` rows, all of which `plan` reads."""
        values = self.memory.empty((size, self.dim), self.dtype)
        self._run(self.assign, plan, blocks, np.array([[values.data_ptr(), self.row_bytes]]), 0)
        return values

    def _add(self, first: Rows, second: Rows) -> Rows:
        total = BagGradients(self, [*self._as_bags(first).lookups, *self._as_bags(second).lookups])
        return total.summed() if len(total.lookups) > _MOST_PENDING else total

    def _as_bags(self, gradient: Rows) -> BagGradients:
        if isinstance(gradient, BagGradients) and "_summed" not in vars(gradient):
            return gradient
        summed = gradient.summed()
        rows, tables = summed.rows[0], self.layout.tables_of(summed.rows[0])
        firsts = np.flatnonzero(np.diff(tables, prepend=-1))
        plan = Plan.of_single_ids(
            rows - self.layout.starts[tables], tables[firsts], np.diff(firsts, append=len(rows))
        )
        return BagGradients(self, [_Pending(plan, [summed.values.contiguous()])])

    def _update_once(self, gradient: Rows, states: States, update: Update) -> None:
        plan, blocks = self._as_bags(gradient).joined()
        loop, strides = self._loop_and_strides(update.formula)
        scalars = update.scalars_as(self.dtype, self.device)
        targets, copies, weights = strides.copy(), [], []
        for table, tensors in states.items():
            weights.append(tensors[0])
            for state, part in enumerate(map(local_part, tensors)):
                if not part.is_contiguous():
                    copies.append((part, part := part.contiguous()))
                targets[table, 2 * state] = part.data_ptr()
        self._run(loop, plan, blocks, targets, scalars.data_ptr())
        for original, copy in copies:
            original.copy_(copy)
        torch.autograd.graph.increment_version(weights)

    def _loop_and_strides(self, formula: Formula) -> tuple[int, np.ndarray]:
        """For each table, the (address, stride) of its weight and of each slot, with the addresses left 0."""
        if self._latest is None or self._latest[0] is not formula:  # hashing a formula is slow
            itemsize = self.dtype.itemsize
            strides = np.zeros((len(self.layout.rows), 2 * len(formula.per_row)), np.int64)
            strides[:, 1::2] = np.where(formula.per_row, itemsize, self.row_bytes)
            self._latest = formula, (inner_loop(self.dim, itemsize, formula), strides)
        return self._latest[1]

    def _run(self, loop: int, plan: Plan, blocks: list[Tensor], states: np.ndarray, scalars: int) -> None:
        addresses: list[int] = []
        for block in blocks:
            addresses += block.data_ptr(), block.stride(0) * self.dtype.itemsize
        kernels.update(
            threads_for(len(plan.ids) * self.dim * states.shape[1] // 2),
            (loop, *plan.arrays, np.array(addresses), self.row_bytes, states, scalars),
        )


def update_flat(update: Update, jobs: Sequence[Sequence[Tensor]]) -> None:
    """Each job is a gradient, a weight and its slots: contiguous CPU tensors of one size and type."""
    dtype = jobs[0][0].dtype
    tensors = [[job[0].numel(), *map(Tensor.data_ptr, job)] for job in jobs]
    wide, narrow = (inner_loop(width, dtype.itemsize, update.formula) for width in (kernels.DENSE_WIDTH, 1))
    scalars = update.scalars_as(dtype, jobs[0][0].device)
    kernels.update_dense(
        threads_for(sum([tensor[0] for tensor in tensors])),
        (wide, narrow, np.array(tensors), dtype.itemsize, scalars.data_ptr()),
    )
    torch.autograd.graph.increment_version([job[1] for job in jobs])
