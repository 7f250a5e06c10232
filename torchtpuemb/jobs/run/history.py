"""What a run has done so far, which is also where it continues from."""

import math
from array import array
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from torchtpuemb.jobs.run.metrics import summary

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
        self.loss_sums, self.rows = array("d"), array("d")  # of each step
        self.epochs: list[Epoch] = []  # those that were trained and scored
        self.seconds = 0.0
        self.uses_deck = True  # a run that was stored without one must go on in the order that it began

    @property
    def steps(self) -> int:
        return len(self.rows)

    @property
    def unscored_rows(self) -> array:
        """The rows of each step of the epoch that is under way."""
        return self.rows[self.epochs[-1].steps if self.epochs else 0 :]

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"loss_sums": np.array(self.loss_sums), "rows": np.array(self.rows)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loss_sums, self.rows = array("d", state["loss_sums"]), array("d", state["rows"])
        self.epochs, self.seconds = [Epoch(*epoch) for epoch in state["epochs"]], state["seconds"]
        self.uses_deck = state.get("uses_deck", False)

    def plot(self, path: Path, loss_name: str, scored_on: str) -> None:
        rows, loss_sums = np.array(self.rows), np.array(self.loss_sums)
        starts = np.arange(0, len(rows), math.ceil(len(rows) / _CURVE_POINTS))
        spans = np.add.reduceat(rows, starts)
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot(spans.cumsum(), np.add.reduceat(loss_sums, starts) / spans, label="while training")
        axes.plot(
            np.cumsum([epoch.training_rows for epoch in self.epochs]),
            [epoch.loss for epoch in self.epochs],
            "o-",
            label=f"after each epoch, on {scored_on}",
        )
        axes.set(title=summary(self.epochs[-1].metrics), xlabel="rows trained on", ylabel=loss_name)
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(path, dpi=120)
