"""Run a job with Lightning, and write the run's folder."""

import logging
import signal
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from torchtpuemb.jobs.data.dataset import Dataset
from torchtpuemb.jobs.errors import JobError, too_large
from torchtpuemb.jobs.run import placement
from torchtpuemb.jobs.run.folder import Run
from torchtpuemb.jobs.run.module import TrainingModule
from torchtpuemb.jobs.run.monitor import Monitor
from torchtpuemb.jobs.run.names import CURVES
from torchtpuemb.jobs.run.placement import Place
from torchtpuemb.jobs.stopping import Stopped, handling_signals
from torchtpuemb.keys.map import TableFull
from torchtpuemb.proto.job_pb2 import Job


def train(
    job: Job,
    data: Sequence[Path],
    test: Sequence[Path],
    out: Path,
    overwrite: bool = False,
    resume: bool = False,
) -> dict[str, Any]:
    """Train a job from `checks.read_job`, write the run to `out`, and return what metrics.json holds."""
    run = Run(out)
    if not (overwrite or resume):
        run.check_is_new()
    training, scoring, scored_on = _datasets(job, data, test)
    if resume:
        run.check_continues(training, scoring)
    with run.claimed():
        return placement.call_placed(job, partial(_train, run, training, scoring, scored_on, resume))


def _datasets(job: Job, data: Sequence[Path], test: Sequence[Path]) -> tuple[Dataset, Dataset, str]:
    if test:
        training, scoring, scored_on = Dataset(job, data), Dataset(job, test), "test rows"
    elif job.holdout:
        training, scoring = Dataset(job, data, "kept"), Dataset(job, data, "held out")
        scored_on = "held-out rows"
    else:
        training, scoring, scored_on = Dataset(job, data), Dataset(job, data), "training rows"
    training.check()
    scoring.check()
    return training, scoring, scored_on


def _train(
    run: Run, training: Dataset, scoring: Dataset, scored_on: str, resume: bool, place: Place
) -> dict[str, Any]:
    job = training.job
    module = TrainingModule(job, place, training)
    history, device = module.history, placement.describe(place.device, job.shards)
    if resume:
        run.load(module.model, module.optimizer, history)
        if (begun := len(history.epochs) + bool(history.unscored_rows)) > job.epochs:
            raise JobError(f"the run has reached epoch {begun}, so it cannot end at epoch {job.epochs}")
    start = f", from step {history.steps:,}" if resume else ""
    place.say(f"Training {job.WhichOneof('model')} on {device}{start}")

    monitor = Monitor(module, scoring, lambda: run.save(module, scoring))
    with handling_signals(monitor.stop_request):
        if len(history.epochs) < job.epochs:
            _fit(module, monitor)
            monitor.save()
    last = history.epochs[-1]
    metrics: dict[str, Any] = dict(last.metrics)
    if job.HasField("wide_and_deep"):
        metrics["zero_wide_weights"] = module.zero_wide_share()
    metrics |= {"scored_on": scored_on, "scored_rows": last.scored_rows, "training_rows": last.training_rows}
    metrics |= {"device": device, "seconds": round(history.seconds, 2)}
    if place.rank == 0:
        loss_name = "mean squared error" if job.label.regression else "log loss"
        history.plot(run.folder / CURVES, loss_name, scored_on)
        run.write_metrics(metrics)  # last, so it marks a finished run
    return metrics


def _fit(module: TrainingModule, monitor: Monitor) -> None:
    place = module.place
    # Lightning's advice is about Trainer arguments, which a job has no way to pass.
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", module="lightning")
        trainer = Trainer(
            accelerator="auto" if place.strategy.accelerator else place.device.type,
            strategy=place.strategy,
            devices=place.ranks,
            plugins=LightningEnvironment(),  # only our processes, even under a cluster's scheduler
            callbacks=monitor,
            max_epochs=module.job.epochs - len(module.history.epochs),
            reload_dataloaders_every_n_epochs=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        try:
            trainer.fit(module)
        except TableFull as error:
            raise JobError(f"{error} (in a job, the capacity is the embedding's rows)") from error
        except MemoryError as error:  # slots are made at the first step
            raise too_large(error) from error
        except SystemExit:  # what Lightning makes of the second Ctrl-C
            raise Stopped(signal.SIGINT, "the latest steps were not saved") from None
