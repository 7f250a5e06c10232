"""The exchange between the devices of an XLA mesh."""

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchtpuemb import _torch
from torchtpuemb.backends.xla import xla
from torchtpuemb.distributed.exchange import UNSHARDED, Exchange, HostsExchange
from torchtpuemb.distributed.team import Team

_MOST_CUTS = 256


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
        self._own_copies = WeakIdKeyDictionary()  # of the global batch's tensors, each with its version
        self._cuts: dict[int, Sequence[int]] = {}  # the latest lengths of the hosts' parts, by their sum
        self.heard_cuts: set[tuple[int, ...]] | None = None  # all since a caller put a set here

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
        return self._between_hosts if self.spans_processes else UNSHARDED

    @functools.cached_property
    def _between_hosts(self) -> Exchange:
        team = self.team  # which checks that there is a group
        return HostsExchange(cast(dist.ProcessGroup, dist.group.WORLD), team)

    def note_own_copy(self, whole: Tensor, part: Tensor) -> None:
        self._own_copies[whole] = _torch.version(whole), part

    def note_cut(self, lengths: Sequence[int]) -> None:
        if self.heard_cuts is not None:
            self.heard_cuts.add(tuple(lengths))
        self._cuts.pop(sum(lengths), None)
        self._cuts[sum(lengths)] = lengths
        if len(self._cuts) > _MOST_CUTS:
            del self._cuts[next(iter(self._cuts))]

    def own_copy(self, given: Any) -> Any:
        if not isinstance(given, Tensor) or given.requires_grad or given not in self._own_copies:
            return given
        version, part = self._own_copies[given]
        return part if version == _torch.version(given) else given

    def own_part(self, given: Any) -> tuple[Any, int]:
        given = self.own_copy(given)
        if not (self.spans_processes and isinstance(given, Tensor) and xla.holds(given) and given.dim()):
            return given, 0
        # Any cut gives the same global outputs. That of the batch also fits the ids that stayed on the host.
        total, hosts = len(given), self.hosts_in_whole
        lengths = self._cuts.get(total) or [(total + host) // hosts for host in range(hosts)]
        xla.wait()
        if xla.is_split(given):
            return self.own_rows(given, lengths), 0
        whole = given.cpu().contiguous()  # which `to(device)` may have made of another value on each host
        return whole.split(list(lengths))[self.host], zlib.crc32(whole.numpy().tobytes())

    def own_bags(self, values: Any, offsets: Any) -> tuple[Any, Any, int]:
        parts = map(self.own_copy, (values, offsets)) if self.spans_processes and offsets is not None else ()
        if any(isinstance(part, Tensor) and xla.holds(part) for part in parts):
            raise ValueError(
                "ids with offsets were computed on the mesh, where nothing says which are each host's; "
                "compute them on the CPU, and give them as te.Bags"
            )
        return super().own_bags(values, offsets)

    def own_rows(self, whole: Tensor, lengths: Sequence[int]) -> Tensor:
        """This host's part of a tensor, on the CPU, where the hosts' parts have `lengths`."""
        if whole.numel() and len(set(lengths)) == 1 and len(whole) % self.shards == 0:
            return torch.cat(self.to_host(whole.clone()))  # a clone, as it may be sharded otherwise
        return xla.to_host(whole).split(list(lengths))[self.host]

    def for_outputs(self, by_example: Tensor) -> Tensor:
        return by_example if xla.holds(by_example) else super().for_outputs(by_example)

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

    def all_to_host(self, wholes: Sequence[Tensor]) -> list[list[Tensor]]:
        return super().all_to_host(list(map(self._spmd.mark, wholes)))
