"""A run's folder, and the checkpoint in it from which the run is continued, scored or exported."""

import itertools
import json
import re
import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from google.protobuf import text_format

import torchtpuemb as te
from torchtpuemb._paths import AnyPath, make_folder, names_in, reaching, remove_file
from torchtpuemb.checkpoint.directory import MANIFEST, has_checkpoint, remove_checkpoint
from torchtpuemb.jobs.data.dataset import Dataset
from torchtpuemb.jobs.errors import JobError, blame
from torchtpuemb.jobs.peers import ALONE, Peers
from torchtpuemb.jobs.run.claims import Claim, locked
from torchtpuemb.jobs.run.logs import EVENTS_SUFFIX, TRAINING_LOSS
from torchtpuemb.jobs.run.metrics import constant_outputs
from torchtpuemb.jobs.run.module import TrainingModule
from torchtpuemb.jobs.run.names import BEST, CHECKPOINT, CURVES, JOB, LOG, METRICS, TENSORBOARD
from torchtpuemb.jobs.run.stored import StoredRun
from torchtpuemb.lightning._checkpoints import Note, has_sharded_tables
from torchtpuemb.proto.job_pb2 import Job

_MAY_CHANGE = ("device", "shards", "epochs", "checkpoint_minutes")
_TO_MEND = " until a bad row"


@dataclass(frozen=True)
class Run(StoredRun):
    """The folder of one run, to train into.

    With early stopping, the checkpoint says where the best model is: in itself, or in a second checkpoint.
    That one is written only while the first has the best, so a run may be cut off at any point.
    """

    claim: Claim | None = None  # while this command trains into a remote folder

    @contextmanager
    def claimed(self, takes_over: bool = False, peers: Peers = ALONE) -> Iterator["Run"]:
        """The run as this command's own, to write to. The first rank holds it for all."""
        with ExitStack() as held:
            claim = None if peers.rank or isinstance(self.folder, Path) else Claim(self.folder)
            with peers.together():
                if claim:
                    held.enter_context(claim.held(takes_over))
                elif isinstance(self.folder, Path) and peers.rank == 0:
                    held.enter_context(locked(self.folder))
            if peers.size > 1:
                self._check_is_shared(peers)
            yield replace(self, claim=claim)

    def _check_is_shared(self, peers: Peers) -> None:
        """Each rank saves its own rows, and would otherwise find this out only at the first save."""
        name = peers.first(lambda: f".torchtpuemb-{secrets.token_hex(8)}.probe")
        with peers.together(), reaching(self.folder):
            if peers.rank == 0:
                (self.folder / name).write_bytes(b"")
        try:
            sees = peers.each(lambda: self._has(name))
        finally:
            if peers.rank == 0:
                remove_file(self.folder / name)
        if not all(sees):
            raise JobError(
                f"--out is not the same folder for rank {sees.index(False)} as for rank 0; "
                "give all ranks one, on a shared file system or in a bucket"
            )

    def check_is_new(self) -> None:
        # What a run leaves that was cut off before its first checkpoint is no run.
        marks = (METRICS, JOB, CURVES, f"{CHECKPOINT}/{MANIFEST}", f"{BEST}/{MANIFEST}")
        if existing := next(filter(self._has, marks), None):
            raise JobError(
                f"{self.folder} already holds a run ({existing}); "
                "choose another --out, or pass --resume or --overwrite"
            )
        if self._has(LOG):
            with reaching(self.folder), (self.folder / LOG).open("rb") as file:
                names = set(file.readline().decode(errors="replace").strip().split(","))
            if not names >= {"epoch", "step", TRAINING_LOSS}:
                raise JobError(
                    f"{self.folder / LOG} exists already; choose another --out, or pass --overwrite"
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

    def holdout_seeds(self) -> list[int]:
        """Those of the files that it trains on. It has none if they are the files' positions."""
        return json.loads(self._note("holdout seeds") or "[]")

    def holdout_seeds_for(self, paths: Sequence[AnyPath]) -> list[int]:
        """For a run that starts from this one: a file that both train on keeps its held-out rows.

        Otherwise the model would be scored on rows that it has learnt, and early stopping would keep it.
        """
        listed = self._note("data").removeprefix("trained on ").rpartition(" and scored on ")[0]
        files = re.findall(r"(.+? \([\d,]+ bytes\))(?:, |$)", listed, re.DOTALL)
        seeds = defaultdict[str, list[int]](list)  # files of several folders may agree in name and size
        for file, seed in zip(files, self.holdout_seeds() or itertools.count(), strict=False):
            seeds[file].append(seed)
        return [own.pop(0) if (own := seeds[_described(path)]) else n for n, path in enumerate(paths)]

    def save(self, module: TrainingModule, scoring: Dataset, to_mend: bool) -> None:
        """Replace the checkpoint, and the files that go with it. Every rank must call it."""
        job, history = module.job, module.history
        notes = {"data": _identify(module.data, scoring) + _TO_MEND * to_mend}
        if module.earlier_job:
            notes["earlier job"] = text_format.MessageToString(module.earlier_job)
        if (seeds := module.data.holdout_seeds) != list(range(len(seeds))):
            notes["holdout seeds"] = json.dumps(seeds)
        if job.HasField("early_stopping") and history.is_past_best():
            notes["best"] = BEST
        if history.is_constant_best():
            notes["constant"] = json.dumps(constant_outputs(job.label, history.label_totals))
        self._save(CHECKPOINT, module, notes)
        with module.place.peers.together():  # no rank may report that it has stopped before this is done
            if module.place.rank == 0:
                with self._writing():
                    for name in (METRICS, CURVES):
                        remove_file(self.folder / name)
                    te.proto.write(self.folder / JOB, job)

    def save_best(self, module: TrainingModule) -> None:
        """Keep the model that `save` has just saved, from which training is about to move on."""
        self._save(BEST, module, {})

    def _save(self, name: str, module: TrainingModule, notes: Mapping[str, str]) -> None:
        peers = module.place.peers
        peers.first(self._check_claim)
        with peers.together():
            if peers.rank == 0 or has_sharded_tables(module):
                notes = {"job": text_format.MessageToString(module.job), **notes}
                extra: dict[str, Any] = {key: Note(text) for key, text in notes.items()}
                extra["history"] = module.history
                te.checkpoint.save(
                    self.folder / name, module.model, module.optimizer, extra=extra, incremental=True
                )

    def resume(self, module: TrainingModule) -> None:
        """Put a module where training had got to."""
        with blame(self.folder):
            extra = {"history": module.history}
            te.checkpoint.load(self.folder / CHECKPOINT, module.model, module.optimizer, extra=extra)

    def write_logs(self, files: Mapping[str, bytes]) -> None:
        """Replace the logs, also those of earlier commands."""
        with self._writing():
            for name, content in files.items():
                make_folder((self.folder / name).parent)
                (self.folder / name).write_bytes(content)
            events = [f"{TENSORBOARD}/{name}" for name in names_in(self.folder / TENSORBOARD)]
            for name in {LOG, *(name for name in events if name.endswith(EVENTS_SUFFIX))} - files.keys():
                remove_file(self.folder / name)

    def finish(self, curves: bytes, metrics: dict[str, Any]) -> None:
        is_best_outdated = not self._note("best") and has_checkpoint(self.folder / BEST)
        with self._writing():
            if is_best_outdated:
                self._remove_best()
            (self.folder / CURVES).write_bytes(curves)
            # Last, so it marks a finished run.
            (self.folder / METRICS).write_text(json.dumps(metrics, indent=2, allow_nan=False) + "\n")

    def _remove_best(self) -> None:
        remove_checkpoint(self.folder / BEST)
        if isinstance(self.folder, Path) and not names_in(self.folder / BEST):
            (self.folder / BEST).rmdir()

    def _check_claim(self) -> None:
        if self.claim:
            self.claim.check()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        self._check_claim()
        with reaching(self.folder):
            yield


def _identify(training: Dataset, scoring: Dataset) -> str:
    """Not by the paths: a pre-empted run may continue on a machine that keeps the files elsewhere."""
    data, test = (", ".join(map(_described, dataset.paths)) for dataset in (training, scoring))
    return f"trained on {data} and scored on {test if scoring.split == 'all' else 'its holdout'}"


def _described(path: AnyPath) -> str:
    return f"{path.name} ({path.stat().st_size:,} bytes)"
