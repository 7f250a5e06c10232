"""The processes that run one command together."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from torchtpuemb.distributed.team import Team
from torchtpuemb.jobs.errors import JobError

_MEETING_SECONDS = 1
_HOST = torch.device("cpu")
_IS_KNOWN_TO_ALL = "_is_known_to_all"


class Peers:
    """The ranks of the default process group, or this process alone. Every rank must call each method.

    A mistake that one rank finds inside `together` is raised in the others by whichever of these they call
    next, so that all can save and stop.
    """

    def __init__(self, is_alone: bool = False) -> None:
        self._team = Team(None if is_alone or not dist.is_initialized() else dist.group.WORLD)
        self.rank, self.size = self._team.rank, self._team.size

    def gather[Value](self, value: Value) -> list[Value]:
        """The `value` of each rank."""
        return self._meet(value, None)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Wait for all at the end of the block. No rank may fail in it while the others are in a lookup."""
        try:
            yield
        except (JobError, OSError) as error:
            if self.size == 1 or hasattr(error, _IS_KNOWN_TO_ALL):
                raise
            self._meet(None, error)
        self.gather(None)

    def each[Value](self, function: Callable[[], Value]) -> list[Value]:
        """What `function` gives on each rank."""
        with self.together():
            return self.gather(function())

    def first[Value](self, function: Callable[[], Value]) -> Value:
        """What `function` gives on the first rank, which alone calls it."""
        found: list[Any] = self.each(lambda: None if self.rank else function())
        return found[0]

    def require_alike(self, value: object, problem: str) -> None:
        values = self.gather(value)
        if others := [rank for rank, theirs in enumerate(values) if theirs != values[0]]:
            raise JobError(f"ranks 0 and {others[0]} {problem}")

    def in_step[Item](self, items: Iterable[Item], filler: Callable[[], Item]) -> Iterator[Item]:
        """This rank's items, and then fillers until no rank has any left."""
        own = iter(items)
        while True:
            try:
                found = [next(own)]
            except StopIteration:
                found = []
            except (JobError, OSError) as error:
                self._meet(None, error)
            if not any(self.gather(bool(found))):
                return
            yield found[0] if found else filler()

    def in_turn[Item](self, items: Iterable[Item]) -> Iterator[Item]:
        """On the first rank, the items of one rank after another. On the others, none. Use it `together`."""
        for sender in range(self.size):
            own = iter(items if sender == self.rank else ())
            while self.gather(bool(found := [item for _, item in zip([0], own, strict=False)]))[sender]:
                if sender and self.rank == sender:
                    dist.send_object_list(found, 0, device=_HOST)
                elif sender and self.rank == 0:
                    dist.recv_object_list(found := [None], sender, device=_HOST)  # type: ignore[list-item]
                if self.rank == 0:
                    yield found[0]

    @contextmanager
    def counting(self, progress: Callable[[int], object]) -> Iterator[Callable[[int], object]]:
        """`together`, for work of any length: it gives a function to report to, and `progress` gets the sums.

        The ranks keep meeting, since one that had finished early would otherwise give up on the others.
        """
        count, met_at = 0, time.monotonic()

        def have_all_finished(has_finished: bool) -> bool:
            nonlocal count, met_at
            counts, finished = zip(*self.gather((count, has_finished)), strict=True)
            progress(sum(counts))
            count, met_at = 0, time.monotonic()
            return all(finished)

        def report(more: int) -> None:
            nonlocal count
            count += more
            if self.size == 1 or time.monotonic() - met_at > _MEETING_SECONDS:
                have_all_finished(False)

        with self.together():
            yield report
            while not have_all_finished(True):
                pass

    def _meet(self, value: Any, error: Exception | None) -> list[Any]:
        values, errors = zip(*self._team.gather((value, error)), strict=True)
        if first := next(filter(None, errors), None):
            setattr(first, _IS_KNOWN_TO_ALL, True)
            raise first
        return list(values)


ALONE = Peers(is_alone=True)
