"""All that a keyed table has beside its weight."""

import functools
import weakref
from typing import Any

from torchtpuemb.config import KeyedTable
from torchtpuemb.keys.holds import Holds
from torchtpuemb.keys.map import KeyMap


class Keys:
    def __init__(self, table: KeyedTable) -> None:
        self.table, self.holds = table, Holds(table.name)
        self.latest_misses = 0  # in this process's latest lookup, which may have been an evaluation
        # Those whose slots start afresh with a row. It is an ordered set, so that all hosts act alike.
        self.optimizers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()

    @functools.cached_property
    def map(self) -> KeyMap:
        """Made when it is first needed, so that a table on the meta device takes no memory."""
        return KeyMap(self.table, seed=0)

    def replace(self, key_map: KeyMap) -> None:
        self.map, self.holds = key_map, Holds(self.table.name)

    def __reduce__(self) -> Any:
        return Keys, (self.table,), {name: value for name, value in vars(self).items() if name == "map"}
