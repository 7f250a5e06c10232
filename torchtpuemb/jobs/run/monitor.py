"""Follow a run: show its progress, score it after each epoch, and save it in time."""

import math
import signal
import time
from collections import deque
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from torchtpuemb.jobs.data.dataset import Dataset
from torchtpuemb.jobs.errors import DataError, JobError
from torchtpuemb.jobs.run.folder import Run
from torchtpuemb.jobs.run.history import Epoch
from torchtpuemb.jobs.run.logs import Logs
from torchtpuemb.jobs.run.metrics import Scorer, constant_outputs, loss_unit, shown, summary
from torchtpuemb.jobs.run.module import Batch, TrainingModule
from torchtpuemb.jobs.stopping import SIGNALS, Stopped, StopRequest

_STEPS_IN_FLIGHT = 4  # a loss is read this many steps late, so that reading it does not wait for the device
_LOG_SECONDS = 30


class Monitor(Callback):
    """The callback that keeps a module's history, and writes it to the run's folder.

    It saves every `checkpoint_minutes`, before it stops, before a bad row ends the run and, with early
    stopping, before training leaves the best model. A model that has diverged is never saved.

    Args:
        replaces_run: Whether the folder has another run, whose logs stay as long as its checkpoint does.
    """

    def __init__(self, module: TrainingModule, scoring: Dataset, run: Run, replaces_run: bool) -> None:
        self.job, self.place, self.history = module.job, module.place, module.history
        self.module, self._latest = module, cast(Batch | None, None)
        self.scoring, self.run, self.stop_request = scoring, run, StopRequest()
        self._stops_early, self._replaces_run = self.job.HasField("early_stopping"), replaces_run
        self._unread: deque[tuple[Tensor, Batch]] = deque()
        self._logs = Logs(self.history) if self.place.rank == 0 else None
        self._saved_at = self._logged_at = time.perf_counter()

    def close(self) -> None:
        if self._logs:
            self._logs.close()

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        for number in SIGNALS:  # in place of Lightning's handler, which exits without saving
            signal.signal(number, self.stop_request)
        if self._stops_early and module.earlier_job and not (self.history.start or self.history.steps):
            (self.history.start,) = self._score(trained=0)
            self.place.say(f"{summary(self.history.start.metrics)} before training")

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        if self._stops_early and self.history.is_at_best():
            self.save()
            self.run.save_best(module)
        epochs = self.history.epochs
        self._bar = self.place.progress_bar(
            f"epoch {len(epochs) + 1}/{self.job.epochs}",
            epochs[-1].training_rows if epochs else module.data.estimate_rows(),
            initial=int(sum(self.history.unscored_rows)),
        )

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Batch, *_: Any) -> None:
        self._latest = batch
        self._unread.append((outputs["loss"], batch))
        self._read_losses(keep=_STEPS_IN_FLIGHT)
        self._save_or_stop_if_due()

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        history = self.history
        self._read_losses(keep=0)
        self._bar.total = trained = int(sum(history.unscored_rows))
        self._bar.close()
        if not any(history.weights):
            raise JobError(f"every row to train on has 0 in {self.job.label.weight_column!r}, so none counts")
        if self._stops_early and not history.epochs:
            epoch, history.constant = self._score(
                trained, constant_outputs(self.job.label, history.label_totals)
            )
        else:
            (epoch,) = self._score(trained)
        history.epochs.append(epoch)
        trainer.should_stop = history.is_finished(self.job)
        if not trainer.should_stop or (self._stops_early and history.is_past_best()):
            self.place.say(summary(epoch.metrics))

    def _score(self, trained: int, constant: list[float] | None = None) -> list[Epoch]:
        """The scores of the model and then, if it is given, those of a constant output."""
        scorers = [Scorer(self.job.label) for _ in range(1 + bool(constant))]
        for outputs, labels, weights in self.module.weighted_outputs(self.scoring, "scoring"):
            scorers[0].add(outputs, labels, weights)
            if constant:
                scorers[1].add(torch.tensor(constant).expand_as(outputs), labels, weights)
            self._save_or_stop_if_due()
        return [Epoch(self.history.steps, trained, one.rows, one.loss, one.metrics()) for one in scorers]

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        if hasattr(self, "_bar"):
            self._bar.close()
        # Here, because Lightning next takes the model off its device. Every rank has the same error.
        if isinstance(exception, DataError):
            self.save_before(exception)

    def save_before(self, error: DataError) -> None:
        """Save whatever has been trained, and have the error say so."""
        if self.history.steps or self._unread:
            self.save(to_mend=True)
            error.args = (f"{error}. Step {self.history.steps:,} is saved: mend this, then pass --resume",)

    def save(self, to_mend: bool = False) -> None:
        self._read_losses(keep=0)
        if not self.module.is_sound(self._latest):
            raise self._diverged("the weights overflowed")
        # By one clock: a history that differed between ranks would not load on another number of them.
        self.history.seconds += self.place.peers.first(lambda: time.perf_counter() - self._saved_at)
        self.run.save(self.module, self.scoring, to_mend)
        self._saved_at, self._replaces_run = time.perf_counter(), False
        with self.place.peers.together():  # a rank that has stopped would have the first one ended
            self._try_to_write_logs()

    def write_logs(self) -> None:
        if self._logs and not self._replaces_run:
            self.run.write_logs(self._logs.files())

    def _try_to_write_logs(self) -> None:
        """They are written whole each time, so a store that is out of reach for a while costs nothing."""
        try:
            self.write_logs()
        except OSError as error:
            self.place.say(f"The logs were not written, and will be tried again: {error}")
        self._logged_at = time.perf_counter()

    def _save_or_stop_if_due(self) -> None:
        now = time.perf_counter()
        # Signals and clocks differ between ranks, and all must act at the same step.
        is_due = now - self._saved_at > 60 * self.job.checkpoint_minutes
        own = self.stop_request.number, is_due, now - self._logged_at > _LOG_SECONDS
        number, is_due, is_log_due = map(max, zip(*self.place.peers.gather(own), strict=True))
        if is_log_due:
            with self.place.peers.together():
                self._try_to_write_logs()
        if number or is_due:
            self.save()
        if number:
            raise Stopped(number, f"step {self.history.steps:,} is saved, and --resume continues from it")

    def _read_losses(self, keep: int) -> None:
        history = self.history
        while len(self._unread) > keep:
            loss, batch = self._unread.popleft()
            totals = batch.label_totals.tolist()
            own = [loss.cpu().item() * self.job.batch_size / self.place.ranks, batch.rows, *totals]
            loss_sum, rows, *totals = np.sum(self.place.peers.gather(own), 0).tolist()
            self._require_finite(loss_sum)
            history.loss_sums.append(loss_sum * loss_unit(self.job.label))
            history.rows.append(rows)
            history.weights.append(totals[0] if self.job.label.regression else sum(totals))
            if not history.epochs:
                history.label_totals = history.label_totals + totals
            self._bar.set_postfix_str(f"loss {shown(history.mean_loss(-50) or 0)}", refresh=False)
            self._bar.update(int(rows))

    def _require_finite(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise self._diverged(f"the loss became {loss}")

    def _diverged(self, symptom: str) -> JobError:
        return JobError(
            f"{symptom} after {self.history.steps} steps; lower the learning rates, "
            "or bring large numeric columns near 1 with log, scale or limit"
        )
