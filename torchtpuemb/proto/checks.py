"""What a well-formed message must also say before it can be used."""

from torchtpuemb.proto.optimization_parameters_pb2 import OptimizationParameters
from torchtpuemb.proto.tpu_embedding_configuration_pb2 import TPUEmbeddingConfiguration


def check_parameters(parameters: OptimizationParameters) -> None:
    if parameters.WhichOneof("parameters") is None:
        raise ValueError("the algorithm is missing; add one, such as `adagrad {}`")
    has_rate = parameters.learning_rate.WhichOneof("learning_rate") is not None
    if not has_rate and not parameters.HasField("user_defined_program"):
        raise ValueError(
            "learning_rate is missing; add `learning_rate { constant: 0.1 }` or `{ dynamic {} }`"
        )


def table_names(config: TPUEmbeddingConfiguration) -> list[str]:
    return [table.name or f"table_{number}" for number, table in enumerate(config.table_descriptor)]


def check_optimizers(config: TPUEmbeddingConfiguration) -> None:
    """Each table has a whole optimizer, unless the config is for inference, and the tags have no gap."""
    users: dict[int, str] = {}
    for name, table in zip(table_names(config), config.table_descriptor, strict=True):
        parameters = table.optimization_parameters
        if config.mode == config.INFERENCE and not table.HasField("optimization_parameters"):
            continue
        try:
            check_parameters(parameters)
        except ValueError as error:
            raise ValueError(f"table {name!r}, optimization_parameters: {error}") from None
        if parameters.learning_rate.HasField("dynamic"):
            users[parameters.learning_rate.dynamic.tag] = f"table {name!r}, learning_rate.dynamic.tag"
        if parameters.frequency_aware_adagrad.HasField("step_counter"):
            users[parameters.frequency_aware_adagrad.step_counter.tag] = f"table {name!r}, step_counter.tag"
    for expected, tag in enumerate(sorted(users)):
        if tag != expected:
            raise ValueError(
                f"{users[tag]}: tags must run from 0 without a gap, but they are {sorted(users)}"
            )
