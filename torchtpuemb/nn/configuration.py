"""Between `TPUEmbeddingConfiguration` and tables and features."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torchtpuemb.config import Feature, KeyedTable, Table
from torchtpuemb.proto import OptimizationParameters, TPUEmbeddingConfiguration
from torchtpuemb.proto.checks import check_optimizers, table_names


def _by_name(argument: str, given: Any, names: Collection[str]) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        return dict.fromkeys(names, given)
    if unknown := given.keys() - set(names):
        raise ValueError(f"{argument}= names {min(unknown)!r}, but the choices are {list(names)}")
    return given


def tables_of(
    config: TPUEmbeddingConfiguration, combiners: Any, initializers: Any, initial_slots: Any
) -> list[Table]:
    if not config.table_descriptor:
        raise ValueError("the config has no table_descriptor")
    check_optimizers(config)
    names = table_names(config)
    combiners, initializers = (
        _by_name("combiners", combiners, names),
        _by_name("initializers", initializers, names),
    )
    initial_slots = _by_name("initial_slots", initial_slots, names)
    if missing := [name for name in names if name not in combiners]:
        raise ValueError(f"a config holds no combiners, and combiners= lacks the tables {missing}")
    return [
        Table(
            name,
            table.vocabulary_size,
            table.dimension,
            combiners[name],
            initializer=initializers.get(name),
            optimizer=OptimizationParameters.FromString(table.optimization_parameters.SerializeToString())
            if table.HasField("optimization_parameters")
            else None,
            initial_slots=initial_slots.get(name, {}),
        )
        for name, table in zip(names, config.table_descriptor, strict=True)
    ]


def stored_as(tables: list[Table], **options: Any) -> list[Table]:
    """The tables with these fields, each of which has one value for all, or some by name."""
    for option, given in options.items():
        values = _by_name(option, given, [table.name for table in tables])
        tables = [replace(one, **{option: values[one.name]}) if one.name in values else one for one in tables]
    return tables


def features_of(config: TPUEmbeddingConfiguration, sequences: Any) -> list[Feature]:
    tables = table_names(config)
    described = config.feature_descriptor
    names = [feature.name or f"feature_{number}" for number, feature in enumerate(described)]
    sequences = _by_name("sequences", sequences, names)
    if not described:
        return [Feature(table, table) for table in tables]

    features = []
    for name, feature in zip(names, described, strict=True):
        if not 0 <= feature.table_id < len(tables):
            raise ValueError(
                f"feature {name!r}: table_id is {feature.table_id}, but there are {len(tables)} tables"
            )
        if min(feature.input_shape, default=0) <= 0:
            raise ValueError(
                f"feature {name!r}: input_shape must have sizes above 0, not {list(feature.input_shape)}"
            )
        table, inner = tables[feature.table_id], tuple(feature.input_shape[1:])
        if inner and name not in sequences:
            raise ValueError(
                f"feature {name!r}: the input_shape {list(feature.input_shape)} may end in a sequence or in "
                f"more bags; say which with sequences={{{name!r}: True or False}}"
            )
        if sequences.get(name) and not inner:
            raise ValueError(
                f"feature {name!r}: the input_shape {list(feature.input_shape)} has no axis for a sequence"
            )
        if sequences.get(name):
            features.append(
                Feature(name, table, max_sequence_length=inner[-1], keep="first", bags_per_example=inner[:-1])
            )
        else:
            features.append(Feature(name, table, bags_per_example=inner))
    return features


def to_proto(
    tables: Sequence[Table | KeyedTable],
    features: Sequence[Feature],
    batch_size: int | None,
    source: TPUEmbeddingConfiguration | None,
) -> TPUEmbeddingConfiguration:
    if keyed := [table.name for table in tables if isinstance(table, KeyedTable)]:
        raise ValueError(
            f"a config cannot hold the keyed tables {keyed}; use te.Table and te.hash_ids(rows=)"
        )
    config = TPUEmbeddingConfiguration(num_hosts=1, num_tensor_cores=1)
    if source is not None:
        config.CopyFrom(source)
    if batch_size is None:
        if source is None:
            raise TypeError("a config holds the batch size of each core, so to_proto() needs batch_size=")
        return config

    for field in ("table_descriptor", "feature_descriptor", "batch_size_per_tensor_core"):
        config.ClearField(field)
    trains = any(table.optimizer is not None for table in tables)
    config.mode = config.mode or (config.TRAINING if trains else config.INFERENCE)
    for table in tables:
        config.table_descriptor.add(
            name=table.name,
            vocabulary_size=table.rows,
            dimension=table.dim,
            optimization_parameters=table.optimizer,
        )
    for feature in features:
        length = [feature.max_sequence_length] if feature.max_sequence_length else []
        shape = [batch_size, *feature.bags_per_example, *length]
        config.feature_descriptor.add(
            name=feature.name, table_id=table_names(config).index(feature.table), input_shape=shape
        )
    check_optimizers(config)
    return config
