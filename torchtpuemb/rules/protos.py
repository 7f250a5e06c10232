"""Between `OptimizationParameters` and a rule with its settings."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf.message import Message

from torchtpuemb.proto import (
    ClippingLimits,
    GradientAccumulationStatus,
    OptimizationParameters,
    StateVariableSpecification,
)
from torchtpuemb.proto.checks import check_parameters
from torchtpuemb.rules import RULES
from torchtpuemb.rules.rule import Rule, Settings, start_setting, sums_repeats

# What TensorFlow does, where the proto has no field for it and our constructors do otherwise.
_TENSORFLOW_SETTINGS: dict[str, Settings] = {
    "adagrad": {"eps": 0.0, "initial_accumulator_value": 0.1},
    "adam": {"bias_correction": False},
}
_LIMITS = ("clipping_limits", "gradient_clipping_limits")
_DECAY = ("weight_decay_factor", "multiply_weight_decay_factor_by_learning_rate")
_IDLE_GRADIENT = float(np.uint32(1).view(np.float32))


def rule_of(parameters: OptimizationParameters) -> Rule:
    check_parameters(parameters)
    algorithm = str(parameters.WhichOneof("parameters"))
    if algorithm == "user_defined_program":
        raise ValueError(
            "user_defined_program holds compiled HLO, which cannot run here; "
            "write it as a Python function with te.optim.rule"
        )
    return RULES[algorithm]


def rate_tag(parameters: OptimizationParameters) -> int | None:
    """The tag of the dynamic learning rate, if the caller has to supply one."""
    if parameters.learning_rate.HasField("dynamic") and not parameters.HasField("frequency_estimator"):
        return parameters.learning_rate.dynamic.tag
    return None


def settings_of(
    parameters: OptimizationParameters, initial_slots: Mapping[str, float] | None = None
) -> dict[str, Any]:
    """The checked settings that the proto means in TensorFlow. `lr` is left out if it is dynamic."""
    rule = rule_of(parameters)
    settings = {
        **_TENSORFLOW_SETTINGS.get(rule.name, {}),
        **_read_algorithm(rule, getattr(parameters, rule.name)),
    }
    settings |= {name: _read_limits(getattr(parameters, name)) for name in _LIMITS}
    settings |= {name: read_field(parameters, name) for name in _DECAY}
    if parameters.gradient_accumulation_status == GradientAccumulationStatus.DISABLED:
        settings["gradient_accumulation_status"] = "DISABLED"
    if (quantization := parameters.simulated_quantization).enabled:
        lower, upper = _read_limits(quantization.clipping_limits) or (None, None)
        limits = (-math.inf if lower is None else lower, math.inf if upper is None else upper)
        settings["simulated_quantization"] = (*limits, quantization.num_buckets)
    if parameters.learning_rate.HasField("constant"):
        settings["lr"] = read_field(parameters.learning_rate, "constant")
    for slot, value in (initial_slots or {}).items():
        if slot not in rule.slots:
            raise ValueError(f"{rule.name} has no slot {slot!r}; it has {list(rule.slots)}")
        settings[start_setting(slot)] = value
    settings = rule.complete(settings)
    if rate_tag(parameters) is not None:
        del settings["lr"]
    return settings


def read_field(message: Message, field: str) -> Any:
    value = getattr(message, field)
    # The shortest decimal that gives this float32: 0.1, not 0.10000000149.
    return float(str(np.float32(value))) if isinstance(value, float) else value


def _read_limits(limits: ClippingLimits) -> tuple[float | None, float | None] | None:
    lower, upper = (
        read_field(getattr(limits, end), "value") if limits.HasField(end) else None
        for end in ("lower", "upper")
    )
    return None if lower is None and upper is None else (lower, upper)


def _read_algorithm(rule: Rule, message: Message) -> dict[str, Any]:
    fields = message.DESCRIPTOR.fields_by_name
    settings = {
        name: message.HasField(name) if fields[name].message_type else read_field(message, name)
        for name in rule.keywords
        if name in fields
    }
    if "betas" in rule.keywords:
        settings["betas"] = (read_field(message, "beta1"), read_field(message, "beta2"))
    # Old releases had a starting value for each slot, in the slots' order. 0 means that none was given.
    legacy = [name for name in fields if name.startswith("initial_") and name not in rule.keywords]
    for slot, name in zip(rule.slots, legacy, strict=False):
        if value := read_field(message, name):
            settings[start_setting(slot)] = value
    return settings


def to_proto(rule: Rule, settings: Settings, source: OptimizationParameters) -> OptimizationParameters:
    """`source` (empty, or the proto that `settings` were read from) with the settings written over it."""
    if RULES.get(rule.name) is not rule or rule.name not in OptimizationParameters.DESCRIPTOR.fields_by_name:
        raise ValueError(f"OptimizationParameters has no algorithm for the rule {rule.name!r}")
    parameters = OptimizationParameters()
    parameters.CopyFrom(source)
    _write_algorithm(rule, settings, getattr(parameters, rule.name))
    for name in _LIMITS:
        _write_limits(settings[name] or (None, None), getattr(parameters, name))
    for name in _DECAY:
        setattr(parameters, name, settings[name])
    if sums_repeats(settings) == (source.gradient_accumulation_status == GradientAccumulationStatus.DISABLED):
        parameters.gradient_accumulation_status = settings["gradient_accumulation_status"]
    if quantization := settings["simulated_quantization"]:
        parameters.simulated_quantization.enabled = True
        parameters.simulated_quantization.num_buckets = quantization[2]
        _write_limits(quantization[:2], parameters.simulated_quantization.clipping_limits)
    elif source.simulated_quantization.enabled:
        parameters.simulated_quantization.enabled = False
    if rule.counts_hits and not source.HasField("learning_rate"):
        parameters.learning_rate.dynamic.SetInParent()
    elif not source.learning_rate.HasField("dynamic"):
        parameters.learning_rate.constant = settings["lr"]

    if lost := differences(settings, settings_of(parameters)):
        raise ValueError(f"OptimizationParameters cannot hold these settings of {rule.name}: {lost}")
    return parameters


def _write_limits(pair: tuple[float | None, ...], limits: Any) -> None:
    for end, value in zip(("lower", "upper"), pair, strict=True):
        if value is not None:
            getattr(limits, end).value = value
        elif limits.HasField(end):
            limits.ClearField(end)


def _write_algorithm(rule: Rule, settings: Settings, message: Any) -> None:
    message.SetInParent()
    fields = message.DESCRIPTOR.fields_by_name
    for name in set(fields) & set(rule.keywords):
        if not fields[name].message_type:
            setattr(message, name, settings[name])
        elif settings[name]:
            getattr(message, name).SetInParent()
        else:
            message.ClearField(name)
    if "betas" in rule.keywords:
        message.beta1, message.beta2 = settings["betas"]
    if "step_counter" in fields:
        message.step_counter.SetInParent()


def differences(settings: Settings, of_proto: Settings) -> str:
    """Describe where `settings` differ from those of a proto by more than rounding to float32."""

    def rounded(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return None if value[0] is None and value[1] is None else [rounded(item) for item in value]
        return np.float32(value) if isinstance(value, int | float) else value

    return ", ".join(
        f"{name}={settings[name]!r} (the proto means {value!r})"
        for name, value in of_proto.items()
        if rounded(settings[name]) != rounded(value)
    )


def state_variables(rule: Rule, settings: Settings) -> list[StateVariableSpecification]:
    """The state of one table as TensorFlow lists it: parameters, slots, then its scratch space."""
    specifications = [
        StateVariableSpecification(name=name, user_defined=StateVariableSpecification.UserDefined())
        for name in ("parameters", *rule.slots)
    ]
    if sums_repeats(settings):
        idle = StateVariableSpecification.FillWithConstant(initial_value=_IDLE_GRADIENT)
        specifications.append(
            StateVariableSpecification(name="gradient_accumulators", fill_with_constant=idle)
        )
    return specifications
