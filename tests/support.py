"""Golden cases, random batches, and a plain dense model to compare with."""

import contextlib
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import torchtpuemb as te
from torchtpuemb.backends import HOST
from torchtpuemb.backends.tensor.backend import TensorBackend
from torchtpuemb.storage import runtime

GOLDEN = Path(__file__).parent / "golden"


class EagerBackend(TensorBackend):
    """What a GPU runs, on CPU tensors."""

    rebinds_parameters = True
    memory, is_shared = HOST.memory, HOST.is_shared


@contextlib.contextmanager
def tensor_backend_on_the_cpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(runtime._by_device_type, "cpu", EagerBackend)
        runtime.runtime_of.cache_clear()
        try:
            yield
        finally:
            runtime.runtime_of.cache_clear()


def golden_cases(kind):
    return json.loads((GOLDEN / kind / "index.json").read_text())


def golden_arrays(kind, case):
    with np.load(GOLDEN / kind / f"{case['name']}.npz") as arrays:
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


def host(tensor):
    """A plain CPU copy."""
    return tensor.detach().cpu().clone().to_dense()


def assert_close(actual, expected, rtol=1e-4, atol=1e-5):
    """By default to the golden data's tolerance."""
    torch.testing.assert_close(host(actual), host(expected), rtol=rtol, atol=atol, check_dtype=False)


def assert_same_bits(actual, expected):
    assert torch.equal(host(actual), host(expected))


def random_bags(rows, batch_size, longest=4, weighted=False):
    lengths = torch.randint(longest + 1, (batch_size,))
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    values = torch.randint(rows, (int(offsets[-1]),))
    return te.Bags(values, offsets, torch.rand(len(values)) + 0.5 if weighted else None)


def dense_lookup(table, bags, combiner):
    """One bag at a time, by the definition."""
    vectors = []
    for start, stop in itertools.pairwise(bags.offsets.tolist()):
        weights = (torch.ones(stop - start) if bags.weights is None else bags.weights[start:stop]).to(
            table.dtype
        )
        total = weights @ table[bags.values[start:stop]]
        divisor = {"sum": 1, "mean": weights.sum(), "sqrtn": weights.norm()}[combiner]
        vectors.append(total / divisor if divisor != 0 else total * 0)
    return torch.stack(vectors)


class Twins:
    """A collection of three tables, two of one width, and the same tables as plain CPU parameters."""

    ROWS = {"a": 23, "b": 11, "c": 17}  # noqa: RUF012

    def __init__(self, device, dtype=None):
        tables = [te.Table("a", 23, 4, "sum"), te.Table("b", 11, 4, "mean"), te.Table("c", 17, 3, "sqrtn")]
        self.device = device
        self.ours = te.EmbeddingCollection(tables, device=device, dtype=dtype)
        self.weights = [table.weight for table in self.ours.tables.values()]
        self.plain = [torch.nn.Parameter(host(weight)) for weight in self.weights]

    def batch(self, size=8):
        return {name: random_bags(rows, size, weighted=name == "c") for name, rows in self.ROWS.items()}

    def losses(self, batch):
        """Ours and the plain one."""
        tables = zip(self.ours.tables.values(), self.plain, strict=True)
        plain = [dense_lookup(weight, batch[t.config.name], t.config.combiner) for t, weight in tables]
        return tuple((out - 1).square().sum() for out in (self.ours(batch).concat(), torch.cat(plain, 1)))

    def backward(self, batch=None):
        for loss in self.losses(batch or self.batch()):
            loss.backward()

    def assert_same_gradients(self):
        for ours, plain in zip(self.weights, self.plain, strict=True):
            assert_close(ours.grad.clone(), plain.grad)

    def assert_same_weights(self):
        for ours, plain in zip(self.weights, self.plain, strict=True):
            assert_close(ours, plain)

    def assert_sparse(self):
        assert all(type(w.grad) is te.RowGradient and w.grad.value.dense is None for w in self.weights)
