"""All that a keyed table has beside its rows."""

import functools
import weakref
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from torchtpuemb._threading import Lock
from torchtpuemb.config import KeyedTable
from torchtpuemb.keys.holds import Holds
from torchtpuemb.keys.map import KeyMap, SavedMap


class SlotStart(NamedTuple):
    """A slot of a keyed table, and what a new key finds in it."""

    slot: Tensor
    per_row: bool
    value: float | None  # None for the key's weights


class SlotKeeper(Protocol):
    """The optimizer of a keyed table, as the keys see it. Its slots belong to keys, and not to rows."""

    def slot_starts(self) -> list[SlotStart]: ...

    def start_afresh(self) -> None: ...


class Keys:
    """A keyed table's map, with the lookups and the optimizers that depend on it.

    Args:
        lock: That of the table's module. It is held while any of this changes.
        saved: The map to start from. By default it is empty.
    """

    admitting_writes = 0  # how much of the weight's version is due to new keys' rows

    def __init__(self, config: KeyedTable, lock: Lock, saved: SavedMap | None = None) -> None:
        self.config, self.lock, self.holds, self._saved = config, lock, Holds(config.name, lock), saved
        self.latest_misses = 0  # in this process's latest lookup, which may have been an evaluation
        # They are in order, so that all hosts act alike. Each has the moment of its latest load, or None.
        self.keepers: weakref.WeakKeyDictionary[SlotKeeper, Any] = weakref.WeakKeyDictionary()
        self._displaced: tuple[np.ndarray, weakref.WeakSet[SlotKeeper]] | None = None
        # How the rows came about, for `averaging.py`.
        self.is_computed = False  # whether they are values that were computed from a table, and not a table
        self.is_average, self.gain = False, 1.0
        self.newcomers: Any = None

    @functools.cached_property
    def map(self) -> KeyMap:
        """The map itself. It is made when first needed, so a table on the meta device takes no memory."""
        saved, self._saved = self._saved, None
        return KeyMap(self.config, seed=0) if saved is None else KeyMap.from_saved(self.config, saved)

    def saved(self) -> SavedMap:
        """The map as it is now."""
        with self.lock:
            return self._saved or self.map.saved()

    def _saved_if_made(self) -> SavedMap | None:
        return self.saved() if self._saved is not None or "map" in vars(self) else None

    def copied(self, config: KeyedTable | None = None) -> "Keys":
        """The keys as they are now: for values computed from the rows, or for a table of `config`."""
        twin = Keys(config or self.config, self.lock, self._saved_if_made())
        twin.is_computed, twin.is_average = config is None, self.is_average
        return twin

    def handed_over(self) -> "Keys":
        """The keys of the same table in other memory. These stay as they are, for the rows left behind."""
        heir = object.__new__(Keys)
        vars(heir).update(vars(self))
        left = vars(self.copied())
        vars(self).clear()
        vars(self).update(left)
        return heir

    @property
    def admits(self) -> bool:
        """Whether lookups may change the map. An average follows the model's, unless it is trained."""
        return not self.is_average or bool(self.keepers)

    def note_load(self, keeper: SlotKeeper) -> None:
        """`keeper` has loaded its slots. If a map is loaded next, they are for that one's keys."""
        self.keepers[keeper] = self._moment()

    def _moment(self) -> tuple[int, int]:
        return id(self.map), self.map.totals.clock

    def replace(self, key_map: KeyMap) -> None:
        """Take another map. It costs the slots nothing if the earlier keys are back before `settle`."""
        with self.lock:
            if self._displaced is None:
                trained = [
                    keeper for keeper, loaded_at in self.keepers.items() if loaded_at != self._moment()
                ]
                self._displaced = self.saved().keys, weakref.WeakSet(trained)
            self.map, self._saved = key_map, None

    def settle(self) -> None:
        """Before training goes on: drop the slots, gradients and holds that were for other keys."""
        if self._displaced is not None:
            with self.lock:
                (keys, trained), self._displaced = self._displaced, None
                if not np.array_equal(keys, self.map.keys()):
                    self.holds = Holds(self.config.name, self.lock)
                    for keeper in trained:
                        keeper.start_afresh()

    def __reduce__(self) -> Any:
        saved = self._saved_if_made()
        origin = {"is_computed": self.is_computed, "is_average": self.is_average, "gain": self.gain}
        return _unpickled, (self.config, self.lock, saved and torch.from_numpy(saved.array), origin)


def _unpickled(config: KeyedTable, lock: Lock, array: Tensor | None, origin: dict[str, Any]) -> Keys:
    keys = Keys(config, lock, None if array is None else SavedMap(config, array.numpy(force=True)))
    vars(keys).update(origin)
    return keys


torch.serialization.add_safe_globals([_unpickled])
