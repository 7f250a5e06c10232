"""Sharding changes where rows live, and never the result."""

import math

import pytest
import torch
from distributed import scenarios
from distributed.launch import run, run_here
from support import assert_close

from torchtpuemb.optim._generated import CLASSES


def mesh(shards, kind="mesh"):
    return pytest.param((kind, shards), marks=pytest.mark.xla, id=f"{kind} of {shards}")


def ranks(shards):
    return pytest.param(("ranks", shards), id=f"{shards} ranks")


SHARDS, TILED = [1, 2, 3, 4, 8], mesh(4, "mesh, tiled")
everywhere = pytest.mark.parametrize("cluster", [*map(mesh, SHARDS), TILED, *map(ranks, SHARDS)])
on_each_kind = pytest.mark.parametrize("cluster", [mesh(4), TILED, ranks(3)])
ADAGRAD = ("adagrad", {"lr": 0.1, "initial_accumulator_value": 0.1})


def assert_same(results, expected):
    outputs, states = zip(*results, strict=True)
    for parts, wanted in zip(zip(*outputs, strict=True), expected[0], strict=True):
        assert_close(torch.cat(parts), wanted)
    for parts, wanted in zip(zip(*states, strict=True), expected[1], strict=True):
        assert_close(sum(parts), wanted)


def check(cluster, scenario, *arguments):
    assert_same(run(*cluster, scenario, *arguments), run_here(scenario, *arguments))


@everywhere
@pytest.mark.slow
def test_ten_steps_on_any_number_of_shards(cluster):
    # 13 is a batch that no shard count divides, and 2 leaves some ranks without examples.
    check(cluster, scenarios.train, *ADAGRAD, [24] * 7 + [13, 2, 24])


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", CLASSES)
@everywhere  # innermost, so that the tests of one cluster follow each other and share its processes
def test_every_optimizer(cluster, algorithm):
    check(cluster, scenarios.train, algorithm, {}, [12] * 10)


@on_each_kind
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("adam", {"use_non_lazy_adam": True, "weight_decay_factor": 0.1}),
        ("momentum", {"gradient_accumulation_status": "DISABLED"}),
        (
            "adagrad",
            {
                "gradient_clipping_limits": (-0.5, 0.5),
                "clipping_limits": (-0.4, 0.4),
                "initial_accumulator_value": 1.0,
            },
        ),
        ("momentum", {"simulated_quantization": (-1.0, 1.0, 7)}),
    ],
    ids=["non-lazy", "no accumulation", "limits", "quantized"],
)
def test_the_shared_settings(cluster, algorithm, settings):
    check(cluster, scenarios.train, algorithm, settings, [4] * 4, 2)


@on_each_kind
@pytest.mark.parametrize("order", [2, math.inf])
def test_accumulation_and_clipping_by_the_global_norm(cluster, order):
    check(cluster, scenarios.train, "stochastic_gradient_descent", {"lr": 1.0}, [12] * 4, 2, order)


@on_each_kind
def test_prepared_batches(cluster):
    check(cluster, scenarios.train, *ADAGRAD, [12, 12], 1, None, True)


def test_the_tensor_back_end_over_a_process_group():
    check(("ranks", 3), scenarios.train, *ADAGRAD, [12, 2, 13, 12], 2, 2, False, True)


@on_each_kind
def test_no_id_is_dropped(cluster):
    from torchtpuemb.plan.partition import Partition

    of_one_shard = torch.from_numpy(Partition([4091], cluster[1]).ids(0, 1))
    usual = torch.randint(4091, (8, 5))
    batches = [
        usual,
        of_one_shard[:40].view(8, 5),
        torch.full((8, 5), 9),
        torch.randint(4091, (80, 5)),
        usual,
    ]
    check(cluster, scenarios.train_bag, {"mode": "sum"}, batches)


@on_each_kind
@pytest.mark.parametrize(
    ("arguments", "learn_weights"),
    [({"mode": "max"}, False), ({"max_norm": 1.0, "padding_idx": 3}, False), ({"mode": "sqrtn"}, True)],
    ids=["max", "max_norm", "learned weights"],
)
def test_the_arguments_of_a_bag(cluster, arguments, learn_weights):
    check(cluster, scenarios.train_bag, arguments, torch.randint(30, (2, 12, 4)), learn_weights)


@on_each_kind
def test_a_model_with_dense_layers(cluster):
    check(cluster, scenarios.train_model)


def test_plain_ddp_trains_an_unsharded_table():
    check(("ranks", 2), scenarios.train_under_plain_ddp)


@pytest.mark.xla
def test_a_mesh_with_two_axes_in_any_device_order():
    assert_same(
        run("mesh", 4, scenarios.on_two_axes),
        run_here(scenarios.train, "adagrad", {"initial_accumulator_value": 0.1}, [8, 5]),
    )


@on_each_kind
def test_building_late_copying_loading_and_converting(cluster):
    check(cluster, scenarios.write_and_copy)


def test_ranks_with_different_numbers_of_batches_score_each_example_once():
    counts = [3, 0, 1]
    scores, afterwards = zip(*run("ranks", 3, scenarios.evaluate_unevenly, counts), strict=True)
    expected = run_here(scenarios.evaluate_unevenly, counts)
    assert_close(torch.cat(scores), expected[0])
    assert_close(afterwards[1], expected[1])


@pytest.mark.xla
def test_a_moving_average_of_a_table_on_a_mesh():
    check(("mesh", 4), scenarios.average_weights)
