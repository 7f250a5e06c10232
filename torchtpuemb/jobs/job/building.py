"""The model and optimizer that a job describes."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

import torchtpuemb as te
from torchtpuemb import models
from torchtpuemb.backends import HOST
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.jobs.job import spec
from torchtpuemb.proto.job_pb2 import Job
from torchtpuemb.rules.protos import rate_tag
from torchtpuemb.table import table_of

_ACTIVATIONS = {
    Job.Layer.RELU: nn.ReLU,
    Job.Layer.TANH: nn.Tanh,
    Job.Layer.SIGMOID: nn.Sigmoid,
    Job.Layer.GELU: nn.GELU,
    Job.Layer.LINEAR: nn.Identity,
}


def build_model(job: Job, device: torch.device, shard_over: Any = None) -> nn.Module:
    """The job's model, which starts from the same values on every device."""
    _check_dense_layers_fit(job)
    torch.manual_seed(job.seed)
    return _model(job, _embeddings(job, device, shard_over)).to(device)


def build_to_load(job: Job) -> nn.Module:
    """The job's model on the CPU, for a checkpoint to fill. The caller's random numbers stay as they were."""
    with torch.random.fork_rng([]), torch.device("cpu") as host:
        _check_dense_layers_fit(job)
        embeddings = _embeddings(with_blank_tables(job), host, None)
        return _model(job, embeddings).float()  # whatever the caller's default type


def with_blank_tables(job: Job) -> Job:
    """The job with tables that start as zeros, for a model that is loaded and not trained. It is quicker."""
    blank = copy.deepcopy(job)
    for block in blank.embedding:
        block.initializer.zeros.SetInParent()
    return blank


def build_dense_layers(job: Job) -> nn.Module:
    """The job's model, with tables that have no values and take no room."""
    with torch.device("meta") as meta:
        embeddings = _embeddings(job, meta, None)
    return _model(job, embeddings)


def _check_dense_layers_fit(job: Job) -> None:
    """They are made on the host, where torch would crash or be killed for want of memory."""
    with torch.device("meta"):
        model = build_dense_layers(job)
    size = sum(parameter.nbytes for parameter in model.parameters() if not table_of(parameter))
    try:
        HOST.check_room(size)
    except MemoryError:
        raise JobError(f"out of memory: the dense layers need {size:,} bytes; use smaller layers") from None


def _model(job: Job, embeddings: te.EmbeddingCollection | None) -> nn.Module:
    numeric, outputs = spec.numeric_width(job), spec.outputs(job)
    wide = [feature.name for feature in spec.features(job) if feature.block.wide]
    kind = job.WhichOneof("model")
    settings = getattr(job, str(kind))
    if wide and kind not in ("wide_and_deep", "matrix_factorization"):
        raise JobError(f"{kind} has no wide part; remove wide: true, or choose wide_and_deep")
    model: nn.Module
    if kind == "perceptron":
        model = models.Perceptron(
            embeddings, numeric, _layers(settings.layers), outputs, settings.input_dropout
        )
    elif embeddings is None:
        raise JobError(f"{kind} needs an embedding; for numbers alone, choose perceptron")
    elif kind == "wide_and_deep":
        layers = _layers(settings.layers)
        model = models.WideAndDeep(embeddings, numeric, layers, wide, outputs, settings.input_dropout)
    elif kind == "dlrm":
        model = models.DLRM(embeddings, numeric, _layers(settings.bottom), _layers(settings.top), outputs)
    elif kind == "dcn_v2":
        crosses = spec.cross_layers(job)
        model = models.DCNv2(embeddings, numeric, _layers(settings.layers), crosses, settings.rank, outputs)
    elif numeric or outputs > 1:
        raise JobError("matrix_factorization takes no numeric columns, and at most two classes")
    else:
        center, scale = spec.label_scale(job.label)
        mean = (settings.mean - center) / scale if settings.mean else 0
        model = models.MatrixFactorization(embeddings, wide, mean)
    return model


@torch.no_grad()
def make_constant(job: Job, model: Any, outputs: list[float]) -> None:
    """Change the job's model so that it gives `outputs` for every row."""
    is_factorized = job.HasField("matrix_factorization")
    for feature in spec.features(job):
        if feature.block.wide or is_factorized:
            model.embeddings.tables[feature.table].weight.zero_()
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    for layer in layers:
        layer.weight.zero_()
    (model.mean if is_factorized else layers[-1].bias).copy_(torch.tensor(outputs))


def build_optimizer(job: Job, model: nn.Module) -> te.optim.Combined:
    return te.optim.for_model(
        model,
        dense=lambda parameters: dense_optimizer(job.dense_optimizer, parameters),
        lr={dynamic.tag: dynamic.points[0].rate for dynamic in job.dynamic_rate},
    )


def set_dynamic_rates(job: Job, model: Any, optimizer: te.optim.Combined, step: int) -> None:
    for dynamic in job.dynamic_rate:
        for table in model.embeddings.tables.values():
            if rate_tag(table.config.optimizer) == dynamic.tag:
                optimizer.owner_of(table.weight)[1]["lr"] = rate_at(dynamic, step)


def rate_at(dynamic: Job.DynamicRate, step: int) -> float:
    steps, rates = zip(*((point.step, point.rate) for point in dynamic.points), strict=True)
    return float(np.interp(step, steps, rates))


def _layers(layers: Iterable[Job.Layer]) -> list[models.Layer]:
    return [models.Layer(layer.size, _ACTIVATIONS[layer.activation], layer.dropout) for layer in layers]


def _embeddings(job: Job, device: torch.device, shard_over: Any) -> te.EmbeddingCollection | None:
    features = spec.features(job)
    if not features:
        return None
    tables = {feature.table: _table(job, feature) for feature in features}
    lookups = [
        te.Feature(
            feature.name, table=feature.table, padding_id=spec.MISSING_ID if feature.has_gaps else None
        )
        for feature in features
    ]
    return te.EmbeddingCollection(
        list(tables.values()), lookups, device=device, dtype=torch.float32, shard_over=shard_over
    )


def _table(job: Job, feature: spec.FeatureSpec) -> te.Table | te.KeyedTable:
    block = feature.table_block
    default = te.init.Zeros() if block.wide else None
    settings: dict[str, Any] = {
        "dim": spec.outputs(job) if block.wide else block.dim,
        "combiner": block.combiner or "mean",
        "initializer": te.init.from_proto(block.initializer) if block.HasField("initializer") else default,
        "optimizer": spec.table_optimizer(job, feature),
        "storage_dtype": getattr(torch, block.storage_dtype) if block.storage_dtype else None,
        "on_host": block.on_host,
    }
    if not feature.is_keyed:
        return te.Table(feature.table, feature.rows, **settings)
    settings["admit_after"] = block.admit_after if block.HasField("admit_after") else 1
    settings["evict"] = block.evict or None
    return te.KeyedTable(feature.table, feature.rows, **settings)


def dense_optimizer(settings: Job.DenseOptimizer, parameters: Any) -> torch.optim.Optimizer:
    options: dict[str, Any] = {"weight_decay": settings.weight_decay}
    if settings.HasField("learning_rate"):
        options["lr"] = settings.learning_rate

    def momentum(default: float) -> float:
        return settings.momentum if settings.HasField("momentum") else default

    match settings.solver:
        case Job.DenseOptimizer.ADAM:
            return torch.optim.Adam(parameters, betas=(momentum(0.9), 0.999), **options)
        case Job.DenseOptimizer.SGD:
            return torch.optim.SGD(parameters, momentum=momentum(0), **options)
        case Job.DenseOptimizer.NESTEROV:
            return torch.optim.SGD(parameters, momentum=momentum(0.9), nesterov=True, **options)
        case Job.DenseOptimizer.RMSPROP:
            return torch.optim.RMSprop(parameters, momentum=momentum(0), **options)
        case Job.DenseOptimizer.ADADELTA:
            return torch.optim.Adadelta(parameters, rho=momentum(0.9), **options)
    if settings.momentum:
        raise JobError("the dense optimizer ADAGRAD has no momentum; remove it")
    return torch.optim.Adagrad(parameters, **options)
