"""The back end around the kernels. `backward()` only keeps: `step()` sums and updates in one pass."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtpuemb._parallel import threads_for
from torchtpuemb._recycling import WORTH_RECYCLING, Recycler
from torchtpuemb.backends.backend import Backend, BagsOfIds, Pooling, States
from torchtpuemb.backends.cpu import kernels
from torchtpuemb.backends.cpu.inner_loop import ASSIGN, inner_loop
from torchtpuemb.backends.cpu.scan import CpuScan
from torchtpuemb.distributed.exchange import UNSHARDED, Exchange
from torchtpuemb.gradient.space import RowSpace
from torchtpuemb.gradient.sparse import RowValues, SparseGradient
from torchtpuemb.plan.capacity import Sizing
from torchtpuemb.plan.partition import Partition
from torchtpuemb.plan.plan import NO_GAINS, Plan, concatenate
from torchtpuemb.rules.update import Formula, Update
from torchtpuemb.storage import host_memory
from torchtpuemb.storage.stack import TABLE_DTYPES
from torchtpuemb.storage.view import TableView, exchange_of, span_of, stack_id, storage_dtype_of

_MOST_PENDING = 8  # lookups whose gradients wait as they are; more are summed, to bound the memory
_MOST_KEPT = 8  # buffers of outputs, and as many of gradients
_NO_ROUNDING = np.empty((0, 4), np.int64)

_Pending = tuple[Plan, list[Tensor]]  # with its blocks' gradients, as matrices with contiguous rows


class CpuSpace(RowSpace):
    """A row space with the memory and the compiled loops that its kernels reuse."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.row_bytes = self.dim * self.dtype.itemsize
        # If outputs and gradients took turns in one memory, each would push the other out of the cache.
        self.output_memory, self.gradient_memory = Recycler(_MOST_KEPT), Recycler(_MOST_KEPT)
        self._latest: tuple[Formula, torch.dtype, int, list[int]] | None = None

    def empty(self, memory: Recycler, shape: tuple[int, ...]) -> Tensor:
        return torch.from_numpy(memory.empty(shape, host_memory.NUMPY_TYPES[self.dtype]))

    @functools.cached_property
    def assign(self) -> int:
        return inner_loop(self.dim, self.dtype.itemsize, ASSIGN)

    @functools.cached_property
    def look_up(self) -> int:
        """`assign`, of rows as the tables store them."""
        if self.storage_dtype is self.dtype:
            return self.assign
        return inner_loop(self.dim, self.dtype.itemsize, ASSIGN, half_terms=self.storage_dtype)

    def loop_and_strides(self, formula: Formula, storage_dtype: torch.dtype) -> tuple[int, list[int]]:
        """A formula's loop, and the (address, stride) of each table's states in turn, with addresses of 0."""
        latest = self._latest
        if latest is None or latest[0] is not formula or latest[1] is not storage_dtype:  # hashing is slow
            strides = [0, self.dim * storage_dtype.itemsize]
            for per_row in formula.per_row[1:]:
                strides += 0, self.dtype.itemsize if per_row else self.row_bytes
            half = None if storage_dtype is self.dtype else storage_dtype
            loop = inner_loop(self.dim, self.dtype.itemsize, formula, half_weight=half)
            self._latest = latest = formula, storage_dtype, loop, strides
        return latest[2], latest[3] * len(self.signatures)

    def apply(
        self,
        loop: int,
        plan: Plan,
        blocks: list[Tensor],
        states: list[int],
        width: int,
        scalars: int = 0,
        roundings: np.ndarray = _NO_ROUNDING,
    ) -> None:
        """Sum the blocks' gradient for each row that `plan` reads, and hand each sum to `loop`.

        Args:
            states: As `loop_and_strides` has them, for `width` states of each table.
        """
        addresses = states.copy()
        for block in blocks:
            addresses += block.data_ptr(), block.stride(0) * self.dtype.itemsize
        places = np.array(addresses, np.int64), len(states), 2 * width, self.row_bytes
        kernels.update(
            threads_for(len(plan.ids) * self.dim * width), (loop, *plan.arrays, *places, scalars, roundings)
        )

    def summed(self, plan: Plan, blocks: list[Tensor], length: int) -> Tensor:
        """The gradient of a table of `length` rows, all of which `plan` reads."""
        values = self.empty(self.gradient_memory, (length, self.dim))
        self.apply(self.assign, plan, blocks, [values.data_ptr(), self.row_bytes], 1)
        return values


class BagGradients(SparseGradient):
    """A gradient as that of some lookups' outputs, with the plans that say which rows they belong to."""

    space: CpuSpace

    def __init__(self, space: RowSpace, lookups: list[_Pending]) -> None:
        super().__init__(space)
        self.lookups = lookups
        self._listed: RowValues | None = None

    @staticmethod
    def of(gradient: SparseGradient) -> "BagGradients":
        """Any gradient without repeats, as one bag for each row if it has been summed."""
        if isinstance(gradient := gradient.at_hand(), BagGradients) and gradient._listed is None:
            return gradient
        summed, partition = gradient.summed(), gradient.space.partition
        rows, tables = summed.rows[0], partition.tables_of(summed.rows[0])
        firsts = np.flatnonzero(np.diff(tables, prepend=-1))
        plan = Plan.of_single_ids(
            rows - partition.starts[tables], tables[firsts], np.diff(firsts, append=len(rows))
        )
        return BagGradients(gradient.space, [(plan, [summed.values.contiguous()])])

    def joined(self) -> tuple[Plan, list[Tensor]]:
        if len(self.lookups) == 1:
            return self.lookups[0]
        plan = concatenate([plan for plan, _ in self.lookups])
        return plan, [block for _, blocks in self.lookups for block in blocks]

    def listed(self) -> RowValues:
        if self._listed is None:
            plan, blocks = self.joined()
            rows, positions = plan.distinct_rows(self.space.partition.starts)
            values = self.space.summed(plan.with_ids(positions).with_table(0), blocks, len(rows))
            self._listed = RowValues(self.space, plan.tables, [rows], values)
        return self._listed

    def _plus(self, other: SparseGradient) -> SparseGradient:
        return other.added_to(self) if other.is_elsewhere else _sum(self, other)

    def added_to(self, earlier: SparseGradient) -> SparseGradient:
        return _sum(earlier, self)


def _sum(first: SparseGradient, second: SparseGradient) -> SparseGradient:
    total = BagGradients(first.space, [*BagGradients.of(first).lookups, *BagGradients.of(second).lookups])
    return total.listed() if len(total.lookups) > _MOST_PENDING else total


class CpuPooling(Pooling):
    """One kernel call for all of a plan's tables, which writes straight into the blocks."""

    def __init__(self, space: CpuSpace, plan: Plan) -> None:
        self._space, self._plan, self.ids = space, plan, len(plan.ids)

    def rows_read(self) -> list[np.ndarray]:
        return [self._plan.distinct_rows(self._space.partition.starts)[0]]

    def pool(self, weights: Mapping[int, Tensor]) -> list[Tensor]:
        addresses = [0] * len(self._space.signatures)
        _copies = _write_addresses(addresses, weights.items())
        return self._pool(addresses, self._space.look_up, self._space.storage_dtype)

    def combine(self, replies: Tensor) -> list[Tensor]:
        return self._pool([replies.data_ptr()], self._space.assign, self._space.dtype)

    def _pool(self, addresses: list[int], loop: int, storage_dtype: torch.dtype) -> list[Tensor]:
        """The blocks, from tables at these `addresses`. Those of the blocks are added to the list."""
        space, plan, tables, blocks = self._space, self._plan, len(addresses), []
        for shape, columns in plan.blocks:
            blocks.append(space.empty(space.output_memory, (*shape, columns * space.dim)))
            addresses += blocks[-1].data_ptr(), columns * space.row_bytes
        stored_bytes = space.dim * storage_dtype.itemsize
        kernels.pool(
            threads_for((len(plan.ids) + len(plan.offsets)) * space.dim),
            (loop, *plan.arrays, np.array(addresses, np.int64), tables, space.row_bytes, stored_bytes),
        )
        return blocks

    def gradient(self, blocks: Sequence[Tensor], are_own: bool) -> SparseGradient:
        # Another holder may change them before `step()`: autograd can make one a dense layer's `grad` too.
        kept = [self._addressable(block) if are_own else self._copy(block) for block in blocks]
        return BagGradients(self._space, [(self._plan, kept)])

    def reply_gradient(self, blocks: Sequence[Tensor], length: int) -> Tensor:
        return self._space.summed(self._plan, [*map(self._addressable, blocks)], length)

    def touched(self) -> SparseGradient:
        space = self._space
        plan = dataclasses.replace(self._plan, gains=NO_GAINS, weighted=False)  # 0 times infinity is not 0
        zeros = [space.zeros(block.columns).view(-1).expand(2, -1) for block in plan.blocks]
        return BagGradients(space, [(plan, zeros)])  # with a stride of 0, every bag reads one row

    def _addressable(self, block: Tensor) -> Tensor:
        """`block` as a matrix with contiguous rows."""
        matrix = _by_position(block)
        return matrix if _is_addressable(matrix) and matrix.stride(1) == 1 else self._copy(matrix)

    def _copy(self, block: Tensor) -> Tensor:
        matrix = _by_position(block)
        if type(matrix) is Tensor and matrix.numel() < WORTH_RECYCLING and matrix.layout is torch.strided:
            return matrix.clone(memory_format=torch.contiguous_format)
        is_one_row = matrix.stride(0) == 0 and len(matrix)  # as in the gradient of a sum or a mean
        rows = matrix[:1] if is_one_row else matrix
        copy = self._space.empty(self._space.gradient_memory, rows.shape).copy_(rows)
        return copy.expand(matrix.shape) if is_one_row else copy


def _write_addresses(out: list[int], tables: Iterable[tuple[int, Tensor]]) -> list[tuple[Tensor, Tensor]]:
    """Write at each place where this process's rows of its table are.

    A table that is not contiguous is returned, with the copy whose address was written.
    """
    copies = []
    for place, table in tables:
        if isinstance(table, TableView):
            out[place] = table.span.stack.address(table.span.number)
            continue
        if not table.is_contiguous():
            copies.append((table, table := table.contiguous()))
        out[place] = table.data_ptr()
    return copies


def _roundings(states: States, tables: int) -> np.ndarray:
    """What the kernel needs to round these tables, which are in half precision."""
    roundings = np.zeros((tables, 4), np.int64)
    roundings[list(states)] = [
        (
            stack.rounding_states.item(number),
            stack.partition.lengths[number],
            stack.exchange.local_shards[0],
            stack.exchange.shards,
        )
        for stack, number in (span_of(tensors[0]) for tensors in states.values())
    ]
    return roundings


def _is_addressable(tensor: Tensor) -> bool:
    """Whether its values lie at its address. The gradient of `sgn` has none, and a view may be negated."""
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and tensor.layout is torch.strided
    return is_plain and tensor.data_ptr() != 0 and not tensor.is_neg()


def _by_position(block: Tensor) -> Tensor:
    return block if block.dim() == 2 else block.reshape(-1, block.shape[-1])


class CpuBackend(Backend, device_type="cpu"):
    """The CPU. Its kernels work by address, so one call serves tables wherever each is stored."""

    space_class, scan_class = CpuSpace, CpuScan
    stacks_tables = takes_narrow_plans = False
    index_dtype = torch.int64  # `index_add` is several times slower with 32 bits
    is_host = rebinds_parameters = True

    def memory(self) -> tuple[int, int] | None:
        return host_memory.usage()

    def allocate(self, length: int, dim: int, dtype: torch.dtype, exchange: Exchange) -> Tensor:
        return host_memory.empty_matrix(length, dim, dtype)

    def is_shared(self, buffer: Tensor) -> bool:
        return buffer.is_shared()

    def peek(self, tensor: Tensor) -> list[Any] | None:
        return tensor.flatten().tolist()

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def check_weight(self, weight: Tensor) -> None:
        if not (isinstance(weight, TableView) or _is_addressable(weight)):
            raise TypeError(
                f"a table must be a plain tensor, not a {type(weight).__name__}; to shard it, use shard_over="
            )

    def cohort_key(self, weight: Tensor) -> Hashable:
        return (
            stack_id(weight)
            if exchange_of(weight).is_sharded
            else (weight.shape[1], storage_dtype_of(weight))
        )

    def row_space(self, weights: Sequence[Tensor]) -> tuple[RowSpace, list[int]]:
        if exchange_of(first := weights[0]).is_sharded:
            return super().row_space(weights)
        partition = Partition(list(map(len, weights)))
        space = CpuSpace(partition, first.shape[1], first.dtype, self, UNSHARDED, storage_dtype_of(first))
        return space, list(range(len(weights)))

    @staticmethod
    def line_up(plans: Sequence[Plan], sizing: Sizing, *, of_replies: bool, training: bool) -> Plan:
        return plans[0]  # the kernels read it as it is

    def pooling(self, space: Any, lineup: Plan, training: bool) -> Pooling:
        return CpuPooling(space, lineup)

    def update_distinct(self, gradient: SparseGradient, states: States, update: Update) -> None:
        bags = BagGradients.of(gradient)
        space, weights = bags.space, [own[0] for own in states.values()]
        stored = {storage_dtype_of(one) if isinstance(one, TableView) else space.dtype for one in weights}
        if len(stored) > 1:  # one table's gradient was assigned to another
            for table, own in states.items():
                self.update_distinct(bags, {table: own}, update)
            return
        storage_dtype, width = stored.pop(), len(update.formula.per_row)
        loop, targets = space.loop_and_strides(update.formula, storage_dtype)
        placed = [(2 * k, one) for table, own in states.items() for k, one in enumerate(own, table * width)]
        copies = _write_addresses(targets, placed)
        scalars = update.scalars_as(space.dtype, self.send)
        roundings = (
            _NO_ROUNDING if storage_dtype is space.dtype else _roundings(states, len(space.signatures))
        )
        space.apply(loop, *bags.joined(), targets, width, scalars.data_ptr(), roundings)
        for original, copy in copies:
            original.copy_(copy)
        torch.autograd.graph.increment_version(weights)

    def first_maxima(self, of_ids: BagsOfIds, vectors: Tensor) -> Tensor:
        return torch.from_numpy(kernels.first_maxima(vectors.contiguous().numpy(), of_ids.offsets))

    def update_dense(self, update: Update, operands: Sequence[Sequence[Tensor]]) -> None:
        by_dtype = defaultdict(list)  # None for those that the kernel cannot take
        for tensors in operands:
            dtype = tensors[0].dtype
            is_flat = update.is_elementwise and dtype in TABLE_DTYPES
            for tensor in tensors:
                is_flat = (
                    is_flat and tensor.dtype is dtype and _is_addressable(tensor) and tensor.is_contiguous()
                )
            by_dtype[dtype if is_flat else None].append(tensors)
        for kind, alike in by_dtype.items():
            if kind is None:
                super().update_dense(update, alike)
            else:
                self._update_flat(update, alike, kind)

    def _update_flat(self, update: Update, operands: Sequence[Sequence[Tensor]], dtype: torch.dtype) -> None:
        described = [[tensors[0].numel(), *map(Tensor.data_ptr, tensors)] for tensors in operands]
        loops = [inner_loop(width, dtype.itemsize, update.formula) for width in (kernels.DENSE_WIDTH, 1)]
        scalars = update.scalars_as(dtype, self.send)
        kernels.update_dense(
            threads_for(sum([size for size, *_ in described])),
            (*loops, np.array(described), dtype.itemsize, scalars.data_ptr()),
        )
        torch.autograd.graph.increment_version([tensors[1] for tensors in operands])
