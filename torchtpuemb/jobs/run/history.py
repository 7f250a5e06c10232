"""What a run has done so far, which is also where it continues from."""

import io
import math
from array import array
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from torchtpuemb.jobs.data.dealing import Deal
from torchtpuemb.jobs.run.metrics import summary
from torchtpuemb.proto.job_pb2 import Job

_CURVE_POINTS = 100


class Epoch(NamedTuple):
    """The scores after one epoch."""

    steps: int  # since the start of the run
    training_rows: int
    scored_rows: int
    loss: float
    metrics: dict[str, float | None]


class History:
    """The losses of a run's steps, and the scores of its epochs."""

    def __init__(self) -> None:
        self.loss_sums, self.rows, self.weights = array("d"), array("d"), array("d")  # of each step
        self.epochs: list[Epoch] = []  # those that were trained and scored
        self.seconds = 0.0
        self.uses_deck = True  # a run that was stored without one must go on in the order that it began
        self.deal: Deal | None = None  # of the latest epoch; runs that were stored without one had one share
        self.earlier_steps = 0  # of the runs that this one was started from
        self.label_totals = np.zeros(())  # of the first epoch
        # What early stopping compares the epochs with: the model that the run started from, and a constant.
        self.start: Epoch | None = None
        self.constant: Epoch | None = None

    @property
    def steps(self) -> int:
        return len(self.rows)

    @property
    def unscored_rows(self) -> array:
        """The rows of each step of the epoch that is under way."""
        return self.rows[self.epochs[-1].steps if self.epochs else 0 :]

    def mean_loss(self, start: int, stop: int | None = None) -> float | None:
        """The training loss of a slice of the steps. None if their rows have no weight."""
        weight = sum(self.weights[start:stop])
        return sum(self.loss_sums[start:stop]) / weight if weight else None

    def best(self) -> tuple[int, Epoch] | None:
        """The first epoch with the lowest loss, and its number. The start is number 0."""
        scored = [(number, epoch) for number, epoch in enumerate([self.start, *self.epochs]) if epoch]
        return min(scored, key=lambda pair: pair[1].loss, default=None)

    def is_at_best(self) -> bool:
        return (best := self.best()) is not None and best[1].steps == self.steps

    def is_past_best(self) -> bool:
        return (best := self.best()) is not None and best[1].steps < self.steps

    def is_constant_best(self) -> bool:
        best = self.best()
        return best is not None and self.constant is not None and self.constant.loss < best[1].loss

    def is_finished(self, job: Job) -> bool:
        best = self.best() if job.HasField("early_stopping") else None
        is_stalled = best is not None and len(self.epochs) - best[0] >= job.early_stopping.patience
        return is_stalled or len(self.epochs) >= job.epochs

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {name: np.array(vars(self)[name]) for name in ("loss_sums", "rows", "weights")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loss_sums, self.rows = array("d", state["loss_sums"]), array("d", state["rows"])
        self.epochs, self.seconds = [Epoch(*epoch) for epoch in state["epochs"]], state["seconds"]
        # Runs that earlier releases stored lack the rest.
        self.weights = array("d", state.get("weights", state["rows"]))
        self.uses_deck, self.earlier_steps = state.get("uses_deck", False), state.get("earlier_steps", 0)
        self.deal = Deal.from_lists(state["deal"]) if state.get("deal") else None
        self.label_totals = state.get("label_totals", np.zeros(()))
        self.start, self.constant = (
            Epoch(*state[name]) if state.get(name) else None for name in ("start", "constant")
        )

    def plot(self, kept: Epoch, loss_name: str, scored_on: str) -> bytes:
        """A PNG of the losses, under the scores that were `kept`."""
        span = math.ceil(self.steps / _CURVE_POINTS)
        starts = range(0, self.steps, span)
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot(
            np.add.reduceat(np.array(self.rows), starts).cumsum(),
            np.array([self.mean_loss(start, start + span) for start in starts], float),
            label="while training",
        )
        epochs = [*filter(None, [self.start]), *self.epochs]
        axes.plot(
            np.cumsum([epoch.training_rows for epoch in epochs]),
            [epoch.loss for epoch in epochs],
            "o-",
            label=f"after each epoch, on {scored_on}",
        )
        if self.constant:
            axes.axhline(self.constant.loss, color="grey", linestyle=":", label="a constant")
        axes.set(title=summary(kept.metrics), xlabel="rows trained on", ylabel=loss_name)
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(image := io.BytesIO(), format="png", dpi=120)
        return image.getvalue()
