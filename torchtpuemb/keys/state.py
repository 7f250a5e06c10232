"""All that a keyed table has beside its weight."""

import functools
import weakref
from typing import Any

import numpy as np
from torch import Tensor

from torchtpuemb.config import KeyedTable
from torchtpuemb.keys.holds import Holds
from torchtpuemb.keys.map import KeyMap


class Keys:
    def __init__(self, table: KeyedTable) -> None:
        self.table, self.holds = table, Holds(table.name)
        self.latest_misses = 0  # in this process's latest lookup, which may have been an evaluation
        # Those whose slots start afresh with a row. They are in order, so that all hosts act alike.
        # Each has the `moment` at which its slots were last loaded, or None.
        self.optimizers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    @functools.cached_property
    def map(self) -> KeyMap:
        """Made when it is first needed, so that a table on the meta device takes no memory."""
        return KeyMap(self.table, seed=0)

    def moment(self) -> tuple[int, int]:
        """Changes with each lookup in training, and when the map is replaced."""
        return id(self.map), self.map.totals.clock

    def replace(self, key_map: KeyMap, weight: Tensor) -> None:
        """Slots that were trained under other keys start afresh. Those just loaded are for the new keys."""
        if self.optimizers and not np.array_equal(self.map.keys(), key_map.keys()):
            for optimizer, loaded_at in self.optimizers.items():
                if loaded_at != self.moment():
                    optimizer.forget_slots(weight)
        weight.grad = None  # it is of rows, which may now be other keys'
        self.map, self.holds = key_map, Holds(self.table.name)

    def __reduce__(self) -> Any:
        return Keys, (self.table,), {name: value for name, value in vars(self).items() if name == "map"}
