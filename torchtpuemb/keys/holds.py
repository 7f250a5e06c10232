"""The lookups whose rows must stay where they are: from `forward`, through `backward()`, until `step()`."""

import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchtpuemb._threading import Lock
from torchtpuemb.keys.index import NOTHING
from torchtpuemb.plan.distinct import distinct

_MOST_LISTS = 8  # more are merged, so that a long accumulation holds each row once


@dataclass(eq=False)
class Call:
    """One lookup of one keyed table, which is remembered until its gradient has been applied."""

    number: int | None  # the same in every process. A lookup in `eval()` has none: only its own knows of it
    keys: np.ndarray  # this process's
    rows: np.ndarray  # of those keys
    held: np.ndarray  # the rows of the global batch, if it has a number
    graph: Callable[[], Any] = lambda: None  # something, for as long as a backward pass can reach it
    awaits_replay: bool = False  # it has no graph yet, since activation checkpointing will repeat it
    replays: int = 0
    round: int | None = None  # in which it first had a gradient

    @property
    def is_open(self) -> bool:
        return self.awaits_replay or self.graph() is not None


class Holds:
    """The rows of one keyed table that must not be evicted, because a gradient is or may be on its way.

    Args:
        lock: That of the table. Lookups hold it; a backward pass or a step may be in another thread.
    """

    def __init__(self, name: str, lock: Lock) -> None:
        self._name, self.lock = name, lock
        self._has_hits = False
        self._calls: list[Call] = []  # that have had no backward pass
        # Rows with a gradient: those that all processes know of, and those of calls without a number.
        self._waiting: list[np.ndarray] = []
        self._waiting_here: list[np.ndarray] = []
        self._round = self._round_of_eviction = 0  # a round ends when its gradients are used or dropped

    def add(self, call: Call) -> None:
        self._calls = [*(old for old in self._calls if old.number is not None or old.is_open), call]

    def open_calls(self) -> list[int]:
        return [call.number for call in self._calls if call.number is not None and call.is_open]

    def keep_only(self, numbers: Collection[int]) -> None:
        """Forget the calls that are open in no process. Their graphs are not all freed at the same time."""
        self._calls = [call for call in self._calls if call.number is None or call.number in numbers]

    def common_rows(self) -> list[np.ndarray]:
        """The rows that every process holds."""
        return [*self._waiting, *(call.held for call in self._calls if call.number is not None)]

    def own_rows(self) -> list[np.ndarray]:
        """The rows that the other processes have to be told of."""
        return [*self._waiting_here, *(c.held for c in self._calls if c.number is None and c.is_open)]

    def replay(self, keys: np.ndarray) -> Call | None:
        """The call that is being recomputed. A backward pass meets equal calls last to first."""
        equal = [call for call in self._calls if call.number is not None and np.array_equal(call.keys, keys)]
        call = min(reversed(equal), key=lambda call: call.replays, default=None)
        if call:
            call.replays += 1
        return call

    def note_gradient(self, call: Call) -> None:
        if call.round is None:
            call.round = self._round
        elif call.round < self._round_of_eviction:
            raise RuntimeError(
                f"table {self._name!r} has evicted keys since this graph's first backward pass was applied, "
                "so a second could train other keys' rows; look the keys up again"
            )
        self._calls = [other for other in self._calls if other is not call]
        waiting = self._waiting_here if call.number is None else self._waiting
        waiting.append(call.held)
        if len(waiting) > _MOST_LISTS:
            waiting[:] = [distinct(np.concatenate(waiting))[0].copy()]

    def note_hits(self, call: Call) -> None:
        """Hold a call's rows until a step counts them. Unlike a gradient, hits cannot be dropped."""
        self.note_gradient(call)
        self._has_hits = True

    def note_eviction(self) -> None:
        self._round_of_eviction = self._round

    def drop_gradients(self) -> None:
        if not self._has_hits:
            self._waiting, self._waiting_here = [], []
            self._round += 1

    def note_step(self) -> None:
        with self.lock:
            self._has_hits = False
            self.drop_gradients()
            for call in self._calls:
                call.awaits_replay = False


class Watch:
    """A hook for a lookup's autograd node. The node keeps it alive, and it keeps the lookup's calls open."""

    def __init__(self) -> None:
        self._calls: list[tuple[Holds, Call]] = []

    def add(self, holds: Holds, call: Call) -> None:
        self._calls.append((holds, call))
        if call.graph() is None:  # a recomputation's graph may be dropped while the first one lives on
            call.graph = weakref.ref(self)

    def hold(self, holds: Holds, rows: np.ndarray) -> None:
        """Keep `rows` from eviction while they may get a gradient, and count no hit for them."""
        holds.add(call := Call(None, NOTHING, NOTHING, rows))
        self.add(holds, call)

    def follow(self, node: Any) -> None:
        if self._calls:
            node.register_prehook(self)

    def __call__(self, _gradients: Any) -> None:
        for holds, call in self._calls:
            with holds.lock:
                holds.note_gradient(call)
