from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Cmd(_message.Message):
    __slots__ = ("type", "graph", "input_shape", "solver_type", "learning_rate", "momentum", "random_seed", "use_gpu", "sizes", "types", "dropout_ratios", "data", "path")
    class Type(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        Create: _ClassVar[Cmd.Type]
        Train: _ClassVar[Cmd.Type]
        Predict: _ClassVar[Cmd.Type]
        SaveGraph: _ClassVar[Cmd.Type]
        Save: _ClassVar[Cmd.Type]
        Load: _ClassVar[Cmd.Type]
        Success: _ClassVar[Cmd.Type]
        Failure: _ClassVar[Cmd.Type]
    Create: Cmd.Type
    Train: Cmd.Type
    Predict: Cmd.Type
    SaveGraph: Cmd.Type
    Save: Cmd.Type
    Load: Cmd.Type
    Success: Cmd.Type
    Failure: Cmd.Type
    TYPE_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    INPUT_SHAPE_FIELD_NUMBER: _ClassVar[int]
    SOLVER_TYPE_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    RANDOM_SEED_FIELD_NUMBER: _ClassVar[int]
    USE_GPU_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    TYPES_FIELD_NUMBER: _ClassVar[int]
    DROPOUT_RATIOS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    type: Cmd.Type
    graph: str
    input_shape: _containers.RepeatedScalarFieldContainer[int]
    solver_type: str
    learning_rate: float
    momentum: float
    random_seed: int
    use_gpu: bool
    sizes: _containers.RepeatedScalarFieldContainer[int]
    types: _containers.RepeatedScalarFieldContainer[str]
    dropout_ratios: _containers.RepeatedScalarFieldContainer[float]
    data: _containers.RepeatedScalarFieldContainer[bytes]
    path: str
    def __init__(self, type: _Optional[_Union[Cmd.Type, str]] = ..., graph: _Optional[str] = ..., input_shape: _Optional[_Iterable[int]] = ..., solver_type: _Optional[str] = ..., learning_rate: _Optional[float] = ..., momentum: _Optional[float] = ..., random_seed: _Optional[int] = ..., use_gpu: _Optional[bool] = ..., sizes: _Optional[_Iterable[int]] = ..., types: _Optional[_Iterable[str]] = ..., dropout_ratios: _Optional[_Iterable[float]] = ..., data: _Optional[_Iterable[bytes]] = ..., path: _Optional[str] = ...) -> None: ...
