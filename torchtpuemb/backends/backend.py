"""The interface of a back end."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from torchtpuemb.backends.inspection import Inspection
from torchtpuemb.gradient.space import RowSpace
from torchtpuemb.gradient.sparse import SparseGradient, zeros_at
from torchtpuemb.plan.partition import Partition
from torchtpuemb.plan.plan import Plan
from torchtpuemb.rules.update import Update
from torchtpuemb.storage.runtime import Runtime
from torchtpuemb.storage.stack import TABLE_DTYPES
from torchtpuemb.storage.view import span_of, stack_id

States = Mapping[int, Sequence[Tensor]]  # for each table to update: its weight, then its slots


class Pooling(ABC):
    """The sums of one plan's bags on each local shard, and the way back for their gradient."""

    padding = 0  # how many more ids the devices handle than the plans have

    @abstractmethod
    def pool(self, weights: Mapping[int, Tensor]) -> list[Tensor]:
        """The blocks, from the tables of the row space."""

    @abstractmethod
    def gradient(self, blocks: Sequence[Tensor]) -> SparseGradient:
        """The gradient of those tables, from that of the blocks."""

    @abstractmethod
    def combine(self, replies: Tensor) -> list[Tensor]:
        """The blocks, from a plain tensor each of whose rows is used."""

    @abstractmethod
    def reply_gradient(self, blocks: Sequence[Tensor], length: int) -> Tensor:
        """The gradient of the `length` replies, from that of the blocks."""


class Backend(Runtime, ABC):
    """All that the library asks of one device: its `Runtime`, and the lookups and updates themselves."""

    space_class: ClassVar[type[RowSpace]] = RowSpace
    inspection_class: ClassVar[type[Inspection]] = Inspection

    def check_weight(self, weight: Tensor) -> None:
        """Raise unless lookups can read `weight`."""

    def cohort_key(self, weight: Tensor) -> Hashable:
        """A value that tables have in common if one plan can look them up."""
        return stack_id(weight)

    def row_space(self, weights: Sequence[Tensor]) -> tuple[RowSpace, list[int]]:
        """A row space for tables that have one `cohort_key`, and the number of each in it."""
        stack = span_of(weights[0]).stack
        space = self.space_class(stack.partition, stack.dim, stack.dtype, self, stack.exchange)
        return space, [span_of(weight).number for weight in weights]

    @staticmethod
    def plan_ahead(plan: Plan, partition: Partition) -> None:
        """Do the work on an unsharded plan that `pooling` will need. It may run in any thread or worker."""

    @abstractmethod
    def pooling(self, space: RowSpace, plans: Sequence[Plan], *, of_replies: bool, training: bool) -> Pooling:
        """Get ready to sum the bags of each local shard's plan, whose ids are of tables or `of_replies`."""

    def touched(self, space: RowSpace, plans: Sequence[Plan]) -> SparseGradient:
        """A gradient of 0 for each row that the local shards' plans read."""
        rows = [plan.distinct_rows(space.partition.starts)[0] for plan in plans]
        return zeros_at(space, plans[0].tables, rows, *space.fit("touched", [max(map(len, rows))]))

    def bag_maximum(self, plan: Plan, bags: Tensor) -> Callable[[Tensor], Tensor]:
        """A function that gives each of the plan's vectors the largest values of its bag in `bags`."""

        def maximum(vectors: Tensor) -> Tensor:
            largest = vectors.new_zeros(plan.bags + 1, vectors.shape[1])
            index = bags[:, None].long().expand_as(vectors)
            return largest.scatter_reduce(0, index, vectors, "amax", include_self=False).index_select(0, bags)

        return maximum

    def update(self, gradient: SparseGradient, states: States, update: Update) -> None:
        """Apply `update` for each entry of `gradient` that is of a table in `states`."""
        if not gradient.repeats:
            return self.update_distinct(gradient, states, update)
        entries = gradient.listed()
        for positions in entries.rounds():
            self.update_distinct(entries.take(positions, "round"), states, update)
            self.launch()

    @abstractmethod
    def update_distinct(self, gradient: SparseGradient, states: States, update: Update) -> None:
        """`update`, for a gradient without repeats."""

    def update_dense(self, update: Update, operands: Sequence[Sequence[Tensor]]) -> None:
        """Apply `update` to whole tensors. Each of `operands` is a gradient, a weight and its slots."""
        scalars = functools.cache(functools.partial(self._scalars, update))
        for gradient, *states in operands:
            _assign(states, _updated(update, gradient, states, scalars(slot_dtype(states[0]))))

    def update_masked(self, update: Update, tensors: Sequence[Tensor], mask: Tensor) -> None:
        """`update_dense` of one table, whose rows keep their values where `mask` is false."""
        gradient, *states = tensors
        results = _updated(update, gradient, states, self._scalars(update, gradient.dtype))
        _assign(
            states, [torch.where(mask[:, None], new, old) for new, old in zip(results, states, strict=True)]
        )

    def _scalars(self, update: Update, dtype: torch.dtype) -> list[Tensor]:
        sent = update.scalars_as(dtype, self.send)
        return [sent[k : k + 1] for k in range(len(sent))]


def _updated(
    update: Update, gradient: Tensor, states: Sequence[Tensor], scalars: list[Tensor]
) -> list[Tensor]:
    values = [tensor.to(slot_dtype(states[0])) for tensor in (gradient, *states)]
    if not (update.is_elementwise and gradient.dim()):
        values = [as_matrix(value.contiguous()) for value in values]
    results = update.run(values[0], values[1:], scalars)
    # A rule may return one of its inputs, which must not be overwritten before it is read.
    return [new.clone() if any(new is value for value in values) else new for new in results]


def _assign(states: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    for state, new in zip(states, results, strict=True):
        state.copy_(new if new.shape == state.shape else new.view(state.shape))


def slot_dtype(parameter: Tensor) -> torch.dtype:
    """The type that a parameter's slots have, and that its updates are computed in."""
    return parameter.dtype if parameter.dtype in TABLE_DTYPES else torch.float32


def as_matrix(tensor: Tensor) -> Tensor:
    """A view of any tensor whose rows are its first axis."""
    if tensor.dim() == 2:
        return tensor
    return tensor.view(tensor.shape[0] if tensor.dim() else 1, math.prod(tensor.shape[1:]))
