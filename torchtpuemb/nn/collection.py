"""Many tables and features behind one call."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import nn

from torchtpuemb import _torch
from torchtpuemb.config import Combiner, Feature, KeyedTable, Table
from torchtpuemb.init import Initializer, Zeros
from torchtpuemb.keys.map import KeyMap
from torchtpuemb.keys.state import Keys
from torchtpuemb.nn import configuration, storage
from torchtpuemb.nn.groups import Binding, Options
from torchtpuemb.nn.module import TableModule
from torchtpuemb.nn.output import Embeddings
from torchtpuemb.nn.requests import Prepared, Preparer
from torchtpuemb.nn.stock_optimizers import watch_stock_optimizers
from torchtpuemb.nn.storage import Weighted
from torchtpuemb.proto import TPUEmbeddingConfiguration
from torchtpuemb.rules import protos
from torchtpuemb.traits import Traits


class StoredTable(Weighted):
    """One table of a collection: its `config` and its `weight`."""

    def __init__(self, config: Table | KeyedTable, weight: torch.Tensor, keys: Keys | None = None) -> None:
        super().__init__()
        self.config = config
        self._traits = Traits(config.name, config.optimizer, config.initial_slots, keys=keys)
        if config.optimizer is not None:
            self._traits.follow(protos.rule_of(config.optimizer), protos.settings_of(config.optimizer))
        self.weight = nn.Parameter(weight)

    def reset_parameters(self) -> None:
        storage.initialize(self.weight, self.config.starting_values())

    def extra_repr(self) -> str:
        return f"{self.config.rows}, {self.config.dim}, combiner={self.config.combiner!r}"


class StoredKeyedTable(StoredTable):
    """A keyed table. The first rows of its `weight` belong to its `keys()`."""

    def __init__(self, config: KeyedTable, weight: torch.Tensor) -> None:
        self._keys = Keys(config)
        super().__init__(config, weight, self._keys)

    def _attach_traits(self) -> None:
        super()._attach_traits()
        watch_stock_optimizers()  # also in a process that only unpickles the module

    def reset_parameters(self) -> None:
        """Forget all keys."""
        if not self.weight.is_meta:
            seed = storage.initialize(self.weight, Zeros())
            self.replace_map(KeyMap(self._keys.table, seed))

    def keys(self) -> torch.Tensor:
        """The key of each row that is in use, as int64 on the CPU."""
        return torch.from_numpy(self._keys.map.keys())

    def get_extra_state(self) -> torch.Tensor:
        return torch.from_numpy(self._keys.map.to_array())

    def set_extra_state(self, state: torch.Tensor) -> None:
        self.replace_map(self.parse_map(state))

    def parse_map(self, state: torch.Tensor) -> KeyMap:
        return KeyMap.from_array(self._keys.table, state.numpy(force=True))

    def replace_map(self, key_map: KeyMap) -> None:
        self._keys.replace(key_map, self.weight)
        self._traits.hits = None

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Both the rows and their keys, or neither."""
        weight, keys = state_dict.get(f"{prefix}weight"), state_dict.get(prefix + _torch.EXTRA_STATE)
        if keys is not None:
            self.parse_map(keys)
        if (weight is None) != (keys is None) or (weight is not None and weight.shape != self.weight.shape):
            raise RuntimeError(
                f"keyed table {self.config.name!r} needs both {prefix}weight, of shape "
                f"{list(self.weight.shape)}, and its keys in {prefix}{_torch.EXTRA_STATE}; "
                "te.load moves rows by key"
            )
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        table = self._keys.table
        return f"{super().extra_repr()}, admit_after={table.admit_after}, evict={table.evict!r}"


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


class EmbeddingCollection(TableModule):
    """Tables, and the features that read them. All tables of one width cost about what one does.

    Args:
        tables: Each becomes the parameter `tables[name].weight`.
        features: What `forward` may be given. By default each table has one, of the same name.
        shard_over: A torch_xla `Mesh` or a `ProcessGroup` to deal the rows over.
    """

    def __init__(
        self,
        tables: Sequence[Table | KeyedTable],
        features: Sequence[Feature] | None = None,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
        shard_over: Any = None,
    ) -> None:
        super().__init__()
        tables = list(tables)
        features = (
            [Feature(table.name, table.name) for table in tables] if features is None else list(features)
        )
        _check_names(tables, features)
        self.features = {feature.name: feature for feature in features}
        self.config: TPUEmbeddingConfiguration | None = None  # the proto that it was made from
        dtype, device = self._settle(device, dtype, shard_over)
        weights = storage.empty_tables(
            [(table.rows, table.dim) for table in tables], dtype, device, self._exchange
        )
        stored = [
            StoredKeyedTable(table, weight) if isinstance(table, KeyedTable) else StoredTable(table, weight)
            for table, weight in zip(tables, weights, strict=True)
        ]
        self.tables = StoredTables(stored)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for table in self.tables.values():
            table.reset_parameters()

    def forward(self, batch: Mapping[str, Any] | Prepared) -> Embeddings:
        """Look up any of the features. Each is given as `[B]` ids, `[B, K]` ids, or `Bags`."""
        return Embeddings(self.features, self._exchange, *self._look_up(lambda: batch))

    def preparer(self) -> Preparer:
        """A function that does the host's share of a lookup ahead of time, in a thread or a worker."""
        return self._groups().preparer

    @classmethod
    def from_proto(
        cls,
        config: TPUEmbeddingConfiguration,
        *,
        combiners: Combiner | Mapping[str, Combiner],
        sequences: Mapping[str, bool] | None = None,
        features: Sequence[Feature] | None = None,
        initializers: Initializer | Mapping[str, Initializer] | None = None,
        initial_slots: Mapping[str, Mapping[str, float]] | None = None,
        **placement: Any,
    ) -> Self:
        """The tables and features of a TensorFlow config. The other arguments are what it leaves open.

        Args:
            combiners: One for all tables, or one for each by name.
            sequences: For each feature whose `input_shape` has two axes or more, whether the last is a
                sequence. A longer one keeps its first ids.
            features: In place of the config's. An old config lists none, and gets one for each table.
            initializers: One for all tables, or some by name.
            initial_slots: Starting values of slots, by table and slot.
            placement: `device=`, `dtype=` or `shard_over=`.
        """
        tables = configuration.tables_of(config, combiners, initializers, initial_slots or {})
        features = configuration.features_of(config, sequences or {}) if features is None else features
        collection = cls(tables, features, **placement)
        collection.config = TPUEmbeddingConfiguration()
        collection.config.CopyFrom(config)
        return collection

    def to_proto(self, batch_size: int | None = None) -> TPUEmbeddingConfiguration:
        """The config that describes this collection, with the optimizers that its tables declare.

        Args:
            batch_size: Examples for each core. It is needed unless the collection was made from a proto.
        """
        tables = [table.config for table in self.tables.values()]
        return configuration.to_proto(tables, list(self.features.values()), batch_size, self.config)

    def _holders(self) -> Sequence[Weighted]:
        return self.tables.values()

    def _declaration(self) -> None:
        return None

    def _bindings(self) -> tuple[Sequence[Binding], Options]:
        numbers = {name: number for number, name in enumerate(self.tables)}
        return [
            Binding(feature, numbers[feature.table], self.tables[feature.table].config.combiner)
            for feature in self.features.values()
        ], Options()


def _check_names(tables: Sequence[Table | KeyedTable], features: Sequence[Feature]) -> None:
    if not tables:
        raise ValueError("a collection needs at least one table")
    for kind, declared in (("table", tables), ("feature", features)):
        for name, count in Counter(item.name for item in declared).items():
            if count > 1:
                raise ValueError(f"{count} {kind}s are named {name!r}")
    names = dict.fromkeys(table.name for table in tables)
    for feature in features:
        if feature.table not in names:
            raise ValueError(
                f"feature {feature.name!r}: there is no table {feature.table!r}; the tables are {list(names)}"
            )
