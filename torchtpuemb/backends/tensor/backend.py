"""The back end that is made of ordinary tensor operations, and the devices that need little more."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchtpuemb.backends.backend import Backend, Pooling, States
from torchtpuemb.backends.tensor.pooling import TensorPooling
from torchtpuemb.distributed.exchange import Exchange
from torchtpuemb.gradient.space import RowSpace
from torchtpuemb.gradient.sparse import RowValues, SparseGradient
from torchtpuemb.plan.partition import Partition
from torchtpuemb.plan.plan import Plan
from torchtpuemb.rules.update import Update
from torchtpuemb.storage.runtime import OTHER_DEVICES, OUTSIDE
from torchtpuemb.storage.view import span_of, stack_id


class TensorBackend(Backend, device_type=OTHER_DEVICES):
    """Any device that has `index_select`, `index_add_` and `index_copy_`."""

    @staticmethod
    def plan_ahead(plan: Plan, partition: Partition) -> None:
        plan.distinct_rows(partition.starts)

    def pooling(self, space: RowSpace, plans: Sequence[Plan], *, of_replies: bool, training: bool) -> Pooling:
        return TensorPooling(space, plans, of_replies, training)

    def update_distinct(self, gradient: SparseGradient, states: States, update: Update) -> None:
        by_stacks: dict[tuple[int, ...], dict[int, Sequence[Tensor]]] = defaultdict(dict)
        for table, tensors in states.items():
            by_stacks[tuple(map(stack_id, tensors))][table] = tensors
        space, count = gradient.space, len(update.scalars)
        scalars = (
            space.unpack(update.scalars_as(space.dtype, space.send_to_all), [1] * count) if count else []
        )
        for together in by_stacks.values():
            _update_stacks(gradient.summed().of_tables(together), together, update, scalars)


def _update_stacks(gradient: RowValues, states: States, update: Update, scalars: list[Tensor]) -> None:
    """Update tables whose weights are in one stack, and each slot in one that may hold fewer tables."""
    stacks = [span_of(tensor).stack for tensor in next(iter(states.values()))]
    indices = _indices(gradient, states, len(stacks))
    old = [stack.gather(index) for stack, index in zip(stacks, indices, strict=True)]
    new = update.run(gradient.space.exchange.to_shard(gradient.values), old, scalars)
    for stack, index, values in zip(stacks, indices, new, strict=True):
        stack.scatter(index, values)


def _indices(gradient: RowValues, states: States, count: int) -> list[Tensor]:
    """The gradient's rows, as the stack of the weights and that of each slot number them."""
    partition = gradient.space.partition
    shifts = np.zeros((count, len(partition.lengths)), np.int64)
    for table, tensors in states.items():
        for state, (stack, number) in enumerate(map(span_of, tensors)):
            shifts[state, table] = stack.partition.starts[number] - partition.starts[table]
    if gradient.sent_rows and not shifts.any():
        return [gradient.sent_rows()] * count
    unlike = {shift.tobytes(): shift for shift in shifts}
    arrays = [
        [rows + shift[partition.tables_of(rows)] if shift.any() else rows for rows in gradient.rows]
        for shift in unlike.values()
    ]
    sent = gradient.space.send_indices(arrays, [gradient.capacity] * len(arrays), [OUTSIDE] * len(arrays))
    by_shift = dict(zip(unlike, sent, strict=True))
    return [by_shift[shift.tobytes()] for shift in shifts]


class CudaBackend(TensorBackend, device_type="cuda"):
    """A GPU."""

    rebinds_parameters = True

    def memory(self) -> tuple[int, int] | None:
        # Torch's allocator refuses at once what does not fit beside the rest.
        return 0, torch.cuda.get_device_properties(self.device).total_memory

    def seed(self, seed: int) -> None:
        torch.cuda.manual_seed(seed)


class MetaBackend(TensorBackend, device_type="meta"):
    """Torch's `meta` device, whose tables have shapes but no values, so that any size can be planned."""

    holds_values = False

    def check_can_hold(self, exchange: Exchange) -> None:
        pass

    def allocate(self, length: int, dim: int, dtype: torch.dtype, exchange: Exchange) -> Tensor:
        return exchange.empty(length, dim, dtype, self.device)
