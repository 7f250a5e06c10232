"""The tables of a collection, as its submodules."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchtpuemb import _torch
from torchtpuemb._threading import Lock, uninterrupted
from torchtpuemb.config import KeyedTable, Table
from torchtpuemb.distributed.exchange import Exchange
from torchtpuemb.init import FromArray, Zeros, naming
from torchtpuemb.keys.keys import Keys
from torchtpuemb.keys.map import KeyMap, SavedMap
from torchtpuemb.keys.tensors import MapTensor, keys_of, with_keys
from torchtpuemb.lookup.cohort import TableInUse
from torchtpuemb.nn.holder import Holder
from torchtpuemb.stock_optimizers import watch_stock_optimizers
from torchtpuemb.table import EmbeddingTable, Quantization


class StoredTable(Holder):
    """One table of a collection: its `config` and its `weight`."""

    # Keeps the starting values of a table from `meta` alive until it is used: `apply` resets it twice.
    _awaited: FromArray | None = None
    _was_reset = False

    def __init__(
        self,
        config: Table | KeyedTable,
        weight: Tensor,
        exchange: Exchange,
        half: torch.dtype | None,
        lock: Lock,
    ) -> None:
        super().__init__()
        if isinstance(config.initializer, FromArray):
            self._awaited = config.initializer if weight.is_meta else None
            config = replace(config, initializer=config.initializer.weakened())
        self.config, self._exchange, self._half = config, exchange, half
        keys = Keys(config, lock) if isinstance(config, KeyedTable) else None
        self._table = EmbeddingTable(config, nn.Parameter(with_keys(weight, keys)), lock, keys)
        self.weight = self._table.weight

    def in_use(self, weight: Tensor) -> TableInUse:
        if "weight" in vars(self):
            raise RuntimeError(
                f"table {self.config.name!r} has a weight that a forward hook computes, as under pruning, "
                "but a collection's tables are never called; use torch.nn.utils.parametrize"
            )
        if self._awaited and self._was_reset:
            self._awaited = None
        return super().in_use(weight)

    def _check_reset(self) -> None:
        """Raise if the values that `reset_parameters` needs are gone."""
        if (
            isinstance(start := self._awaited or self.config.initializer, FromArray)
            and not self.weight.is_meta
        ):
            with naming(self.config.name):
                start.required_values()

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:
            self._initialize(self._awaited or self.config.starting_values())
            self._was_reset = True

    def _note_load(self, quantization: Quantization | None, rounding: Tensor | None) -> None:
        super()._note_load(quantization, rounding)
        self._awaited = self._awaited if self.weight.is_meta else None

    def extra_repr(self) -> str:
        return f"{self.config.rows}, {self.config.dim}, combiner={self.config.combiner!r}"


class StoredKeyedTable(StoredTable):
    """A keyed table of a collection. The first rows of its `weight` belong to its `keys()`."""

    config: KeyedTable

    @property
    def _keys(self) -> Keys:
        watch_stock_optimizers()  # here, since a process may only unpickle the module
        return self._table.keys  # type: ignore[return-value]

    def reset_parameters(self) -> None:
        """Empty the table: forget all keys, and set all rows to 0."""
        if not self.weight.is_meta:
            self._table.replace_keys(KeyMap(self._keys.config, self._initialize(Zeros())))

    def keys(self) -> Tensor:
        """The key of each row that is in use, as int64 on the CPU."""
        return torch.from_numpy(self._keys.map.keys())

    def in_use(self, weight: Tensor) -> TableInUse:
        if "weight" not in _torch.own_parameters(self):
            raise RuntimeError(
                f"the keyed table {self.config.name!r} cannot be parametrized or pruned, since new keys' "
                "rows are written straight into its weight; apply the function to its outputs"
            )
        # `functional_call` may be given another table's weight, or a whole `state_dict`.
        keys, given = keys_of(weight) or self._keys, vars(self).get(_torch.EXTRA_STATE)
        if given is not None and not keys_of(weight):
            keys = Keys(self.config, keys.lock, SavedMap(self.config, given.numpy(force=True)))
        return Holder.in_use(self, weight)._replace(keys=keys)

    def get_extra_state(self) -> Tensor:
        return MapTensor(self._keys)

    def set_extra_state(self, state: Tensor) -> None:
        self._table.replace_keys(self.parse_map(state))

    def parse_map(self, state: Tensor) -> KeyMap:
        return KeyMap.from_saved(self.config, SavedMap(self.config, state.numpy(force=True)))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Load both the rows and their keys, or neither."""
        weight, keys = state_dict.get(f"{prefix}weight"), state_dict.get(prefix + _torch.EXTRA_STATE)
        if keys is not None:
            saved = SavedMap(self.config, keys.numpy(force=True))
        if (weight is None) != (keys is None) or (weight is not None and weight.shape != self.weight.shape):
            raise RuntimeError(
                f"keyed table {self.config.name!r} needs both {prefix}weight, of shape "
                f"{list(self.weight.shape)}, and its keys in {prefix}{_torch.EXTRA_STATE}; "
                "te.load moves rows by key"
            )
        if (known := weight is not None and keys_of(weight)) and not np.array_equal(
            known.saved().keys, saved.keys
        ):
            # The rows have been averaged with newer ones since the map was copied.
            state_dict[prefix + _torch.EXTRA_STATE] = MapTensor(known)
        with self._table.lock, uninterrupted():
            super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, admit_after={self.config.admit_after}, evict={self.config.evict!r}"


class StoredTables(nn.Module):
    """A collection's tables by name. Unlike `nn.ModuleDict`, it takes any name."""

    def __init__(self, tables: Sequence[StoredTable]) -> None:
        super().__init__()
        self._by_name = {table.config.name: table for table in tables}
        for name, table in self._by_name.items():
            key = name.replace("%", "%25").replace(".", "%2E")
            self.add_module(f"{key}%" if hasattr(self, key) else key, table)

    def __getitem__(self, name: str) -> StoredTable:
        if name not in self._by_name:
            raise KeyError(f"there is no table {name!r}; the tables are {', '.join(map(repr, self))}")
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def keys(self) -> list[str]:
        return list(self._by_name)

    def values(self) -> list[StoredTable]:
        return list(self._by_name.values())

    def items(self) -> list[tuple[str, StoredTable]]:
        return list(self._by_name.items())
