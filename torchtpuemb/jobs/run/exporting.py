"""A trained run as a program for serving."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from google.protobuf import text_format
from torch import Tensor, nn
from torch.export import Dim

import torchtpuemb as te
from torchtpuemb import _torch, serving
from torchtpuemb.jobs.errors import blame
from torchtpuemb.jobs.job import spec
from torchtpuemb.jobs.run.names import JOB
from torchtpuemb.jobs.run.outputs import predictions
from torchtpuemb.proto.job_pb2 import Job
from torchtpuemb.serving.formats import Quantize

_EXAMPLE_ROWS = 3  # torch.export fixes sizes of 0 and 1


class _Predictor(nn.Module):
    """A model whose outputs are the columns that `predict` writes."""

    def __init__(self, model: nn.Module, label: Job.Label) -> None:
        super().__init__()
        self.model, self.label = model, label

    def forward(self, numeric: Tensor, ids: dict[str, Any]) -> Tensor:
        return predictions(self.label, self.model(numeric, ids))


def export(job: Job, model: nn.Module, out: Path, quantize: Quantize | None = None) -> None:
    """Write a program that gives what `predict` does, for batches and bags of any size."""
    numeric = torch.zeros(_EXAMPLE_ROWS, spec.numeric_width(job))
    ids: dict[str, Any] = {}
    open_sizes: dict[str, Any] = {}
    rows = Dim("rows")
    for feature in spec.features(job):
        values = torch.zeros(_EXAMPLE_ROWS, dtype=torch.int64)
        ids[feature.name] = (values, torch.arange(_EXAMPLE_ROWS + 1)) if feature.block.bags else values
        open_sizes[feature.name] = ({0: Dim.DYNAMIC}, {0: rows + 1}) if feature.block.bags else {0: rows}
        if feature.block.weights:
            ids[feature.name] += (torch.ones(_EXAMPLE_ROWS),)
            open_sizes[feature.name] += ({0: Dim.DYNAMIC},)
    with blame("the model cannot be exported"):
        served = te.export(model, quantize=quantize) if ids else model.eval().requires_grad_(False)
    predictor = _Predictor(served, job.label)
    # Otherwise tracing assumes more than one bag, and the program refuses a single row.
    with _torch.tracing_any_size():
        program = torch.export.export(predictor, (numeric, ids), dynamic_shapes=({0: rows}, open_sizes))
    serving.save(program, out, extra_files={JOB: text_format.MessageToString(job)})


def describe_inputs(job: Job) -> Iterator[str]:
    yield f"  numeric: float32 [B, {spec.numeric_width(job)}], scaled, of {spec.numeric_columns(job)}"
    for feature in spec.features(job):
        weights = ", float32 weights [N]" if feature.block.weights else ""
        shape = f"(int64 [N], int64 offsets [B + 1]{weights})" if feature.block.bags else "int64 [B]"
        size = "" if feature.is_keyed else f", {feature.rows} rows"
        yield f"  ids[{feature.name!r}]: {shape}, {Job.Embedding.Ids.Name(feature.block.ids)}{size}"
