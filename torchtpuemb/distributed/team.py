"""Messages between the processes that share a table."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from torchtpuemb import _torch

Message = list[np.ndarray]  # of int64

_SENDING, _IDLE, _FAILED = range(3)
# What another process's error is raised as here. Its own class may not take a message alone.
_ERRORS = (IndexError, KeyError, ValueError, TypeError, OSError, MemoryError, NotImplementedError)


class Tag(NamedTuple):
    """The lookup that a message belongs to. All processes that are not idle must be in the same one."""

    module: int = 0
    cohort: int = 0
    checksum: int = 0  # of the features' names and the tables' shapes


def weakly(group: dist.ProcessGroup) -> Callable[[], dist.ProcessGroup]:
    """A function that gives `group`. One that outlives `destroy_process_group()` may abort the exit."""
    reference = weakref.ref(group)

    def alive() -> dist.ProcessGroup:
        if (found := reference()) is None:
            raise RuntimeError("the process group that the table is sharded over has been destroyed")
        return found

    return alive


class Team:
    """The processes of a group, or this process alone. Every method is a collective call."""

    def __init__(self, group: Any = None) -> None:
        if group is not None and "gloo" not in dist.get_backend_config(group):
            # Messages are on the host, so they need a gloo group even beside NCCL.
            ranks, timeout = dist.get_process_group_ranks(group), _torch.timeout_of(group)
            # By this name, since torch_xla may replace `dist.new_group` by a function with fewer arguments.
            group = dist.distributed_c10d.new_group(
                ranks, timeout, backend="gloo", use_local_synchronization=True
            )
        self._reference = group and weakly(group)
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()

    @property
    def _group(self) -> Any:
        return self._reference()

    def gather(self, value: Any) -> list[Any]:
        """The `value` of each process, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._group)
        return values

    def largest(self, sizes: Sequence[int]) -> list[int]:
        """The largest of each size over all processes."""
        largest = torch.tensor(sizes, device="cpu")
        if self.size > 1:
            dist.all_reduce(largest, dist.ReduceOp.MAX, self._group)
        return largest.tolist()

    def broadcast(self, values: Tensor, rank: int) -> Tensor:
        """Fill `values` with those of one rank."""
        if self.size > 1:
            dist.broadcast(values, group=self._group, group_src=rank)
        return values

    def merge(self, values: Tensor) -> Tensor:
        """Fill in the rows that are 0 because others hold them. Added as integers, no bit changes."""
        if self.size > 1:
            dist.all_reduce(values.view(torch.int32), group=self._group)
        return values

    def swap(self, messages: Sequence[Message], tag: Tag) -> list[Message]:
        """Send each rank its message, and return what each has sent. One that is listening sends nothing."""
        packed = list(map(_pack, messages))
        return self._deliver(packed, self._announce(_SENDING, tag, list(map(len, packed)))[1])

    def share(self, message: Message, tag: Tag) -> list[Message]:
        """`swap`, with one message for all."""
        return self.swap([message] * self.size, tag)

    def listen(self) -> tuple[Tag, list[Message]] | None:
        """Take part in the others' next `swap` without sending. None once all are listening."""
        tag, sizes = self._announce(_IDLE, Tag(), [0] * self.size)
        return None if tag is None else (tag, self._deliver([np.empty(0, np.int64)] * self.size, sizes))

    def fail(self, error: Exception) -> None:
        """Have `error` raised in every other process when it next swaps, listens or waits."""
        self._announce(_FAILED, Tag(), [0] * self.size, error)

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """A block whose errors `fail` in the other processes too. It waits for none of them."""
        try:
            yield
        except Exception as error:
            self.fail(error)
            raise

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Wait for all at the end of the block. An error in one process is raised in each."""
        with self.failing_together():
            yield
        self._announce(_IDLE, Tag(), [0] * self.size)

    def read_alike[Read](
        self, name: object, read: Callable[[], Read], version_of: Callable[[Read], Any]
    ) -> Read:
        """Call `read` until all get the same version of something that another program may be replacing."""
        earlier = None
        while True:
            with self.together():
                found = read()
                version = version_of(found)
            versions = self.gather(version)
            if all(other == version for other in versions):
                return found
            if versions == earlier:
                raise ValueError(f"{name} is not the same on every rank; give all one path that they share")
            earlier = versions

    def _announce(
        self, status: int, tag: Tag, sizes: list[int], error: Exception | None = None
    ) -> tuple[Tag | None, list[int]]:
        """Tell each process what is coming, and return the tag and the size of what each will send."""
        received = sent = torch.tensor([[size, status, *tag] for size in sizes], device="cpu")
        if self.size > 1:
            dist.all_to_all_single(received := torch.empty_like(sent), sent, group=self._group)
        headers = received.tolist()
        if failed := [rank for rank, header in enumerate(headers) if header[1] == _FAILED]:
            own_kind = next((kind for kind in _ERRORS if isinstance(error, kind)), RuntimeError)
            kind, text = self.gather((own_kind, str(error)))[failed[0]]
            if error is None:
                raise kind(f"on rank {failed[0]}, {text}")
            return None, []
        tags = {Tag(*header[2:]) for header in headers if header[1] == _SENDING}
        if len(tags) > 1:
            raise RuntimeError(
                "the ranks are looking up different features or tables; each must build the same modules and "
                "make the same calls in the same order, with an empty batch if it has no examples"
            )
        return next(iter(tags), None), [header[0] for header in headers]

    def _deliver(self, packed: list[np.ndarray], sizes: list[int]) -> list[Message]:
        received = torch.empty(sum(sizes), dtype=torch.int64, device="cpu")
        sent = torch.from_numpy(np.concatenate(packed))
        dist.all_to_all_single(received, sent, sizes, list(map(len, packed)), self._group)
        return [_unpack(one.numpy()) for one in received.split(sizes)]


def _pack(message: Message) -> np.ndarray:
    return np.concatenate([[len(message), *map(len, message)], *message], dtype=np.int64)


def _unpack(packed: np.ndarray) -> Message:
    if not len(packed):
        return []
    lengths, rest = np.split(packed[1:], packed[:1])
    return np.split(rest, np.cumsum(lengths))[:-1]
