"""What XLA needs beyond the tensor back end: it records operations, and compiles them for each shape."""

import itertools
import math
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtpuemb.backends.tensor.backend import TensorBackend
from torchtpuemb.backends.xla import xla
from torchtpuemb.backends.xla.mesh import MeshExchange
from torchtpuemb.distributed.exchange import UNSHARDED, Exchange
from torchtpuemb.plan.plan import Plan
from torchtpuemb.storage import host_memory

_CHEAP_TO_COPY = 1 << 20  # bytes whose copy costs a device less than another launch costs the host
_sizes_in_use: set[int] = set()


class XlaBackend(TensorBackend, device_type="xla"):
    """A TPU, or XLA's CPU device."""

    fixed_shapes = True

    @classmethod
    def start(cls) -> None:
        xla.device()

    @classmethod
    def exchange_over(cls, shard_over: Any) -> Exchange | None:
        if not xla.is_mesh(shard_over):
            return None
        return MeshExchange(shard_over) if shard_over.size() > 1 else UNSHARDED

    def check_can_hold(self, exchange: Exchange) -> None:
        if self.device != xla.device():
            raise ValueError(
                f"the steps of a table on {self.device} would pile up, since torch_xla.sync() runs only "
                f"{xla.device()}; call torch_xla.device({self.device.index}) first, or use all devices with "
                "shard_over=te.xla_mesh()"
            )
        for name in ("XLA_USE_BF16", "XLA_DOWNCAST_BF16"):
            if os.environ.get(name, "") not in ("", "0", "false"):
                raise RuntimeError(
                    f"{name} stores float32 tables as bfloat16, which loses small updates; unset it and use "
                    "torch.autocast, or in Lightning precision='bf16-mixed'"
                )
        if exchange.is_sharded and not isinstance(exchange, MeshExchange):
            raise ValueError("tables on XLA are sharded over a Mesh, not over a ProcessGroup")

    def check_weight(self, weight: Tensor) -> None:
        if xla.replicas() > 1:
            raise RuntimeError(
                "under torch_xla.launch each replica would train its own copy of the table; "
                "run one SPMD process and pass shard_over=<Mesh>"
            )

    def memory(self) -> tuple[int, int] | None:
        return xla.tpu_memory() if xla.is_tpu() else host_memory.usage()

    def spare_length(self, length: int, row_bytes: int) -> int:
        # XLA pairs a step's inputs and outputs by size, and copies the buffers that it pairs wrongly.
        spare = next(
            spare for spare in itertools.count(1) if (length + spare) * row_bytes not in _sizes_in_use
        )
        _sizes_in_use.add((length + spare) * row_bytes)
        return spare

    def scatter(self, buffer: Tensor, index: Tensor, values: Tensor, exchange: Exchange) -> None:
        if not exchange.is_sharded:
            return super().scatter(buffer, index, values, exchange)
        buffer.copy_(exchange.to_whole(exchange.to_shard(buffer).index_copy(0, index.long(), values)))

    def bag_maximum(self, plan: Plan, bags: Tensor) -> Callable[[Tensor], Tensor]:
        # On a TPU `scatter_reduce` compares every id with every bag, and starts from 0. But a bag's vectors
        # are adjacent, so each round can double how far back a vector has looked.
        sizes = np.diff(plan.offsets)
        last = np.pad(np.repeat(plan.offsets[1:] - 1, sizes), (0, len(bags) - len(plan.ids)))
        last_of_bag = torch.from_numpy(last).to(self.device)
        rounds = 4 * math.ceil(max(int(sizes.max(initial=1)) - 1, 1).bit_length() / 4)  # few, so few compiles

        def maximum(vectors: Tensor) -> Tensor:
            for power in range(rounds):
                is_same = (bags == bags.roll(1 << power, 0))[:, None]
                vectors = torch.where(is_same, torch.maximum(vectors, vectors.roll(1 << power, 0)), vectors)
            return vectors.index_select(0, last_of_bag)

        return maximum

    def seed(self, seed: int) -> None:
        xla.manual_seed(seed)

    def launch(self) -> None:
        xla.sync()

    def launch_before_update(self, table_bytes: Iterable[int]) -> None:
        if sum(table_bytes) > _CHEAP_TO_COPY:  # XLA may copy a table that one program looks up and updates
            xla.sync()

    def wait(self) -> None:
        xla.wait()

    def compiles(self) -> int:
        return xla.compiles()


xla.stay_offline_without_tpu()
