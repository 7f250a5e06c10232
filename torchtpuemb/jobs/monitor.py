"""Follow a run: its progress bar, its scores after each epoch, and the plot of both."""

import math
import sys
from array import array
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Callback, Trainer
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import tqdm

from torchtpuemb.jobs.errors import JobError
from torchtpuemb.jobs.metrics import Scorer
from torchtpuemb.jobs.module import Batch
from torchtpuemb.proto.job_pb2 import Job

_STEPS_IN_FLIGHT = 4  # a loss is read this many steps late, so that reading it does not wait for the device
_CURVE_POINTS = 100


class Monitor(Callback):
    def __init__(self, job: Job, rows_per_epoch: int, scored_on: str) -> None:
        self.job, self.scored_on = job, scored_on
        self.rows_per_epoch = rows_per_epoch  # an estimate until the first epoch ends
        self.loss_sums, self.rows = array("d"), array("d")  # of each step
        self.epochs: list[tuple[float, Scorer]] = []  # the rows trained on so far, and the scores then
        self._unread: deque[tuple[Tensor, int]] = deque()

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        self._first_step = len(self.rows)
        self._open_bar(f"epoch {trainer.current_epoch + 1}/{self.job.epochs}", self.rows_per_epoch)

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Batch, *_: Any) -> None:
        self._unread.append((outputs["loss"], batch.rows))
        self._read_losses(keep=_STEPS_IN_FLIGHT)

    def on_validation_start(self, trainer: Trainer, module: Any) -> None:
        self._read_losses(keep=0)
        self._bar.total = self.rows_per_epoch = int(sum(self.rows[self._first_step :]))
        self._bar.close()
        self._open_bar("scoring", self.epochs[-1][1].rows if self.epochs else None, leave=False)
        self._scorer = Scorer(self.job.label)

    def on_validation_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: Batch, *_: Any
    ) -> None:
        self._scorer.add(outputs.cpu()[: batch.rows], batch.labels.cpu()[: batch.rows])
        self._bar.update(batch.rows)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        self._bar.close()
        self._require_finite(self._scorer.loss)
        self.epochs.append((sum(self.rows), self._scorer))
        if len(self.epochs) < self.job.epochs:
            print(f"{summary(self._scorer.metrics())} on {self.scored_on}", file=sys.stderr)

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        if hasattr(self, "_bar"):
            self._bar.close()

    def plot(self, path: Path) -> None:
        rows, loss_sums = np.array(self.rows), np.array(self.loss_sums)
        starts = np.arange(0, len(rows), math.ceil(len(rows) / _CURVE_POINTS))
        spans = np.add.reduceat(rows, starts)
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot(spans.cumsum(), np.add.reduceat(loss_sums, starts) / spans, label="while training")
        trained, scorers = zip(*self.epochs, strict=True)
        axes.plot(
            trained, [scorer.loss for scorer in scorers], "o-", label=f"after each epoch, on {self.scored_on}"
        )
        axes.set(
            title=summary(scorers[-1].metrics()),
            xlabel="rows trained on",
            ylabel="mean squared error" if self.job.label.regression else "log loss",
        )
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(path, dpi=120)

    def _open_bar(self, name: str, total: int | None, leave: bool = True) -> None:
        is_log = not sys.stderr.isatty()  # a log file keeps every redraw
        self._bar = tqdm(
            desc=name,
            total=total,
            unit=" rows",
            unit_scale=True,
            leave=leave,
            disable=is_log and not leave,
            mininterval=10 if is_log else 0.2,
        )

    def _read_losses(self, keep: int) -> None:
        while len(self._unread) > keep:
            loss, rows = self._unread.popleft()
            self.loss_sums.append(loss.cpu().item() * self.job.batch_size)
            self.rows.append(rows)
            self._require_finite(self.loss_sums[-1])
            recent = sum(self.loss_sums[-50:]) / sum(self.rows[-50:])
            self._bar.set_postfix_str(f"loss {recent:.4f}", refresh=False)
            self._bar.update(rows)

    def _require_finite(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise JobError(
                f"the loss became {loss} by step {len(self.rows)}; lower the learning rates, "
                "or bring large numeric columns near 1 with log or scale"
            )


def summary(metrics: dict[str, float | None]) -> str:
    return ", ".join(
        f"{name} {'undefined (one class only)' if value is None else f'{value:.4f}'}"
        for name, value in metrics.items()
    )
