"""Run a job with Lightning, and write the run's folder."""

import contextlib
import copy
import logging
import signal
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from torchtpuemb._paths import AnyPath
from torchtpuemb.jobs.data.chunk import Source
from torchtpuemb.jobs.data.dataset import Dataset, deal_files, require_same_inputs
from torchtpuemb.jobs.data.dealing import Deal
from torchtpuemb.jobs.data.labels import quantities
from torchtpuemb.jobs.data.paths import data_files
from torchtpuemb.jobs.data.sniffing import check_encoding
from torchtpuemb.jobs.drafting import scales
from torchtpuemb.jobs.drafting.sample import Sample
from torchtpuemb.jobs.errors import DataError, JobError, blame, too_large
from torchtpuemb.jobs.job import inheriting, spec
from torchtpuemb.jobs.peers import Peers
from torchtpuemb.jobs.run import placement, warm_start
from torchtpuemb.jobs.run.folder import Run
from torchtpuemb.jobs.run.history import Epoch
from torchtpuemb.jobs.run.module import TrainingModule
from torchtpuemb.jobs.run.monitor import Monitor
from torchtpuemb.jobs.run.placement import Place
from torchtpuemb.jobs.stopping import Stopped, handling_signals
from torchtpuemb.keys.map import TableFull
from torchtpuemb.proto.job_pb2 import Job


class _Start(NamedTuple):
    """What training starts from."""

    resume: bool
    earlier: Run | None  # a run whose model is to be loaded now
    earlier_job: Job | None  # that of the run which this one starts from, or once did
    notes: list[str]  # on where the job now follows that one


def train(
    job: Job,
    data: Sequence[AnyPath],
    test: Sequence[AnyPath],
    out: AnyPath,
    overwrite: bool = False,
    resume: bool = False,
    earlier: AnyPath | None = None,
    start_or_resume: bool = False,
) -> dict[str, Any]:
    """Train a job from `checks.read_job`, write the run to `out`, and return what metrics.json holds.

    Args:
        earlier: The folder of a run to start from. A resumed run has no more need of it.
        start_or_resume: Resume if `out` has a checkpoint.
    """
    run, peers = Run(out), Peers()
    takes_over = overwrite or resume or start_or_resume
    resume = resume or (start_or_resume and peers.first(run.has_checkpoint))
    if not (overwrite or resume):
        peers.first(run.check_is_new)
    with peers.together():
        job, start = _starting(job, run, resume, None if earlier is None else Run(earlier))
        data, test = data_files(data), data_files(test)
    require_same_inputs(job, [data, test], peers)
    data_deal = deal_files(data, job.input, peers)
    test_deal = deal_files(test, job.input, peers) if test else data_deal
    with peers.together():
        for paths, deal in ((data, data_deal), (test, test_deal)):
            for extent in deal.shares[peers.rank] if paths and not resume else ():
                check_encoding(Source(paths[extent.file], job.input))
    if job.label.regression and not (spec.has_label_scale(job.label) or start.earlier_job):
        job = _with_label_scale(
            job, run.job().label if resume else _measured_label(job, data, data_deal, peers)
        )
    seeds = peers.first(partial(_holdout_seeds, run, start, data))
    training, scoring, scored_on = _datasets(job, data, data_deal, seeds, test, test_deal)
    training.check(peers)
    scoring.check(peers)
    if resume:
        peers.first(partial(run.check_continues, training, scoring))
    with run.claimed(takes_over, peers) as claimed:
        if not (overwrite or resume):
            peers.first(run.check_is_new)  # another command may have come and gone while the files were read
        return placement.call_placed(job, partial(_train, claimed, training, scoring, scored_on, start))


def _starting(job: Job, run: Run, resume: bool, earlier: Run | None) -> tuple[Job, _Start]:
    """The job as it must be to continue an earlier run, if it does."""
    earlier_job = run.earlier_job() if resume else earlier.job() if earlier else None
    if earlier_job is None:
        if earlier:
            raise JobError(f"{run.folder} was not started --from another run; resume it without that")
        return job, _Start(resume, None, None, [])
    with blame("the job cannot continue the earlier run"):
        job, notes = inheriting.inherited(job, earlier_job)
    return job, _Start(resume, None if resume else earlier, earlier_job, notes)


def _holdout_seeds(run: Run, start: _Start, data: Sequence[AnyPath]) -> list[int]:
    if start.earlier:
        return start.earlier.holdout_seeds_for(data)
    seeds = run.holdout_seeds() if start.resume else []
    return seeds if len(seeds) == len(data) else []  # other files are refused later


def _measured_label(job: Job, data: Sequence[AnyPath], deal: Deal, peers: Peers) -> Job.Label:
    """A label with the center and scale of the files' quantities, unless those are near 1 already."""
    Dataset(job, data, deal=deal).check(peers)
    label = Job.Label()
    found = peers.first(lambda: quantities(Sample(data, job.input, job.label.column, label_only=True).label))
    scales.scale_label(label, found)
    # Rates that were tuned for such a label, as for ratings, would not suit the scaled one.
    return Job.Label() if abs(label.center) <= 10 and 0.1 <= label.scale <= 10 else label


def _with_label_scale(job: Job, measured: Job.Label) -> Job:
    job = copy.deepcopy(job)
    if spec.has_label_scale(measured):
        job.label.center, job.label.scale = measured.center, measured.scale
        job.label.limit = job.label.limit or measured.limit
    return job


def _datasets(
    job: Job,
    data: Sequence[AnyPath],
    data_deal: Deal,
    seeds: Sequence[int],
    test: Sequence[AnyPath],
    test_deal: Deal,
) -> tuple[Dataset, Dataset, str]:
    of_data = partial(Dataset, job, data, deal=data_deal, holdout_seeds=seeds)
    if test:
        return of_data(), Dataset(job, test, deal=test_deal), "test rows"
    if job.holdout:
        return of_data("kept"), of_data("held out"), "held-out rows"
    if job.HasField("early_stopping"):
        raise JobError(
            "early_stopping needs rows that are not trained on; give a holdout or --test, or remove it"
        )
    return of_data(), of_data(), "training rows"


def _train(
    run: Run, training: Dataset, scoring: Dataset, scored_on: str, start: _Start, place: Place
) -> dict[str, Any]:
    job = training.job
    module = TrainingModule(job, place, training, start.earlier_job)
    history, device = module.history, placement.describe(place.device, place.shards)
    if start.resume:
        run.resume(module)
        if (begun := len(history.epochs) + bool(history.unscored_rows)) > job.epochs:
            raise JobError(f"the run has reached epoch {begun}, so it cannot end at epoch {job.epochs}")
    elif start.earlier:
        place.say("\n  ".join([*warm_start.carry_over(start.earlier, module), *start.notes]))
    since = f", from step {history.steps:,}" if start.resume else ""
    place.say(f"Training {job.WhichOneof('model')} on {device}{since}")
    if idle := sum(not share for share in training.deal.shares):
        place.say(
            f"{idle} of {place.ranks} ranks have no rows to train on; give more files, or Parquet row groups"
        )

    replaces_run = not start.resume and run.has_checkpoint()
    with contextlib.closing(Monitor(module, scoring, run, replaces_run)) as monitor:
        if not history.is_finished(job):
            try:
                _read_ahead(module, scoring)
            except DataError as error:
                monitor.save_before(error)
                raise
            with handling_signals(monitor.stop_request):
                _fit(module, monitor)
                monitor.save()
        place.peers.first(monitor.write_logs)

    kept, choice = _kept(module)
    metrics: dict[str, Any] = dict(kept.metrics)
    if job.HasField("wide_and_deep"):
        if kept is not history.epochs[-1]:
            run.load(module.model, place.peers)
        metrics["zero_wide_weights"] = module.zero_wide_share()
    trained = history.epochs[-1].training_rows
    metrics |= {"scored_on": scored_on, "scored_rows": kept.scored_rows, "training_rows": trained, **choice}
    metrics |= {"device": device, "seconds": round(history.seconds, 2)}
    loss_name = "mean squared error" if job.label.regression else "log loss"
    place.peers.first(lambda: run.finish(history.plot(kept, loss_name, scored_on), metrics))
    return metrics


def _kept(module: TrainingModule) -> tuple[Epoch, dict[str, Any]]:
    """The scores of the model that the run predicts with, and what metrics.json says of its choice."""
    history, best = module.history, module.history.best()
    if best is None or not module.job.HasField("early_stopping"):
        return history.epochs[-1], {}
    (number, kept), epochs = best, len(history.epochs)
    if history.constant and history.is_constant_best():
        kept = history.constant
        module.place.say("No epoch did better than a constant, so the run predicts that for every row")
    elif number:
        module.place.say(f"Kept the model of epoch {number}, the best of {epochs}")
    else:
        module.place.say("No epoch did better than the model that the run started from, so that is kept")
    return kept, {"epochs": epochs, "best_epoch": number, "is_constant": kept is history.constant}


def _read_ahead(module: TrainingModule, scoring: Dataset) -> None:
    """Read the test files, and the rows that are to be shuffled, while a bad one costs no training."""
    training, history, begun = module.data, module.history, module.interrupted_deal()
    readings: list[tuple[Dataset, bool, Deal | None]] = []
    if scoring.paths != training.paths:
        readings.append((scoring, False, None))
    if module.job.shuffle_rows and history.uses_deck:
        is_dealt_anew = begun is not None and begun.shares != training.deal.shares
        if is_dealt_anew:
            readings.append((training, True, begun))
        if not is_dealt_anew or len(history.epochs) + 1 < module.job.epochs:
            readings.append((training, True, None))
    for data, to_shuffle, deal in readings:
        with module.place.progress_bar("reading", data.estimate_rows(), leave=False) as bar:
            data.read_through(bar.update, to_shuffle, module.place.peers, deal)


def _fit(module: TrainingModule, monitor: Monitor) -> None:
    # Lightning's advice is about Trainer arguments, which a job has no way to pass.
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", module="lightning")
        trainer = Trainer(
            **module.place.trainer_arguments(),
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
