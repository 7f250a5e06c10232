"""What can be read from a run's folder. It needs no Lightning, so that a server need not import that."""

import json
from dataclasses import dataclass

from google.protobuf import text_format
from torch import nn

import torchtpuemb as te
from torchtpuemb._paths import AnyPath, reaching
from torchtpuemb.checkpoint import tree
from torchtpuemb.checkpoint.directory import has_checkpoint, read_manifest
from torchtpuemb.jobs.errors import JobError, blame
from torchtpuemb.jobs.job import building
from torchtpuemb.jobs.peers import ALONE, Peers
from torchtpuemb.jobs.run.names import BEST, CHECKPOINT, METRICS
from torchtpuemb.proto.job_pb2 import Job


@dataclass(frozen=True)
class StoredRun:
    """The folder of one run, to read from."""

    folder: AnyPath

    def job(self) -> Job:
        """The job that the checkpoint was trained by, whatever has been done to job.pbtxt since."""
        return text_format.Parse(self._note("job"), Job())

    def earlier_job(self) -> Job | None:
        """The job of the run that this one was started from, if any."""
        return text_format.Parse(text, Job()) if (text := self._note("earlier job")) else None

    def model_folder(self) -> AnyPath:
        """The checkpoint of the model that was kept: the best with early stopping, else the latest."""
        return self._model_folder(self._note("best"))

    def load(self, model: nn.Module, peers: Peers = ALONE) -> None:
        """Make `model` the one that the run predicts with. Every rank must call it."""
        loaded = None
        # A run that is still training may put a worse epoch in its checkpoint during the load.
        while (notes := peers.first(lambda: self._notes("best", "constant"))) != loaded:
            best, constant = loaded = notes
            with blame(self.folder):
                te.checkpoint.load(self._model_folder(best), model)
        if constant:
            building.make_constant(self.job(), model, json.loads(constant))

    def on_cpu(self) -> tuple[Job, nn.Module]:
        """The job, and the model that the run predicts with, in evaluation mode."""
        job = self.job()
        with blame(self.folder):
            model = building.build_to_load(job)
        self.load(model)
        return job, model.eval()

    def has_checkpoint(self) -> bool:
        return has_checkpoint(self.folder / CHECKPOINT)

    def has_metrics(self) -> bool:
        return self._has(METRICS)

    def unfinished_notice(self) -> str:
        """What to tell whoever uses the model of a run that has not finished. Empty if it has."""
        kept = "its best epoch so far" if self._note("best") else "its latest checkpoint"
        return "" if self.has_metrics() else f"{self.folder} has not finished training; this is {kept}"

    def _model_folder(self, best_note: str) -> AnyPath:
        return self.folder / (BEST if best_note else CHECKPOINT)

    def _note(self, name: str) -> str:
        return self._notes(name)[0]

    def _notes(self, *names: str) -> list[str]:
        """Some notes of one save. A missing one is empty, as runs of earlier releases lack some."""
        if not self.has_checkpoint():
            raise JobError(f"{self.folder} holds no checkpoint; name the --out of a `torchtpuemb train`")
        with blame(self.folder):
            notes = read_manifest(self.folder / CHECKPOINT)["extra"]
            if "job" not in notes:
                raise ValueError("its checkpoint has no 'job' part; open it with te.checkpoint.load")
            return [tree.decode(notes[name]["state"], str) if name in notes else "" for name in names]

    def _has(self, name: str) -> bool:
        with reaching(self.folder):
            return (self.folder / name).exists()
