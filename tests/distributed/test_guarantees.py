"""Balance, bounded buffers, and errors in place of hangs."""

import numpy as np
import pytest
import torch
from distributed import scenarios
from distributed.launch import Cluster, each_kind, run
from support import assert_same_bits

on_each_kind = each_kind(devices=8, ranks=4)


def skewed_ids(pattern, shards):
    generator, size = np.random.default_rng(0), 512 * 20
    ids = {
        "one hot id": np.where(np.arange(size) % 2, 5, generator.integers(1_000_000, size=size)),
        "sorted by frequency": np.minimum(generator.zipf(1.2, size), 1_000_000) - 1,
        "strided": shards * generator.integers(1_000_000 // shards, size=size),
    }
    return torch.from_numpy(ids[pattern]).view(512, 20)


@on_each_kind
@pytest.mark.parametrize("pattern", ["one hot id", "sorted by frequency", "strided"])
def test_no_shard_is_much_busier_than_the_mean(cluster, pattern):
    ids = skewed_ids(pattern, cluster[1])
    counts = [count for own in run(*cluster, scenarios.rows_read, ids) for count in own]
    assert (len(counts), sum(counts)) == (cluster[1], len(ids.unique()))
    assert max(counts) <= 1.2 * np.mean(counts)


@on_each_kind
def test_no_shard_holds_more_than_its_part_of_a_table_or_slot(cluster):
    for sizes in run(*cluster, scenarios.stored_elements):
        spare = 2 * 8 * 128 if "tiled" in cluster[0] else 64  # a tile is filled up, and one more may be added
        assert max(sizes) <= 2 * 4091 / cluster[1] + spare


@pytest.mark.xla
@pytest.mark.slow
def test_buffers_grow_a_handful_of_times_in_a_thousand_ragged_batches():
    assert run("mesh", 4, scenarios.compiles_over_ragged_batches, 1000)[0] <= 4


def test_an_overflow_on_one_rank_skips_the_step_on_all():
    assert run("ranks", 3, scenarios.overflow_on_one_rank) == [2.0] * 3


def test_a_bad_id_on_one_rank_raises_on_all_and_they_can_go_on():
    results = run("ranks", 3, scenarios.bad_id_on_one_rank)
    for rank, ((bad_id, mismatch), afterwards) in enumerate(results):
        assert bad_id.startswith(
            f"IndexError: {'' if rank == 1 else 'on rank 1, '}feature 'long': id 40 is outside"
        )
        assert "different features" in mismatch
        assert_same_bits(afterwards, results[0][1])


def test_ranks_that_build_or_call_different_tables_are_stopped():
    for errors in run("ranks", 2, scenarios.disagree):
        assert all("different features or tables" in error for error in errors)


def test_a_killed_rank_makes_the_others_fail():
    cluster = Cluster("ranks", 3, timeout=20)
    try:
        cluster.start(scenarios.lose_a_rank)
        for rank in (0, 2):
            error, seconds = cluster.result(rank)
            assert error is not None
            assert seconds < 25
    finally:
        cluster.close()


@on_each_kind
def test_what_would_damage_a_shard_is_refused_and_names_the_way(cluster):
    errors = run(*cluster, scenarios.misuse)[0]
    ways = {
        "torch optimizer": "te.optim",
        "dense gradient": "te.optim",
        "pickle": "te.checkpoint.save",
        "write to a slice": "te.load",
        "write to a slice's data": "te.load",
    }
    if cluster[0] == "ranks":
        ways |= {"ddp": "te.distributed_data_parallel", "save": "te.checkpoint.save"}
    else:
        ways["set a slice"] = "te.load"
    for action, way in ways.items():
        assert way in errors[action]
    assert "sharded" in errors["tied use"]


def test_hosts_with_several_shards_exchange_requests_and_agree_on_sizes():
    for received, sizes in run("ranks", 2, scenarios.swap_between_hosts):
        assert received == {
            owner: [[10 * source + owner] * owner for source in range(4)] for owner in received
        }
        assert (len(received), sizes) == (2, [1, 5, 1, 0])
