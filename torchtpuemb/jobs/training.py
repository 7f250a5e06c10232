"""Run a job with Lightning, and write the run's folder."""

import json
import logging
import signal
import sys
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from torchtpuemb import _xla, proto
from torchtpuemb.jobs.dataset import Dataset
from torchtpuemb.jobs.errors import JobError, blame
from torchtpuemb.jobs.module import JobModule
from torchtpuemb.jobs.monitor import Monitor, summary
from torchtpuemb.lightning import XLADeviceStrategy, XLAMeshStrategy
from torchtpuemb.proto.job_pb2 import Job

JOB, WEIGHTS, CURVES, METRICS = RUN_FILES = ("job.pbtxt", "weights.pt", "curves.png", "metrics.json")


def train(
    job: Job, data: Sequence[Path], test: Sequence[Path], out: Path, overwrite: bool = False
) -> dict[str, Any]:
    """Train a job from `spec.read_job`, write the run to `out`, and return what metrics.json holds."""
    existing = [name for name in RUN_FILES if (out / name).exists()]
    if existing and not overwrite:
        raise JobError(
            f"{out} already holds a run ({existing[0]}); choose another --out, or pass --overwrite"
        )
    training, scoring, scored_on = _datasets(job, data, test)
    strategy = _strategy(job)
    with blame("the job"):
        module = JobModule(job, training, scoring, strategy.root_device, getattr(strategy, "mesh", None))
    out.mkdir(parents=True, exist_ok=True)

    device = _describe(strategy.root_device, job.shards)
    print(f"Training {job.WhichOneof('model')} on {device}", file=sys.stderr)
    monitor = Monitor(job, training.estimate_rows(), scored_on)
    started = time.perf_counter()
    _fit(module, strategy, monitor)
    seconds = time.perf_counter() - started

    scorer = monitor.epochs[-1][1]
    weights = {name: value.cpu() for name, value in module.model.state_dict().items()}
    metrics: dict[str, Any] = scorer.metrics()
    if job.HasField("wide_and_deep"):
        metrics["zero_wide_weights"] = module.zero_wide_share()
    print(f"{summary(metrics)} on {scorer.rows:,} {scored_on}")
    metrics |= {"scored_on": scored_on, "scored_rows": scorer.rows, "training_rows": monitor.rows_per_epoch}
    metrics |= {"device": device, "seconds": round(seconds, 2)}

    (out / METRICS).unlink(missing_ok=True)  # written last, so it marks a whole run
    proto.write(out / JOB, job)
    torch.save(weights, out / WEIGHTS)
    monitor.plot(out / CURVES)
    (out / METRICS).write_text(json.dumps(metrics, indent=2) + "\n")
    return metrics


def _datasets(job: Job, data: Sequence[Path], test: Sequence[Path]) -> tuple[Dataset, Dataset, str]:
    if test:
        training, scoring, scored_on = Dataset(job, data), Dataset(job, test), "test rows"
    elif job.holdout:
        training, scoring, scored_on = (
            Dataset(job, data, "kept"),
            Dataset(job, data, "held out"),
            "held-out rows",
        )
    else:
        training, scoring, scored_on = Dataset(job, data), Dataset(job, data), "training rows"
    training.check()
    scoring.check()
    return training, scoring, scored_on


def _strategy(job: Job) -> SingleDeviceStrategy:
    device = job.device
    if device == "auto":
        wants_xla = job.shards > 1 or (_xla.has_tpu() and _xla.is_installed())
        device = "xla" if wants_xla else "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        raise JobError("PyTorch finds no CUDA device here; pass --device cpu or --device auto")
    if device != "xla":
        return SingleDeviceStrategy(torch.device("cuda", 0) if device == "cuda" else torch.device("cpu"))
    try:
        return XLAMeshStrategy(job.shards) if job.shards > 1 else XLADeviceStrategy()
    except (ModuleNotFoundError, ValueError) as error:
        raise JobError(str(error)) from error


def _describe(device: torch.device, shards: int) -> str:
    name = {"cpu": "the CPU", "cuda": "CUDA", "xla": "TPU" if _xla.has_tpu() else "XLA's CPU device"}[
        device.type
    ]
    return name if shards == 1 else f"{name}, {shards} shards"


def _fit(module: JobModule, strategy: SingleDeviceStrategy, monitor: Monitor) -> None:
    # Lightning's advice is about Trainer arguments, which a job has no way to pass.
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", module="lightning")
        trainer = Trainer(
            accelerator="auto" if strategy.accelerator else strategy.root_device.type,
            strategy=strategy,
            devices=1,
            plugins=LightningEnvironment(),  # one process, even under a cluster's scheduler
            callbacks=monitor,
            max_epochs=module.job.epochs,
            reload_dataloaders_every_n_epochs=1,
            num_sanity_val_steps=0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        try:
            trainer.fit(module)
        except SystemExit:
            # Lightning exits with 0 after SIGTERM, which would pass for success.
            stopped_by = signal.SIGTERM if trainer.received_sigterm else signal.SIGINT
            print(f"torchtpuemb: stopped by {stopped_by.name}; nothing was saved", file=sys.stderr)
            raise SystemExit(128 + stopped_by) from None
