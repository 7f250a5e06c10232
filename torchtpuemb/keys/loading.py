"""The keys by which `te.load` and `te.retrieve` name a keyed table's rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from torchtpuemb.keys.index import ABSENT
from torchtpuemb.keys.map import KeyMap

KEYS = "keys"  # their name among the weights and slots


def as_keys(owner: object, given: Any) -> np.ndarray:
    keys = given.numpy(force=True) if isinstance(given, Tensor) else given
    if not isinstance(keys, np.ndarray) or keys.dtype not in (np.int64, np.uint64) or keys.ndim != 1:
        raise TypeError(f"{owner}: {KEYS} must be a vector of int64 or uint64, not {given!r:.60}")
    return np.array(keys).view(np.int64)


def rows_of_keys(key_map: KeyMap, keys: np.ndarray) -> np.ndarray:
    rows, name = key_map.index.find(keys), key_map.config.name
    if len(unknown := keys[rows == ABSENT]):
        raise KeyError(
            f"table {name!r} has no row for {len(unknown):,} of the {len(keys):,} keys, such as "
            f"{unknown[0]}; torch.isin(ids, tables[{name!r}].keys()) finds those that have one"
        )
    return rows


def repeated_id(ids: np.ndarray) -> int | None:
    """The least of the ids or keys that occur more than once, if any does."""
    ordered = np.sort(ids)
    return next(map(int, ordered[1:][ordered[1:] == ordered[:-1]]), None)


def check_fit(key_map: KeyMap, of_ranks: Sequence[np.ndarray]) -> None:
    """Raise unless the keys that all ranks give can be inserted."""
    keys = np.concatenate(of_ranks)
    name, capacity, size = key_map.config.name, key_map.config.capacity, key_map.totals.size
    if (repeated := repeated_id(keys)) is not None:
        raise ValueError(f"table {name!r}: the key {repeated} is given more than once")
    if size + (new := np.count_nonzero(key_map.index.find(keys) == ABSENT)) > capacity:
        raise ValueError(
            f"table {name!r} holds {size:,} keys, and {new:,} more would exceed its capacity of "
            f"{capacity:,}; load them into a larger table, or empty this one with reset_parameters()"
        )
