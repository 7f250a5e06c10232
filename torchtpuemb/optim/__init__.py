"""Optimizers for tables and dense parameters, generated from TensorFlow's protos."""

from torchtpuemb.optim._generated import (
    SGD,
    Adadelta,
    Adagrad,
    AdagradMomentum,
    Adam,
    Assign,
    BoundedAdagrad,
    CenteredRmsProp,
    FrequencyAwareAdagrad,
    FrequencyEstimator,
    Ftrl,
    Lion,
    MdlAdagradLight,
    Momentum,
    OnlineYogi,
    ProximalAdagrad,
    ProximalYogi,
    RmsProp,
    RowWiseAdagrad,
)
from torchtpuemb.optim.building import for_model, from_proto
from torchtpuemb.optim.clipping import clip_grad_norm_
from torchtpuemb.optim.combined import Combined
from torchtpuemb.optim.functional import apply
from torchtpuemb.optim.optimizer import RuleOptimizer
from torchtpuemb.rules.rule import Rule, Slot, rule
from torchtpuemb.rules.settings import Fixed

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "AdagradMomentum",
    "Adam",
    "Assign",
    "BoundedAdagrad",
    "CenteredRmsProp",
    "Combined",
    "Fixed",
    "FrequencyAwareAdagrad",
    "FrequencyEstimator",
    "Ftrl",
    "Lion",
    "MdlAdagradLight",
    "Momentum",
    "OnlineYogi",
    "ProximalAdagrad",
    "ProximalYogi",
    "RmsProp",
    "RowWiseAdagrad",
    "Rule",
    "RuleOptimizer",
    "Slot",
    "apply",
    "clip_grad_norm_",
    "for_model",
    "from_proto",
    "rule",
]
