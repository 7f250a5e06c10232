"""How the processes that share a table pass plans to each other."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as dist

from torchtpuemb.plan.plan import SEGMENT_FIELDS, Block, Plan

Requests = list[list[Plan]]  # for each shard of this process, one plan for each shard of all

_ASKING, _IDLE, _FAILED = range(3)
SHARING = -1  # the group in the tag of `share`
NO_REQUEST = Plan.of_single_ids(np.empty(0, np.int64), [], [])


class Tag(NamedTuple):
    """Which lookup a process is making. All that are not idle must make the same one."""

    module: int
    group: int
    checksum: int  # of the features' names and the tables' shapes


class Hosts:
    def __init__(self, group: Any, local_shards: Sequence[int]) -> None:
        """A collective call. Plans are on the host, so they need a gloo group even beside NCCL."""
        if "gloo" not in dist.get_backend_config(group):
            ranks = dist.get_process_group_ranks(group)
            group = dist.new_group(ranks, backend="gloo", use_local_synchronization=True)
        self.group, self._local_shards = group, list(local_shards)
        self._shards_of: list[list[int]] = self.gather(self._local_shards)

    def gather(self, value: Any) -> list[Any]:
        """The `value` of each process, by rank."""
        values = [None] * self.group.size()
        dist.all_gather_object(values, value, self.group)
        return values

    def in_shard_order(self, value: Any) -> list[Any]:
        """The `value` of each process, by its first shard."""
        pairs = sorted(zip(self._shards_of, self.gather(value), strict=True), key=lambda pair: pair[0])
        return [own for _, own in pairs]

    def agree(self, sizes: Sequence[int]) -> list[int]:
        """The largest of each size over all processes."""
        largest = torch.tensor(sizes, device="cpu")
        dist.all_reduce(largest, dist.ReduceOp.MAX, self.group)
        return largest.tolist()

    def swap(self, requests: Requests, tag: Tag) -> Requests:
        """Send `requests[source][owner]`, and return what came as `[owner][source]`."""
        messages = [
            np.concatenate([part for row in requests for owner in owners for part in _encode(row[owner])])
            for owners in self._shards_of
        ]
        _, sizes = self._announce(_ASKING, tag, [len(message) for message in messages])
        return self._requests(self._deliver(messages, sizes))

    def share(self, arrays: Sequence[Any], tag: Tag) -> list[list[np.ndarray]]:
        """The integer `arrays` of each process. One that is listening has none."""
        parts = [[len(arrays)], list(map(len, arrays)), *arrays]
        messages = [np.concatenate([np.asarray(part, np.int64) for part in parts])] * len(self._shards_of)
        _, sizes = self._announce(_ASKING, tag, [len(message) for message in messages])
        return list(map(_split, self._deliver(messages, sizes)))

    def listen(self) -> tuple[Tag, Any] | None:
        """Take part in the others' next `swap` or `share`, sending nothing. None once all are listening."""
        tag, sizes = self._announce(_IDLE, Tag(0, 0, 0), [0] * len(self._shards_of))
        if tag is None:
            return None
        messages = self._deliver([np.empty(0, np.int64)] * len(sizes), sizes)
        return tag, list(map(_split, messages)) if tag.group == SHARING else self._requests(messages)

    def fail(self, error: Exception) -> NoReturn:
        """Raise `error` here, and in every other process at its next `swap`."""
        self._announce(_FAILED, Tag(0, 0, 0), [0] * len(self._shards_of), error)
        raise error

    def _announce(
        self, status: int, tag: Tag, sizes: list[int], error: Exception | None = None
    ) -> tuple[Tag | None, list[int]]:
        sent = torch.tensor([[size, status, *tag] for size in sizes], device="cpu")
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self.group)
        headers = received.tolist()
        if failed := [rank for rank, header in enumerate(headers) if header[1] == _FAILED]:
            kind, message = self.gather((type(error), str(error)))[failed[0]]
            raise error or kind(f"on rank {failed[0]}, {message}")
        tags = {Tag(*header[2:]) for header in headers if header[1] == _ASKING}
        if len(tags) > 1:
            raise RuntimeError(
                "the ranks are looking up different features or tables; each must build the same modules and "
                "make the same calls in the same order, with an empty batch if it has no examples"
            )
        return next(iter(tags), None), [header[0] for header in headers]

    def _deliver(self, messages: list[np.ndarray], sizes: list[int]) -> list[np.ndarray]:
        received = torch.empty(sum(sizes), dtype=torch.int64, device="cpu")
        sent = torch.from_numpy(np.concatenate(messages))
        dist.all_to_all_single(received, sent, sizes, [len(message) for message in messages], self.group)
        return [part.numpy() for part in received.split(sizes)]

    def _requests(self, messages: list[np.ndarray]) -> Requests:
        shards = sum(map(len, self._shards_of))
        requests = [[NO_REQUEST] * shards for _ in self._local_shards]
        for sources, message in zip(self._shards_of, messages, strict=True):
            for source in sources if len(message) else ():
                for row in requests:
                    row[source], message = _decode(message)
        return requests


def _split(message: np.ndarray) -> list[np.ndarray]:
    if not len(message):
        return []
    lengths, rest = np.split(message[1:], message[:1])
    return np.split(rest, np.cumsum(lengths))[:-1]


def _encode(plan: Plan) -> list[np.ndarray]:
    offsets = plan.offsets[:0] if plan.bag_size == 1 else plan.offsets
    arrays = [plan.ids, offsets, plan.gains.view(np.int64), plan.segments.ravel()]
    return [np.array([*map(len, arrays), plan.weighted, plan.bag_size]), *arrays]


def _decode(message: np.ndarray) -> tuple[Plan, np.ndarray]:
    *lengths, weighted, bag_size = message[:6].tolist()
    ids, offsets, gains, segments, rest = np.split(message[6:], np.cumsum(lengths))
    offsets = np.arange(len(ids) + 1) if bag_size == 1 else offsets
    segments, blocks = segments.reshape(-1, SEGMENT_FIELDS), (Block((len(offsets) - 1,)),)
    return Plan(ids, offsets, gains.view(np.float64), segments, blocks, bool(weighted), bag_size), rest
