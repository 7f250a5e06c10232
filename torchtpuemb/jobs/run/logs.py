"""A run's metrics over time, as Lightning's loggers write them."""

import importlib.util
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins.environments import LightningEnvironment

from torchtpuemb.jobs.run.history import History
from torchtpuemb.jobs.run.names import LOG, TENSORBOARD

TRAINING_LOSS = "training_loss"
EVENTS_SUFFIX = ".torchtpuemb"
_STEPS_IN_ROW = 50
_NO_TENSORFLOW = "tensorboard.compat.notf"


class Logs:
    """The log files of a history, drafted in a temporary folder: a bucket's files cannot be appended to.

    Every command writes them from the first step. So a resumed run has each row once, and none of the steps
    that a crash has lost.
    """

    def __init__(self, history: History) -> None:
        self._history, self._logged_to = history, -1
        self._drafts = tempfile.TemporaryDirectory(prefix="torchtpuemb-logs-")
        # The loggers would take a scheduler's rank for ours, and write nothing.
        LightningEnvironment().set_global_rank(0)
        self._loggers: list[Any] = [CSVLogger(self._drafts.name, name="", version="")]
        if importlib.util.find_spec("tensorboard"):
            # TensorBoard's own switch. It would import TensorFlow, which is slow and competes for the TPU.
            sys.modules.setdefault(_NO_TENSORFLOW, ModuleType(_NO_TENSORFLOW))
            self._loggers.append(
                TensorBoardLogger(self._drafts.name, TENSORBOARD, version="", filename_suffix=EVENTS_SUFFIX)
            )

    def files(self) -> dict[str, bytes]:
        """The content of each, up to now, by its name in the run's folder."""
        for steps, row in list(_rows(self._history, self._logged_to)):
            for logger in self._loggers:
                found = {name: value for name, value in row.items() if value is not None}
                logger.log_metrics(found, self._history.earlier_steps + steps)
            self._logged_to = steps
        for logger in self._loggers:
            logger.experiment.flush() if isinstance(logger, TensorBoardLogger) else logger.save()
        drafts = Path(self._drafts.name)
        paths = [*drafts.glob(LOG), *drafts.glob(f"{TENSORBOARD}/*{EVENTS_SUFFIX}")]
        return {path.relative_to(drafts).as_posix(): path.read_bytes() for path in paths}

    def close(self) -> None:
        for logger in self._loggers:
            logger.finalize("success")
        self._drafts.cleanup()


def _rows(history: History, after: int) -> Iterator[tuple[int, dict[str, float | None]]]:
    """The rows that can no longer change, each with its step: one every few steps, and one for each epoch."""
    if history.start and after < 0:
        yield 0, {"epoch": 0, **history.start.metrics}
    first = 0
    for number, epoch in enumerate([*history.epochs, None], 1):
        last = epoch.steps if epoch else history.steps
        for start in range(first, last, _STEPS_IN_ROW):
            stop = min(start + _STEPS_IN_ROW, last)
            if stop > after and (epoch or stop < last):
                scores = epoch.metrics if epoch and stop == last else {}
                yield stop, {"epoch": number, TRAINING_LOSS: history.mean_loss(start, stop), **scores}
        first = last
