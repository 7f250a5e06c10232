"""A run's folder, and the checkpoint in it from which the run is continued, scored or exported."""

import fcntl
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from google.protobuf import text_format
from torch import nn

import torchtpuemb as te
from torchtpuemb.checkpoint.directory import MANIFEST, opened
from torchtpuemb.jobs.data.dataset import Dataset
from torchtpuemb.jobs.errors import JobError, blame
from torchtpuemb.jobs.run.history import History
from torchtpuemb.jobs.run.module import TrainingModule
from torchtpuemb.jobs.run.names import CHECKPOINT, CURVES, JOB, METRICS
from torchtpuemb.lightning._checkpoints import Note, has_sharded_tables
from torchtpuemb.proto.job_pb2 import Job

_MAY_CHANGE = ("device", "shards", "epochs", "checkpoint_minutes")
_TO_MEND = " until a bad row"


@dataclass(frozen=True)
class Run:
    """The folder of one run."""

    folder: Path

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder and keep other commands from training into it: it is empty until the first save."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if not os.access(self.folder, os.W_OK):
            raise JobError(f"{self.folder} cannot be written to; choose another --out")
        with opened(self.folder) as descriptor:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise JobError(
                    f"another command is training into {self.folder}; choose another --out"
                ) from None
            yield

    def check_is_new(self) -> None:
        marks = (METRICS, JOB, CURVES, f"{CHECKPOINT}/{MANIFEST}")  # a save that was cut short is no run
        if existing := [name for name in marks if (self.folder / name).exists()]:
            raise JobError(
                f"{self.folder} already holds a run ({existing[0]}); "
                "choose another --out, or pass --resume or --overwrite"
            )

    def check_continues(self, training: Dataset, scoring: Dataset) -> None:
        """Refuse a job or files with which the run would not end where an unbroken one does.

        After a bad row, the files may have been mended, and so may the parts of the job that read them.
        """
        saved, job = self.job(), training.job
        then, now = self._note("data"), _identify(training, scoring)
        if then.endswith(_TO_MEND):
            saved.input.CopyFrom(job.input)
            saved.label.aliases.clear()
            saved.label.aliases.update(job.label.aliases)
            saved.label.drop_missing = job.label.drop_missing
            then, now = (
                re.sub(r" \([\d,]+ bytes\)", "", data) for data in (then.removesuffix(_TO_MEND), now)
            )
        for field in Job.DESCRIPTOR.fields:
            if field.name not in _MAY_CHANGE and getattr(saved, field.name) != getattr(job, field.name):
                raise JobError(
                    f"the job's {field.name} is not that of {self.folder / JOB}; "
                    f"with --resume, only {', '.join(_MAY_CHANGE)} may change"
                )
        if then != now:
            raise JobError(f"the run was {then}; resume it with the same --data and --test")

    def job(self) -> Job:
        """The job that the checkpoint was trained by, whatever has been done to job.pbtxt since."""
        return text_format.Parse(self._note("job"), Job())

    def _note(self, name: str) -> str:
        if not (self.folder / CHECKPOINT / MANIFEST).exists():
            raise JobError(f"{self.folder} holds no checkpoint; name the --out of a `torchtpuemb train`")
        with blame(self.folder):
            return Note.read(self.folder / CHECKPOINT, name)

    def save(self, module: TrainingModule, scoring: Dataset, to_mend: bool) -> None:
        """Replace the checkpoint, and the files that go with it. Every rank must call it."""
        is_first = module.place.rank == 0
        if is_first or has_sharded_tables(module):
            extra: dict[str, Any] = {
                "job": Note(text_format.MessageToString(module.job)),
                "data": Note(_identify(module.data, scoring) + _TO_MEND * to_mend),
                "history": module.history,
            }
            te.checkpoint.save(self.folder / CHECKPOINT, module.model, module.optimizer, extra=extra)
        if is_first:
            for name in (METRICS, CURVES):
                (self.folder / name).unlink(missing_ok=True)
            te.proto.write(self.folder / JOB, module.job)
        module.place.gather(torch.zeros(1))  # no rank may report that it has stopped before this is done

    def load(self, model: nn.Module, optimizer: Any = None, history: History | None = None) -> None:
        with blame(self.folder):
            extra = {"history": history} if history else {}
            te.checkpoint.load(self.folder / CHECKPOINT, model, optimizer, extra=extra)

    def has_metrics(self) -> bool:
        return (self.folder / METRICS).exists()

    def write_metrics(self, metrics: dict[str, Any]) -> None:
        (self.folder / METRICS).write_text(json.dumps(metrics, indent=2, allow_nan=False) + "\n")


def _identify(training: Dataset, scoring: Dataset) -> str:
    """Not by the paths: a pre-empted run may continue on a machine that keeps the files elsewhere."""
    data, test = (
        ", ".join(f"{path.name} ({path.stat().st_size:,} bytes)" for path in dataset.paths)
        for dataset in (training, scoring)
    )
    return f"trained on {data} and scored on {test if scoring.split == 'all' else 'its holdout'}"
