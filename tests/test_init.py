import json

import numpy as np
import pytest
import torch
from support import GOLDEN, assert_close, assert_same_bits

import torchtpuemb as te

CASES = json.loads((GOLDEN / "initializers.json").read_text())
NAMES = [field.message_type.name for field in te.proto.Initializer.DESCRIPTOR.fields]


def make(initializer, rows, dim, device=None):
    table = te.Table("t", rows, dim, initializer=initializer)
    return te.EmbeddingCollection([table], device=device).tables["t"].weight.detach().cpu()


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['name']}-{case['shape'][0]}")
def test_moments_and_bounds_are_those_of_keras(case):
    values = make(
        None if case["name"] == "TableDefault" else getattr(te.init, case["name"])(), *case["shape"]
    )
    assert values.std().item() == pytest.approx(case["std"], rel=0.02)
    assert values.mean().item() == pytest.approx(case["mean"], abs=0.03 * case["std"])
    is_bounded = case["name"] not in ("RandomNormal", "Orthogonal")
    extremes = (values.min().item(), values.max().item())
    assert extremes == pytest.approx((case["min"], case["max"]), rel=0.002 if is_bounded else 0.25)


@pytest.mark.parametrize("name", NAMES)
def test_every_device_starts_with_the_same_rows(device, name):
    tables = []
    for place in ("cpu", device):
        torch.manual_seed(3)
        tables.append(make(getattr(te.init, name)(), 13, 5, place))
    assert_same_bits(*tables)


@pytest.mark.parametrize("name", NAMES)
def test_rows_can_be_made_in_any_order_and_grouping(name):
    fill = getattr(te.init, name)().filler(40, 7, seed=9)
    whole, some, ids = torch.empty(40, 7), torch.empty(3, 7), np.array([39, 2, 17])
    fill(np.arange(40), whole), fill(ids, some)
    assert_same_bits(some, whole[ids])


def test_tables_rows_and_columns_are_uncorrelated():
    embeddings = te.EmbeddingCollection([te.Table(name, 4000, 8) for name in "ab"])
    a, b = (weight.detach() for weight in embeddings.parameters())
    correlations = torch.corrcoef(torch.cat([a[:-1], a[1:], b[:-1]], 1).T) - torch.eye(24)
    assert correlations.abs().max() < 0.07


@pytest.mark.parametrize("shape", [(30, 4), (4, 30)])
def test_orthogonal_is_orthogonal(shape):
    values = make(te.init.Orthogonal(gain=2), *shape)
    assert_close(values.T @ values if shape[0] > shape[1] else values @ values.T, 4 * torch.eye(4))


def test_arguments_are_used():
    assert make(te.init.Identity(3), 3, 2).tolist() == [[3, 0], [0, 3], [0, 0]]
    uniform, normal = make(te.init.RandomUniform(2, 3), 999, 9), make(te.init.TruncatedNormal(5, 0.5), 999, 9)
    assert [uniform.min(), uniform.max(), normal.min(), normal.max()] == pytest.approx([2, 3, 4, 6], abs=0.02)


@pytest.mark.parametrize("name", NAMES)
def test_an_initializer_round_trips_through_its_proto(name):
    initializer = te.init.RandomUniform(0.0, 0.5) if name == "RandomUniform" else getattr(te.init, name)()
    assert te.init.from_proto(initializer.to_proto()) == initializer
    assert te.init.from_proto(te.proto.Initializer(random_normal={"mean": 1})) == te.init.RandomNormal(
        1, 0.05
    )
