"""`ids=` of `te.retrieve` and `te.load`, against indexing of the whole state."""

import numpy as np
import pytest
import torch
from distributed.launch import Place, each_kind, run

import torchtpuemb as te
from torchtpuemb.storage.span import Span

KEYS = torch.tensor([2**62, -7, 0, 12, 5, -(2**63)])
STORAGE = {"plain": {}, "half": {"storage_dtype": torch.bfloat16}, "host": {"on_host": True}}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def numbers(rows, start=0):
    """A state that bfloat16 holds exactly."""
    values = torch.arange(start, start + 3.0 * rows).view(rows, 3)
    return {"parameters": values, "accumulators": values + 1}


def take(state, rows):
    return {name: values[rows] for name, values in state.items()}


def build(place, **storage):
    tables = [te.Table("other", 5, 3), te.Table("t", 11, 3, **storage), te.KeyedTable("k", 8, 3, **storage)]
    model = te.EmbeddingCollection(tables, device=place.device, shard_over=place.shard_over)
    optimizer = te.optim.Adagrad(model.parameters())
    te.load(model, optimizer, numbers(11), table_name="t")
    te.load(model, optimizer, numbers(6) | {"keys": KEYS}, table_name="k")
    return model, optimizer


def move_some_rows(place, storage):
    pair = build(place, **STORAGE[storage])
    wanted = te.retrieve_all(*pair)
    for rows in ([5, 0, 5, 3], []):
        assert_equal(te.retrieve(*pair, table_name="t", ids=rows), take(numbers(11), rows))
        assert_equal(te.retrieve(*pair, table_name="k", ids=KEYS[rows]), take(wanted["k"], rows))
    for name in "tk":
        te.load(*pair, numbers(0), table_name=name, ids=[])
    te.load(*pair, numbers(2, 100), table_name="t", ids=[10, 1])
    te.load(*pair, numbers(2, 100), table_name="k", ids=[99, -7])
    for name, values in numbers(2, 100).items():
        wanted["t"][name][[10, 1]] = values
        wanted["k"][name] = torch.cat([wanted["k"][name], values[:1]])
        wanted["k"][name][1] = values[1]
    wanted["k"]["keys"] = torch.tensor([*KEYS.tolist(), 99])
    assert_equal(te.retrieve_all(*pair), wanted)


@pytest.mark.parametrize("storage", STORAGE)
def test_the_named_rows_move_in_their_order_and_no_others(device, storage):
    move_some_rows(Place(device=device), storage)


@each_kind(devices=4, ranks=3)
def test_the_named_rows_of_sharded_tables_move(cluster):
    for storage in STORAGE:
        run(*cluster, move_some_rows, storage)


@pytest.mark.parametrize(
    "ids",
    [range(4, 0, -2), (4, 2), np.array([2, 4], np.uint8)[::-1], torch.tensor([4, 2], dtype=torch.int16)],
)
def test_ids_may_be_of_any_integer_type(ids):
    assert_equal(te.retrieve(*build(Place()), table_name="t", ids=ids), take(numbers(11), [4, 2]))


def test_what_was_retrieved_by_unsigned_keys_loads_by_them():
    pair, keys = build(Place()), [2**64 - 7, 12]
    state = te.retrieve(*pair, table_name="k", ids=keys)
    assert_equal(state, take(numbers(6) | {"keys": KEYS}, [1, 3]))
    te.load(*pair, state | numbers(2, 50), table_name="k", ids=np.array(keys, np.uint64))
    assert_equal(pair[0].eval()({"k": KEYS[[1, 3]]})["k"], numbers(2, 50)["parameters"])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"ids": [1, 11]}, IndexError, r"id 11 is outside table 't' \(rows 0..10\)"),
        ({"ids": [1, -1]}, IndexError, "id -1 is outside"),
        ({"ids": np.array([1, 2**64 - 1], np.uint64)}, IndexError, "id 18446744073709551615 is outside"),
        ({"ids": [1.0, 2.0]}, TypeError, "must be integers"),
        ({"ids": torch.tensor([True, False])}, TypeError, "must be integers"),
        ({"ids": ["a", "b"]}, TypeError, "must be integers"),
        ({"ids": [[1, 2]]}, ValueError, r"shape \[N\], not \[1, 2\]"),
        ({"ids": 0}, ValueError, r"shape \[N\], not \[\]"),
        ({"ids": [1, 2], "num_shards": 2}, ValueError, "give no num_shards"),
        ({"ids": [1, 2], "strategy": "mod"}, ValueError, "give no num_shards"),
    ],
)
def test_bad_ids_are_refused(arguments, error, message):
    pair = build(Place())
    with pytest.raises(error, match=message):
        te.retrieve(*pair, table_name="t", **arguments)
    with pytest.raises(error, match=message):
        te.load(*pair, numbers(2), table_name="t", **arguments)


@pytest.mark.parametrize(
    ("name", "ids", "more", "message"),
    [
        ("t", [1, 4, 1], {}, "1 is in ids= more than once"),
        ("k", [9, 5, 9], {}, "9 is in ids= more than once"),
        ("t", [1, 4], {}, r"shape \[2, 3\] for ids \[1, 4\], not \[3, 3\]"),
        ("k", [7, 8, 9], {}, "3 more would exceed its capacity"),
        ("k", [0, 5, 12], {"keys": torch.tensor([0, 12, 5])}, "keys differ from ids="),
    ],
)
def test_a_refused_load_by_ids_changes_nothing(name, ids, more, message):
    pair = build(Place())
    before = te.retrieve_all(*pair)
    with pytest.raises(ValueError, match=message):
        te.load(*pair, numbers(3, 100) | more, table_name=name, ids=ids)
    assert_equal(te.retrieve_all(*pair), before)


def ask_for_an_unknown_key(place):
    pair = build(place)
    with pytest.raises(KeyError, match="no row for 1 of the 2 keys, such as 77"):
        te.retrieve(*pair, table_name="k", ids=[5, 77 if place.rank == 0 else 12])
    assert_equal(pair[0].tables["k"].keys(), KEYS)


def test_a_key_without_a_row_is_an_error_on_every_rank_and_is_not_admitted():
    ask_for_an_unknown_key(Place())
    run("ranks", 3, ask_for_an_unknown_key)


def name_own_ids(place, name):
    pair, own = build(place), [[5, 0], [], [9]][place.rank]
    te.load(*pair, numbers(len(own), 50 * place.rank + 50) if own else None, table_name=name, ids=own)
    is_giver = place.rank == 1
    te.load(*pair, numbers(1, 200) if is_giver else None, table_name=name, ids=[3] if is_giver else None)
    te.load(*pair, numbers(1, 210) if is_giver else None, table_name=name, ids=[5])
    state = te.retrieve(*pair, table_name=name, ids=[[9, 3, 0], [5, 5], []][place.rank])
    return state["parameters"][:, 0].tolist(), state["accumulators"][:, 0].tolist()


@pytest.mark.parametrize("name", "tk")
def test_each_rank_may_name_its_own_ids_and_one_may_give_for_all(name):
    wanted = [([150, 200, 53], [151, 201, 54]), ([210, 210], [211, 211]), ([], [])]
    assert run("ranks", 3, name_own_ids, name) == wanted


def clash(place, calls, message):
    pair = build(place)
    ids, state = calls[place.rank]
    with pytest.raises((ValueError, IndexError), match=message):
        te.load(*pair, state, table_name="t", ids=ids)
    assert_equal(te.retrieve(*pair, table_name="t"), numbers(11))


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (([2, 3], numbers(2)), "2 is in the ranks' ids= more than once"),
        (([1, 2], numbers(2)), "ranks 0 and 1 give different parameters for ids"),
        (([3], None), r"ids \[3\] is None in every process"),
        ((None, numbers(11)), "rank 1 cannot load div shard 0 of 1"),
        (([11], numbers(1)), "id 11 is outside"),
    ],
)
def test_ranks_whose_ids_clash_are_all_refused(second, message):
    run("ranks", 3, clash, [([1, 2], numbers(2, 100)), second, (None, None)], message)


@pytest.mark.parametrize("storage", STORAGE)
def test_a_few_rows_take_no_memory_of_the_tables_size(storage):
    model = te.EmbeddingCollection([te.Table("t", 200_000, 3, **STORAGE[storage])])
    optimizer = te.optim.Adagrad(model.parameters())
    te.retrieve(model, optimizer, table_name="t", ids=[])  # which makes the slots
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as seen:
        te.load(model, optimizer, numbers(2), table_name="t", ids=[7, 199_999])
        te.retrieve(model, optimizer, table_name="t", ids=[199_999, 7])
    assert 0 < max(event.cpu_memory_usage for event in seen.events()) < 1000


@pytest.fixture
def chunks_of_two_rows(monkeypatch):
    monkeypatch.setattr(Span, "chunk_length", 2)


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("form", [lambda rows: rows, lambda rows: rows.detach().numpy()])
def test_a_table_and_its_slot_load_from_their_own_memory(chunks_of_two_rows, storage, form):
    model, optimizer = build(Place(), **STORAGE[storage])
    weight, order = model.tables["t"].weight, torch.arange(11).flip(0)
    slot = optimizer.slots(weight)["accumulators"]
    te.load(
        model, optimizer, {"parameters": form(weight), "accumulators": form(slot)}, table_name="t", ids=order
    )
    assert_equal(te.retrieve(model, optimizer, table_name="t"), take(numbers(11), order))
    te.load(model, optimizer, {"parameters": form(slot), "accumulators": form(weight)}, table_name="t")
    swapped = te.retrieve(model, optimizer, table_name="t", ids=order)
    assert_equal(list(swapped.values())[::-1], list(numbers(11).values()))


def test_a_reversed_view_and_a_keyed_tables_own_rows_load(chunks_of_two_rows):
    model, _ = build(Place())
    te.load(model, None, {"parameters": model.tables["t"].weight.detach().numpy()[::-1]}, table_name="t")
    assert_equal(te.retrieve(model, table_name="t")["parameters"], numbers(11)["parameters"].flip(0))
    te.load(model, None, {"parameters": model.tables["k"].weight[:6]}, table_name="k", ids=KEYS.flip(0))
    assert_equal(te.retrieve(model, table_name="k", ids=KEYS)["parameters"], numbers(6)["parameters"].flip(0))


@pytest.mark.parametrize("storage", STORAGE)
def test_two_tables_swap_their_weights_in_one_load(storage):
    starts = {"a": numbers(4)["parameters"], "b": numbers(4, 50)["parameters"]}
    model = te.EmbeddingCollection(
        [te.Table(n, 4, 3, initializer=starts[n], **STORAGE[storage]) for n in "ab"]
    )
    te.load_all(model, None, {n: {"parameters": model.tables[other].weight} for n, other in ("ab", "ba")})
    assert_equal(te.retrieve_all(model), {n: {"parameters": starts[other]} for n, other in ("ab", "ba")})
