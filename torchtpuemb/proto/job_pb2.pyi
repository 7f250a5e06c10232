from torchtpuemb.proto import initializer_pb2 as _initializer_pb2
from torchtpuemb.proto import optimization_parameters_pb2 as _optimization_parameters_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Job(_message.Message):
    __slots__ = ("input", "label", "numeric", "embedding", "perceptron", "wide_and_deep", "dlrm", "dcn_v2", "matrix_factorization", "table_optimizer", "dense_optimizer", "dynamic_rate", "batch_size", "epochs", "seed", "shuffle_rows", "holdout", "device", "shards", "checkpoint_minutes", "early_stopping")
    class Input(_message.Message):
        __slots__ = ("columns", "separator", "encoding", "quotes", "skip_rows", "comment", "missing", "bag_separator", "format", "decimal_comma", "summary_row", "compose_accents", "spellings")
        class Format(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
            __slots__ = ()
            DELIMITED: _ClassVar[Job.Input.Format]
            JSON_LINES: _ClassVar[Job.Input.Format]
            LIBSVM: _ClassVar[Job.Input.Format]
        DELIMITED: Job.Input.Format
        JSON_LINES: Job.Input.Format
        LIBSVM: Job.Input.Format
        class Quotes(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
            __slots__ = ()
            ONE_LINE: _ClassVar[Job.Input.Quotes]
            MULTILINE: _ClassVar[Job.Input.Quotes]
            LITERAL: _ClassVar[Job.Input.Quotes]
        ONE_LINE: Job.Input.Quotes
        MULTILINE: Job.Input.Quotes
        LITERAL: Job.Input.Quotes
        class Spelling(_message.Message):
            __slots__ = ("unit", "decimal_comma", "missing", "time_format", "bag_separator")
            UNIT_FIELD_NUMBER: _ClassVar[int]
            DECIMAL_COMMA_FIELD_NUMBER: _ClassVar[int]
            MISSING_FIELD_NUMBER: _ClassVar[int]
            TIME_FORMAT_FIELD_NUMBER: _ClassVar[int]
            BAG_SEPARATOR_FIELD_NUMBER: _ClassVar[int]
            unit: str
            decimal_comma: bool
            missing: _containers.RepeatedScalarFieldContainer[str]
            time_format: str
            bag_separator: str
            def __init__(self, unit: _Optional[str] = ..., decimal_comma: _Optional[bool] = ..., missing: _Optional[_Iterable[str]] = ..., time_format: _Optional[str] = ..., bag_separator: _Optional[str] = ...) -> None: ...
        class SpellingsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: Job.Input.Spelling
            def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Job.Input.Spelling, _Mapping]] = ...) -> None: ...
        COLUMNS_FIELD_NUMBER: _ClassVar[int]
        SEPARATOR_FIELD_NUMBER: _ClassVar[int]
        ENCODING_FIELD_NUMBER: _ClassVar[int]
        QUOTES_FIELD_NUMBER: _ClassVar[int]
        SKIP_ROWS_FIELD_NUMBER: _ClassVar[int]
        COMMENT_FIELD_NUMBER: _ClassVar[int]
        MISSING_FIELD_NUMBER: _ClassVar[int]
        BAG_SEPARATOR_FIELD_NUMBER: _ClassVar[int]
        FORMAT_FIELD_NUMBER: _ClassVar[int]
        DECIMAL_COMMA_FIELD_NUMBER: _ClassVar[int]
        SUMMARY_ROW_FIELD_NUMBER: _ClassVar[int]
        COMPOSE_ACCENTS_FIELD_NUMBER: _ClassVar[int]
        SPELLINGS_FIELD_NUMBER: _ClassVar[int]
        columns: _containers.RepeatedScalarFieldContainer[str]
        separator: str
        encoding: str
        quotes: Job.Input.Quotes
        skip_rows: int
        comment: str
        missing: _containers.RepeatedScalarFieldContainer[str]
        bag_separator: str
        format: Job.Input.Format
        decimal_comma: bool
        summary_row: str
        compose_accents: bool
        spellings: _containers.MessageMap[str, Job.Input.Spelling]
        def __init__(self, columns: _Optional[_Iterable[str]] = ..., separator: _Optional[str] = ..., encoding: _Optional[str] = ..., quotes: _Optional[_Union[Job.Input.Quotes, str]] = ..., skip_rows: _Optional[int] = ..., comment: _Optional[str] = ..., missing: _Optional[_Iterable[str]] = ..., bag_separator: _Optional[str] = ..., format: _Optional[_Union[Job.Input.Format, str]] = ..., decimal_comma: _Optional[bool] = ..., summary_row: _Optional[str] = ..., compose_accents: _Optional[bool] = ..., spellings: _Optional[_Mapping[str, Job.Input.Spelling]] = ...) -> None: ...
    class Label(_message.Message):
        __slots__ = ("column", "regression", "classes", "aliases", "drop_missing", "center", "scale", "limit", "weight_column")
        class AliasesEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: str
            def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
        COLUMN_FIELD_NUMBER: _ClassVar[int]
        REGRESSION_FIELD_NUMBER: _ClassVar[int]
        CLASSES_FIELD_NUMBER: _ClassVar[int]
        ALIASES_FIELD_NUMBER: _ClassVar[int]
        DROP_MISSING_FIELD_NUMBER: _ClassVar[int]
        CENTER_FIELD_NUMBER: _ClassVar[int]
        SCALE_FIELD_NUMBER: _ClassVar[int]
        LIMIT_FIELD_NUMBER: _ClassVar[int]
        WEIGHT_COLUMN_FIELD_NUMBER: _ClassVar[int]
        column: str
        regression: bool
        classes: _containers.RepeatedScalarFieldContainer[str]
        aliases: _containers.ScalarMap[str, str]
        drop_missing: bool
        center: float
        scale: float
        limit: float
        weight_column: str
        def __init__(self, column: _Optional[str] = ..., regression: _Optional[bool] = ..., classes: _Optional[_Iterable[str]] = ..., aliases: _Optional[_Mapping[str, str]] = ..., drop_missing: _Optional[bool] = ..., center: _Optional[float] = ..., scale: _Optional[float] = ..., limit: _Optional[float] = ..., weight_column: _Optional[str] = ...) -> None: ...
    class Numeric(_message.Message):
        __slots__ = ("columns", "log", "center", "scale", "limit", "weight_of", "width", "centers", "scales")
        COLUMNS_FIELD_NUMBER: _ClassVar[int]
        LOG_FIELD_NUMBER: _ClassVar[int]
        CENTER_FIELD_NUMBER: _ClassVar[int]
        SCALE_FIELD_NUMBER: _ClassVar[int]
        LIMIT_FIELD_NUMBER: _ClassVar[int]
        WEIGHT_OF_FIELD_NUMBER: _ClassVar[int]
        WIDTH_FIELD_NUMBER: _ClassVar[int]
        CENTERS_FIELD_NUMBER: _ClassVar[int]
        SCALES_FIELD_NUMBER: _ClassVar[int]
        columns: _containers.RepeatedScalarFieldContainer[str]
        log: bool
        center: float
        scale: float
        limit: float
        weight_of: str
        width: int
        centers: _containers.RepeatedScalarFieldContainer[float]
        scales: _containers.RepeatedScalarFieldContainer[float]
        def __init__(self, columns: _Optional[_Iterable[str]] = ..., log: _Optional[bool] = ..., center: _Optional[float] = ..., scale: _Optional[float] = ..., limit: _Optional[float] = ..., weight_of: _Optional[str] = ..., width: _Optional[int] = ..., centers: _Optional[_Iterable[float]] = ..., scales: _Optional[_Iterable[float]] = ...) -> None: ...
    class Embedding(_message.Message):
        __slots__ = ("columns", "crosses", "ids", "boundaries", "bags", "combiner", "weights", "rows", "dim", "initializer", "optimizer", "shared_table", "wide", "admit_after", "evict", "storage_dtype", "on_host")
        class Ids(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
            __slots__ = ()
            HASHED: _ClassVar[Job.Embedding.Ids]
            ROW_NUMBERS: _ClassVar[Job.Embedding.Ids]
            BUCKETS: _ClassVar[Job.Embedding.Ids]
            POWERS_OF_TWO: _ClassVar[Job.Embedding.Ids]
            KEYED: _ClassVar[Job.Embedding.Ids]
            HOUR: _ClassVar[Job.Embedding.Ids]
            WEEKDAY: _ClassVar[Job.Embedding.Ids]
            MONTH: _ClassVar[Job.Embedding.Ids]
        HASHED: Job.Embedding.Ids
        ROW_NUMBERS: Job.Embedding.Ids
        BUCKETS: Job.Embedding.Ids
        POWERS_OF_TWO: Job.Embedding.Ids
        KEYED: Job.Embedding.Ids
        HOUR: Job.Embedding.Ids
        WEEKDAY: Job.Embedding.Ids
        MONTH: Job.Embedding.Ids
        class Weights(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
            __slots__ = ()
            UNWEIGHTED: _ClassVar[Job.Embedding.Weights]
            AS_GIVEN: _ClassVar[Job.Embedding.Weights]
            LOG: _ClassVar[Job.Embedding.Weights]
        UNWEIGHTED: Job.Embedding.Weights
        AS_GIVEN: Job.Embedding.Weights
        LOG: Job.Embedding.Weights
        class Cross(_message.Message):
            __slots__ = ("columns",)
            COLUMNS_FIELD_NUMBER: _ClassVar[int]
            columns: _containers.RepeatedScalarFieldContainer[str]
            def __init__(self, columns: _Optional[_Iterable[str]] = ...) -> None: ...
        COLUMNS_FIELD_NUMBER: _ClassVar[int]
        CROSSES_FIELD_NUMBER: _ClassVar[int]
        IDS_FIELD_NUMBER: _ClassVar[int]
        BOUNDARIES_FIELD_NUMBER: _ClassVar[int]
        BAGS_FIELD_NUMBER: _ClassVar[int]
        COMBINER_FIELD_NUMBER: _ClassVar[int]
        WEIGHTS_FIELD_NUMBER: _ClassVar[int]
        ROWS_FIELD_NUMBER: _ClassVar[int]
        DIM_FIELD_NUMBER: _ClassVar[int]
        INITIALIZER_FIELD_NUMBER: _ClassVar[int]
        OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
        SHARED_TABLE_FIELD_NUMBER: _ClassVar[int]
        WIDE_FIELD_NUMBER: _ClassVar[int]
        ADMIT_AFTER_FIELD_NUMBER: _ClassVar[int]
        EVICT_FIELD_NUMBER: _ClassVar[int]
        STORAGE_DTYPE_FIELD_NUMBER: _ClassVar[int]
        ON_HOST_FIELD_NUMBER: _ClassVar[int]
        columns: _containers.RepeatedScalarFieldContainer[str]
        crosses: _containers.RepeatedCompositeFieldContainer[Job.Embedding.Cross]
        ids: Job.Embedding.Ids
        boundaries: _containers.RepeatedScalarFieldContainer[float]
        bags: bool
        combiner: str
        weights: Job.Embedding.Weights
        rows: int
        dim: int
        initializer: _initializer_pb2.Initializer
        optimizer: _optimization_parameters_pb2.OptimizationParameters
        shared_table: str
        wide: bool
        admit_after: int
        evict: str
        storage_dtype: str
        on_host: bool
        def __init__(self, columns: _Optional[_Iterable[str]] = ..., crosses: _Optional[_Iterable[_Union[Job.Embedding.Cross, _Mapping]]] = ..., ids: _Optional[_Union[Job.Embedding.Ids, str]] = ..., boundaries: _Optional[_Iterable[float]] = ..., bags: _Optional[bool] = ..., combiner: _Optional[str] = ..., weights: _Optional[_Union[Job.Embedding.Weights, str]] = ..., rows: _Optional[int] = ..., dim: _Optional[int] = ..., initializer: _Optional[_Union[_initializer_pb2.Initializer, _Mapping]] = ..., optimizer: _Optional[_Union[_optimization_parameters_pb2.OptimizationParameters, _Mapping]] = ..., shared_table: _Optional[str] = ..., wide: _Optional[bool] = ..., admit_after: _Optional[int] = ..., evict: _Optional[str] = ..., storage_dtype: _Optional[str] = ..., on_host: _Optional[bool] = ...) -> None: ...
    class Layer(_message.Message):
        __slots__ = ("size", "activation", "dropout")
        class Activation(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
            __slots__ = ()
            RELU: _ClassVar[Job.Layer.Activation]
            TANH: _ClassVar[Job.Layer.Activation]
            SIGMOID: _ClassVar[Job.Layer.Activation]
            GELU: _ClassVar[Job.Layer.Activation]
            LINEAR: _ClassVar[Job.Layer.Activation]
        RELU: Job.Layer.Activation
        TANH: Job.Layer.Activation
        SIGMOID: Job.Layer.Activation
        GELU: Job.Layer.Activation
        LINEAR: Job.Layer.Activation
        SIZE_FIELD_NUMBER: _ClassVar[int]
        ACTIVATION_FIELD_NUMBER: _ClassVar[int]
        DROPOUT_FIELD_NUMBER: _ClassVar[int]
        size: int
        activation: Job.Layer.Activation
        dropout: float
        def __init__(self, size: _Optional[int] = ..., activation: _Optional[_Union[Job.Layer.Activation, str]] = ..., dropout: _Optional[float] = ...) -> None: ...
    class Perceptron(_message.Message):
        __slots__ = ("layers", "input_dropout")
        LAYERS_FIELD_NUMBER: _ClassVar[int]
        INPUT_DROPOUT_FIELD_NUMBER: _ClassVar[int]
        layers: _containers.RepeatedCompositeFieldContainer[Job.Layer]
        input_dropout: float
        def __init__(self, layers: _Optional[_Iterable[_Union[Job.Layer, _Mapping]]] = ..., input_dropout: _Optional[float] = ...) -> None: ...
    class Dlrm(_message.Message):
        __slots__ = ("bottom", "top")
        BOTTOM_FIELD_NUMBER: _ClassVar[int]
        TOP_FIELD_NUMBER: _ClassVar[int]
        bottom: _containers.RepeatedCompositeFieldContainer[Job.Layer]
        top: _containers.RepeatedCompositeFieldContainer[Job.Layer]
        def __init__(self, bottom: _Optional[_Iterable[_Union[Job.Layer, _Mapping]]] = ..., top: _Optional[_Iterable[_Union[Job.Layer, _Mapping]]] = ...) -> None: ...
    class DcnV2(_message.Message):
        __slots__ = ("cross_layers", "rank", "layers")
        CROSS_LAYERS_FIELD_NUMBER: _ClassVar[int]
        RANK_FIELD_NUMBER: _ClassVar[int]
        LAYERS_FIELD_NUMBER: _ClassVar[int]
        cross_layers: int
        rank: int
        layers: _containers.RepeatedCompositeFieldContainer[Job.Layer]
        def __init__(self, cross_layers: _Optional[int] = ..., rank: _Optional[int] = ..., layers: _Optional[_Iterable[_Union[Job.Layer, _Mapping]]] = ...) -> None: ...
    class MatrixFactorization(_message.Message):
        __slots__ = ("mean",)
        MEAN_FIELD_NUMBER: _ClassVar[int]
        mean: float
        def __init__(self, mean: _Optional[float] = ...) -> None: ...
    class DenseOptimizer(_message.Message):
        __slots__ = ("solver", "learning_rate", "momentum", "weight_decay")
        class Solver(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
            __slots__ = ()
            ADAM: _ClassVar[Job.DenseOptimizer.Solver]
            SGD: _ClassVar[Job.DenseOptimizer.Solver]
            NESTEROV: _ClassVar[Job.DenseOptimizer.Solver]
            ADAGRAD: _ClassVar[Job.DenseOptimizer.Solver]
            RMSPROP: _ClassVar[Job.DenseOptimizer.Solver]
            ADADELTA: _ClassVar[Job.DenseOptimizer.Solver]
        ADAM: Job.DenseOptimizer.Solver
        SGD: Job.DenseOptimizer.Solver
        NESTEROV: Job.DenseOptimizer.Solver
        ADAGRAD: Job.DenseOptimizer.Solver
        RMSPROP: Job.DenseOptimizer.Solver
        ADADELTA: Job.DenseOptimizer.Solver
        SOLVER_FIELD_NUMBER: _ClassVar[int]
        LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
        MOMENTUM_FIELD_NUMBER: _ClassVar[int]
        WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
        solver: Job.DenseOptimizer.Solver
        learning_rate: float
        momentum: float
        weight_decay: float
        def __init__(self, solver: _Optional[_Union[Job.DenseOptimizer.Solver, str]] = ..., learning_rate: _Optional[float] = ..., momentum: _Optional[float] = ..., weight_decay: _Optional[float] = ...) -> None: ...
    class DynamicRate(_message.Message):
        __slots__ = ("tag", "points")
        class Point(_message.Message):
            __slots__ = ("step", "rate")
            STEP_FIELD_NUMBER: _ClassVar[int]
            RATE_FIELD_NUMBER: _ClassVar[int]
            step: int
            rate: float
            def __init__(self, step: _Optional[int] = ..., rate: _Optional[float] = ...) -> None: ...
        TAG_FIELD_NUMBER: _ClassVar[int]
        POINTS_FIELD_NUMBER: _ClassVar[int]
        tag: int
        points: _containers.RepeatedCompositeFieldContainer[Job.DynamicRate.Point]
        def __init__(self, tag: _Optional[int] = ..., points: _Optional[_Iterable[_Union[Job.DynamicRate.Point, _Mapping]]] = ...) -> None: ...
    class EarlyStopping(_message.Message):
        __slots__ = ("patience",)
        PATIENCE_FIELD_NUMBER: _ClassVar[int]
        patience: int
        def __init__(self, patience: _Optional[int] = ...) -> None: ...
    INPUT_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    NUMERIC_FIELD_NUMBER: _ClassVar[int]
    EMBEDDING_FIELD_NUMBER: _ClassVar[int]
    PERCEPTRON_FIELD_NUMBER: _ClassVar[int]
    WIDE_AND_DEEP_FIELD_NUMBER: _ClassVar[int]
    DLRM_FIELD_NUMBER: _ClassVar[int]
    DCN_V2_FIELD_NUMBER: _ClassVar[int]
    MATRIX_FACTORIZATION_FIELD_NUMBER: _ClassVar[int]
    TABLE_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    DENSE_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_RATE_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    EPOCHS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_ROWS_FIELD_NUMBER: _ClassVar[int]
    HOLDOUT_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_MINUTES_FIELD_NUMBER: _ClassVar[int]
    EARLY_STOPPING_FIELD_NUMBER: _ClassVar[int]
    input: Job.Input
    label: Job.Label
    numeric: _containers.RepeatedCompositeFieldContainer[Job.Numeric]
    embedding: _containers.RepeatedCompositeFieldContainer[Job.Embedding]
    perceptron: Job.Perceptron
    wide_and_deep: Job.Perceptron
    dlrm: Job.Dlrm
    dcn_v2: Job.DcnV2
    matrix_factorization: Job.MatrixFactorization
    table_optimizer: _optimization_parameters_pb2.OptimizationParameters
    dense_optimizer: Job.DenseOptimizer
    dynamic_rate: _containers.RepeatedCompositeFieldContainer[Job.DynamicRate]
    batch_size: int
    epochs: int
    seed: int
    shuffle_rows: int
    holdout: float
    device: str
    shards: int
    checkpoint_minutes: float
    early_stopping: Job.EarlyStopping
    def __init__(self, input: _Optional[_Union[Job.Input, _Mapping]] = ..., label: _Optional[_Union[Job.Label, _Mapping]] = ..., numeric: _Optional[_Iterable[_Union[Job.Numeric, _Mapping]]] = ..., embedding: _Optional[_Iterable[_Union[Job.Embedding, _Mapping]]] = ..., perceptron: _Optional[_Union[Job.Perceptron, _Mapping]] = ..., wide_and_deep: _Optional[_Union[Job.Perceptron, _Mapping]] = ..., dlrm: _Optional[_Union[Job.Dlrm, _Mapping]] = ..., dcn_v2: _Optional[_Union[Job.DcnV2, _Mapping]] = ..., matrix_factorization: _Optional[_Union[Job.MatrixFactorization, _Mapping]] = ..., table_optimizer: _Optional[_Union[_optimization_parameters_pb2.OptimizationParameters, _Mapping]] = ..., dense_optimizer: _Optional[_Union[Job.DenseOptimizer, _Mapping]] = ..., dynamic_rate: _Optional[_Iterable[_Union[Job.DynamicRate, _Mapping]]] = ..., batch_size: _Optional[int] = ..., epochs: _Optional[int] = ..., seed: _Optional[int] = ..., shuffle_rows: _Optional[int] = ..., holdout: _Optional[float] = ..., device: _Optional[str] = ..., shards: _Optional[int] = ..., checkpoint_minutes: _Optional[float] = ..., early_stopping: _Optional[_Union[Job.EarlyStopping, _Mapping]] = ...) -> None: ...
