"""Columns that are written alike, read as one. With few rows, the time goes into calls and not values."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import pyarrow as pa

from torchtpuemb.jobs.data import ids
from torchtpuemb.jobs.data.chunk import Chunk
from torchtpuemb.jobs.data.column import Column, clean

_PLAIN_NAMES = (
    "null",
    "bool",
    "string",
    "large_string",
    "float",
    "double",
    "int8",
    "int16",
    "int32",
    "int64",
)
_PLAIN_TYPES = {pa.type_for_alias(name).id for name in _PLAIN_NAMES}  # which have no parameters
_NULL = pa.null().id


class ChunkColumns:
    """A chunk's columns, each cleaned once, however many features read it.

    Args:
        most: How many may be joined. An error about joined ones does not name the right row or column.
    """

    def __init__(self, chunk: Chunk, most: int) -> None:
        self._chunk, self._most, self._layout = chunk, most, chunk.source.layout
        self._spellings = {name: own.SerializeToString() for name, own in self._layout.spellings.items()}
        self._types = {name: values.type.id for name, values in chunk.arrays.items()}
        self._groups: dict[tuple[str, ...], list[tuple[list[int], Column]]] = {}
        self._columns: dict[tuple[str, ...], Column] = {}
        self._bag_items: dict[str, ids.BagItems] = {}

    def one(self, name: str) -> Column:
        return self._joined((name,))

    def bag_items(self, name: str) -> ids.BagItems:
        if name not in self._bag_items:
            self._bag_items[name] = ids.bag_items(self.one(name))
        return self._bag_items[name]

    def alike(self, names: Sequence[str]) -> list[tuple[list[int], Column]]:
        """Groups of positions in `names`, each with the values of those columns end to end."""
        if (key := tuple(names)) not in self._groups:
            self._groups[key] = [
                (positions, self._joined(tuple([names[position] for position in positions])))
                for group in self._grouped(names)
                for positions in (
                    group[start : start + self._most] for start in range(0, len(group), self._most)
                )
            ]
        return self._groups[key]

    def _grouped(self, names: Sequence[str]) -> Iterable[list[int]]:
        """By type and spelling. A column without values goes with those of any type."""
        types = [self._types.get(name, _NULL) for name in names]
        usual = next((kind for kind in types if kind != _NULL and kind in _PLAIN_TYPES), _NULL)
        if not self._spellings and {usual, _NULL}.issuperset(types):
            return [list(range(len(names)))]
        groups = defaultdict[object, list[int]](list)
        for position, (name, kind) in enumerate(zip(names, types, strict=True)):
            key = (usual if kind == _NULL else kind, self._spellings.get(name))
            groups[key if kind in _PLAIN_TYPES else position].append(position)
        return groups.values()

    def _joined(self, names: tuple[str, ...]) -> Column:
        if names not in self._columns:
            self._columns[names] = self._join(names) if len(names) > 1 else self._chunk.column(names[0])
        return self._columns[names]

    def _join(self, names: tuple[str, ...]) -> Column:
        arrays = [
            self._chunk.arrays[name] if self._types.get(name, _NULL) != _NULL else None for name in names
        ]
        absent = pa.nulls(
            len(self._chunk), next((values.type for values in arrays if values is not None), None)
        )
        values = pa.concat_arrays([absent if values is None else values for values in arrays])
        return Column(names[0], clean(values, self._layout), self._layout, str)
