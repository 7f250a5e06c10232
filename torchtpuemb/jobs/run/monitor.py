"""Follow a run: show its progress, score it after each epoch, and save it in time."""

import math
import signal
import time
from collections import deque
from collections.abc import Callable
from typing import Any, cast

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from torchtpuemb.jobs.data.dataset import Dataset
from torchtpuemb.jobs.errors import DataError, JobError
from torchtpuemb.jobs.run.history import Epoch
from torchtpuemb.jobs.run.metrics import Scorer, loss_unit, shown, summary
from torchtpuemb.jobs.run.module import Batch, TrainingModule
from torchtpuemb.jobs.stopping import SIGNALS, Stopped, StopRequest

_STEPS_IN_FLIGHT = 4  # a loss is read this many steps late, so that reading it does not wait for the device


class Monitor(Callback):
    """The callback that keeps a module's history.

    It calls `save` every `checkpoint_minutes`, before it stops, and before a bad row ends the run. The
    argument says which: whether the files await mending. A model that has diverged is never saved.
    """

    def __init__(self, module: TrainingModule, scoring: Dataset, save: Callable[[bool], None]) -> None:
        self.job, self.place, self.history = module.job, module.place, module.history
        self.module, self._latest = module, cast(Batch | None, None)
        self.scoring, self._save, self.stop_request = scoring, save, StopRequest()
        self._unread: deque[tuple[Tensor, int]] = deque()
        self._saved_at = time.perf_counter()

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        for number in SIGNALS:  # in place of Lightning's handler, which exits without saving
            signal.signal(number, self.stop_request)

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        epochs = self.history.epochs
        self._bar = self.place.progress_bar(
            f"epoch {len(epochs) + 1}/{self.job.epochs}",
            epochs[-1].training_rows if epochs else module.data.estimate_rows(),
            initial=int(sum(self.history.unscored_rows)),
        )

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Batch, *_: Any) -> None:
        self._latest = batch
        self._unread.append((outputs["loss"], batch.rows))
        self._read_losses(keep=_STEPS_IN_FLIGHT)
        self._save_or_stop_if_due()

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        self._read_losses(keep=0)
        self._bar.total = trained = int(sum(self.history.unscored_rows))
        self._bar.close()
        scorer = Scorer(self.job.label)
        for part in module.weighted_outputs(self.scoring, "scoring"):
            scorer.add(*part)
            self._save_or_stop_if_due()
        self.history.epochs.append(
            Epoch(self.history.steps, trained, scorer.rows, scorer.loss, scorer.metrics())
        )
        if len(self.history.epochs) < self.job.epochs:
            self.place.say(summary(self.history.epochs[-1].metrics))

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        if hasattr(self, "_bar"):
            self._bar.close()
        # Here, because Lightning next takes the model off its device. Every rank meets the same row.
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
        self.history.seconds += self.place.gather(torch.tensor([time.perf_counter() - self._saved_at]))[
            0
        ].item()
        self._save(to_mend)
        self._saved_at = time.perf_counter()

    def _save_or_stop_if_due(self) -> None:
        is_due = time.perf_counter() - self._saved_at > 60 * self.job.checkpoint_minutes
        # Signals and clocks differ between ranks, and all must act at the same step.
        own = torch.tensor([[self.stop_request.number, is_due]])
        number, is_due = self.place.gather(own).amax(0).tolist()
        if number or is_due:
            self.save()
        if number:
            raise Stopped(number, f"step {self.history.steps:,} is saved, and --resume continues from it")

    def _read_losses(self, keep: int) -> None:
        history = self.history
        while len(self._unread) > keep:
            loss, rows = self._unread.popleft()
            own = [loss.cpu().item() * self.job.batch_size / self.place.ranks, rows]
            loss_sum, rows = self.place.gather(torch.tensor([own], dtype=torch.float64)).sum(0).tolist()
            self._require_finite(loss_sum)
            history.loss_sums.append(loss_sum * loss_unit(self.job.label))
            history.rows.append(rows)
            recent = sum(history.loss_sums[-50:]) / sum(history.rows[-50:])
            self._bar.set_postfix_str(f"loss {shown(recent)}", refresh=False)
            self._bar.update(int(rows))

    def _require_finite(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise self._diverged(f"the loss became {loss}")

    def _diverged(self, symptom: str) -> JobError:
        return JobError(
            f"{symptom} after {self.history.steps} steps; lower the learning rates, "
            "or bring large numeric columns near 1 with log, scale or limit"
        )
