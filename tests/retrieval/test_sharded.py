"""Retrieval on a mesh, on the ranks of a process group, and on several hosts."""

import pytest
from distributed import launch
from retrieval import cases
from support import assert_close

RANKS, MESH, TILED, HOSTS = ("ranks", 3), ("mesh", 4), ("mesh, tiled", 4), ("hosts", 2)


def on(*combinations):
    marked = [
        pytest.param(
            cluster, *rest, marks=[pytest.mark.xla] * (cluster != RANKS), id="-".join([cluster[0], *rest])
        )
        for cluster, *rest in combinations
    ]
    return pytest.mark.parametrize(("cluster", "storage")[: len(combinations[0])], marked)


everywhere = on(
    *[(RANKS, storage) for storage in cases.STORAGES],
    (MESH, "plain"), (MESH, "host"), (TILED, "half"), (HOSTS, "keyed"), (HOSTS, "host"),
)  # fmt: skip


@everywhere
def test_top_k_is_that_of_a_sort(cluster, storage):
    launch.run(*cluster, cases.top_k_is_that_of_a_sort, storage)


@everywhere
def test_training_is_that_of_cross_entropy(cluster, storage):
    accumulated_and_clipped = {"plain": (1, 2, 0.1)}.get(storage, ())
    launch.run(*cluster, cases.training_is_that_of_cross_entropy, storage, *accumulated_and_clipped)


@on((RANKS, "plain"), (RANKS, "keyed"), (MESH, "plain"), (HOSTS, "keyed"), (HOSTS, "host"))
def test_the_draws_are_those_of_one_process(cluster, storage):
    arguments = storage, storage == "keyed"
    _, losses, values = launch.run_here(cases.sampled_step, *arguments)
    for seen, own_losses, own_values in launch.run(*cluster, cases.sampled_step, *arguments):
        assert_close(own_losses, losses[seen])
        assert_close(own_values, values)


@on((RANKS,), (MESH,))
def test_some_shards_may_have_no_row(cluster):
    launch.run(*cluster, cases.top_k_of_fewer_rows_than_shards)


@on((RANKS,), (HOSTS,))
def test_bad_input_in_one_process_raises_in_all(cluster):
    for exclude, target, width, other_call in launch.run(*cluster, cases.errors_of_one_process):
        assert "'exclude': id 10" in exclude and "'targets': id 10" in target
        assert "must be [B, 6]" in width and "the same calls" in other_call


@on((RANKS,), (MESH,))
def test_the_error_for_a_tied_table_names_retrieval(cluster):
    assert all("te.retrieval.softmax_loss" in error for error in launch.run(*cluster, cases.tied_error))


@pytest.mark.parametrize(
    ("cluster", "algorithm", "options", "batches"),
    [
        (RANKS, "Adam", {"use_non_lazy_adam": True, "epsilon": 1e-3}, [7, 0, 1]),
        (RANKS, "RowWiseAdagrad", {}, [7, 1]),
        pytest.param(
            MESH, "Adam", {"use_non_lazy_adam": True, "epsilon": 1e-3}, [7, 0], marks=pytest.mark.xla
        ),
        pytest.param(HOSTS, "Adagrad", {}, [1], marks=pytest.mark.xla),
    ],
)
def test_a_model_trains_as_an_unsharded_one_with_a_tied_layer(cluster, algorithm, options, batches):
    expected = launch.run_here(cases.trained_model, algorithm, options, batches, True)
    for found in launch.run(*cluster, cases.trained_model, algorithm, options, batches):
        for one, other in zip(found, expected, strict=True):
            assert_close(one, other)


def test_ranks_evict_the_keys_that_one_process_does():
    expected_scores, expected_keys = launch.run_here(cases.best_after_evictions)
    for scores, keys in launch.run(*RANKS, cases.best_after_evictions):
        assert_close(scores, expected_scores)
        assert keys.tolist() == expected_keys.tolist()


def test_a_rank_that_only_serves_lookups_is_not_waited_for():
    assert all("queries of length 0" in error for error in launch.run(*RANKS, cases.error_in_uneven_batches))
