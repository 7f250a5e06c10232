"""The processes that share a model's tables, and have to succeed or fail together."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from torchtpuemb.engines.stack import exchange_of

Read = TypeVar("Read")


class Team:
    """The processes that hold `tables` between them. Every method is a collective call."""

    def __init__(self, tables: Iterable[Tensor]) -> None:
        exchanges = {exchange for exchange in map(exchange_of, tables) if exchange.spans_processes}
        if len(exchanges) > 1:
            raise ValueError("the tables are sharded over different groups of processes; use one for all")
        self._hosts = exchanges.pop().hosts if exchanges else None
        self.rank: int = self._hosts.group.rank() if self._hosts else 0
        self.size: int = self._hosts.group.size() if self._hosts else 1

    def gather(self, value: Any) -> list[Any]:
        return self._hosts.gather(value) if self._hosts else [value]

    def broadcast(self, block: Tensor, source: int) -> Tensor:
        if self._hosts:
            dist.broadcast(block, group=self._hosts.group, group_src=source)
        return block

    def merge(self, block: Tensor) -> Tensor:
        """Fill in the rows that are 0 because others hold them. Added as integers, no bit changes."""
        if self._hosts:
            dist.all_reduce(block.view(torch.int32), group=self._hosts.group)
        return block

    def read_alike(self, name: object, read: Callable[[], Read], version_of: Callable[[Read], Any]) -> Read:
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

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Wait for all at the end of the block. An error in one process is raised in each."""
        try:
            yield
        except Exception as error:
            kinds = (ValueError, TypeError, OSError)
            self.gather((next((kind for kind in kinds if isinstance(error, kind)), RuntimeError), str(error)))
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure:
                raise failure[0](f"on rank {rank}, {failure[1]}")
