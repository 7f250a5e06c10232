"""The numbering that the lookups, gradients and updates of some tables share."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchtpuemb.distributed.exchange import Exchange
from torchtpuemb.plan.capacity import OUTSIDE, Sizing, size_of_sums
from torchtpuemb.plan.partition import Partition
from torchtpuemb.storage.runtime import Runtime


class RowSpace:
    """The rows of some tables of one width, numbered end to end on each shard.

    It also sends such numbers to the device, in buffers whose sizes rarely change.
    """

    def __init__(
        self,
        partition: Partition,
        dim: int,
        dtype: torch.dtype,
        runtime: Runtime,
        exchange: Exchange,
        storage_dtype: torch.dtype | None = None,
    ) -> None:
        self.partition, self.dim, self.dtype = partition, dim, dtype
        self.storage_dtype = storage_dtype or dtype  # of the tables that it looks up
        self.runtime, self.device, self.exchange = runtime, runtime.device, exchange
        self.signatures = [(torch.Size((length, dim)), dtype, self.device) for length in partition.lengths]
        local_shards = len(exchange.local_shards)
        self.sizing = Sizing(partition, local_shards, dtype.itemsize, runtime.fixed_shapes, exchange.agree)
        self.fit = self.sizing.fit
        self._size_of_sums = 0

    def fit_sum(self, need: int) -> int:
        """A buffer size of at least `need` for an accumulated gradient. There is one, and it only grows."""
        if not self.runtime.fixed_shapes:
            return need
        if (need := self.exchange.agree([need])[0]) > self._size_of_sums or not self._size_of_sums:
            self._size_of_sums = size_of_sums(need)
        return self._size_of_sums

    def zeros(self, length: int) -> Tensor:
        """`length` rows of zeros on each shard."""
        return torch.zeros(length, self.dim, dtype=self.dtype, device=self.device)

    def send(self, by_shard: Sequence[Tensor]) -> Tensor:
        """A whole tensor on the device, from each local shard's part."""
        return self.exchange.from_host(by_shard, self.runtime.send)

    def send_to_all(self, values: Tensor) -> Tensor:
        """`send`, with the same part for each shard."""
        return self.send([values] * len(self.exchange.local_shards))

    def send_indices(
        self, arrays: Sequence[Sequence[np.ndarray]], sizes: Sequence[int], padding: Sequence[int]
    ) -> list[Tensor]:
        """Give each local shard `arrays[i][shard]`, padded to `sizes[i]`, all in one transfer."""
        return self.unpack(self.pack_indices(arrays, sizes, padding), sizes)

    def pack_indices(
        self, arrays: Sequence[Sequence[np.ndarray]], sizes: Sequence[int], padding: Sequence[int]
    ) -> Tensor:
        """The transfer of `send_indices`, as one whole tensor, which may be kept across a launch."""
        starts = list(itertools.accumulate(sizes, initial=0))
        dtype = np.int32 if self.partition.shard_length <= OUTSIDE else np.int64
        packed = np.empty((len(arrays[0]), starts[-1]), dtype)
        for parts, start, stop, filler in zip(arrays, starts, starts[1:], padding, strict=False):
            for shard, part in enumerate(parts):
                packed[shard, start : start + len(part)] = part
                packed[shard, start + len(part) : stop] = filler
        return self.send(list(map(torch.from_numpy, packed)))

    def unpack(self, packed: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        """Each shard's part of a whole tensor, cut into slices of `sizes`."""
        shard = self.exchange.to_shard(packed)
        starts = itertools.accumulate(sizes, initial=0)
        return [shard.narrow(0, start, size) for start, size in zip(starts, sizes, strict=False)]
