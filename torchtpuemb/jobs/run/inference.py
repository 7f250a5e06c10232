"""Use a trained run: score it on other files, or write its predictions for them."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch
from torch import Tensor

from torchtpuemb.jobs.data import files
from torchtpuemb.jobs.data.dataset import Dataset, regrouped
from torchtpuemb.jobs.run import placement
from torchtpuemb.jobs.run.folder import Run
from torchtpuemb.jobs.run.metrics import Scorer
from torchtpuemb.jobs.run.module import JobModule
from torchtpuemb.jobs.run.placement import Place
from torchtpuemb.proto.job_pb2 import Job

_ROW_GROUP = 1 << 17


def evaluate(run: Run, job: Job, paths: Sequence[Path]) -> dict[str, Any]:
    """The run's metrics on all the rows. `job` is the run's, with the device and layout to use now."""
    data = Dataset(job, paths)
    data.check()
    return placement.call_placed(job, partial(_evaluate, run, data))


def predict(run: Run, job: Job, paths: Sequence[Path], out: Path) -> int:
    """Write one row to `out` for each row of the files, in order, and return their number."""
    data = Dataset(job, paths, labelled=False)
    data.check()
    return placement.call_placed(job, partial(_predict, run, data, out))


def restored(run: Run, job: Job, place: Place) -> JobModule:
    module = JobModule(job, place)
    run.load(module.model)
    if not run.has_metrics():
        place.say(f"{run.folder} has not finished training; this is its latest checkpoint")
    return module


def _evaluate(run: Run, data: Dataset, place: Place) -> dict[str, Any]:
    scorer = Scorer(data.job.label)
    for outputs, labels in restored(run, data.job, place).outputs(data, "scoring"):
        scorer.add(outputs, labels)
    return scorer.metrics() | {"scored_rows": scorer.rows}


def _predict(run: Run, data: Dataset, out: Path, place: Place) -> int:
    label, rows = data.job.label, 0
    batches = restored(run, data.job, place).outputs(data, "predicting")
    if place.rank:
        return sum(len(outputs) for outputs, _ in batches)
    schema = pa.schema([(name, pa.float32()) for name in _column_names(label)])
    columns = (predictions(label, outputs).T.numpy() for outputs, _ in batches)
    records = (pa.record_batch(list(values), schema) for values in columns)
    with _writer(out, schema) as writer:
        for group in regrouped(records, _ROW_GROUP):
            writer.write_batch(group)
            rows += len(group)
    return rows


def _writer(path: Path, schema: pa.Schema) -> Any:
    if files.is_parquet(path):
        return pyarrow.parquet.ParquetWriter(path, schema)
    return pyarrow.csv.CSVWriter(path, schema)


def _column_names(label: Job.Label) -> list[str]:
    if len(label.classes) > 2:
        return [f"probability_{name}" for name in label.classes]
    return ["prediction" if label.regression else "probability"]


def predictions(label: Job.Label, outputs: Tensor) -> Tensor:
    if label.regression:
        return outputs
    return torch.sigmoid(outputs) if outputs.shape[1] == 1 else torch.softmax(outputs, 1)
