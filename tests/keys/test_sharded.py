"""One logical map, whatever the shards."""

import pytest
from distributed.launch import Place, each_kind, run, run_here
from keys import programs
from keys.programs import Stream, assert_same_state
from support import assert_same_bits

RANKS, MESH = ("ranks", 4), ("mesh", 4)
on_each_kind = each_kind(devices=4, ranks=4)


@on_each_kind
def test_training_on_four_shards_equals_a_plain_table_and_a_dict(cluster):
    run(*cluster, programs.train_beside_a_dict)


@on_each_kind
def test_shards_admit_and_evict_by_the_policy_for_the_global_batch(cluster):
    run(*cluster, programs.assert_follows, Stream("lfu", 24, admit_after=2, accumulate=2))


@on_each_kind
def test_a_checkpoint_resumes_on_another_shard_count(cluster, tmp_path):
    stream = Stream("lfu", 24, admit_after=2, accumulate=2)
    run_here(programs.run_stream, stream, range(10), None, tmp_path / "one")
    run(*cluster, programs.run_stream, stream, range(10, 18), tmp_path / "one", tmp_path / "four")
    resumed = run_here(programs.run_stream, stream, range(18, 24), tmp_path / "four")
    assert_same_state(resumed, run_here(programs.run_stream, stream, range(24)))


@on_each_kind
def test_retrieve_and_load_carry_keys_between_sharded_tables(cluster):
    run(*cluster, programs.move_by_shards, Stream("lru", 3))


@pytest.mark.xla
@pytest.mark.parametrize("admit_after", [1, 2])
def test_new_keys_cause_no_recompile(admit_after):
    assert programs.compiles_once_settled(Place(device="xla"), admit_after) == 0
    assert run(*MESH, programs.compiles_once_settled, admit_after) == [0]


@pytest.mark.parametrize("program", [programs.uneven_calls, programs.under_our_ddp])
def test_ranks_end_as_one_process_does(program):
    expected = run_here(program)
    for state in run(*RANKS, program):
        assert_same_state(state, expected)


@pytest.mark.parametrize("training", [True, False])
def test_a_graph_that_one_rank_keeps_holds_its_rows_on_all(training):
    assert run(*RANKS, programs.graph_kept_on_one_rank, training) == [[1, 3]] * 4


def test_ranks_with_different_seeds_start_keys_from_the_first_one():
    for values in run(*RANKS, programs.seeded_by_rank):
        assert_same_bits(values, run_here(programs.seeded_by_rank))


def test_a_full_table_unequal_maps_and_plain_ddp_raise_on_every_rank():
    run(*RANKS, programs.refusals)


@pytest.mark.xla
@pytest.mark.parametrize("cluster", [("device", 1), MESH], ids=["device", "mesh"])
def test_more_new_keys_than_xla_writes_at_once_all_get_their_values(cluster):
    assert_same_bits(run(*cluster, programs.wide_rows)[0], run_here(programs.wide_rows))
