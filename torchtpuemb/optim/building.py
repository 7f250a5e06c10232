"""Optimizers from protos, and one optimizer for a whole model."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from google.protobuf import text_format
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from torchtpuemb.optim._generated import CLASSES
from torchtpuemb.optim.combined import Combined
from torchtpuemb.optim.optimizer import RuleOptimizer
from torchtpuemb.proto import OptimizationParameters
from torchtpuemb.rules import protos
from torchtpuemb.table import table_of

Factory = Callable[[list[Tensor]], torch.optim.Optimizer]


def from_proto(
    params: ParamsT,
    parameters: OptimizationParameters,
    *,
    lr: float | None = None,
    initial_slots: Mapping[str, float] | None = None,
) -> RuleOptimizer:
    """The optimizer that `parameters` describes, with TensorFlow's semantics and starting slots.

    Args:
        lr: The first learning rate. It is required if the proto's is dynamic, and an error otherwise.
        initial_slots: Other starting values, such as `{"accumulators": 0.5}`.
    """
    settings, tag = protos.settings_of(parameters, initial_slots), protos.rate_tag(parameters)
    if tag is not None and lr is None:
        raise ValueError(f"the learning rate is dynamic (tag {tag}), so from_proto needs lr=")
    if tag is None and lr is not None:
        raise ValueError("lr= is for a dynamic learning rate, which this proto does not have")
    optimizer = CLASSES[protos.rule_of(parameters).name](
        params, **settings, **({} if lr is None else {"lr": lr})
    )
    for group in (optimizer.defaults, *optimizer.param_groups):
        group["proto"] = text_format.MessageToString(parameters, as_one_line=True)
    return optimizer


def for_model(
    model: nn.Module,
    *,
    dense: Factory | None = None,
    tables: Factory | None = None,
    lr: Mapping[int, float] | None = None,
) -> Combined:
    """One optimizer for all of `model`. Each argument is needed only if something uses it.

    Its param groups are those of `dense`, then of `tables`, then one for each distinct declared proto.

    Args:
        dense: Makes the optimizer of the parameters that are not tables.
        tables: Makes the optimizer of the tables that were declared without one.
        lr: The first rate for each dynamic tag of the declared protos.
    """
    plain: dict[str, Tensor] = {}
    undeclared: dict[str, Tensor] = {}
    declared: dict[bytes, list[Tensor]] = {}
    for name, parameter in model.named_parameters():
        table = table_of(parameter)
        if table and table.config.optimizer is not None:
            declared.setdefault(table.config.optimizer.SerializeToString(deterministic=True), []).append(
                parameter
            )
        else:
            (undeclared if table else plain)[name] = parameter

    optimizers: list[Any] = []
    for argument, factory, parameters in (("dense", dense, plain), ("tables", tables, undeclared)):
        if factory and parameters:
            optimizers.append(factory(list(parameters.values())))
        elif left_out := [name for name, parameter in parameters.items() if parameter.requires_grad]:
            raise ValueError(
                f"nothing would train {left_out[0]!r}; give {argument}=lambda params: <an optimizer>"
            )
    return Combined([*optimizers, *_declared_optimizers(declared, {} if lr is None else lr)])


def _declared_optimizers(
    declared: Mapping[bytes, list[Tensor]], rates: Mapping[int, float]
) -> list[RuleOptimizer]:
    if not isinstance(rates, Mapping):
        raise TypeError(f"lr= maps each dynamic tag to its rate, such as {{0: {rates!r}}}")
    messages = [OptimizationParameters.FromString(message) for message in declared]
    tags = [protos.rate_tag(message) for message in messages]
    needed = sorted({tag for tag in tags if tag is not None})
    if needed != sorted(rates):
        raise ValueError(
            f"the tables' dynamic learning rates have the tags {needed}, but lr= has {sorted(rates)}"
        )
    return [
        from_proto(members, message, lr=None if tag is None else rates[tag])
        for members, message, tag in zip(declared.values(), messages, tags, strict=True)
    ]
