"""The policy of a keyed table: which keys get a row, and whose."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, fields, replace
from typing import NamedTuple, Self

import numpy as np

from torchtpuemb.config import KeyedTable
from torchtpuemb.keys.index import ABSENT, NOTHING, Index
from torchtpuemb.keys.usage import Usage
from torchtpuemb.keys.waiting import WaitingKeys

_SMALLEST_WINDOW = 4_096
_FORMAT = 1  # of a `SavedMap`


class TableFull(RuntimeError):
    """A keyed table has no row for a new key."""


@dataclass
class Totals:
    """A map's counts."""

    size: int = 0  # the rows in use, which are the first ones
    clock: int = 0  # lookups in training
    admissions: int = 0
    evictions: int = 0
    misses: int = 0  # ids that read as zeros in training


class Decision(NamedTuple):
    """What one lookup will do to the map."""

    found: np.ndarray  # the rows that it uses, with repeats
    keys: np.ndarray  # those admitted
    rows: np.ndarray
    uses: np.ndarray
    seen: np.ndarray  # all that had no row, if keys have to wait
    counts: np.ndarray  # what each of those has waited with, or 0 if it is admitted
    misses: int


class KeyMap:
    """Which key has each row, and the policy that changes that.

    No decision depends on the order of a lookup's keys, so none depends on how ranks share a batch.
    """

    def __init__(self, config: KeyedTable, seed: int) -> None:
        self.config, self.seed, self.totals = (
            config,
            seed,
            Totals(),
        )  # `seed` is for the rows' starting values
        self.index = Index(config.capacity)
        self.usage = Usage(config.capacity, config.evict == "lfu") if config.evict else None
        window = config.admission_window or max(config.capacity // 2, _SMALLEST_WINDOW)
        self.waiting = WaitingKeys(window) if config.admit_after > 1 else None
        self._latest_saved: Callable[[], SavedMap | None] = lambda: None

    @property
    def nbytes(self) -> int:
        return sum(one.nbytes for one in (self.index, self.usage, self.waiting) if one is not None)

    def keys(self) -> np.ndarray:
        """The key of each row in use."""
        return self.index.keys(np.arange(self.totals.size))

    def decide(self, found: np.ndarray, missing: np.ndarray, held: Sequence[np.ndarray]) -> Decision:
        """Plan a lookup without changing anything, so that an error leaves every table as it was.

        Args:
            found: The rows of its keys. `ABSENT` is skipped.
            missing: Its keys that have no row, with repeats.
            held: Other rows that must not be evicted.
        """
        if not len(missing):
            return Decision(found, NOTHING, NOTHING, NOTHING, NOTHING, NOTHING, 0)
        keys, uses = np.unique(missing, return_counts=True)
        seen = counts = NOTHING
        if self.waiting is not None:
            seen, counts = keys, self.waiting.counts(keys) + uses
            is_admitted = counts >= self.config.admit_after
            keys, uses, counts[is_admitted] = keys[is_admitted], uses[is_admitted], 0
        rows = self._make_room(len(keys), [found, *held])
        return Decision(found, keys, rows, uses, seen, counts, len(missing) - int(uses.sum()))

    def _make_room(self, count: int, kept: Sequence[np.ndarray]) -> np.ndarray:
        name, capacity, size = self.config.name, self.config.capacity, self.totals.size
        free = np.arange(size, min(size + count, capacity))
        if len(free) == count:
            return free
        if self.usage is None:
            raise TableFull(
                f"table {name!r} is full: {size:,} keys and {count:,} new ones exceed its capacity of "
                f"{capacity:,}; raise the capacity, or declare evict='lru' or 'lfu'"
            )
        taken = self.usage.least_used(count - len(free), size, np.concatenate(kept))
        if len(free) + len(taken) < count:
            raise TableFull(
                f"table {name!r}: one step needs rows for {size - len(taken) + count:,} distinct keys, "
                f"but its capacity is {capacity:,}. A row cannot be evicted between its lookup and step(); "
                "raise the capacity, or look up fewer keys in a step"
            )
        return np.concatenate([free, taken])

    def apply(self, decision: Decision) -> None:
        totals = self.totals
        totals.clock += 1
        totals.misses += decision.misses
        if self.usage is not None:
            self.usage.use(decision.found, totals.clock)
        if self.waiting is not None and len(decision.seen):
            self.waiting.record(decision.seen, decision.counts)
        if len(decision.keys):
            self._admit(decision.keys, decision.rows, decision.uses)

    def _admit(self, keys: np.ndarray, rows: np.ndarray, uses: np.ndarray) -> None:
        totals, evicted = self.totals, rows[rows < self.totals.size]
        self.index.remove(evicted)
        self.index.add(keys, rows)
        if self.usage is not None:
            self.usage.restart(rows, uses, totals.clock)
        totals.size += len(rows) - len(evicted)
        totals.admissions += len(rows)
        totals.evictions += len(evicted)

    def insert(self, keys: np.ndarray) -> np.ndarray:
        """The rows of distinct keys. Those that have none get free ones, of which there must be enough."""
        rows, size = self.index.find(keys), self.totals.size
        new = keys[rows == ABSENT]
        rows[rows == ABSENT] = free = np.arange(size, size + len(new))
        if self.waiting is not None:
            self.waiting.record(new, np.zeros_like(new))
        self._admit(new, free, np.ones_like(new))
        return rows

    def saved(self) -> "SavedMap":
        """The map as it is now. While it does not change, those who ask share one copy."""
        saved = self._latest_saved()
        if saved is None or (saved.seed, saved.totals) != (self.seed, self.totals):
            keys = np.pad(self.keys(), (0, self.config.capacity - self.totals.size))
            scores = NOTHING if self.usage is None else self.usage.scores
            waiting = (NOTHING, NOTHING) if self.waiting is None else self.waiting.saved()
            sections = [np.array([self.seed, *astuple(self.totals)]), keys, scores, *waiting]
            saved = SavedMap(
                self.config, np.concatenate([[_FORMAT, *map(len, sections)], *sections], dtype=np.int64)
            )
            self._latest_saved = weakref.ref(saved)
        return saved

    @classmethod
    def from_saved(cls, config: KeyedTable, saved: "SavedMap") -> Self:
        """The inverse of `saved`. The table may differ from the saved one: see `SavedMap.rows_within`."""
        self, kept = cls(config, saved.seed), saved.rows_within(config.capacity)
        evictions, rows = saved.totals.evictions + saved.totals.size - len(kept), np.arange(len(kept))
        self.totals = replace(saved.totals, size=len(kept), evictions=evictions)
        self.index.add(saved.keys[kept], rows)
        if self.usage is not None and len(saved.scores):
            self.usage.assign(rows, saved.scores[kept])
        if self.waiting is not None:
            self.waiting.restore(*saved.waiting)
        return self


class SavedMap:
    """A map as one int64 `array`: all that later decisions depend on. Its declaration fixes the length."""

    def __init__(self, config: KeyedTable, array: np.ndarray) -> None:
        damaged = ValueError(
            f"table {config.name!r}: the saved key map is damaged, or is from a later release"
        )
        if array.dtype != np.int64 or array.ndim != 1 or len(array) < 6 or array[0] != _FORMAT:
            raise damaged
        *sections, rest = np.split(array[6:], np.cumsum(array[1:6]))
        header, capacity, scores, waiting, counts = lengths = [len(section) for section in sections]
        if len(rest) or lengths != array[1:6].tolist() or header != 1 + len(fields(Totals)):
            raise damaged
        if scores not in (0, capacity) or waiting != counts or not 0 <= sections[0][1] <= capacity:
            raise damaged
        if capacity != config.capacity:
            raise ValueError(
                f"table {config.name!r} has a capacity of {config.capacity:,}, but the saved one has "
                f"{capacity:,}; te.retrieve and te.load move keys between capacities, and so does "
                "te.checkpoint.load with strict=False"
            )
        self.seed, *totals = sections[0].tolist()
        self.array, self.totals, self.scores, self.waiting = array, Totals(*totals), sections[2], sections[3:]
        self.keys = sections[1][: self.totals.size]  # of each row in use

    def rows_within(self, capacity: int) -> np.ndarray:
        """The rows whose keys a table of `capacity` takes, which become its first rows in this order.

        If not all fit, it leaves out those that were next to be evicted or, without a policy, the newest.
        """
        if (excess := len(self.keys) - capacity) <= 0 or not len(self.scores):
            return np.arange(min(len(self.keys), capacity))
        return np.sort(np.argsort(self.scores[: len(self.keys)], kind="stable")[excess:])

    def rows_unlike(self, other: "SavedMap") -> np.ndarray:
        """The rows that are in use here, and are unused or another key's in `other`."""
        common = min(len(self.keys), len(other.keys))
        changed = np.flatnonzero(self.keys[:common] != other.keys[:common])
        return np.concatenate([changed, np.arange(common, len(self.keys))])

    def can_follow(self, earlier: "SavedMap") -> bool:
        """Whether admissions and evictions could have made this map of an `earlier` one."""
        evictions = max(self.totals.evictions - earlier.totals.evictions, 0)
        return len(earlier.keys) <= len(self.keys) and len(earlier.rows_unlike(self)) <= evictions
