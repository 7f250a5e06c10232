"""The job that an H2O Deep Water Create message describes."""

import numpy as np

from torchtpuemb.jobs.data import values
from torchtpuemb.jobs.drafting import draft
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.jobs.job import spec
from torchtpuemb.proto import Cmd
from torchtpuemb.proto.job_pb2 import Job


def job_from_cmd(cmd: Cmd, sample: draft.Sample) -> Job:
    """A perceptron over all the columns of the sample's file but its label."""
    if cmd.type != Cmd.Create:
        raise JobError("only a Create message describes a network")
    if cmd.graph:
        raise JobError(f"the predefined network {cmd.graph!r} cannot be built; a perceptron's graph is empty")
    job = Job(seed=cmd.random_seed, device="cuda" if cmd.use_gpu else "cpu", holdout=draft.HOLDOUT)
    job.input.CopyFrom(sample.layout)
    job.perceptron.CopyFrom(_perceptron(cmd))
    job.dense_optimizer.CopyFrom(_dense_optimizer(cmd))
    if cmd.input_shape:
        job.batch_size = cmd.input_shape[0]

    if cmd.sizes[0] != len(sample.inputs):
        raise JobError(
            f"it has {cmd.sizes[0]} inputs, but the file has {len(sample.inputs)} beside the label"
        )
    for column in sample.inputs:
        numbers = values.numbers(sample.chunk, column)
        job.numeric.append(draft.draft_numeric(column, numbers[~np.isnan(numbers)]))
    if cmd.sizes[-1] == 1:
        job.label.CopyFrom(Job.Label(column=sample.label, regression=True))
    else:
        job.label.CopyFrom(draft.draft_label(sample, as_classes=True))
        if (found := max(spec.outputs(job), 2)) != cmd.sizes[-1]:
            raise JobError(f"it has {cmd.sizes[-1]} classes, but the file's first rows have {found}")
    return job


def _perceptron(cmd: Cmd) -> Job.Perceptron:
    dropouts = list(cmd.dropout_ratios) or [0.0] * len(cmd.sizes)
    if not 2 <= len(cmd.sizes) == len(cmd.types) == len(dropouts):
        raise JobError(
            "sizes, types and dropout_ratios need one entry for each layer, input and output included"
        )
    if dropouts[-1]:
        raise JobError("the output layer cannot have dropout")
    hidden = list(zip(cmd.sizes, cmd.types, dropouts, strict=True))[1:-1]
    layers = [
        Job.Layer(size=size, activation=_choice(kind, Job.Layer.Activation.keys()), dropout=dropout)
        for size, kind, dropout in hidden
    ]
    return Job.Perceptron(layers=layers, input_dropout=dropouts[0])


def _dense_optimizer(cmd: Cmd) -> Job.DenseOptimizer:
    return Job.DenseOptimizer(
        solver=_choice(cmd.solver_type or "SGD", Job.DenseOptimizer.Solver.keys()),  # Caffe's default
        # Printed as the float32 that it is: 0.01, not 0.009999999776.
        learning_rate=float(str(np.float32(cmd.learning_rate))) or None,
        momentum=float(str(np.float32(cmd.momentum))),
    )


def _choice(name: str, choices: list[str]) -> str:
    if name.upper() not in choices:
        raise JobError(f"{name!r} is not one of {', '.join(choices)}")
    return name.upper()
