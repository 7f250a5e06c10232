"""The buffer that holds rows. No other code knows how they lie in it."""

import operator
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from torchtpuemb import _torch
from torchtpuemb.distributed.exchange import UNSHARDED, Exchange
from torchtpuemb.plan.partition import Partition, lone_partition
from torchtpuemb.storage.layout import Layout
from torchtpuemb.storage.runtime import Runtime, runtime_of

TABLE_DTYPES = (torch.float32, torch.float64)
_MAX_SHARD_LENGTH = 2**31 - 2**16  # devices index rows with 32 bits

signature_of = operator.attrgetter("shape", "dtype", "device")


class Stack:
    """The rows of some tables of one width, or of one slot of each, in one buffer.

    The buffer's type is their precision, and its device and `exchange` are their placement. `partition` says
    which row of which shard each id has, and `layout` where that row lies. The buffer may end in spare lines.
    """

    def __init__(self, buffer: Tensor, partition: Partition, layout: Layout, exchange: Exchange) -> None:
        self._buffer, self.partition, self.layout, self.exchange = buffer, partition, layout, exchange

    @classmethod
    def empty(
        cls, lengths: Sequence[int], dim: int, dtype: torch.dtype, runtime: Runtime, exchange: Exchange
    ) -> Self:
        """A stack for tables of these lengths, whose values are not set."""
        partition, layout = Partition(lengths, exchange.shards), runtime.layout(dim)
        check_length(partition.shard_length, dim, runtime)
        return cls(
            runtime.allocate_stack(partition.shard_length, layout, dtype, exchange),
            partition,
            layout,
            exchange,
        )

    @classmethod
    def around(cls, matrix: Tensor) -> Self:
        """A plain tensor as the stack of one table. It is not copied."""
        length, dim = matrix.shape
        return cls(matrix, lone_partition(length), Layout.plain(dim), UNSHARDED)

    @property
    def dim(self) -> int:
        return self.layout.dim

    @property
    def dtype(self) -> torch.dtype:
        return self._buffer.dtype

    @property
    def runtime(self) -> Runtime:
        return runtime_of(self._buffer.device)

    @property
    def shard_bytes(self) -> int:
        """The size of each shard's part of the buffer."""
        return self._buffer.nbytes // self.exchange.shards_in_whole

    @property
    def is_shared(self) -> bool:
        return self.runtime.is_shared(self._buffer)

    def share_memory(self) -> None:
        self._buffer.share_memory_()

    def gather(self, index: Tensor) -> Tensor:
        """On each shard, the values of the rows `index`."""
        return self.runtime.gather(self.exchange.to_shard(self._buffer), self.layout, index)

    def scatter(self, index: Tensor, leaders: Tensor | None, values: Tensor) -> None:
        """On each shard, set the distinct rows `index`. Rows that share lines need `Layout.leaders`."""
        self.runtime.scatter(self._buffer, self.layout, self.exchange, index, leaders, values)

    def fill(self, value: float) -> None:
        self._buffer.fill_(value)

    def slice(self, number: int) -> Tensor:
        """The rows of one table that this process holds, as a view. The process must have just one shard."""
        return self._rows(*self.partition.starts[number : number + 2].tolist())

    def _rows(self, start: int, stop: int) -> Tensor:
        dim, per_line, _, is_tiled = self.layout
        if not is_tiled:
            return self._buffer if stop - start == self._buffer.shape[0] else self._buffer[start:stop]
        first, skipped = divmod(start, per_line)
        lines = self._buffer[first : -(-stop // per_line), : per_line * dim]
        return lines.view(-1, dim)[skipped : skipped + stop - start]

    def holds(self, tensor: Tensor) -> bool:
        """Whether `tensor` is a view of the buffer."""
        return _torch.is_view_of(tensor, self._buffer)

    def __reduce__(self) -> Any:
        """As plain rows, which are laid out anew for the device that they are loaded onto."""
        self.exchange.__reduce__()  # which refuses if it is sharded
        return _unpickled, (
            self._rows(0, self.partition.shard_length),
            list(map(int, self.partition.lengths)),
        )


def check_length(length: int, dim: int, runtime: Runtime) -> None:
    """Raise unless one device can hold `length` rows in one buffer."""
    if length > _MAX_SHARD_LENGTH and runtime.holds_values and not runtime.is_host:
        raise ValueError(
            f"{length:,} rows of width {dim} on one device; the limit is {_MAX_SHARD_LENGTH:,}: shard them"
        )


def _unpickled(values: Tensor, lengths: list[int]) -> Stack:
    if values.dim() != 2 or min(lengths) < 1 or len(values) != sum(lengths):
        raise ValueError(f"the saved tables of {lengths} rows do not fit their {list(values.shape)} values")
    runtime, dim = runtime_of(values.device), values.shape[1]
    if not runtime.fixed_shapes:
        return Stack(values, Partition(lengths), Layout.plain(dim), UNSHARDED)
    stack = Stack.empty(lengths, dim, values.dtype, runtime, UNSHARDED)
    stack._rows(0, len(values)).copy_(values)
    return stack


torch.serialization.add_safe_globals([_unpickled])
