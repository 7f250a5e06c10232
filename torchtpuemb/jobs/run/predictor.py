"""A trained run, or its export, as a function from raw values to predictions."""

import io
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from google.protobuf import text_format
from torch import Tensor

from torchtpuemb._autocast import without_autocast
from torchtpuemb._paths import AnyPath, PathOrUrl, as_path, reaching
from torchtpuemb.bags import as_traceable
from torchtpuemb.jobs.data import formats, remote
from torchtpuemb.jobs.data.featurizer import Featurizer
from torchtpuemb.jobs.data.formats import streams
from torchtpuemb.jobs.data.in_memory import RowReader, describe_row
from torchtpuemb.jobs.data.paths import data_files
from torchtpuemb.jobs.data.tensors import as_ids, as_tensor
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.jobs.job import spec
from torchtpuemb.jobs.run import outputs
from torchtpuemb.jobs.run.names import JOB
from torchtpuemb.jobs.run.stored import StoredRun
from torchtpuemb.proto.job_pb2 import Job

_ROWS_AT_ONCE = 1024  # or the job's batch, if that is larger
_LOADING = threading.Lock()  # `torch.export.load` keeps its state in a global

type _Program = Callable[[Tensor, dict[str, Any]], Tensor]


class Predictor:
    """The predictions of a trained job for raw values, on the CPU. Threads may share one.

    Args:
        path: The --out of `torchtpuemb train` or of `torchtpuemb export`, local or at a URL. Loading an
            exported file can run code that is in it, as with any `torch.export` program.

    Attributes:
        job: The job that was trained.
        columns: The names of the columns that `predict` needs.
    """

    def __init__(self, path: PathOrUrl) -> None:
        location = as_path(path)
        with _LOADING, torch.inference_mode(False):
            self.job, self._program = (_exported if _is_exported(location) else _trained)(location)
        self.columns = spec.input_columns(self.job)
        self._reader, self._featurizer = RowReader(self.job), Featurizer(self.job, labelled=False)
        self._names = outputs.column_names(self.job.label)

    def predict(self, rows: Any) -> dict[str, np.ndarray]:
        """The columns that `torchtpuemb predict` would write for these rows. The model does not change.

        Args:
            rows: A dict with a list or an array for each column, an Arrow table or a pandas DataFrame.

        Raises:
            ValueError: For a column that is not there, or a value that cannot be read. It names the place.
        """
        parts = []
        for chunk in self._reader.chunks(rows, max(_ROWS_AT_ONCE, self.job.batch_size)):
            numeric, features = self._featurizer.inputs(chunk)
            with torch.no_grad(), without_autocast("cpu"):
                found = self._program(
                    as_tensor(numeric, np.float32), as_ids(self._featurizer.features, features)
                )
            parts.append(found.numpy())
        if not parts:
            parts.append(outputs.predictions(self.job.label, torch.empty(0, len(self._names))).numpy())
        outputs.require_finite(predicted := np.concatenate(parts), describe_row)
        return dict(zip(self._names, np.ascontiguousarray(predicted.T), strict=True))


def _is_exported(path: AnyPath) -> bool:
    if remote.has_query(path) or path.suffix.lower() == ".pt2":
        return True
    with reaching(path):
        return path.is_file()


def _trained(folder: AnyPath) -> tuple[Job, _Program]:
    run = StoredRun(folder)
    job, model = run.on_cpu()
    if notice := run.unfinished_notice():
        warnings.warn(notice, stacklevel=3)
    return job, lambda numeric, ids: outputs.predictions(job.label, model(numeric, ids))


def _exported(path: AnyPath) -> tuple[Job, _Program]:
    files, (file, *_) = {JOB: ""}, data_files([path])
    with formats.explained(file):
        content = file.open("rb") if isinstance(file, Path) else io.BytesIO(streams.stored_file(file).read())
    problem = f"{file} is not a whole file from `torchtpuemb export`, nor the folder of a run"
    try:
        with content:
            module = torch.export.load(content, extra_files=files).module()
    except MemoryError:
        raise
    except Exception as error:
        raise JobError(f"{problem}: {error}") from error
    if not files[JOB]:
        raise JobError(f"{problem}: it has no {JOB}, which says how to read the values")

    def program(numeric: Tensor, ids: dict[str, Any]) -> Tensor:
        return module(numeric, {name: as_traceable(given) for name, given in ids.items()})

    return text_format.Parse(files[JOB], Job()), program
