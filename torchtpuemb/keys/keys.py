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


class SlotOwner(Protocol):
    """An optimizer's part in a keyed table. Its slots belong to keys, and not to rows."""

    def slot_starts(self) -> list[SlotStart]: ...

    def start_afresh(self) -> None: ...


class Keys:
    """A keyed table's map, with the lookups and the optimizers that depend on it.

    Args:
        lock: That of the table's module. It is held while any of this changes.
        saved: The map to start from. By default it is empty.
    """

    def __init__(self, config: KeyedTable, lock: Lock, saved: SavedMap | None = None) -> None:
        self.config, self.lock, self.holds, self._saved = config, lock, Holds(config.name, lock), saved
        self.latest_misses = 0  # in this process's latest lookup, which may have been an evaluation
        # They are in order, so that all hosts act alike. Each has the moment of its latest load, or None.
        self.owners: weakref.WeakKeyDictionary[SlotOwner, Any] = weakref.WeakKeyDictionary()
        self._displaced: tuple[np.ndarray, weakref.WeakSet[SlotOwner]] | None = None

    @functools.cached_property
    def map(self) -> KeyMap:
        """The map itself. It is made when first needed, so a table on the meta device takes no memory."""
        saved, self._saved = self._saved, None
        return KeyMap(self.config, seed=0) if saved is None else KeyMap.from_saved(self.config, saved)

    def saved(self) -> SavedMap:
        """The map as it is now."""
        with self.lock:
            return self._saved or self.map.saved()

    def note_load(self, owner: SlotOwner) -> None:
        """`owner` has loaded its slots. If a map is loaded next, they are for that one's keys."""
        self.owners[owner] = self._moment()

    def _moment(self) -> tuple[int, int]:
        return id(self.map), self.map.totals.clock

    def replace(self, key_map: KeyMap) -> None:
        """Take another map. It costs the slots nothing if the earlier keys are back before `settle`."""
        with self.lock:
            if self._displaced is None:
                trained = [owner for owner, loaded_at in self.owners.items() if loaded_at != self._moment()]
                self._displaced = self.saved().keys, weakref.WeakSet(trained)
            self.map, self._saved = key_map, None

    def settle(self) -> None:
        """Before training goes on: drop the slots, gradients and holds that were for other keys."""
        if self._displaced is not None:
            with self.lock:
                (keys, trained), self._displaced = self._displaced, None
                if not np.array_equal(keys, self.map.keys()):
                    self.holds = Holds(self.config.name, self.lock)
                    for owner in trained:
                        owner.start_afresh()

    def __reduce__(self) -> Any:
        is_made = self._saved is not None or "map" in vars(self)
        return _unpickled, (self.config, self.lock, torch.from_numpy(self.saved().array) if is_made else None)


def _unpickled(config: KeyedTable, lock: Lock, array: Tensor | None) -> Keys:
    return Keys(config, lock, None if array is None else SavedMap(config, array.numpy(force=True)))


torch.serialization.add_safe_globals([_unpickled])
