"""How the shards of a table reach each other.

Each shard runs the same program on *its* tensors. A *whole* tensor is the form that is kept between steps.
The two differ only where one program drives several shards: a whole tensor is then all of theirs, end to end.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from torchtpuemb.distributed.team import Message, Tag, Team, weakly
from torchtpuemb.plan.plan import SEGMENT_FIELDS, Block, Plan

Requests = list[list[Plan]]  # for each shard of this process, one plan for each shard of all

_NO_REQUEST = Plan.of_single_ids(np.empty(0, np.int64), [], [])
_ARRAYS_IN_A_PLAN = 5


class Exchange:
    """The way between a table's shards. This base class is that of one shard, which holds everything."""

    shards = 1
    local_shards: Sequence[int] = (0,)  # those of this process
    shards_in_whole = 1
    is_sharded = False
    spans_processes = False
    gradient_scale = 1.0
    device_type: str | None = None  # of the shards, if the exchange decides that
    _shards_of_ranks: Sequence[Sequence[int]]  # known once there is a `team`

    @functools.cached_property
    def team(self) -> Team:
        """The processes that hold the shards. The first use is a collective call."""
        return Team()

    @functools.cached_property
    def module_numbers(self) -> Iterator[int]:
        """Numbers for the modules that are sharded this way, by which the ranks tell them apart."""
        return itertools.count()

    @property
    def hosts_in_whole(self) -> int:
        """How many processes' batches make up the outputs of a lookup."""
        return self.shards_in_whole // len(self.local_shards)

    @property
    def host(self) -> int:
        """The place of this process's batch among those."""
        return self.local_shards[0] // len(self.local_shards) % self.hosts_in_whole

    def by_host[Value](self, by_rank: Sequence[Value]) -> list[Value]:
        """A value for each rank of the team, in the order of their shards."""
        return [by_rank[rank] for rank in np.argsort([shards[0] for shards in self._shards_of_ranks])]

    def of_hosts[Value](self, value: Value) -> list[Value]:
        """The `value` of each process whose batch is in the outputs, in their order."""
        return self.by_host(self.team.gather(value)) if self.hosts_in_whole > 1 else [value]

    def note_cut(self, lengths: Sequence[int]) -> None:
        """Hear how many of some examples each of those processes has."""

    def own_copy(self, given: Any) -> Any:
        """This process's part of a tensor that `te.global_batch` has made. Anything else as it is."""
        return given

    def own_part(self, given: Any) -> tuple[Any, int]:
        """`own_copy`, of any tensor of the global batch, and a checksum if it had to be read whole."""
        return given, 0

    def own_bags(self, values: Any, offsets: Any) -> tuple[Any, Any, int]:
        """`own_part` of some ids and of their offsets, which count within this process's ids."""
        (values, of_values), (offsets, of_offsets) = map(self.own_part, (values, offsets))
        return values, offsets, of_values + of_offsets

    def for_host_tables(self) -> "Exchange":
        """How a module that is sharded this way shards the tables that it keeps on the host."""
        return self

    def swap(self, requests: Requests, tag: Tag) -> Requests:
        """Turn `requests[source][owner]` into `[owner][source]`."""
        if not self.spans_processes:
            return [list(row) for row in zip(*requests, strict=True)]
        team = self.team
        return self.requests_in(team.swap(self.messages_of(requests), tag))

    def messages_of(self, requests: Requests) -> list[Message]:
        """What `swap` sends to each rank."""
        return [
            [array for row in requests for owner in owners for array in _encode(row[owner])]
            for owners in self._shards_of_ranks
        ]

    def requests_in(self, messages: Sequence[Message]) -> Requests:
        """What the ranks have sent by `swap`."""
        requests = [[_NO_REQUEST] * self.shards for _ in self.local_shards]
        for sources, message in zip(self._shards_of_ranks, messages, strict=True):
            starts = range(0, len(message), _ARRAYS_IN_A_PLAN)
            for (source, row), start in zip(itertools.product(sources, requests), starts, strict=False):
                row[source] = _decode(*message[start : start + _ARRAYS_IN_A_PLAN])
        return requests

    def agree(self, sizes: Sequence[int]) -> Sequence[int]:
        """Sizes that are large enough for every process that runs the same program."""
        return self.team.largest(sizes) if self.hosts_in_whole > 1 else sizes

    def for_outputs(self, by_example: Tensor) -> Tensor:
        """A tensor about this process's examples, for all those of the outputs. One on a mesh is that."""
        return torch.cat(self.of_hosts(by_example)) if self.hosts_in_whole > 1 else by_example

    def all_to_all(self, values: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Give each shard its slice of `values`, and return the slices that they give to this one."""
        return values

    def gather(self, totals: Tensor) -> Tensor:
        """`totals`, which were reduced from a whole tensor, for each process that has other rows."""
        return totals[None]

    def empty(self, length: int, dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A whole tensor of which each shard has `[length, dim]`."""
        return torch.empty(length, dim, dtype=dtype, device=device)

    def to_shard(self, whole: Tensor) -> Tensor:
        return whole

    def to_whole(self, shard: Tensor) -> Tensor:
        return shard

    def from_host(self, parts: Sequence[Tensor], send: Callable[[Tensor], Tensor]) -> Tensor:
        """A whole tensor, from the part of each local shard. `send` copies a tensor to one device."""
        return send(parts[0])

    def to_host(self, whole: Tensor) -> list[Tensor]:
        """The inverse of `from_host`."""
        return [whole.cpu()]

    def all_to_host(self, wholes: Sequence[Tensor]) -> list[list[Tensor]]:
        """`to_host` of several, which one program computes."""
        return list(map(self.to_host, wholes))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> str:
        if self.is_sharded:
            raise TypeError("a sharded module cannot be pickled; save it with te.checkpoint.save")
        return "UNSHARDED"


UNSHARDED = Exchange()


class GroupExchange(Exchange):
    """The exchange between the ranks of a process group, each of which holds one shard."""

    is_sharded = spans_processes = True

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.shards, self.local_shards = weakly(group), group.size(), (group.rank(),)
        self._shards_of_ranks = [[rank] for rank in range(self.shards)]
        self.gradient_scale = 1 / self.shards  # as DDP averages the dense layers' gradients

    @functools.cached_property
    def team(self) -> Team:
        return Team(self.group())

    def for_host_tables(self) -> Exchange:
        if "gloo" not in dist.get_backend_config(self.group()):
            raise ValueError(
                "the ranks exchange the rows of an on_host=True table through gloo; "
                "call init_process_group('cpu:gloo,cuda:nccl')"
            )
        return self

    def all_to_all(self, values: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        result = values.new_empty(sum(received), values.shape[1])
        dist.all_to_all_single(result, values, list(received), list(sent), self.group())
        return result

    def gather(self, totals: Tensor) -> Tensor:
        parts = [torch.empty_like(totals) for _ in range(self.shards)]
        dist.all_gather(parts, totals, self.group())
        return torch.stack(parts)


class HostsExchange(GroupExchange):
    """The exchange between the hosts of a mesh, each of which holds one shard in its own memory."""

    def __init__(self, group: dist.ProcessGroup, team: Team) -> None:
        super().__init__(group)
        self.team, self.gradient_scale = team, 1.0  # the loss is that of the global batch


def _encode(plan: Plan) -> Message:
    offsets = plan.offsets[:0] if plan.bag_size == 1 else plan.offsets
    gains, kind = plan.gains.astype(np.float64, copy=False), np.array([plan.weighted, plan.has_gaps])
    return [plan.ids, offsets, gains.view(np.int64), plan.segments.ravel(), kind]


def _decode(
    ids: np.ndarray, offsets: np.ndarray, gains: np.ndarray, segments: np.ndarray, kind: np.ndarray
) -> Plan:
    offsets = offsets if len(offsets) else np.arange(len(ids) + 1)
    segments, blocks = segments.reshape(-1, SEGMENT_FIELDS), (Block((len(offsets) - 1,)),)
    return Plan(ids, offsets, gains.view(np.float64), segments, blocks, *map(bool, kind))
