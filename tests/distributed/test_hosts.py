"""A mesh of several hosts, on `hosts_double`. Each host must get what one process gets on the CPU."""

import pytest
import torch
from distributed import launch, on_hosts
from distributed.on_hosts import EVEN, FIRST_EMPTY, LAST_EMPTY, UNEVEN

pytestmark = [pytest.mark.xla, pytest.mark.slow]

TWO, THREE = ("hosts", 2), ("hosts, tiled", 3)
KEYED = {"keyed": {"evict": "lru", "admit_after": 2}}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def assert_as_in_one_process(cluster, function, *arguments, **keywords):
    expected = launch.run_here(on_hosts.call, function, arguments, keywords)
    for found in launch.run(*cluster, on_hosts.call, function, arguments, keywords):
        assert_same(found, expected)


@pytest.mark.parametrize(
    ("cluster", "batches"),
    [(TWO, [EVEN, UNEVEN, LAST_EMPTY, (0, 0, 0)]), (THREE, [EVEN, FIRST_EMPTY])],
    ids=["two", "three"],
)
def test_uneven_and_empty_batches_train_as_in_one_process(cluster, batches):
    assert_as_in_one_process(cluster, on_hosts.train, batches, {})


def test_keyed_and_half_precision_tables_train_with_accumulation_and_clipping():
    options = KEYED | {"storage_dtype": torch.bfloat16}
    assert_as_in_one_process(TWO, on_hosts.train, [EVEN, LAST_EMPTY, EVEN, EVEN], options, 0.5, 2)


def test_tables_on_the_hosts_train_beside_those_on_the_mesh():
    assert_as_in_one_process(TWO, on_hosts.train, [EVEN, LAST_EMPTY], {"on_host": True}, 0.5)


@pytest.mark.parametrize(
    "arguments",
    [
        {"mode": "mean", "learned": True},
        {"mode": "max"},
        {"mode": "max", "on_host": True},
        {"mode": "mean", "settings": {"simulated_quantization": (-1.0, 1.0, 16)}},
        {"mode": "sum", "settings": {"gradient_accumulation_status": "DISABLED"}},
    ],
    ids=str,
)
def test_each_way_to_combine_and_update_bags_trains_as_in_one_process(arguments):
    assert_as_in_one_process(TWO, on_hosts.train_bag, batches=[UNEVEN, FIRST_EMPTY], **arguments)


@pytest.mark.parametrize("counts", [(4, 4), LAST_EMPTY], ids=str)
def test_ids_may_come_in_any_form(counts):
    assert_as_in_one_process(TWO, on_hosts.ids_of_every_kind, counts)


def test_hosts_pad_to_common_sizes_that_rarely_change():
    first, second = launch.run(*TWO, on_hosts.compiles_over_ragged_batches, 20)
    assert first == second <= 2


SWAP = ["all_to_all_single"] * 2  # one meeting: the lengths, and then the contents


@pytest.mark.parametrize(
    ("keyed", "training", "meetings"),
    [(False, True, [SWAP, ["all_reduce"]]), (True, True, [SWAP, SWAP]), (True, False, [SWAP])],
)
def test_hosts_meet_at_most_twice_from_a_lookup_to_its_update(keyed, training, meetings):
    for calls in launch.run(*TWO, on_hosts.meetings, keyed, training):
        assert calls == [call for meeting in meetings for call in meeting]


@pytest.mark.parametrize("storage", [{"storage_dtype": torch.bfloat16}, {"on_host": True}], ids=str)
def test_checkpoints_pass_between_the_hosts_and_one_process(tmp_path, storage):
    options = KEYED | storage | {"rows": 2000}
    expected = launch.run_here(on_hosts.save, tmp_path / "one", options)
    saved, _ = launch.run(*TWO, on_hosts.save, tmp_path / "hosts", options)
    assert_same(saved, expected)
    sizes = sorted(path.stat().st_size for path in (tmp_path / "hosts").glob("*.safetensors"))
    assert len(sizes) == 4 and sizes[1] < sizes[2] / 2  # each host has added its changes to a full save
    torch.testing.assert_close(
        launch.run_here(on_hosts.resume, tmp_path / "hosts", options), saved, rtol=0, atol=0
    )
    assert_as_in_one_process(TWO, on_hosts.resume, tmp_path / "one", options)
    assert_as_in_one_process(TWO, on_hosts.resume, tmp_path / "hosts", storage | {"rows": 2100}, strict=False)


def test_rows_are_loaded_from_one_host_and_retrieved_by_all():
    assert_as_in_one_process(TWO, on_hosts.move_rows)


@pytest.mark.parametrize("counts", [(4, 4), (3, 3), UNEVEN, FIRST_EMPTY], ids=str)
@pytest.mark.parametrize("cluster", [TWO, ("mesh", 4)], ids=["hosts", "one host"])
def test_each_host_gets_its_own_rows_back_from_the_global_batch(cluster, counts):
    for own, back, whole in launch.run(*cluster, on_hosts.round_trip, counts):
        assert_same(back, [own["x"] * 2, own["y"]])
        assert whole.tolist() == list(range(sum(counts)))


def test_misuse_raises_on_every_host_and_they_can_go_on():
    expected = {
        "bad id": "id 9 is outside table",
        "own ids on the mesh": "the hosts have different ones",
        "own weights": "one host's examples alone",
        "own weights on the mesh": "must be for the global batch",
        "unsharded": "its own copy of the table",
        "widths": "only in its first axis",
        "structures": "have [0, 1] tensors",
        "scalars": "no batch axis",
        "size": "no row for each of the hosts' [3, 3] examples",
    }
    for errors, shape in launch.run(*TWO, on_hosts.misuse):
        assert {name: errors[name] for name, text in expected.items() if text not in str(errors[name])} == {}
        assert shape == (4, 2)


@pytest.mark.parametrize("how", ["program", "value", "shape"])
def test_the_double_refuses_hosts_that_differ(how):
    assert launch.run(*TWO, on_hosts.diverge, how) == ["refused"] * 2
