"""Refused loads, resharding, whole models, `state_dict`, and TensorFlow layouts that are not in id order."""

import io
import json
import os
import signal

import numpy as np
import pytest
import torch
from google.protobuf import text_format
from sharding.launch import Cluster, run, run_here
from state.test_tensorflow_bundle import checksum, entry, varint, write_index
from state.training import build, flat, reshard, save_and_die, stint
from support import GOLDEN, assert_close, assert_same_bits
from torch import nn

import torchtpuemb as te
from torchtpuemb.proto.tensorflow_bundle_pb2 import (
    BundleHeader,
    SparseCoreTableLayout,
    SparseCoreTableLayouts,
)
from torchtpuemb.state.directory import MANIFEST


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


@pytest.mark.parametrize("cluster", [("ranks", 3), pytest.param(("mesh", 4), marks=pytest.mark.xla)])
def test_five_div_shards_load_as_three_mod_shards(cluster):
    for moved, trained in run(*cluster, reshard):
        assert_same_bits(*moved)
        assert_close(trained, run_here(stint, None, range(4), None))


def test_a_kill_keeps_the_last_checkpoint(tmp_path):
    saved, cluster = run_here(stint, None, range(2), tmp_path), Cluster("ranks", 1)
    cluster.start(save_and_die, tmp_path)
    cluster.processes[0].join(60)
    assert cluster.processes[0].exitcode == -signal.SIGKILL
    cluster.close()
    assert_same_bits(run_here(stint, tmp_path, (), tmp_path), saved)
    assert len(os.listdir(tmp_path)) == 2


class Net(nn.Module):
    def __init__(self, size, device):
        super().__init__()
        self.table, self.head = te.Embedding(5, 3, device=device), nn.Linear(3, 5, device=device)
        self.norm, self.seen = nn.BatchNorm1d(3, device=device), torch.arange(size)
        self.head.weight = self.table.weight

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]


def test_a_whole_model_survives_wrappers_ties_and_extra_state(device, tmp_path):
    models = Net(4, device), Net(0, device)
    optimizers = [torch.optim.AdamW(model.parameters()) for model in models]
    models[0].head(models[0].norm(models[0].table(torch.tensor([1, 2])))).square().sum().backward()
    optimizers[0].step()
    te.checkpoint.save(tmp_path, torch.compile(models[0]), optimizers[0])
    te.checkpoint.load(tmp_path, models[1], optimizers[1])
    for states in ([m.state_dict() for m in models], [o.state_dict()["state"] for o in optimizers]):
        torch.testing.assert_close(*states, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_goes_to_and_from_torch(assign, device):
    first, last = (nn.Sequential(nn.EmbeddingBag(5, 3)) for _ in range(2))
    ours, file = nn.Sequential(te.EmbeddingBag(5, 3, device=device), nn.Linear(1, 1)), io.BytesIO()
    assert ours.load_state_dict(first.state_dict(), False, assign).missing_keys == ["1.weight", "1.bias"]
    torch.save({key: value.cpu() for key, value in ours.state_dict().items()}, file)
    last.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=False)
    assert_same_bits(last[0].weight, first[0].weight)


def write_bundle(prefix, variables):
    records, data = {b"": BundleHeader(num_shards=1).SerializeToString()}, b""
    for key, value in variables.items():
        if isinstance(value, bytes):
            shape, dtype, content = (), 7, varint(len(value)) + b"....%b" % value
            summed = len(value).to_bytes(4, "little") + b"....%b" % value
        else:
            shape, dtype, content, summed = value.shape, 1, value.tobytes(), value.tobytes()
        records[key.encode()] = entry(
            shape, dtype, offset=len(data), size=len(content), crc32c=checksum(summed)
        )
        data += content
    prefix.with_suffix(".data-00000-of-00001").write_bytes(data)
    write_index(prefix, records)


def test_v1_names_need_the_config_and_mod_order_is_undone(tmp_path):
    rows = np.float32([0, 5, 10, 1, 6, 11, 2, 7, 12, 3, 8, 4, 9])[:, None]
    write_bundle(tmp_path / "ckpt", {"job/t": rows, "job/t/Adagrad": rows, "dense": rows})
    model = te.EmbeddingCollection([te.Table("t", 13, 1)])
    optimizer, config = te.optim.Adagrad(model.parameters()), model.to_proto(batch_size=1)
    config.num_hosts, config.sharding_strategy = 5, config.MOD
    with pytest.raises(ValueError, match="give config="):
        te.checkpoint.import_tensorflow(tmp_path / "ckpt", model, optimizer)
    with pytest.warns(UserWarning, match="dense"):
        te.checkpoint.import_tensorflow(tmp_path / "ckpt", model, optimizer, config=config)
    assert flat(model, optimizer).tolist() == [*range(13)] * 2


def test_a_sparse_core_stack_is_taken_apart(tmp_path):
    cases = json.loads((GOLDEN / "shards.json").read_text())["sparsecore"]
    layouts = [text_format.Parse(case["layout"], SparseCoreTableLayout()) for case in cases]
    stack = torch.randn(128, 8)
    variables = {
        "e/a_b_c/.ATTRIBUTES/VARIABLE_VALUE": stack.numpy(),
        "e/_sparse_core_table_layouts/.ATTRIBUTES/VARIABLE_VALUE": SparseCoreTableLayouts(
            tables=layouts
        ).SerializeToString(),
    }
    write_bundle(tmp_path / "ckpt", variables)
    model = te.EmbeddingCollection([te.Table(one.table_name, *one.unsharded_shape) for one in layouts])
    te.checkpoint.import_tensorflow(tmp_path / "ckpt", model)
    for case, table in zip(cases, model.tables.values(), strict=True):
        assert_same_bits(table.weight, stack[case["stacked_row"], : table.config.dim])


def test_every_file_is_on_the_disk_before_the_manifest_points_to_it(tmp_path, monkeypatch):
    flushed, flush = {}, os.fsync

    def note(descriptor):
        if not (tmp_path / MANIFEST).exists():
            flushed[os.fstat(descriptor).st_ino] = os.fstat(descriptor).st_size
        flush(descriptor)

    monkeypatch.setattr(os, "fsync", note)
    te.checkpoint.save(tmp_path, te.Embedding(3, 2))
    files = [path.stat() for path in tmp_path.iterdir()]
    assert len(files) == 2
    assert [flushed.get(file.st_ino) for file in files] == [file.st_size for file in files]
    assert tmp_path.stat().st_ino in flushed
