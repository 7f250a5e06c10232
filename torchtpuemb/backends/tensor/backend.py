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
from torchtpuemb.plan.capacity import OUTSIDE
from torchtpuemb.plan.lineup import Lineup
from torchtpuemb.plan.lining_up import line_up
from torchtpuemb.rules.update import Update
from torchtpuemb.storage.rounding import column_factors
from torchtpuemb.storage.runtime import OTHER_DEVICES
from torchtpuemb.storage.stack import Stack
from torchtpuemb.storage.view import span_of, stack_id


class TensorBackend(Backend, device_type=OTHER_DEVICES):
    """Any device that has `index_select`, `index_add_` and `index_copy_`."""

    line_up = staticmethod(line_up)

    def pooling(self, space: RowSpace, lineup: Lineup, training: bool) -> Pooling:
        return TensorPooling(space, lineup, training)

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
        torch.autograd.graph.increment_version([tensors[0] for tensors in states.values()])  # views too


def _update_stacks(gradient: RowValues, states: States, update: Update, scalars: list[Tensor]) -> None:
    """Update tables whose weights are in one stack, and each slot in one that may hold fewer tables."""
    stacks = [span_of(tensor).stack for tensor in next(iter(states.values()))]
    indices = _indices(gradient, states, stacks)
    old = [stack.gather(index) for stack, (index, _) in zip(stacks, indices, strict=True)]
    new = update.run(gradient.space.exchange.to_shard(gradient.values), old, scalars)
    if stacks[0].is_half:
        new[0] = _rounded(new[0], gradient, states, stacks[0])
    for stack, (index, leaders), values in zip(stacks, indices, new, strict=True):
        stack.scatter(index, leaders, values)


def _rounded(values: Tensor, gradient: RowValues, states: States, stack: Stack) -> Tensor:
    """The new weights of the gradient's rows, as half precision holds them."""
    space, shards = gradient.space, gradient.space.exchange.local_shards
    rows = _shifted(gradient, _shifts(gradient, states)[0])
    salts = [stack.salts(own, shard) for own, shard in zip(rows, shards, strict=True)]
    factors = [column_factors(space.dim)] * len(shards)
    return stack.rounded(
        values, *space.send_indices([salts, factors], [gradient.capacity, space.dim], [0, 0])
    )


def _shifts(gradient: RowValues, states: States) -> np.ndarray:
    """`[weight or slot, table]`: how much later the table begins in that stack than in the gradient."""
    starts = gradient.space.partition.starts
    shifts = np.zeros((len(next(iter(states.values()))), len(starts) - 1), np.int64)
    for table, tensors in states.items():
        for state, (stack, number) in enumerate(map(span_of, tensors)):
            shifts[state, table] = stack.partition.starts[number] - starts[table]
    return shifts


def _shifted(gradient: RowValues, shift: np.ndarray) -> list[np.ndarray]:
    tables_of = gradient.space.partition.tables_of
    return [own + shift[tables_of(own)] if shift.any() else own for own in gradient.rows]


def _indices(
    gradient: RowValues, states: States, stacks: Sequence[Stack]
) -> list[tuple[Tensor, Tensor | None]]:
    """The gradient's rows as each stack numbers them, and their leaders if they share lines there."""
    shifts = _shifts(gradient, states)
    # Stacks usually agree, and then what they need is sent once. The lookup has usually sent it already.
    unshifted = bytes(shifts[0].nbytes)
    names = [(shift.tobytes(), stack.layout.per_line) for shift, stack in zip(shifts, stacks, strict=True)]
    sent: dict[tuple[bytes, int], Tensor] = {}  # by shift: for 1 the rows, and for more their leaders
    unsent: dict[tuple[bytes, int], list[np.ndarray]] = {}
    for (key, in_line), shift, stack in zip(names, shifts, stacks, strict=True):
        gradient.space.sizing.note_layout(in_line)
        for per_line in sorted({1, in_line}):
            if (key, per_line) in sent or (key, per_line) in unsent:
                continue
            if key == unshifted and per_line in gradient.sent:
                sent[key, per_line] = gradient.sent[per_line]()
                continue
            rows = _shifted(gradient, shift)
            unsent[key, per_line] = rows if per_line == 1 else list(map(stack.layout.leaders, rows))
    if count := len(unsent):
        indices = gradient.space.send_indices(
            [*unsent.values()], [gradient.capacity] * count, [OUTSIDE] * count
        )
        sent.update(zip(unsent, indices, strict=True))
    return [(sent[key, 1], sent[key, per_line] if per_line > 1 else None) for key, per_line in names]


class CudaBackend(TensorBackend, device_type="cuda"):
    """A GPU."""

    rebinds_parameters = True

    def memory(self) -> tuple[int, int] | None:
        # Torch's allocator refuses at once what does not fit beside the rest.
        return 0, torch.cuda.get_device_properties(self.device).total_memory

    def send(self, tensor: Tensor) -> Tensor:
        # A copy from memory that is not pinned waits for all the work that is queued.
        return (tensor.pin_memory() if tensor.is_cpu else tensor).to(self.device, non_blocking=True)

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)

    def seed(self, seed: int) -> None:
        torch.cuda.manual_seed(seed)


class MetaBackend(TensorBackend, device_type="meta"):
    """Torch's `meta` device, whose tables have shapes but no values, so that any size can be planned."""

    holds_values = False

    def check_can_hold(self, exchange: Exchange) -> None:
        pass
