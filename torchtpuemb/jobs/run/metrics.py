"""The loss that a job trains on, and the figures that it reports."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional

from torchtpuemb.jobs.job import spec
from torchtpuemb.proto.job_pb2 import Job

_SCORES = ("auc", "log_loss", "accuracy", "rmse", "zero_wide_weights")


def row_losses(label: Job.Label, outputs: Tensor, labels: Tensor) -> Tensor:
    """Each row's squared error or log loss, from the model's `[B, outputs]`."""
    if label.regression:
        return (outputs[:, 0] - labels).square()
    if outputs.shape[1] == 1:
        return functional.softplus(outputs[:, 0]) - outputs[:, 0] * labels
    return functional.cross_entropy(outputs, labels.long(), reduction="none")


def loss_unit(label: Job.Label) -> float:
    """What brings a loss on scaled labels into the label's own units."""
    return spec.label_scale(label)[1] ** 2


def auc(scores: np.ndarray, labels: np.ndarray) -> float | None:
    """The chance that a positive row outscores a negative one, ties counting half. None without both."""
    positives, negatives = np.sort(scores[labels == 1]), np.sort(scores[labels == 0])
    if not len(positives) or not len(negatives):
        return None
    below, not_above = (np.searchsorted(negatives, positives, side).sum() for side in ("left", "right"))
    return float(below + not_above) / (2 * len(positives) * len(negatives))


class Scorer:
    """Collects a model's outputs on the host, batch by batch. An exact AUC takes 8 bytes for each row."""

    def __init__(self, label: Job.Label) -> None:
        self.label = label
        self.rows = self._correct = 0
        self._loss = 0.0
        self._binary: list[np.ndarray] = []

    def add(self, outputs: Tensor, labels: Tensor) -> None:
        self.rows += len(labels)
        self._loss += row_losses(self.label, outputs.double(), labels.double()).sum().item()
        if self.label.regression:
            return
        is_binary = outputs.shape[1] == 1
        self._correct += int(((outputs[:, 0] > 0 if is_binary else outputs.argmax(1)) == labels).sum())
        if is_binary:
            self._binary.append(np.stack([outputs[:, 0].numpy(), labels.numpy()]))

    @property
    def loss(self) -> float:
        """The mean loss. That of a quantity is in the label's units, squared."""
        return self._loss / self.rows * loss_unit(self.label)

    def metrics(self) -> dict[str, float | None]:
        if self.label.regression:
            return {"rmse": self.loss**0.5}
        ranking = {"auc": auc(*np.concatenate(self._binary, 1))} if self._binary else {}
        return ranking | {"log_loss": self.loss, "accuracy": self._correct / self.rows}


def summary(metrics: dict[str, Any]) -> str:
    """The scores among `metrics`, on one line."""
    return ", ".join(
        f"{name} {'undefined (one class only)' if value is None else shown(value)}"
        for name, value in metrics.items()
        if name in _SCORES
    )


def shown(score: float) -> str:
    return f"{score:.4f}" if score >= 0.01 or not score else f"{score:.3g}"
