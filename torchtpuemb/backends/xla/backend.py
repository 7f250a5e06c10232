"""What XLA needs beyond the tensor back end: it records operations, and compiles them for each shape."""

import math
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchtpuemb import _torch
from torchtpuemb.backends.backend import BagsOfIds, Pooling
from torchtpuemb.backends.tensor.backend import TensorBackend
from torchtpuemb.backends.xla import row_ops, xla
from torchtpuemb.backends.xla.clipping import extend_clipping
from torchtpuemb.backends.xla.mesh import MeshExchange
from torchtpuemb.backends.xla.programs import XlaInspection
from torchtpuemb.distributed.exchange import UNSHARDED, Exchange
from torchtpuemb.gradient.space import RowSpace
from torchtpuemb.gradient.sparse import RowValues
from torchtpuemb.plan.lineup import Lineup
from torchtpuemb.storage import host_memory
from torchtpuemb.storage.layout import Layout

_CHEAP_TO_COPY = 1 << 20  # bytes whose copy costs a device less than another launch costs the host

_sizes_in_use: set[int] = set()  # in bytes, of the stacks that are alive
_host_copies = WeakIdKeyDictionary()  # of tensors on the device, each with the version that it is of


class XlaBackend(TensorBackend, device_type="xla"):
    """A TPU, or XLA's CPU device."""

    fixed_shapes = True
    inspection_class = XlaInspection

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._unapplied: list[weakref.ref[RowValues]] = []  # gradients since the last lookup or step
        if not _torch.autograd_knows(device):
            self.why_no_backward = (
                "XLA was started after this process's first backward(), and autograd counts the devices only "
                "once, so it cannot train there; call te.xla_device() or te.xla_mesh() at the start of the "
                "program. A lookup under torch.no_grad() still works"
            )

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
        if xla.hosts() > 1 and not exchange.is_sharded:
            raise ValueError(
                f"each of the {xla.hosts()} hosts would train its own copy of the table; "
                "pass shard_over=te.xla_mesh(), or in Lightning shard_over=strategy.mesh"
            )

    def check_weight(self, weight: Tensor) -> None:
        if xla.replicas() > 1:
            raise RuntimeError(
                "under torch_xla.launch each replica would train its own copy of the table; "
                "run one SPMD process and pass shard_over=<Mesh>"
            )

    def expect_host_tables(self) -> None:
        extend_clipping()

    # Memory

    def memory(self) -> tuple[int, int] | None:
        return xla.tpu_memory() if xla.is_tpu() else host_memory.usage()

    def layout(self, dim: int, itemsize: int = 4) -> Layout:
        return Layout.tiled(dim, itemsize) if xla.has_tpu_layout() else Layout.plain(dim)

    def allocate_stack(self, length: int, layout: Layout, dtype: torch.dtype, exchange: Exchange) -> Tensor:
        # XLA pairs a step's inputs and outputs by size, and copies the buffers that it pairs wrongly. So each
        # stack has a size of its own, and a plain one is longer than the plain tensor of its rows.
        lines, line_bytes = layout.lines_for(length) + (not layout.is_tiled), layout.width * dtype.itemsize
        while lines * line_bytes in _sizes_in_use:
            lines = layout.whole_tiles(lines + 1)
        self.check_room(lines * line_bytes * len(exchange.local_shards))
        buffer = self.allocate(lines, layout.width, dtype, exchange)
        _sizes_in_use.add(lines * line_bytes)
        weakref.finalize(buffer, _sizes_in_use.discard, lines * line_bytes)
        return buffer

    def fetch(self, tensor: Tensor) -> Tensor:
        version, known = _host_copies.get(tensor, (None, None))
        return known if version == _torch.version(tensor) else xla.to_host(tensor)

    # Rows

    def gather(self, buffer: Tensor, layout: Layout, index: Tensor, is_sorted: bool = False) -> Tensor:
        return row_ops.gather(buffer, index, layout=layout, is_sorted=is_sorted)

    def scatter(
        self,
        buffer: Tensor,
        layout: Layout,
        exchange: Exchange,
        index: Tensor,
        leaders: Tensor | None,
        values: Tensor,
    ) -> None:
        if leaders is None:
            written = row_ops.write(exchange.to_shard(buffer), index, values)
        else:
            written = row_ops.write_sharing(exchange.to_shard(buffer), index, leaders, values, layout=layout)
        buffer.copy_(exchange.to_whole(written))

    def write_adjacent(self, whole: Tensor, exchange: Exchange, index: Tensor, values: Tensor) -> None:
        whole.copy_(exchange.to_whole(row_ops.write_adjacent(exchange.to_shard(whole), index, values)))

    def reinterpret(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        return row_ops.reinterpret(values, dtype=dtype)

    def sum_sorted(self, length: int, index: Tensor, values: Tensor) -> Tensor:
        return row_ops.sum_sorted(index, values, length=length)

    def bag_maximum(self, of_ids: BagsOfIds) -> Callable[[Tensor], Tensor]:
        # On a TPU `scatter_reduce` compares every id with every bag, and starts from 0. But a bag's vectors
        # are adjacent, so each round can double how far back a vector has looked.
        bags, last_of_bag = of_ids.numbers, of_ids.lasts()
        rounds = 4 * math.ceil(max(of_ids.longest - 1, 1).bit_length() / 4)  # few, so few compiles

        def maximum(vectors: Tensor) -> Tensor:
            for power in range(rounds):
                is_same = (bags == bags.roll(1 << power, 0))[:, None]
                vectors = torch.where(is_same, torch.maximum(vectors, vectors.roll(1 << power, 0)), vectors)
            return vectors.index_select(0, last_of_bag)

        return maximum

    # Programs

    def note_gradient(self, gradient: RowValues) -> None:
        self._unapplied.append(weakref.ref(gradient))

    def pooling(self, space: RowSpace, lineup: Lineup, training: bool) -> Pooling:
        # Each batch of an accumulation gets a program of its own, which finds the sum so far at one size.
        # Otherwise there would be a program for each sequence of the batches' sizes.
        if training and (waiting := [found for reference in self._unapplied if (found := reference())]):
            for gradient in waiting:
                gradient.widen()
            self.end_step()
        return super().pooling(space, lineup, training)

    def launch(self) -> None:
        xla.sync()

    def launch_before_update(self, table_bytes: Iterable[int]) -> None:
        if sum(table_bytes) > _CHEAP_TO_COPY:  # XLA may copy a table that one program looks up and updates
            xla.sync()

    def end_step(self) -> None:
        self._unapplied.clear()
        xla.sync()

    def wait(self) -> None:
        xla.wait()

    def seed(self, seed: int) -> None:
        xla.manual_seed(seed)

    def compiles(self) -> int:
        return xla.compiles()


def keep_host_copy(sent: Tensor, original: Tensor) -> None:
    """Let a lookup of the ids `sent` read those that they were sent from, and not wait for the device."""
    _host_copies[sent] = _torch.version(sent), original.clone()


xla.stay_offline_without_tpu()
