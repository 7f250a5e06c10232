"""The policy of a keyed table: which keys get a row, and whose."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np

from torchtpuemb.config import KeyedTable
from torchtpuemb.keys.index import ABSENT, NOTHING, Index
from torchtpuemb.keys.usage import Usage
from torchtpuemb.keys.waiting import WaitingKeys

_SMALLEST_WINDOW = 4_096
_FORMAT = 1  # of `to_array`


class TableFull(RuntimeError):
    """A keyed table has no row for a new key."""


@dataclass
class Totals:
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
    """No decision depends on the order of a lookup's keys, so none depends on how ranks share a batch."""

    def __init__(self, table: KeyedTable, seed: int) -> None:
        self.table, self.seed, self.totals = table, seed, Totals()  # `seed` is for the rows' starting values
        self.index = Index(table.capacity)
        self.usage = Usage(table.capacity, table.evict == "lfu") if table.evict else None
        window = table.admission_window or max(table.capacity // 2, _SMALLEST_WINDOW)
        self.waiting = WaitingKeys(window) if table.admit_after > 1 else None

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.index, self.usage, self.waiting) if part is not None)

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
            is_admitted = counts >= self.table.admit_after
            keys, uses, counts[is_admitted] = keys[is_admitted], uses[is_admitted], 0
        rows = self._make_room(len(keys), [found, *held])
        return Decision(found, keys, rows, uses, seen, counts, len(missing) - int(uses.sum()))

    def _make_room(self, count: int, kept: Sequence[np.ndarray]) -> np.ndarray:
        name, capacity, size = self.table.name, self.table.capacity, self.totals.size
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

    def to_array(self) -> np.ndarray:
        """All that later decisions depend on, as int64. Its length follows from the table's declaration."""
        keys = np.pad(self.keys(), (0, self.table.capacity - self.totals.size))
        scores = NOTHING if self.usage is None else self.usage.scores
        waiting = (NOTHING, NOTHING) if self.waiting is None else self.waiting.oldest_first()
        parts = [np.array([self.seed, *astuple(self.totals)]), keys, scores, *waiting]
        return np.concatenate([[_FORMAT, *map(len, parts)], *parts], dtype=np.int64)

    @classmethod
    def from_array(cls, table: KeyedTable, saved: np.ndarray) -> Self:
        """The inverse of `to_array`. The table may differ from the saved one in all but its capacity."""
        (seed, *totals), keys, scores, waiting_keys, waiting_counts = _split(table, saved)
        self = cls(table, int(seed))
        self.totals = Totals(*map(int, totals))
        rows = np.arange(self.totals.size)
        self.index.add(keys[rows], rows)
        if self.usage is not None and len(scores):
            self.usage.assign(rows, scores[rows])
        if self.waiting is not None:
            self.waiting.append(waiting_keys, waiting_counts)
        return self

    def __reduce__(self) -> Any:
        return self.from_array, (self.table, self.to_array())  # a plain copy would not be aligned


def _split(table: KeyedTable, saved: np.ndarray) -> list[np.ndarray]:
    damaged = ValueError(f"table {table.name!r}: the saved key map is damaged, or is from a later release")
    if saved.dtype != np.int64 or saved.ndim != 1 or len(saved) < 6 or saved[0] != _FORMAT:
        raise damaged
    *parts, rest = np.split(saved[6:], np.cumsum(saved[1:6]))
    header, capacity, scores, waiting, counts = lengths = [len(part) for part in parts]
    if len(rest) or lengths != saved[1:6].tolist() or header != 1 + len(fields(Totals)):
        raise damaged
    if scores not in (0, capacity) or waiting != counts or not 0 <= parts[0][1] <= capacity:
        raise damaged
    if capacity != table.capacity:
        raise ValueError(
            f"table {table.name!r} has a capacity of {table.capacity:,}, but the saved one has {capacity:,}; "
            "te.retrieve and te.load move keys between tables of different capacities"
        )
    return parts
