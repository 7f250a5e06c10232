"""Tables that share one buffer, and the tensors that present each of them as an ordinary table."""

import itertools
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtpuemb import _torch, _xla
from torchtpuemb.engines.exchange import UNSHARDED, Exchange
from torchtpuemb.engines.memory import check_room, empty_table
from torchtpuemb.engines.proxy import Proxy
from torchtpuemb.plan.layout import Layout, lone_layout

_BLOCK_BYTES = 1 << 24  # how much of a table passes through the host at a time
_MAX_SHARD_ROWS = 2**31 - 2**16  # devices index rows with 32 bits
_sizes_in_use: set[int] = set()

SPREAD_OVER_PROCESSES = (
    "this table is sharded over processes, and no rank has all of it. Train it with te.optim, wrap the model "
    "with te.distributed_data_parallel, save it with te.checkpoint.save, and read or write rows with "
    "te.retrieve and te.load"
)

form_of = operator.attrgetter("shape", "dtype", "device")


class Stack(NamedTuple):
    buffer: Tensor  # whole; each shard's part may end in spare rows
    layout: Layout
    exchange: Exchange

    @property
    def spare_row(self) -> int:
        """A row number past the end of a shard. XLA drops writes to it."""
        return len(self.buffer) // (self.exchange.shards if self.buffer.device.type == "xla" else 1)


def place(table: Tensor) -> tuple[Stack, int]:
    """The stack that a table is in, and its number there. A plain tensor is a stack of one."""
    if isinstance(table, TableView):
        return table.stack, table.number
    return Stack(table, lone_layout(len(table)), UNSHARDED), 0


def exchange_of(table: Tensor) -> Exchange:
    return table.stack.exchange if type(table) is TableView else UNSHARDED


def local_part(table: Tensor) -> Tensor:
    """The rows that this process holds, as a plain view. Not for tables on a mesh."""
    if type(table) is not TableView:
        return table
    start, stop = table.stack.layout.starts[table.number : table.number + 2].tolist()
    return table.stack.buffer[start:stop]


def allocate(
    rows: Sequence[int],
    dim: int,
    dtype: torch.dtype,
    device: torch.device,
    exchange: Exchange,
    *,
    stacked: bool,
) -> list[Tensor]:
    """Tables whose values are not set. Sharded ones are always stacked."""
    if device.type == "meta" or not (stacked or exchange.is_sharded):
        return [_empty(count, dim, dtype, device, UNSHARDED) for count in rows]
    layout = Layout(rows, exchange.shards)
    stack = Stack(
        _empty(_with_spare_rows(layout, dim * dtype.itemsize, device), dim, dtype, device, exchange),
        layout,
        exchange,
    )
    return [TableView(stack, number) for number in range(len(rows))]


def _with_spare_rows(layout: Layout, row_bytes: int, device: torch.device) -> int:
    """XLA pairs a step's inputs and outputs by size, and copies the buffers that it pairs wrongly."""
    if device.type != "xla":
        return layout.shard_rows
    rows = next(
        rows for rows in itertools.count(layout.shard_rows + 1) if rows * row_bytes not in _sizes_in_use
    )
    _sizes_in_use.add(rows * row_bytes)
    return rows


def _empty(rows: int, dim: int, dtype: torch.dtype, device: torch.device, exchange: Exchange) -> Tensor:
    if device.type not in ("cpu", "meta") and rows > _MAX_SHARD_ROWS:
        raise ValueError(
            f"{rows:,} rows of width {dim} on one device; the limit is {_MAX_SHARD_ROWS:,}: shard them"
        )
    if device.type == "cpu":
        return empty_table(rows, dim, dtype)
    check_room(rows * len(exchange.local_shards) * dim * dtype.itemsize, device)
    return exchange.empty(rows, dim, dtype, device)


def block_rows(table: Tensor) -> int:
    return max(1, _BLOCK_BYTES // (table.shape[1] * table.element_size()))


def local_ids(table: Tensor) -> Iterator[np.ndarray]:
    """The ids that this process holds, in blocks that ascend and are small enough for the host."""
    (_, layout, exchange), number = place(table)
    step = max(1, block_rows(table) // len(exchange.local_shards))
    for start in range(0, layout.starts[number + 1] - layout.starts[number], step):
        parts = [layout.ids(number, shard, start, start + step) for shard in exchange.local_shards]
        yield parts[0] if len(parts) == 1 else np.sort(np.concatenate(parts))


def _index(table: Tensor, ids: np.ndarray) -> tuple[Stack, list[np.ndarray], Tensor]:
    """Which of `ids` each local shard holds, and their rows in its buffer."""
    stack, number = place(table)
    owners, rows = stack.layout.locate(number, ids)
    held = [np.flatnonzero(owners == shard) for shard in stack.exchange.local_shards]
    (size,) = stack.exchange.agree([max(map(len, held))])
    # Few sizes, so few compiles.
    size = 1 << max(size - 1, 0).bit_length() if table.device.type == "xla" else size
    parts = [torch.full((size,), stack.spare_row, device="cpu") for _ in held]
    for part, positions in zip(parts, held, strict=True):
        part[: len(positions)] = torch.from_numpy(rows[positions] + stack.layout.starts[number])
    return stack, held, stack.exchange.to_shard(stack.exchange.from_host(parts, table.device))


def _block_starts(table: Tensor, ids: np.ndarray) -> range:
    """On a mesh, a host that has none of a block's rows must still run its program with the others."""
    return range(0, max(len(ids), table.device.type == "xla"), block_rows(table))


@torch.no_grad()
def read_rows(table: Tensor, ids: np.ndarray) -> Tensor:
    """A CPU copy of the rows `ids`, which must be in range. Rows that other processes hold read as 0."""
    result = torch.zeros(len(ids), table.shape[1], dtype=table.dtype, device="cpu")
    for start in _block_starts(table, ids):
        (buffer, _, exchange), held, index = _index(table, ids[start : start + block_rows(table)])
        parts = exchange.to_host(exchange.to_whole(exchange.to_shard(buffer).index_select(0, index)))
        for part, positions in zip(parts, held, strict=True):
            result.index_copy_(0, torch.from_numpy(start + positions), part[: len(positions)])
    return result


@torch.no_grad()
def write_rows(table: Tensor, ids: np.ndarray, values: Tensor) -> None:
    """Set those of the distinct rows `ids` that this process holds, from a CPU tensor."""
    for start in _block_starts(table, ids):
        (buffer, _, exchange), held, index = _index(table, ids[start : start + block_rows(table)])
        parts = [torch.zeros(len(index), table.shape[1], dtype=table.dtype, device="cpu") for _ in held]
        for part, positions in zip(parts, held, strict=True):
            part[: len(positions)] = values.index_select(0, torch.from_numpy(start + positions))
        exchange.write(buffer, index, exchange.to_shard(exchange.from_host(parts, table.device)))
        if table.device.type == "xla":
            del index
            _xla.wait()  # or the blocks would pile up on the host


@torch.no_grad()
def fill_rows(table: Tensor, fill: Callable[[np.ndarray, Tensor], object]) -> None:
    """Set this process's rows by `fill(ids, out)`, one block at a time."""
    in_place = table.is_cpu and not isinstance(table, TableView)
    for ids in local_ids(table):
        if in_place:
            fill(ids, table.detach()[ids[0] : ids[-1] + 1])
        else:
            block = torch.empty(len(ids), table.shape[1], dtype=table.dtype, device="cpu")
            fill(ids, block)
            write_rows(table, ids, block)


def copy_rows(target: Tensor, source: Tensor) -> None:
    """Copy between tables of one shape, however each is stored, without staging either."""
    theirs, ours = exchange_of(source), exchange_of(target)
    if theirs.spans_processes and (theirs.shards, theirs.local_shards) != (ours.shards, ours.local_shards):
        raise RuntimeError(SPREAD_OVER_PROCESSES)
    fill_rows(target, lambda ids, out: out.copy_(read_rows(source, ids)))


class TableView(Proxy):
    """One table of a stack, as a `[rows, dim]` tensor in the order of its ids."""

    # The `save` of torch_xla would take the buffer from `__dict__` for the table.
    __slots__ = ("aliases", "number", "stack")

    stack: Stack
    number: int
    aliases: list[Callable[[], "TableView | None"]]  # made by `detach` and `data`

    @staticmethod
    def __new__(cls: Any, stack: Stack, number: int) -> Any:
        shape = (stack.layout.rows[number], stack.buffer.shape[1])
        self = _torch.wrapper(cls, shape, dtype=stack.buffer.dtype, device=stack.buffer.device)
        self.stack, self.number, self.aliases = stack, number, []
        return self

    @property
    def is_copy(self) -> bool:
        return self.stack.exchange.is_sharded

    def read(self) -> Tensor:
        if self.requires_grad and torch.is_grad_enabled():
            return _DenseUse.apply(self)
        with torch.inference_mode(False), torch.no_grad():  # a change is noticed by its version
            return self.to_host().to(self.device) if self.is_copy else local_part(self)

    def write(self, value: Tensor) -> None:
        copy_rows(self, value.cpu())

    def to_host(self) -> Tensor:
        if self.stack.exchange.spans_processes:
            raise RuntimeError(SPREAD_OVER_PROCESSES)
        return read_rows(self, np.arange(len(self)))

    def _copy(self, source: Any, non_blocking: bool = False) -> Any:
        if not self.is_copy or (self.requires_grad and torch.is_grad_enabled()):
            return NotImplemented
        source = source if isinstance(source, TableView) else torch.as_tensor(source).detach().cpu()
        copy_rows(self, source if source.shape == self.shape else source.expand(self.shape))
        return self

    def _to(self, *args: Any, **kwargs: Any) -> Any:
        if self.stays(*args, **kwargs):
            return self
        wanted = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        return self.to_host().to(wanted.dtype) if self.is_copy and wanted.is_cpu else NotImplemented

    def _alias(self) -> "TableView":
        alias = TableView(self.stack, self.number)
        self.aliases[:] = [*(other for other in self.aliases if other() is not None), weakref.ref(alias)]
        alias.aliases = self.aliases
        return alias

    def _set_data(self, value: Tensor) -> None:
        """A parameter cannot leave its stack, so it is whatever aliased it that gets new storage."""
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            raise RuntimeError("a stacked table keeps its shape and type; assign a new Parameter to `weight`")
        if isinstance(value, TableView) and value.stack is self.stack and value.number == self.number:
            return
        aliases = [alias for other in self.aliases if (alias := other()) is not None]
        leaving = (
            [a for a in aliases if not isinstance(a, torch.nn.Parameter)]
            if isinstance(self, torch.nn.Parameter)
            else [self]
        )
        if leaving:
            (kept,) = allocate(
                [len(self)], self.shape[1], self.dtype, self.device, self.stack.exchange, stacked=True
            )
            copy_rows(kept, self)
            self.aliases[:] = [weakref.ref(a) for a in aliases if all(a is not gone for gone in leaving)]
            for alias in leaving:
                (alias.stack, alias.number), alias.aliases = place(kept), []
        TableView(self.stack, self.number).copy_(value.detach())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if id(self.stack) not in memo:
            _, layout, exchange = self.stack
            tables = allocate(layout.rows, self.shape[1], self.dtype, self.device, exchange, stacked=True)
            for number, table in enumerate(tables):
                copy_rows(table, TableView(self.stack, number))
            memo[id(self.stack)] = place(tables[0])[0]
        if isinstance(self, torch.nn.Parameter):
            return _parameter(memo[id(self.stack)], self.number, self.requires_grad)
        return TableView(memo[id(self.stack)], self.number)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A module keeps its stack. A `state_dict` holds plain tables, which open without this library."""
        if isinstance(self, torch.nn.Parameter):
            return _parameter, (self.stack, self.number, self.requires_grad)
        return self.to_host().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        if not self.is_copy:
            return repr(local_part(self))
        return (
            f"TableView(shape={list(self.shape)}, shards={self.stack.layout.shards}, device='{self.device}')"
        )

    forms: ClassVar[dict[str, Callable[..., Any]]] = {
        "detach": _alias,
        "get_data": _alias,
        "set_data": _set_data,
        "copy_": _copy,
        "fill_": _copy,
        "zero_": lambda self: self._copy(0.0),
        "to": _to,
        "cpu": lambda self: self._to("cpu"),
    }


def _parameter(stack: Stack, number: int, requires_grad: bool) -> Tensor:
    return torch.nn.Parameter(TableView(stack, number), requires_grad)


class _DenseUse(torch.autograd.Function):
    """A table used as a plain tensor, as by tied output weights."""

    @staticmethod
    def forward(context: Any, table: TableView) -> Tensor:
        context.is_sharded = table.is_copy
        return table.read().detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        if context.is_sharded:
            raise RuntimeError(
                "a sharded table gets a gradient only through its lookups; detach() it elsewhere"
            )
        return gradient
