"""The buffer that holds rows. No other code knows how they lie in it."""

import operator
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchtpuemb import _torch
from torchtpuemb.distributed.exchange import UNSHARDED, Exchange
from torchtpuemb.plan.partition import Partition, lone_partition
from torchtpuemb.storage.fingerprints import INTEGERS
from torchtpuemb.storage.layout import Layout
from torchtpuemb.storage.rounding import HALF_DTYPES, column_factors, rounded, salts_of
from torchtpuemb.storage.runtime import Runtime, runtime_of

TABLE_DTYPES = (torch.float32, torch.float64)
_MAX_SHARD_LENGTH = 2**31 - 2**16  # devices index rows with 32 bits

signature_of = operator.attrgetter("shape", "dtype", "device")


class Stack:
    """The rows of some tables of one width, or of one slot of each, in one buffer.

    `storage_dtype` is their precision, and the buffer's device and `exchange` are their placement.
    `partition` says which row of which shard each id has, and `layout` where that row lies. The buffer may
    end in spare lines.

    Rows in half precision are read and written as float32. The buffer has their bits as int16, since XLA's
    CPU device would widen a whole bfloat16 buffer in order to write one row.
    """

    def __init__(
        self,
        buffer: Tensor,
        partition: Partition,
        layout: Layout,
        exchange: Exchange,
        storage_dtype: torch.dtype,
    ) -> None:
        self._buffer, self.partition, self.layout, self.exchange = buffer, partition, layout, exchange
        self.storage_dtype, self.is_half = storage_dtype, storage_dtype in HALF_DTYPES
        self.dtype = torch.float32 if self.is_half else storage_dtype
        # Of each table: its seed, plus the number of steps and other writes that have rounded it.
        self.rounding_states = np.zeros(len(partition.lengths), np.int64)

    @classmethod
    def empty(
        cls,
        lengths: Sequence[int],
        dim: int,
        storage_dtype: torch.dtype,
        runtime: Runtime,
        exchange: Exchange,
    ) -> Self:
        """A stack for tables of these lengths, whose values are not set."""
        partition, layout = Partition(lengths, exchange.shards), runtime.layout(dim, storage_dtype.itemsize)
        check_length(partition.shard_length, dim, runtime)
        buffer = runtime.allocate_stack(
            partition.shard_length, layout, _buffer_dtype(storage_dtype), exchange
        )
        return cls(buffer, partition, layout, exchange, storage_dtype)

    @classmethod
    def around(cls, matrix: Tensor) -> Self:
        """A plain tensor as the stack of one table. It is not copied."""
        length, dim = matrix.shape
        return cls(matrix, lone_partition(length), Layout.plain(dim), UNSHARDED, matrix.dtype)

    @property
    def dim(self) -> int:
        return self.layout.dim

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
        return self._widened(self._gather_stored(index))

    def gather_bits(self, index: Tensor) -> Tensor:
        """`gather`, as the integers that have the bits which are stored."""
        stored = self._gather_stored(index)
        return stored if self.is_half else self.runtime.reinterpret(stored, INTEGERS[self.dtype.itemsize])

    def _gather_stored(self, index: Tensor) -> Tensor:
        return self.runtime.gather(self.exchange.to_shard(self._buffer), self.layout, index)

    def scatter(self, index: Tensor, leaders: Tensor | None, values: Tensor) -> None:
        """On each shard, set the distinct rows `index`. Rows that share lines need `Layout.leaders`.

        In half precision they get the nearest values, so an update has to be `rounded` first.
        """
        self.runtime.scatter(self._buffer, self.layout, self.exchange, index, leaders, self._narrowed(values))

    def fill(self, value: float) -> None:
        """For a slot, which is never in half precision."""
        self._buffer.fill_(value)

    def salts(self, rows: np.ndarray, shard: int) -> np.ndarray:
        """What `rounded` takes for these rows of a shard."""
        return salts_of(
            self.rounding_states, self.partition.length_array, *self.partition.ids_at(rows, shard)
        )

    def rounded(self, values: Tensor, salts: Tensor, factors: Tensor) -> Tensor:
        return rounded(values, salts, factors, self.storage_dtype, runtime_of(values.device).reinterpret)

    # These four are for a process that has just one shard, and are about the rows of one table in it.

    def stored(self, number: int) -> Tensor:
        """A view of the buffer."""
        return self._rows(*self.partition.starts[number : number + 2].tolist())

    def address(self, number: int) -> int:
        """That of `stored`, which takes several times as long."""
        start = self.partition.starts.item(number)
        return self._buffer.data_ptr() + start * self.layout.width * self.storage_dtype.itemsize

    def slice(self, number: int) -> Tensor:
        """The values: a view, but in half precision a copy."""
        return self._widened(self.stored(number))

    def assign(self, number: int, values: Tensor) -> None:
        """Round a changed `slice` in half precision, and store it."""
        salts = self.salts(
            np.arange(*self.partition.starts[number : number + 2]), self.exchange.local_shards[0]
        )
        noise = (self.runtime.send(torch.from_numpy(one)) for one in (salts, column_factors(self.dim)))
        self.stored(number).copy_(self._narrowed(self.rounded(values, *noise)))

    def _widened(self, stored: Tensor) -> Tensor:
        return self.runtime.reinterpret(stored, self.storage_dtype).float() if self.is_half else stored

    def _narrowed(self, values: Tensor) -> Tensor:
        return (
            self.runtime.reinterpret(values.to(self.storage_dtype), torch.int16) if self.is_half else values
        )

    def _rows(self, start: int, stop: int) -> Tensor:
        dim, per_line, _, _ = self.layout
        if not self.layout.is_tiled:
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
        rows, lengths = self._rows(0, self.partition.shard_length), list(map(int, self.partition.lengths))
        return _unpickled, (rows, lengths, self.storage_dtype, self.rounding_states.tolist())


def check_length(length: int, dim: int, runtime: Runtime) -> None:
    """Raise unless one device can hold `length` rows in one buffer."""
    if length > _MAX_SHARD_LENGTH and runtime.holds_values and not runtime.is_host:
        raise ValueError(
            f"{length:,} rows of width {dim} on one device; the limit is {_MAX_SHARD_LENGTH:,}: shard them"
        )


def _buffer_dtype(storage_dtype: torch.dtype) -> torch.dtype:
    return torch.int16 if storage_dtype in HALF_DTYPES else storage_dtype


def _unpickled(
    values: Tensor, lengths: list[int], storage_dtype: torch.dtype, rounding_states: list[int]
) -> Stack:
    dtype = _buffer_dtype(storage_dtype)
    if values.dim() != 2 or min(lengths) < 1 or (len(values), values.dtype) != (sum(lengths), dtype):
        raise ValueError(f"the saved tables of {lengths} rows do not fit their {list(values.shape)} values")
    runtime, dim = runtime_of(values.device), values.shape[1]
    if runtime.fixed_shapes:
        stack = Stack.empty(lengths, dim, storage_dtype, runtime, UNSHARDED)
        stack._rows(0, len(values)).copy_(values)
    else:
        stack = Stack(values, Partition(lengths), Layout.plain(dim), UNSHARDED, storage_dtype)
    stack.rounding_states[:] = rounding_states
    return stack


torch.serialization.add_safe_globals([_unpickled])
