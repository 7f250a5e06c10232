"""The buffer that holds rows. No other code knows how they lie in it."""

import operator
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from torchtpuemb import _torch
from torchtpuemb.distributed.exchange import UNSHARDED, Exchange
from torchtpuemb.plan.partition import Partition, lone_partition
from torchtpuemb.storage.runtime import Runtime, runtime_of

TABLE_DTYPES = (torch.float32, torch.float64)

signature_of = operator.attrgetter("shape", "dtype", "device")


class Stack:
    """The rows of some tables of one width, or of one slot of each, in one buffer.

    The buffer's type is their precision, its device and `exchange` are their placement, and `partition` says
    which row of which shard each id has. A shard's part of the buffer may end in spare rows.
    """

    def __init__(self, buffer: Tensor, partition: Partition, exchange: Exchange = UNSHARDED) -> None:
        self._buffer, self.partition, self.exchange = buffer, partition, exchange

    @classmethod
    def empty(
        cls, lengths: Sequence[int], dim: int, dtype: torch.dtype, runtime: Runtime, exchange: Exchange
    ) -> Self:
        """A stack for tables of these lengths, whose values are not set."""
        partition, row_bytes = Partition(lengths, exchange.shards), dim * dtype.itemsize
        length = partition.shard_length + runtime.spare_length(partition.shard_length, row_bytes)
        runtime.check_room(length * row_bytes * len(exchange.local_shards))
        return cls(runtime.allocate(length, dim, dtype, exchange), partition, exchange)

    @classmethod
    def around(cls, matrix: Tensor) -> Self:
        """A plain tensor as the stack of one table. It is not copied."""
        return cls(matrix, lone_partition(len(matrix)))

    @property
    def dim(self) -> int:
        return self._buffer.shape[1]

    @property
    def dtype(self) -> torch.dtype:
        return self._buffer.dtype

    @property
    def runtime(self) -> Runtime:
        return runtime_of(self._buffer.device)

    @property
    def is_shared(self) -> bool:
        return self.runtime.is_shared(self._buffer)

    def share_memory(self) -> None:
        self._buffer.share_memory_()

    def gather(self, index: Tensor) -> Tensor:
        """On each shard, the values of the rows `index`."""
        return self.exchange.to_shard(self._buffer).index_select(0, index)

    def scatter(self, index: Tensor, values: Tensor) -> None:
        """On each shard, set the distinct rows `index`."""
        self.runtime.scatter(self._buffer, index, values, self.exchange)

    def fill(self, value: float) -> None:
        self._buffer.fill_(value)

    def slice(self, number: int) -> Tensor:
        """The rows of one table that this process holds, as a view. The process must have just one shard."""
        start, stop = self.partition.starts[number : number + 2].tolist()
        return self._buffer if stop - start == self._buffer.shape[0] else self._buffer[start:stop]

    def holds(self, tensor: Tensor) -> bool:
        """Whether `tensor` is a view of the buffer."""
        return _torch.is_view_of(tensor, self._buffer)

    def __reduce__(self) -> Any:
        self.exchange.__reduce__()  # which refuses if it is sharded
        return _unpickled, (self._buffer, list(map(int, self.partition.lengths)))


def _unpickled(buffer: Tensor, lengths: list[int]) -> Stack:
    if buffer.dim() != 2 or min(lengths) < 1 or len(buffer) < sum(lengths):
        raise ValueError(f"the saved tables of {lengths} rows do not fit their {list(buffer.shape)} values")
    return Stack(buffer, Partition(lengths))


torch.serialization.add_safe_globals([_unpickled])
