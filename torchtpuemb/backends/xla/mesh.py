"""The exchange between the devices of an XLA mesh."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchtpuemb.backends.xla import xla
from torchtpuemb.distributed.exchange import UNSHARDED, Exchange
from torchtpuemb.distributed.team import Team


class MeshExchange(Exchange):
    """The exchange between devices that all run one program, in one process on each host."""

    is_sharded = True
    device_type = "xla"

    def __init__(self, mesh: Any) -> None:
        self._spmd = xla.Spmd(mesh)
        self.shards = self.shards_in_whole = self._spmd.shards
        self.local_shards, self.spans_processes = self._spmd.local_shards, self._spmd.hosts > 1
        if self.local_shards[-1] - self.local_shards[0] >= len(self.local_shards):
            raise ValueError(
                "each host gives one slice of the batch, so its devices must be adjacent in the mesh; "
                "te.xla_mesh() orders them so"
            )

    @functools.cached_property
    def team(self) -> Team:
        if not self.spans_processes:
            return Team()
        # A group that was made before SPMD was on holds this host alone.
        if not dist.is_initialized() or dist.get_world_size() != self._spmd.hosts:
            raise RuntimeError(
                f"the {self._spmd.hosts} hosts of this mesh need a process group with one rank each; after "
                "te.xla_mesh(), call torch.distributed.init_process_group('gloo', init_method='xla://')"
            )
        team = Team(dist.group.WORLD)
        self._shards_of_ranks = team.gather(list(self.local_shards))
        return team

    def for_host_tables(self) -> Exchange:
        if self.spans_processes:
            raise NotImplementedError(
                "on_host=True needs a mesh of one host, since each host would train its own copy of the table"
            )
        return UNSHARDED

    def all_to_all(self, values: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        # Moving the split from one axis to the other compiles to an all-to-all. torch_xla's own
        # collective fails inside a manually sharded region.
        by_source = self.to_whole(values.reshape(1, self.shards, sent[0], -1))
        return self.to_shard(by_source.transpose(0, 1)).reshape(values.shape)

    def empty(self, length: int, dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._spmd.mark(super().empty(length * self.shards, dim, dtype, device))

    def to_shard(self, whole: Tensor) -> Tensor:
        return self._spmd.to_shard(whole)

    def to_whole(self, shard: Tensor) -> Tensor:
        return self._spmd.to_whole(shard)

    def from_host(self, parts: Sequence[Tensor], send: Callable[[Tensor], Tensor]) -> Tensor:
        return self._spmd.from_host(parts)

    def to_host(self, whole: Tensor) -> list[Tensor]:
        return self._spmd.to_host(whole)
