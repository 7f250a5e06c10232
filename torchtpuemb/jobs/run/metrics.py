"""The loss that a job trains on, and the figures that it reports."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from torchtpuemb.jobs.errors import DataError
from torchtpuemb.jobs.job import spec
from torchtpuemb.proto.job_pb2 import Job

_SCORES = ("auc", "log_loss", "accuracy", "rmse", "zero_wide_weights")
_RAREST_SHARE = 1e-7  # of a class that training never saw, whose logit must still be finite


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


def label_totals(job: Job, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """What `constant_outputs` needs of some rows, in numbers that can be added to those of other rows.

    They are the weight of each class or, for a quantity, the rows' weight and their weighted sum.
    """
    if not job.label.regression:
        return np.bincount(labels.astype(np.int64), weights, max(spec.outputs(job), 2))
    limit = job.label.limit or np.inf
    return np.array([weights.sum(dtype=np.float64), labels.clip(-limit, limit).astype(np.float64) @ weights])


def constant_outputs(label: Job.Label, totals: np.ndarray) -> list[float]:
    """The outputs with the lowest loss, among those that are the same for all of the rows."""
    if label.regression:
        return [float(totals[1] / totals[0])]
    logits = np.log(np.maximum(totals / totals.sum(), _RAREST_SHARE))
    return [float(logits[1] - logits[0])] if len(logits) == 2 else logits.tolist()


def auc(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None) -> float | None:
    """The chance that a positive row outscores a negative one, ties counting half. None without both."""
    is_positive, is_negative = labels == 1, labels == 0
    positives, negatives = scores[is_positive], scores[is_negative]
    if weights is None:
        positives, negatives = np.sort(positives), np.sort(negatives)
        of_positives, weight_before = np.ones(len(positives)), np.arange(len(negatives) + 1.0)
    else:
        order = negatives.argsort()
        negatives, of_positives = negatives[order], weights[is_positive].astype(np.float64)
        weight_before = np.append(0, weights[is_negative][order].cumsum(dtype=np.float64))
    if not (pairs := of_positives.sum() * weight_before[-1]):
        return None
    below, not_above = (
        of_positives @ weight_before[np.searchsorted(negatives, positives, side)]
        for side in ("left", "right")
    )
    return float((below + not_above) / (2 * pairs))


class Scorer:
    """Collects a model's outputs on the host, batch by batch.

    An exact AUC takes 8 bytes for each row, and 12 with weights.
    """

    def __init__(self, label: Job.Label) -> None:
        self.label, self.rows = label, 0
        self._weight = self._correct = self._loss = 0.0
        self._binary: list[np.ndarray] = []

    def add(self, outputs: Tensor, labels: Tensor, weights: Tensor | None = None) -> None:
        counts = torch.ones(len(labels), dtype=torch.float64) if weights is None else weights.double()
        self.rows += len(labels)
        self._weight += counts.sum().item()
        self._loss += (row_losses(self.label, outputs.double(), labels.double()) * counts).sum().item()
        if self.label.regression:
            return
        is_binary = outputs.shape[1] == 1
        self._correct += (
            counts[(outputs[:, 0] > 0 if is_binary else outputs.argmax(1)) == labels].sum().item()
        )
        if is_binary:
            columns = [outputs[:, 0], labels, *([] if weights is None else [weights])]
            self._binary.append(np.stack([column.numpy() for column in columns]))

    @property
    def loss(self) -> float:
        """The mean loss. That of a quantity is in the label's units, squared."""
        if not self._weight:
            raise DataError(f"every row to score has 0 in {self.label.weight_column!r}, so none counts")
        return self._loss / self._weight * loss_unit(self.label)

    def metrics(self) -> dict[str, float | None]:
        if self.label.regression:
            return {"rmse": self.loss**0.5}
        ranking = {"auc": auc(*np.concatenate(self._binary, 1))} if self._binary else {}
        return ranking | {"log_loss": self.loss, "accuracy": self._correct / self._weight}


def summary(metrics: dict[str, Any]) -> str:
    """The scores among `metrics`, on one line."""
    return ", ".join(
        f"{name} {'undefined (one class only)' if value is None else shown(value)}"
        for name, value in metrics.items()
        if name in _SCORES
    )


def shown(score: float) -> str:
    return f"{score:.4f}" if score >= 0.01 or not score else f"{score:.3g}"
