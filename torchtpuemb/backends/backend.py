"""The interface of a back end."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtpuemb.backends.inspection import Inspection
from torchtpuemb.backends.scan import Scan
from torchtpuemb.gradient.space import RowSpace
from torchtpuemb.gradient.sparse import SparseGradient
from torchtpuemb.plan.capacity import Sizing
from torchtpuemb.plan.plan import Plan
from torchtpuemb.rules.update import Update
from torchtpuemb.storage.runtime import Runtime
from torchtpuemb.storage.stack import TABLE_DTYPES
from torchtpuemb.storage.view import span_of, stack_id

States = Mapping[int, Sequence[Tensor]]  # for each table to update: its weight, then its slots


class BagsOfIds(NamedTuple):
    """The bags of some vectors, one for each id. A bag's vectors are adjacent."""

    numbers: Tensor  # of each vector's bag; that of padding is `total`
    total: int
    longest: int
    offsets: np.ndarray  # of this process's bags, without padding
    lasts: Callable[[], Tensor]  # for each vector, the position of its bag's last


class Pooling(ABC):
    """The sums of one plan's bags on each local shard, and the way back for their gradient."""

    ids: int  # in all the plans
    padding = 0  # how many more the devices handle
    rows_read: Callable[[], list[np.ndarray]]  # the distinct ones of each shard; it keeps no tensor alive

    @abstractmethod
    def pool(self, weights: Mapping[int, Tensor]) -> list[Tensor]:
        """The blocks, from the tables of the row space."""

    @abstractmethod
    def gradient(self, blocks: Sequence[Tensor], are_own: bool) -> SparseGradient:
        """The gradient of those tables, from that of the blocks, which nothing else holds if `are_own`."""

    @abstractmethod
    def combine(self, replies: Tensor) -> list[Tensor]:
        """The blocks, from a plain tensor each of whose rows is used."""

    @abstractmethod
    def reply_gradient(self, blocks: Sequence[Tensor], length: int) -> Tensor:
        """The gradient of the `length` replies, from that of the blocks."""

    @abstractmethod
    def touched(self) -> SparseGradient:
        """A gradient of 0 for each row that is read."""


class Backend(Runtime, ABC):
    """All that the library asks of one device: its `Runtime`, and the lookups and updates themselves."""

    space_class: ClassVar[type[RowSpace]] = RowSpace
    scan_class: ClassVar[type[Scan]] = Scan
    inspection_class: ClassVar[type[Inspection]] = Inspection
    takes_narrow_plans: ClassVar[bool] = True  # or it needs 64 bits for each id and gain
    index_dtype: ClassVar[torch.dtype] = torch.int32  # for torch's own indexing
    why_no_backward: str | None = None  # if autograd cannot reach this device

    def check_weight(self, weight: Tensor) -> None:
        """Raise unless lookups can read `weight`."""

    def expect_host_tables(self) -> None:
        """Get ready for models that have some of their parameters on the host."""

    def cohort_key(self, weight: Tensor) -> Hashable:
        """A value that tables have in common if one plan can look them up."""
        return stack_id(weight)

    def row_space(self, weights: Sequence[Tensor]) -> tuple[RowSpace, list[int]]:
        """A row space for tables that have one `cohort_key`, and the number of each in it."""
        stack = span_of(weights[0]).stack
        space = self.space_class(
            stack.partition, stack.dim, stack.dtype, self, stack.exchange, stack.storage_dtype
        )
        space.sizing.note_layout(stack.layout.per_line)
        return space, [span_of(weight).number for weight in weights]

    @staticmethod
    @abstractmethod
    def line_up(plans: Sequence[Plan], sizing: Sizing, *, of_replies: bool, training: bool) -> Any:
        """The host's work for summing each local shard's plan, whose ids are of tables or `of_replies`.

        It needs no device, so a preparer may do it in any thread or worker.
        """

    @abstractmethod
    def pooling(self, space: RowSpace, lineup: Any, training: bool) -> Pooling:
        """Get ready to sum the bags of what `line_up` returned."""

    def first_maxima(self, of_ids: BagsOfIds, vectors: Tensor) -> Tensor:
        """A mark on the largest value of each bag and column: the first NaN, or else the first of equals."""
        maximum = self.bag_maximum(of_ids)
        is_largest = (vectors == maximum(vectors)) | vectors.isnan()
        earliness = torch.arange(len(vectors), 0, -1, dtype=torch.int32, device=vectors.device)[:, None]
        candidates = torch.where(is_largest, earliness, 0)
        return candidates == maximum(candidates)

    def bag_maximum(self, of_ids: BagsOfIds) -> Callable[[Tensor], Tensor]:
        """A function that gives each vector the largest values of its bag."""
        bags = of_ids.numbers

        def maximum(vectors: Tensor) -> Tensor:
            largest = vectors.new_zeros(of_ids.total + 1, vectors.shape[1])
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
