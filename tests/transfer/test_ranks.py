"""`te.load` on several ranks: one may give the state for all, and they cannot give different ones."""

import pytest
import torch
from distributed.launch import run

import torchtpuemb as te

NAMES = ["tables.plain", "tables.keyed", "replicated"]


def build(place):
    tables = [te.Table("tables.plain", 9, 2), te.KeyedTable("tables.keyed", 12, 2)]
    collection = te.EmbeddingCollection(tables, shard_over=place.shard_over)
    model = torch.nn.ModuleDict({"tables": collection, "replicated": te.Embedding(9, 2)})
    return model, te.optim.Adam(model.parameters(), bias_correction=True)


def state_of(name):
    rows = torch.arange(18.0).view(9, 2)
    state = {"parameters": rows, "momenta": rows + 1, "velocities": rows + 2}
    return state | ({"keys": torch.arange(9) * -7} if name == "tables.keyed" else {})


def load_from(place, source, is_all):
    model, optimizer = build(place)
    gives = place.rank == source
    states, step = {name: state_of(name) if gives else None for name in NAMES}, 5 if gives else None
    if is_all:
        te.load_all(model, optimizer, states if gives else None, step=step)
    else:
        for name, state in states.items():
            te.load(model, optimizer, state, table_name=name, step=step)
    return te.retrieve_all(model, optimizer), {state["step"] for state in optimizer.state.values()}


@pytest.mark.parametrize(("source", "is_all"), [(0, False), (0, True), (2, False)])
def test_one_rank_gives_rows_slots_keys_and_step_to_all(source, is_all):
    for states, steps in run("ranks", 3, load_from, source, is_all):
        torch.testing.assert_close(states, {name: state_of(name) for name in NAMES}, rtol=0, atol=0)
        assert steps == {5}


def load_in_other_forms(place):
    model, _ = build(place)
    rows = state_of("")["parameters"]
    given = [rows, rows.T.contiguous().T.numpy(), None][place.rank]
    te.load(model, None, given if given is None else {"parameters": given}, table_id=0)
    return te.retrieve(model, table_id=0)["parameters"].equal(rows)


def test_the_same_values_may_come_as_a_tensor_and_as_a_strided_array():
    assert run("ranks", 3, load_in_other_forms) == [True] * 3


def disagree(place, name, changed, arguments, message):
    model, optimizer = build(place)
    before, state, call = te.retrieve_all(model, optimizer), state_of(name), {"table_name": name, "step": 1}
    if place.rank == 1:
        call |= arguments
        if changed in state:
            state[changed][-1] += 1
    is_none = changed == "all None" or (changed == "None" and place.rank == 1)
    with pytest.raises(ValueError, match=message):
        te.load(model, optimizer, None if is_none else state, **call)
    torch.testing.assert_close(te.retrieve_all(model, optimizer), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "changed", "arguments", "message"),
    [
        ("tables.plain", "parameters", {}, "ranks 0 and 1 give different parameters"),
        ("replicated", "velocities", {}, "different velocities"),
        ("tables.keyed", "keys", {}, "different keys"),
        ("tables.plain", "", {"step": 2}, "same step"),
        ("tables.plain", "None", {"num_shards": 2}, "same num_shards and strategy"),
        ("tables.plain", "all None", {}, "None in every process"),
    ],
)
def test_ranks_that_disagree_are_all_refused_and_nothing_changes(name, changed, arguments, message):
    run("ranks", 2, disagree, name, changed, arguments, message)


def test_none_is_refused_without_other_ranks():
    with pytest.raises(ValueError, match="only if tables are sharded over processes"):
        te.load(te.Embedding(3, 2), None, None, table_id=0)
