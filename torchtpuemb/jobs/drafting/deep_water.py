"""The job that an H2O Deep Water Create message describes."""

import numpy as np

from torchtpuemb.jobs.data.numbers import numbers
from torchtpuemb.jobs.drafting import columns, draft, scales
from torchtpuemb.jobs.drafting.notes import Notes
from torchtpuemb.jobs.drafting.sample import Sample
from torchtpuemb.jobs.drafting.spellings import Hints
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.jobs.job import spec
from torchtpuemb.proto import Cmd
from torchtpuemb.proto.job_pb2 import Job


def job_from_cmd(cmd: Cmd, sample: Sample, hints: Hints, notes: Notes) -> Job:
    """A perceptron over all the columns of the sample's file but its label."""
    if cmd.type != Cmd.Create:
        raise JobError("only a Create message describes a network")
    if cmd.graph:
        raise JobError(f"the predefined network {cmd.graph!r} cannot be built; a perceptron's graph is empty")
    perceptron = _perceptron(cmd)
    job = draft.draft_start(sample, cmd.sizes[-1] != 1, hints, notes)
    job.MergeFrom(
        Job(input=sample.final_layout(), seed=cmd.random_seed, device="cuda" if cmd.use_gpu else "cpu")
    )
    job.perceptron.CopyFrom(perceptron)
    job.dense_optimizer.CopyFrom(_dense_optimizer(cmd))
    if cmd.input_shape:
        job.batch_size = cmd.input_shape[0]

    inputs = [column for column in sample.inputs if not columns.PANDAS_INDEX.fullmatch(column.name)]
    if cmd.sizes[0] != len(inputs):
        raise JobError(f"it has {cmd.sizes[0]} inputs, but the file has {len(inputs)} beside the label")
    job.numeric.extend(scales.draft_numeric(column.name, numbers(column)) for column in inputs)
    if not job.label.regression and (found := max(spec.outputs(job), 2)) != cmd.sizes[-1]:
        raise JobError(f"it has {cmd.sizes[-1]} classes, but the file has {found}")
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
