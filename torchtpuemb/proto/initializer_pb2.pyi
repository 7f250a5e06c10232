from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Initializer(_message.Message):
    __slots__ = ("constant", "zeros", "ones", "random_normal", "truncated_normal", "random_uniform", "orthogonal", "identity", "glorot_normal", "glorot_uniform", "he_normal", "he_uniform", "lecun_normal", "lecun_uniform")
    class Constant(_message.Message):
        __slots__ = ("value",)
        VALUE_FIELD_NUMBER: _ClassVar[int]
        value: float
        def __init__(self, value: _Optional[float] = ...) -> None: ...
    class Zeros(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    class Ones(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    class RandomNormal(_message.Message):
        __slots__ = ("mean", "stddev")
        MEAN_FIELD_NUMBER: _ClassVar[int]
        STDDEV_FIELD_NUMBER: _ClassVar[int]
        mean: float
        stddev: float
        def __init__(self, mean: _Optional[float] = ..., stddev: _Optional[float] = ...) -> None: ...
    class TruncatedNormal(_message.Message):
        __slots__ = ("mean", "stddev")
        MEAN_FIELD_NUMBER: _ClassVar[int]
        STDDEV_FIELD_NUMBER: _ClassVar[int]
        mean: float
        stddev: float
        def __init__(self, mean: _Optional[float] = ..., stddev: _Optional[float] = ...) -> None: ...
    class RandomUniform(_message.Message):
        __slots__ = ("minval", "maxval")
        MINVAL_FIELD_NUMBER: _ClassVar[int]
        MAXVAL_FIELD_NUMBER: _ClassVar[int]
        minval: float
        maxval: float
        def __init__(self, minval: _Optional[float] = ..., maxval: _Optional[float] = ...) -> None: ...
    class Orthogonal(_message.Message):
        __slots__ = ("gain",)
        GAIN_FIELD_NUMBER: _ClassVar[int]
        gain: float
        def __init__(self, gain: _Optional[float] = ...) -> None: ...
    class Identity(_message.Message):
        __slots__ = ("gain",)
        GAIN_FIELD_NUMBER: _ClassVar[int]
        gain: float
        def __init__(self, gain: _Optional[float] = ...) -> None: ...
    class GlorotNormal(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    class GlorotUniform(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    class HeNormal(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    class HeUniform(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    class LecunNormal(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    class LecunUniform(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    CONSTANT_FIELD_NUMBER: _ClassVar[int]
    ZEROS_FIELD_NUMBER: _ClassVar[int]
    ONES_FIELD_NUMBER: _ClassVar[int]
    RANDOM_NORMAL_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_NORMAL_FIELD_NUMBER: _ClassVar[int]
    RANDOM_UNIFORM_FIELD_NUMBER: _ClassVar[int]
    ORTHOGONAL_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    GLOROT_NORMAL_FIELD_NUMBER: _ClassVar[int]
    GLOROT_UNIFORM_FIELD_NUMBER: _ClassVar[int]
    HE_NORMAL_FIELD_NUMBER: _ClassVar[int]
    HE_UNIFORM_FIELD_NUMBER: _ClassVar[int]
    LECUN_NORMAL_FIELD_NUMBER: _ClassVar[int]
    LECUN_UNIFORM_FIELD_NUMBER: _ClassVar[int]
    constant: Initializer.Constant
    zeros: Initializer.Zeros
    ones: Initializer.Ones
    random_normal: Initializer.RandomNormal
    truncated_normal: Initializer.TruncatedNormal
    random_uniform: Initializer.RandomUniform
    orthogonal: Initializer.Orthogonal
    identity: Initializer.Identity
    glorot_normal: Initializer.GlorotNormal
    glorot_uniform: Initializer.GlorotUniform
    he_normal: Initializer.HeNormal
    he_uniform: Initializer.HeUniform
    lecun_normal: Initializer.LecunNormal
    lecun_uniform: Initializer.LecunUniform
    def __init__(self, constant: _Optional[_Union[Initializer.Constant, _Mapping]] = ..., zeros: _Optional[_Union[Initializer.Zeros, _Mapping]] = ..., ones: _Optional[_Union[Initializer.Ones, _Mapping]] = ..., random_normal: _Optional[_Union[Initializer.RandomNormal, _Mapping]] = ..., truncated_normal: _Optional[_Union[Initializer.TruncatedNormal, _Mapping]] = ..., random_uniform: _Optional[_Union[Initializer.RandomUniform, _Mapping]] = ..., orthogonal: _Optional[_Union[Initializer.Orthogonal, _Mapping]] = ..., identity: _Optional[_Union[Initializer.Identity, _Mapping]] = ..., glorot_normal: _Optional[_Union[Initializer.GlorotNormal, _Mapping]] = ..., glorot_uniform: _Optional[_Union[Initializer.GlorotUniform, _Mapping]] = ..., he_normal: _Optional[_Union[Initializer.HeNormal, _Mapping]] = ..., he_uniform: _Optional[_Union[Initializer.HeUniform, _Mapping]] = ..., lecun_normal: _Optional[_Union[Initializer.LecunNormal, _Mapping]] = ..., lecun_uniform: _Optional[_Union[Initializer.LecunUniform, _Mapping]] = ...) -> None: ...
