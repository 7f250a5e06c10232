"""Many tables and features behind one call."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch

from torchtpuemb._threading import Lock
from torchtpuemb.config import Combiner, Feature, KeyedTable, Table
from torchtpuemb.init import Start
from torchtpuemb.lookup.output import Embeddings
from torchtpuemb.lookup.preparing import Prepared
from torchtpuemb.nn import configuration
from torchtpuemb.nn.holder import Holder
from torchtpuemb.nn.homes import Home, empty_weights
from torchtpuemb.nn.module import TableModule
from torchtpuemb.nn.stored import StoredKeyedTable, StoredTable, StoredTables
from torchtpuemb.plan.planner import BoundFeature
from torchtpuemb.proto import TPUEmbeddingConfiguration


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
        dtype, half, backend = self._place(device, dtype, shard_over)
        homes = [Home.of(table, dtype, backend, self._exchange) for table in tables]
        weights = empty_weights([(table.rows, table.dim) for table in tables], homes)
        common = self._exchange, half, Lock()
        stored = [
            (StoredKeyedTable if isinstance(table, KeyedTable) else StoredTable)(table, weight, *common)
            for table, weight in zip(tables, weights, strict=True)
        ]
        self.tables = StoredTables(stored)
        for holder in stored:
            holder._arrive(backend)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for table in self.tables.values():
            table._check_reset()
        for table in self.tables.values():
            table.reset_parameters()

    def forward(self, batch: Mapping[str, Any] | Prepared) -> Embeddings:
        """Look up any of the features. Each is given as `[B]` ids, `[B, K]` ids, or `Bags`."""
        return self._look_up(lambda: batch)

    def _plain_preparer(self) -> Callable[..., Prepared]:
        return self._cohorts().preparer

    @classmethod
    def from_proto(
        cls,
        config: TPUEmbeddingConfiguration,
        *,
        combiners: Combiner | Mapping[str, Combiner],
        sequences: Mapping[str, bool] | None = None,
        features: Sequence[Feature] | None = None,
        initializers: Start | Mapping[str, Start] | None = None,
        initial_slots: Mapping[str, Mapping[str, float]] | None = None,
        storage_dtype: torch.dtype | Mapping[str, torch.dtype] | None = None,
        on_host: bool | Mapping[str, bool] = False,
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
            storage_dtype, on_host: As for `Table`: one for all tables, or some by name.
            placement: `device=`, `dtype=` or `shard_over=`.
        """
        tables = configuration.tables_of(config, combiners, initializers, initial_slots or {})
        tables = configuration.stored_as(tables, storage_dtype=storage_dtype, on_host=on_host)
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

    def _holders(self) -> Sequence[Holder]:
        return self.tables.values()

    def _features(self) -> Sequence[BoundFeature]:
        tables = {name: (number, table.config) for number, (name, table) in enumerate(self.tables.items())}
        return [
            BoundFeature(feature, number, config.rows, config.combiner, order)
            for order, feature in enumerate(self.features.values())
            for number, config in [tables[feature.table]]
        ]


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
