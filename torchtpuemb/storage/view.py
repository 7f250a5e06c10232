"""The tensors that present each table of a stack as an ordinary one."""

import copy
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from torchtpuemb import _torch
from torchtpuemb.distributed.exchange import UNSHARDED, Exchange
from torchtpuemb.distributed.team import Team
from torchtpuemb.storage import spread
from torchtpuemb.storage.proxy import GET_DATA, SET_DATA, Proxy, ReadOnly, Shortcuts, by_function
from torchtpuemb.storage.rounding import HALF_DTYPES
from torchtpuemb.storage.runtime import Runtime, fetch, runtime_of
from torchtpuemb.storage.span import SPREAD_OVER_PROCESSES, Span
from torchtpuemb.storage.stack import Stack, check_length


class TableView(Proxy):
    """One table of a stack, as a `[rows, dim]` tensor in the order of its ids."""

    # The `save` of torch_xla would take the buffer from `__dict__` for the table.
    __slots__ = ("aliases", "span")

    span: Span
    aliases: list[Callable[[], "TableView | None"]]  # made by `detach` and `data`

    @staticmethod
    def __new__(cls: Any, span: Span) -> Any:
        stack = span.stack
        self = _torch.wrapper(cls, (span.length, stack.dim), dtype=stack.dtype, device=stack.runtime.device)
        self.span, self.aliases = span, []
        return self

    @property
    def is_copy(self) -> bool:
        return self.span.stack.exchange.is_sharded or self.span.stack.is_half

    def read(self) -> Tensor:
        if self.requires_grad and torch.is_grad_enabled():
            with _torch.without_subclasses():  # or a transform would come back here for the call itself
                return _DenseUse.apply(self)
        with torch.inference_mode(False), torch.no_grad():  # a change is noticed by its version
            return (
                self.to_host().to(self.device)
                if exchange_of(self).is_sharded
                else local_values(self).detach()
            )

    @_torch.never_compiled
    def write(self, value: Tensor) -> None:
        self.span.copy_from(span_of(value.cpu()), is_update=True)

    @_torch.never_compiled
    def run_on_own_rows(
        self, function: Any, operation: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        is_spread = self.span.stack.exchange.spans_processes
        return spread.run(function, operation, args, kwargs, TableView) if is_spread else NotImplemented

    def to_host(self) -> Tensor:
        if self.span.stack.exchange.spans_processes:
            raise RuntimeError(SPREAD_OVER_PROCESSES)
        return self.span.read(np.arange(len(self)))

    @_torch.never_compiled
    def _copy(self, source: Any, non_blocking: bool = False) -> Any:
        if not self.is_copy or (self.requires_grad and torch.is_grad_enabled()):
            return NotImplemented
        if isinstance(source, TableView) and source.span == self.span:
            return self
        source = source if isinstance(source, TableView) else torch.as_tensor(source).detach().cpu()
        # It may be an average of the rows that are here, which the nearest values would keep from moving.
        source = source if source.shape == self.shape else source.expand(self.shape)
        self.span.copy_from(span_of(source), is_update=True)
        return self

    def _to(self, *args: Any, **kwargs: Any) -> Any:
        if self.stays(*args, **kwargs):
            return self
        wanted = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        to_host = self.is_copy and runtime_of(wanted.device).is_host
        return self.to_host().to(wanted.dtype) if to_host else NotImplemented

    def _ids(self, index: Any) -> np.ndarray | None:
        """The rows that `index` takes of a half-precision table, if they can be reached alone."""
        stack, is_tracked = self.span.stack, self.requires_grad and torch.is_grad_enabled()
        is_reachable = stack.is_half and not (stack.exchange.spans_processes or is_tracked)
        return self.span.ids_of(index) if is_reachable else None

    def _get_rows(self, index: Any) -> Any:
        if (ids := self._ids(index)) is None:
            return NotImplemented
        rows = self.span.read(ids.ravel()).view(*ids.shape, self.shape[1]).to(self.device)
        return ReadOnly(rows) if isinstance(index, int | slice) else rows  # as torch would give a view

    @_torch.never_compiled
    def _set_rows(self, index: Any, value: Any) -> Any:
        if (ids := self._ids(index)) is None or len(np.unique(ids := ids.ravel())) < len(ids):
            return NotImplemented
        rows = torch.empty(len(ids), self.shape[1], dtype=self.dtype, device="cpu")
        rows[:] = fetch(value.detach()) if isinstance(value, Tensor) else value
        self.span.write(ids, self.span.rounded(ids, rows))
        count_write(self)
        return None

    def _view_as(self, other: Tensor) -> Any:
        if other is not self or not (self.requires_grad and torch.is_grad_enabled()):
            return NotImplemented
        with _torch.without_subclasses():  # torch finds a parameter's autograd node just behind this one's
            return self.view_as(self)

    def _companions(self) -> tuple[Any, ...]:
        """What a subclass takes after the span. They go wherever the rows go."""
        return ()

    def _alias(self) -> "TableView":
        alias = type(self)(self.span, *self._companions())
        self.aliases[:] = [*(other for other in self.aliases if other() is not None), weakref.ref(alias)]
        alias.aliases = self.aliases
        return alias

    def _leave_for(self, span: Span) -> None:
        """Stop being an alias, and present a copy of the rows from now on."""
        self.span, self.aliases = span, []

    def _set_data(self, value: Tensor) -> None:
        """Assign to `data`. A parameter cannot leave its stack, so its aliases get the new storage."""
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            raise RuntimeError("a stacked table keeps its shape and type; assign a new Parameter to `weight`")
        if isinstance(value, TableView) and value.span == self.span:
            return
        aliases = [alias for other in self.aliases if (alias := other()) is not None]
        leaving = (
            [alias for alias in aliases if not isinstance(alias, torch.nn.Parameter)]
            if isinstance(self, torch.nn.Parameter)
            else [self]
        )
        if leaving:
            kept = Span(_empty_like(self.span.stack, [len(self)]), 0)
            kept.copy_from(self.span)
            self.aliases[:] = [weakref.ref(a) for a in aliases if all(a is not gone for gone in leaving)]
            for alias in leaving:
                alias._leave_for(kept)
        TableView(self.span).copy_(TableView(value.span) if isinstance(value, TableView) else value.detach())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        stack, number = self.span
        if id(stack) not in memo:
            memo[id(stack)] = twin = _empty_like(stack, stack.partition.lengths)
            twin.rounding_states[:] = stack.rounding_states
            memo.setdefault(id(memo), []).append(stack)  # so that no other object takes its id
            for each in range(len(stack.partition.lengths)):
                Span(twin, each).copy_from(Span(stack, each))
        view = type(self)(Span(memo[id(stack)], number), *copy.deepcopy(self._companions(), memo))
        return torch.nn.Parameter(view, self.requires_grad) if isinstance(self, torch.nn.Parameter) else view

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A parameter keeps its stack. A `state_dict` holds plain tables, which open without this library."""
        if isinstance(self, torch.nn.Parameter):
            return _parameter, (type(self), *self.span, self.requires_grad, *self._companions())
        is_alone = len(self.span.stack.partition.lengths) == 1  # else its neighbours would be saved with it
        view = self.span.view() if is_alone else None
        return (self._as_stored() if view is None else view).__reduce_ex__(protocol)

    def _as_stored(self) -> Tensor:
        if not self.span.stack.is_half or self.span.stack.exchange.spans_processes:
            return self.to_host()
        plain = torch.empty(self.shape, dtype=self.span.stack.storage_dtype, device="cpu")
        for ids in self.span.local_ids():  # so that the whole is never in float32
            plain[ids] = self.span.read(ids).to(plain.dtype)
        return plain

    def __repr__(self) -> str:  # type: ignore[override]
        if not self.is_copy:
            return repr(local_values(self))
        stack = self.span.stack
        stored = f"storage_dtype={stack.storage_dtype}, " * stack.is_half + f"shards={stack.exchange.shards}"
        return f"TableView(shape={list(self.shape)}, {stored}, device='{self.device}')"

    shortcuts: ClassVar[Shortcuts] = {GET_DATA: _alias, SET_DATA: _set_data} | by_function(
        detach=_alias,
        copy_=_copy,
        fill_=_copy,
        zero_=lambda self: self._copy(0.0),
        to=_to,
        view_as=_view_as,
        __getitem__=_get_rows,
        __setitem__=_set_rows,
        contiguous=lambda self, **_options: self,
        float=lambda self: self._to(torch.float32),
        double=lambda self: self._to(torch.float64),
        cpu=lambda self: self._to("cpu"),
    )


class HostSlot(TableView):
    """A slot of a table that stays on the host. Lightning moves all of an optimizer's state by `to`."""

    __slots__ = ()

    def _to(self, *args: Any, **kwargs: Any) -> Any:
        keeps_type = (
            torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs).dtype is self.dtype
        )
        return self if keeps_type and not kwargs.get("copy") else NotImplemented

    shortcuts: ClassVar[Shortcuts] = TableView.shortcuts | by_function(to=_to)


def span_of(table: Tensor) -> Span:
    """The rows of a weight or a slot. A plain tensor is a stack of its own."""
    return table.span if isinstance(table, TableView) else Span(Stack.around(table), 0)


def stack_id(table: Tensor) -> int:
    """A number that tables have in common if they are in one stack."""
    return id(table.span.stack if isinstance(table, TableView) else table)


def exchange_of(tensor: Tensor) -> Exchange:
    return tensor.span.stack.exchange if isinstance(tensor, TableView) else UNSHARDED


def storage_dtype_of(table: Tensor) -> torch.dtype:
    return table.span.stack.storage_dtype if isinstance(table, TableView) else table.dtype


def half_span_of(table: Tensor) -> Span | None:
    """The table's rows, if they are in half precision."""
    return table.span if isinstance(table, TableView) and table.span.stack.is_half else None


def count_write(table: Tensor) -> None:
    """Give a table in half precision other random bits for its next write."""
    if isinstance(table, TableView):
        table.span.stack.rounding_states[table.span.number] += 1


def team_of(tables: Iterable[Tensor]) -> Team:
    """The processes that hold `tables` between them."""
    exchanges = dict.fromkeys(exchange for exchange in map(exchange_of, tables) if exchange.spans_processes)
    if len(teams := {exchange.team for exchange in exchanges}) > 1:  # a mesh shares one with its host tables
        raise ValueError("the tables are sharded over different groups of processes; use one for all")
    return teams.pop() if teams else UNSHARDED.team


def local_values(tensor: Tensor) -> Tensor:
    """`Stack.slice` of a table. Any other tensor is returned as it is."""
    return tensor.span.stack.slice(tensor.span.number) if isinstance(tensor, TableView) else tensor


def empty_tables(
    lengths: Sequence[int],
    dim: int,
    storage_dtype: torch.dtype,
    runtime: Runtime,
    exchange: Exchange = UNSHARDED,
    *,
    stacked: bool = False,
) -> list[Tensor]:
    """Tables whose values are not set: views of one stack if `stacked` or if a plain tensor will not do."""
    is_half = storage_dtype in HALF_DTYPES
    if runtime.holds_values and (stacked or is_half or exchange.is_sharded or runtime.layout(dim).is_tiled):
        stack = Stack.empty(lengths, dim, storage_dtype, runtime, exchange)
        return [TableView(Span(stack, number)) for number in range(len(lengths))]
    check_length(max(lengths), dim, runtime)
    runtime.check_room(sum(lengths) * dim * storage_dtype.itemsize)
    dtype = torch.float32 if is_half else storage_dtype  # on the meta device
    return [runtime.allocate(length, dim, dtype, UNSHARDED) for length in lengths]


def _empty_like(stack: Stack, lengths: Sequence[int]) -> Stack:
    return Stack.empty(lengths, stack.dim, stack.storage_dtype, stack.runtime, stack.exchange)


def _parameter(
    kind: type[TableView], stack: Stack, number: int, requires_grad: bool, *companions: Any
) -> Tensor:
    if not issubclass(kind, TableView):
        raise TypeError(f"a table cannot be loaded as a {kind.__name__}")
    return torch.nn.Parameter(kind(Span(stack, number), *companions), requires_grad)


class _DenseUse(torch.autograd.Function):
    """A table used as a plain tensor, as by tied output weights."""

    generate_vmap_rule = True

    @staticmethod
    def forward(table: TableView) -> Tensor:
        with torch.no_grad():
            return table.read().detach()

    @staticmethod
    def setup_context(context: Any, inputs: tuple[TableView], output: Tensor) -> None:
        context.is_sharded = exchange_of(inputs[0]).is_sharded

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        if context.is_sharded:
            raise RuntimeError(
                "a sharded table gets no gradient as a plain tensor. To use it as an output layer, call "
                "te.retrieval.softmax_loss and te.retrieval.top_k, which score the rows where they lie"
            )
        return gradient


torch.serialization.add_safe_globals([_parameter, TableView])
