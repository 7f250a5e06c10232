"""The `ids=` of a load or a retrieve, which names rows one by one in place of a shard."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from torch import Tensor

from torchtpuemb.bags import tensor_of_ids
from torchtpuemb.transfer.catalog import NamedTable, check_has_values

GivenIds = Tensor | np.ndarray | Sequence[int]


class IdList:
    """Some ids of a table, or keys of a keyed one, in order. Ranks compare theirs by value."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    @classmethod
    def of(cls, table: NamedTable, given: GivenIds) -> Self:
        """A checked copy of what the user gave."""
        array = _as_array(table, given)
        if array.size and array.dtype.kind not in "iu":
            raise TypeError(f"{table}: ids must be integers, not {given!r:.60}; te.hash_ids hashes strings")
        if array.ndim != 1:
            raise ValueError(f"{table}: ids must have shape [N], not {list(array.shape)}")
        length = len(table.weight)
        if not table.keys and array.size and len(outside := array[(array < 0) | (array >= length)]):
            raise IndexError(f"id {outside[0]} is outside {table} (rows 0..{length - 1})")
        return cls(array.astype(np.int64))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IdList) and np.array_equal(self.array, other.array)

    def __hash__(self) -> int:
        return hash(self.array.tobytes())

    def __str__(self) -> str:
        return f"ids {np.array2string(self.array, threshold=6, separator=', ')}"


def _as_array(table: NamedTable, given: Any) -> np.ndarray:
    if isinstance(given, Tensor):
        check_has_values(f"{table}: ids=", given)
    try:
        ids = tensor_of_ids(given) if isinstance(given, list | tuple) else given
        return ids.numpy(force=True) if isinstance(ids, Tensor) else np.asarray(ids)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return np.array([None])  # which is refused as not integers
