"""`te.load`, `te.retrieve` and `state_dict`, against golden data and uninterrupted training."""

import io
import json

import numpy as np
import pytest
import torch
from distributed.launch import Place, each_kind, run, run_here
from support import GOLDEN, assert_close, assert_same_bits
from torch import nn
from training import (
    build,
    flat,
    reshard,
    stint,
    through_state_dicts,
    with_a_head,
)

import torchtpuemb as te


def test_shards_hold_tensorflows_rows():
    for case in json.loads((GOLDEN / "shards.json").read_text())["shards"]:
        if case["rows"] > 10_000:
            continue
        table = te.Embedding.from_pretrained(torch.arange(case["rows"]).float()[:, None])
        wanted = {"div": [list(range(*span)) for span in case["div_ranges"]], "mod": case.get("mod_ids", [])}
        for strategy, shards in wanted.items():
            for number, ids in enumerate(shards):
                shard = {"num_shards": case["num_shards"], "shard_id": number, "strategy": strategy}
                assert te.retrieve(table, table_id=0, **shard)["parameters"][:, 0].tolist() == ids


@pytest.mark.parametrize(
    ("arguments", "momenta", "message"),
    [
        ({"table_id": 1}, None, "not both"),
        ({"table_name": None, "table_id": -3}, None, "give table_name or table_id"),
        ({"table_name": "x"}, None, "no table 'x'"),
        ({"num_shards": 0}, None, "'type': num_shards"),
        ({"shard_id": 1}, None, "'type': shard_id"),
        ({"step": None}, None, "give step="),
        ({"config": b"\n\5\n\1x\x10\1"}, None, "no table 'x'"),
        ({}, torch.ones(28), r"shape \[7, 4\]"),
        ({}, np.ones((7, 4)), "must be float32"),
    ],
)
def test_a_refused_load_changes_nothing(arguments, momenta, message):
    model, optimizer, _ = build()
    before, ones = flat(model, optimizer), torch.ones(7, 4)
    state = {"parameters": ones, "momenta": ones if momenta is None else momenta, "velocities": ones}
    with pytest.raises((TypeError, ValueError), match=message):
        te.load(model, optimizer, state, **{"table_name": "type", "step": 1, **arguments})
    assert_same_bits(flat(model, optimizer), before)


@each_kind(devices=4, ranks=3)
def test_five_div_shards_load_as_three_mod_shards(cluster):
    for moved, trained in run(*cluster, reshard):
        assert_same_bits(*moved)
        assert_close(trained, run_here(stint, None, range(4), None))


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_goes_to_and_from_torch(assign, device):
    first, last = (nn.Sequential(nn.EmbeddingBag(5, 3)) for _ in range(2))
    ours, file = nn.Sequential(te.EmbeddingBag(5, 3, device=device), nn.Linear(1, 1)), io.BytesIO()
    assert ours.load_state_dict(first.state_dict(), False, assign).missing_keys == ["1.weight", "1.bias"]
    torch.save({key: value.cpu() for key, value in ours.state_dict().items()}, file)
    last.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=False)
    assert_same_bits(last[0].weight, first[0].weight)


def test_a_shard_without_rows_is_empty_and_loads():
    model, optimizer, _ = build("adagrad")
    shard = {"table_name": "type", "num_shards": 9, "shard_id": 8}
    state = te.retrieve(model, optimizer, **shard)
    assert [tensor.shape for tensor in state.values()] == [(0, 4)] * 2
    before = flat(model, optimizer)
    te.load(model, optimizer, {name: tensor.numpy() for name, tensor in state.items()}, **shard)
    assert_same_bits(flat(model, optimizer), before)


def test_a_lone_bag_is_named_by_its_path():
    model = torch.nn.ModuleDict({"tower": with_a_head(Place())})
    assert_same_bits(te.retrieve(model, None, table_name="tower.0")["parameters"], model.tower[0].weight)


@each_kind(devices=4, ranks=3)
def test_state_dicts_load_into_shards_and_need_no_other_rank(cluster):
    loaded, saved, shapes, shards = run(*cluster, through_state_dicts)[0]
    assert_same_bits(loaded, saved)
    assert list(shapes[0].values()) == [(13, 4), (7, 4)]
    assert shapes[2] == {"step": 2, "momenta": (7, 4), "velocities": (7, 4)}
    assert shards == {cluster[1]}


def test_a_shard_can_be_loaded_from_the_tables_own_rows():
    table = te.Embedding.from_pretrained(torch.arange(6.0)[:, None])
    state = {"parameters": table.weight.detach()[2:5]}
    te.load(table, None, state, table_id=0, num_shards=2, shard_id=1)
    assert table.weight.flatten().tolist() == [0, 1, 2, 2, 3, 4]
