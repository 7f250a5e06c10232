"""Use a trained run: score it on other files, or write its predictions for them."""

import sys
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch
from torch import Tensor

from torchtpuemb.jobs.data import sniffing
from torchtpuemb.jobs.data.dataset import Dataset
from torchtpuemb.jobs.data.formats import parquet
from torchtpuemb.jobs.data.paths import data_files
from torchtpuemb.jobs.data.shuffling import regrouped
from torchtpuemb.jobs.job import spec
from torchtpuemb.jobs.run import placement
from torchtpuemb.jobs.run.folder import Run
from torchtpuemb.jobs.run.metrics import Scorer
from torchtpuemb.jobs.run.module import JobModule
from torchtpuemb.jobs.run.placement import Place
from torchtpuemb.proto.job_pb2 import Job

_ROW_GROUP = 1 << 17


def evaluate(run: Run, job: Job, paths: Sequence[Path], given: Collection[str] = ()) -> dict[str, Any]:
    """The run's metrics on all the rows.

    `job` is the run's, with the device to use now. Each file's layout is found, but for the fields of the
    job's input that are `given`.
    """
    data = _dataset(job, paths, given, labelled=True)
    return placement.call_placed(job, partial(_evaluate, run, data))


def predict(run: Run, job: Job, paths: Sequence[Path], out: Path, given: Collection[str] = ()) -> int:
    """Write one row to `out` for each row of the files, in order, and return their number."""
    data = _dataset(job, paths, given, labelled=False)
    return placement.call_placed(job, partial(_predict, run, data, out))


def _dataset(job: Job, names: Sequence[Path], given: Collection[str], labelled: bool) -> Dataset:
    paths, columns = data_files(names), spec.label_columns(job) * labelled + spec.input_columns(job)
    layouts = [sniffing.find_layout(path, job.input, given, columns) for path in paths]
    data = Dataset(job, paths, labelled=labelled, layouts=layouts)
    for source in data.sources:
        if "summary_row" not in given and (word := sniffing.find_summary_row(source)):
            source.layout.summary_row = word
            print(
                f"{source.path}: the row {word!r} is not data; if it is, pass --summary-row ''",
                file=sys.stderr,
            )
    numeric = spec.number_columns(job) + [job.label.column] * (labelled and job.label.regression)
    numeric += [job.label.weight_column] if labelled and job.label.weight_column else []
    if numeric and "decimal_comma" not in given:
        for source in data.sources:
            sniffing.adapt_decimal_marks(source, columns, numeric)
    data.check()
    return data


def restored(run: Run, job: Job, place: Place) -> JobModule:
    module = JobModule(job, place)
    run.load(module.model)
    if not run.has_metrics():
        place.say(f"{run.folder} has not finished training; this is its latest checkpoint")
    return module


def _evaluate(run: Run, data: Dataset, place: Place) -> dict[str, Any]:
    scorer = Scorer(data.job.label)
    for part in restored(run, data.job, place).weighted_outputs(data, "scoring"):
        scorer.add(*part)
    return scorer.metrics() | {"scored_rows": scorer.rows}


def _predict(run: Run, data: Dataset, out: Path, place: Place) -> int:
    label, rows = data.job.label, 0
    batches = restored(run, data.job, place).outputs(data, "predicting")
    if place.rank:
        return sum(len(outputs) for outputs, _ in batches)
    kind = pa.float64() if spec.has_label_scale(label) else pa.float32()
    schema = pa.schema([(name, kind) for name in _column_names(label)])
    columns = (predictions(label, outputs).T.numpy() for outputs, _ in batches)
    parts = (pa.record_batch(list(values), schema) for values in columns)
    with _writer(out, schema) as writer:
        for group in regrouped(parts, _ROW_GROUP):
            writer.write_batch(group)
            rows += len(group)
    return rows


def _writer(path: Path, schema: pa.Schema) -> Any:
    if parquet.has_suffix(path):
        return pyarrow.parquet.ParquetWriter(path, schema)
    return pyarrow.csv.CSVWriter(path, schema)


def _column_names(label: Job.Label) -> list[str]:
    if len(label.classes) > 2:
        return [f"probability_{name}" for name in label.classes]
    return ["prediction" if label.regression else "probability"]


def predictions(label: Job.Label, outputs: Tensor) -> Tensor:
    """The columns that `predict` writes, from the model's outputs."""
    if label.regression:
        center, scale = spec.label_scale(label)
        return center + scale * outputs.double() if spec.has_label_scale(label) else outputs
    return torch.sigmoid(outputs) if outputs.shape[1] == 1 else torch.softmax(outputs, 1)
