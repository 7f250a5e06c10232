"""How the shards of a table reach each other: not at all, over an XLA mesh, or over a process group.

Each shard runs the same program on *its* tensors. A *whole* tensor is all the local shards' tensors end to
end, and is the form that is kept between steps. The two differ only under a mesh.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist
from torch import Tensor

from torchtpuemb import _xla
from torchtpuemb.engines.hosts import Hosts, Requests, Tag


class Exchange:
    """One shard, which holds everything."""

    shards = 1
    local_shards: Sequence[int] = (0,)
    is_sharded = False
    spans_processes = False
    gradient_scale = 1.0

    @functools.cached_property
    def hosts(self) -> Hosts:
        return Hosts(self._host_group(), self.local_shards)

    @functools.cached_property
    def module_numbers(self) -> Iterator[int]:
        return itertools.count()

    def _host_group(self) -> Any:
        raise NotImplementedError

    def swap(self, requests: Requests, tag: Tag) -> Requests:
        """Turn `requests[source][owner]` into `[owner][source]`."""
        if self.spans_processes:
            return self.hosts.swap(requests, tag)
        return [list(row) for row in zip(*requests, strict=True)]

    def fail(self, error: Exception) -> NoReturn:
        """Raise `error` in every process, so that none waits for this one."""
        if self.spans_processes:
            self.hosts.fail(error)
        raise error

    def agree(self, sizes: Sequence[int]) -> Sequence[int]:
        """Sizes that are large enough for every process that runs the same compiled program."""
        return sizes

    def for_outputs(self, by_example: Tensor) -> Tensor:
        """A host tensor about this process's examples, for all the examples of the outputs."""
        return by_example

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Give each shard its run of `rows`, and return the runs that they give to this one."""
        return rows

    def gather(self, totals: Tensor) -> Tensor:
        """`totals`, which were reduced from a whole tensor, for each process that has other rows."""
        return totals[None]

    def empty(self, rows: int, dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A whole tensor of which each shard has `rows`."""
        return torch.empty(rows, dim, dtype=dtype, device=device)

    def to_shard(self, whole: Tensor) -> Tensor:
        return whole

    def to_whole(self, shard: Tensor) -> Tensor:
        return shard

    def from_host(self, parts: Sequence[Tensor], device: torch.device) -> Tensor:
        """A whole tensor, from the part of each local shard."""
        return parts[0].to(device)

    def to_host(self, whole: Tensor) -> list[Tensor]:
        return [whole.cpu()]

    def write(self, whole: Tensor, index: Tensor, rows: Tensor) -> None:
        """`index_copy_` on each shard."""
        whole.index_copy_(0, index, rows)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> str:
        if self.is_sharded:
            raise TypeError("a sharded module cannot be pickled; save it with te.checkpoint.save")
        return "UNSHARDED"


UNSHARDED = Exchange()


class MeshExchange(Exchange):
    is_sharded = True

    def __init__(self, mesh: Any) -> None:
        self._spmd = _xla.Spmd(mesh)
        self.shards, self.local_shards = self._spmd.shards, self._spmd.local_shards
        self.spans_processes = self._spmd.hosts > 1
        if self.local_shards[-1] - self.local_shards[0] >= len(self.local_shards):
            raise ValueError(
                "each host gives one run of the batch, so its devices must be adjacent in the mesh; "
                "te.xla_mesh() orders them so"
            )

    def _host_group(self) -> Any:
        # A group that was made before SPMD was on holds this host alone.
        if not dist.is_initialized() or dist.get_world_size() != self._spmd.hosts:
            raise RuntimeError(
                f"the {self._spmd.hosts} hosts of this mesh need a process group with one rank each; after "
                "te.xla_mesh(), call torch.distributed.init_process_group('gloo', init_method='xla://')"
            )
        return dist.group.WORLD

    def agree(self, sizes: Sequence[int]) -> Sequence[int]:
        return self.hosts.agree(sizes) if self.spans_processes else sizes

    def for_outputs(self, by_example: Tensor) -> Tensor:
        return torch.cat(self.hosts.in_shard_order(by_example)) if self.spans_processes else by_example

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        # Moving the split from one axis to the other compiles to an all-to-all. torch_xla's own
        # collective fails inside a manually sharded region.
        by_source = self.to_whole(rows.reshape(1, self.shards, sent[0], -1))
        return self.to_shard(by_source.transpose(0, 1)).reshape(rows.shape)

    def empty(self, rows: int, dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._spmd.mark(super().empty(rows * self.shards, dim, dtype, device))

    def to_shard(self, whole: Tensor) -> Tensor:
        return self._spmd.to_shard(whole)

    def to_whole(self, shard: Tensor) -> Tensor:
        return self._spmd.to_whole(shard)

    def from_host(self, parts: Sequence[Tensor], device: torch.device) -> Tensor:
        return self._spmd.from_host(parts)

    def to_host(self, whole: Tensor) -> list[Tensor]:
        return self._spmd.to_host(whole)

    def write(self, whole: Tensor, index: Tensor, rows: Tensor) -> None:
        whole.copy_(self.to_whole(self.to_shard(whole).index_copy(0, index, rows)))


class GroupExchange(Exchange):
    is_sharded = spans_processes = True

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.shards, self.local_shards = group, group.size(), (group.rank(),)
        self.gradient_scale = 1 / self.shards  # as DDP averages the dense layers' gradients

    def _host_group(self) -> Any:
        return self.group

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        result = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(result, rows, list(received), list(sent), self.group)
        return result

    def gather(self, totals: Tensor) -> Tensor:
        parts = [torch.empty_like(totals) for _ in range(self.shards)]
        dist.all_gather(parts, totals, self.group)
        return torch.stack(parts)


@functools.cache
def exchange_over(shard_over: Any) -> Exchange:
    if shard_over is None:
        return UNSHARDED
    if isinstance(shard_over, dist.ProcessGroup):
        return GroupExchange(shard_over)
    if _xla.is_mesh(shard_over):
        return MeshExchange(shard_over) if shard_over.size() > 1 else UNSHARDED
    raise TypeError(f"shard_over must be a torch_xla Mesh, a ProcessGroup or None, not {shard_over!r}")
