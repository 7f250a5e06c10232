from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class BundleHeader(_message.Message):
    __slots__ = ("num_shards", "endianness", "version")
    class Version(_message.Message):
        __slots__ = ("producer", "min_consumer")
        PRODUCER_FIELD_NUMBER: _ClassVar[int]
        MIN_CONSUMER_FIELD_NUMBER: _ClassVar[int]
        producer: int
        min_consumer: int
        def __init__(self, producer: _Optional[int] = ..., min_consumer: _Optional[int] = ...) -> None: ...
    NUM_SHARDS_FIELD_NUMBER: _ClassVar[int]
    ENDIANNESS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    num_shards: int
    endianness: int
    version: BundleHeader.Version
    def __init__(self, num_shards: _Optional[int] = ..., endianness: _Optional[int] = ..., version: _Optional[_Union[BundleHeader.Version, _Mapping]] = ...) -> None: ...

class BundleEntry(_message.Message):
    __slots__ = ("dtype", "shape", "shard_id", "offset", "size", "crc32c", "slices")
    class Shape(_message.Message):
        __slots__ = ("dim",)
        class Dim(_message.Message):
            __slots__ = ("size",)
            SIZE_FIELD_NUMBER: _ClassVar[int]
            size: int
            def __init__(self, size: _Optional[int] = ...) -> None: ...
        DIM_FIELD_NUMBER: _ClassVar[int]
        dim: _containers.RepeatedCompositeFieldContainer[BundleEntry.Shape.Dim]
        def __init__(self, dim: _Optional[_Iterable[_Union[BundleEntry.Shape.Dim, _Mapping]]] = ...) -> None: ...
    class Slice(_message.Message):
        __slots__ = ("extent",)
        class Extent(_message.Message):
            __slots__ = ("start", "length")
            START_FIELD_NUMBER: _ClassVar[int]
            LENGTH_FIELD_NUMBER: _ClassVar[int]
            start: int
            length: int
            def __init__(self, start: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...
        EXTENT_FIELD_NUMBER: _ClassVar[int]
        extent: _containers.RepeatedCompositeFieldContainer[BundleEntry.Slice.Extent]
        def __init__(self, extent: _Optional[_Iterable[_Union[BundleEntry.Slice.Extent, _Mapping]]] = ...) -> None: ...
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SHARD_ID_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    CRC32C_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    dtype: int
    shape: BundleEntry.Shape
    shard_id: int
    offset: int
    size: int
    crc32c: int
    slices: _containers.RepeatedCompositeFieldContainer[BundleEntry.Slice]
    def __init__(self, dtype: _Optional[int] = ..., shape: _Optional[_Union[BundleEntry.Shape, _Mapping]] = ..., shard_id: _Optional[int] = ..., offset: _Optional[int] = ..., size: _Optional[int] = ..., crc32c: _Optional[int] = ..., slices: _Optional[_Iterable[_Union[BundleEntry.Slice, _Mapping]]] = ...) -> None: ...

class SparseCoreTableLayout(_message.Message):
    __slots__ = ("table_name", "stacked_table_name", "num_sparse_cores", "num_partitions", "total_rows_per_sparse_core_shard", "unsharded_shape", "unsharded_padded_shape", "sparse_core_shard_row_offset", "sparse_core_shard_rotation", "per_sparse_core_batch_size", "num_features", "fdo_key")
    TABLE_NAME_FIELD_NUMBER: _ClassVar[int]
    STACKED_TABLE_NAME_FIELD_NUMBER: _ClassVar[int]
    NUM_SPARSE_CORES_FIELD_NUMBER: _ClassVar[int]
    NUM_PARTITIONS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_ROWS_PER_SPARSE_CORE_SHARD_FIELD_NUMBER: _ClassVar[int]
    UNSHARDED_SHAPE_FIELD_NUMBER: _ClassVar[int]
    UNSHARDED_PADDED_SHAPE_FIELD_NUMBER: _ClassVar[int]
    SPARSE_CORE_SHARD_ROW_OFFSET_FIELD_NUMBER: _ClassVar[int]
    SPARSE_CORE_SHARD_ROTATION_FIELD_NUMBER: _ClassVar[int]
    PER_SPARSE_CORE_BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    NUM_FEATURES_FIELD_NUMBER: _ClassVar[int]
    FDO_KEY_FIELD_NUMBER: _ClassVar[int]
    table_name: str
    stacked_table_name: str
    num_sparse_cores: int
    num_partitions: int
    total_rows_per_sparse_core_shard: int
    unsharded_shape: _containers.RepeatedScalarFieldContainer[int]
    unsharded_padded_shape: _containers.RepeatedScalarFieldContainer[int]
    sparse_core_shard_row_offset: int
    sparse_core_shard_rotation: int
    per_sparse_core_batch_size: int
    num_features: int
    fdo_key: str
    def __init__(self, table_name: _Optional[str] = ..., stacked_table_name: _Optional[str] = ..., num_sparse_cores: _Optional[int] = ..., num_partitions: _Optional[int] = ..., total_rows_per_sparse_core_shard: _Optional[int] = ..., unsharded_shape: _Optional[_Iterable[int]] = ..., unsharded_padded_shape: _Optional[_Iterable[int]] = ..., sparse_core_shard_row_offset: _Optional[int] = ..., sparse_core_shard_rotation: _Optional[int] = ..., per_sparse_core_batch_size: _Optional[int] = ..., num_features: _Optional[int] = ..., fdo_key: _Optional[str] = ...) -> None: ...

class SparseCoreTableLayouts(_message.Message):
    __slots__ = ("tables",)
    TABLES_FIELD_NUMBER: _ClassVar[int]
    tables: _containers.RepeatedCompositeFieldContainer[SparseCoreTableLayout]
    def __init__(self, tables: _Optional[_Iterable[_Union[SparseCoreTableLayout, _Mapping]]] = ...) -> None: ...

class TrackableObjectGraph(_message.Message):
    __slots__ = ("nodes",)
    class Node(_message.Message):
        __slots__ = ("children", "attributes", "slot_variables")
        class Child(_message.Message):
            __slots__ = ("node_id", "local_name")
            NODE_ID_FIELD_NUMBER: _ClassVar[int]
            LOCAL_NAME_FIELD_NUMBER: _ClassVar[int]
            node_id: int
            local_name: str
            def __init__(self, node_id: _Optional[int] = ..., local_name: _Optional[str] = ...) -> None: ...
        class Attribute(_message.Message):
            __slots__ = ("name", "full_name", "checkpoint_key")
            NAME_FIELD_NUMBER: _ClassVar[int]
            FULL_NAME_FIELD_NUMBER: _ClassVar[int]
            CHECKPOINT_KEY_FIELD_NUMBER: _ClassVar[int]
            name: str
            full_name: str
            checkpoint_key: str
            def __init__(self, name: _Optional[str] = ..., full_name: _Optional[str] = ..., checkpoint_key: _Optional[str] = ...) -> None: ...
        class Slot(_message.Message):
            __slots__ = ("original_variable_node_id", "slot_name", "slot_variable_node_id")
            ORIGINAL_VARIABLE_NODE_ID_FIELD_NUMBER: _ClassVar[int]
            SLOT_NAME_FIELD_NUMBER: _ClassVar[int]
            SLOT_VARIABLE_NODE_ID_FIELD_NUMBER: _ClassVar[int]
            original_variable_node_id: int
            slot_name: str
            slot_variable_node_id: int
            def __init__(self, original_variable_node_id: _Optional[int] = ..., slot_name: _Optional[str] = ..., slot_variable_node_id: _Optional[int] = ...) -> None: ...
        CHILDREN_FIELD_NUMBER: _ClassVar[int]
        ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
        SLOT_VARIABLES_FIELD_NUMBER: _ClassVar[int]
        children: _containers.RepeatedCompositeFieldContainer[TrackableObjectGraph.Node.Child]
        attributes: _containers.RepeatedCompositeFieldContainer[TrackableObjectGraph.Node.Attribute]
        slot_variables: _containers.RepeatedCompositeFieldContainer[TrackableObjectGraph.Node.Slot]
        def __init__(self, children: _Optional[_Iterable[_Union[TrackableObjectGraph.Node.Child, _Mapping]]] = ..., attributes: _Optional[_Iterable[_Union[TrackableObjectGraph.Node.Attribute, _Mapping]]] = ..., slot_variables: _Optional[_Iterable[_Union[TrackableObjectGraph.Node.Slot, _Mapping]]] = ...) -> None: ...
    NODES_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedCompositeFieldContainer[TrackableObjectGraph.Node]
    def __init__(self, nodes: _Optional[_Iterable[_Union[TrackableObjectGraph.Node, _Mapping]]] = ...) -> None: ...
