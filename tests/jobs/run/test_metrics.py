import itertools

import numpy as np
import pytest
import torch

from torchtpuemb.jobs.run.metrics import Scorer, auc
from torchtpuemb.proto.job_pb2 import Job


def score(label, outputs, labels):
    scorer = Scorer(label)
    for part in zip(outputs.split(7), labels.float().split(7), strict=True):
        scorer.add(*part)
    return scorer.metrics()


def test_auc_counts_the_pairs_in_the_right_order_and_ties_as_half():
    random = np.random.default_rng(0)
    scores, labels = random.integers(6, size=80), random.integers(2, size=80)
    pairs = list(itertools.product(scores[labels == 1], scores[labels == 0]))
    assert auc(scores, labels) == pytest.approx(sum((p > n) + (p == n) / 2 for p, n in pairs) / len(pairs))
    assert auc(scores, np.ones(80)) is None


def test_binary_metrics_do_not_depend_on_the_batches():
    logits, labels = torch.linspace(-30, 30, 20)[:, None], torch.tensor([0] * 5 + [1] * 15)
    log_loss = torch.nn.functional.binary_cross_entropy_with_logits(logits[:, 0], labels.float()).item()
    assert score(Job.Label(), logits, labels) == pytest.approx(
        {"auc": 1, "log_loss": log_loss, "accuracy": 0.75}
    )


def test_many_classes_are_scored_by_softmax():
    logits, labels = torch.tensor([[0.5, 0.3, 0.2]] * 10).log(), torch.tensor([0] * 6 + [2] * 4)
    expected = {"log_loss": -0.6 * np.log(0.5) - 0.4 * np.log(0.2), "accuracy": 0.6}
    assert score(Job.Label(classes="abc"), logits, labels) == pytest.approx(expected)


def test_regression_is_scored_by_rmse():
    labels = torch.tensor([1.0] * 5 + [7.0] * 5)
    assert score(Job.Label(regression=True), torch.zeros(10, 1), labels) == {"rmse": 5}
