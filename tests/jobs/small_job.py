"""A job that trains in a moment, its rows, and helpers for the tests that run one."""

import numpy as np
import torch

import torchtpuemb as te
from torchtpuemb.jobs.job import building, checks

JOB = """
label { column: "y" }
numeric { columns: "x" }
embedding { columns: "type" ids: ROW_NUMBERS rows: 20 dim: 4 }
embedding { columns: "tags.all" bags: true ids: ROW_NUMBERS rows: 5 dim: 4 }
perceptron { layers { size: 8 activation: TANH } }
table_optimizer { stochastic_gradient_descent {} learning_rate { constant: 0.5 } }
dense_optimizer { solver: SGD learning_rate: 0.2 momentum: 0.5 }
batch_size: 32 epochs: 2 shuffle_rows: 0 seed: 3
"""
ROWS = 150
_random = np.random.default_rng(0)
X, TYPES = _random.normal(size=ROWS).round(3), _random.integers(-1, 20, ROWS)  # -1 is written as missing
TAGS = [_random.integers(5, size=_random.integers(4)).tolist() for _ in range(ROWS)]
Y = (X + TYPES % 2 > 0.5).astype(int)
HEADER = "y,x,type,tags.all"
LINES = [
    f"{y},{x},{'' if kind < 0 else kind},{'|'.join(map(str, tags))}"
    for y, x, kind, tags in zip(Y, X, TYPES, TAGS, strict=True)
]


def restored(run):
    model = building.build_model(checks.read_job(run / "job.pbtxt"), torch.device("cpu"))
    te.checkpoint.load(run / "checkpoint", model)
    return model


def act_at_call(monkeypatch, owner, method, call, action):
    original, calls = getattr(owner, method), iter(range(1, 10**6))

    def counted(*arguments, **options):
        if next(calls) == call:
            action()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, counted)
