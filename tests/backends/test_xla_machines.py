"""Machines that the tests cannot have: with a TPU, or one host of several. What they report is faked."""

import importlib.util
import itertools
import os
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from distributed import launch

import torchtpuemb as te
from torchtpuemb.backends.xla import xla
from torchtpuemb.backends.xla.mesh import MeshExchange
from torchtpuemb.checkpoint import saving

pytestmark = pytest.mark.xla


def start_xla_late(place):
    torch.ones((), requires_grad=True).backward()
    for on_host in (False, True):
        bag = te.EmbeddingBag.from_pretrained(torch.ones(4, 2), freeze=False, device="xla", on_host=on_host)
        with pytest.raises(RuntimeError, match=r"call te.xla_device\(\)"):
            bag(torch.tensor([[1, 2]]))
        with torch.no_grad():
            assert bag(torch.tensor([[1, 2]])).tolist() == [[1, 1]]


def test_training_on_xla_that_was_started_after_a_backward_pass_says_what_to_do():
    process = launch.Cluster("ranks", 1)
    try:
        process.run(start_xla_late)
    finally:
        process.close()


def test_a_tpu_without_its_runtime_is_not_left_idle(monkeypatch):
    start, find_spec = xla._torch_xla.__wrapped__, importlib.util.find_spec
    monkeypatch.setattr(xla, "has_tpu", lambda: True)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "libtpu" and find_spec(name))
    monkeypatch.setattr(os, "environ", {})
    with pytest.raises(ModuleNotFoundError, match=r"pip install .*torch-xla\[tpu\]"):
        start()
    os.environ["PJRT_DEVICE"] = "CPU"
    start()
    assert not xla.is_tpu()


@pytest.mark.parametrize(("installed", "advice"), [(False, "pip install .*torch-xla=="), (True, "libpython")])
def test_a_missing_or_broken_torch_xla_comes_with_advice(monkeypatch, installed, advice):
    monkeypatch.setattr(xla, "is_installed", lambda: installed)
    monkeypatch.setattr(xla, "has_tpu", lambda: False)
    monkeypatch.setitem(sys.modules, "torch_xla", None)
    with pytest.raises(ImportError, match=advice):
        xla._torch_xla.__wrapped__()


@pytest.mark.parametrize("name", ["XLA_USE_BF16", "XLA_DOWNCAST_BF16"])
def test_tables_are_not_stored_as_bfloat16(monkeypatch, name):
    monkeypatch.setenv(name, "0")
    te.EmbeddingBag(4, 2, device="xla")
    monkeypatch.setenv(name, "1")
    with pytest.raises(RuntimeError, match=name):
        te.EmbeddingBag(4, 2).to("xla")


def on_the_second_device(_place):
    import torch_xla

    with pytest.raises(ValueError, match=r"call torch_xla.device\(1\) first"):
        te.EmbeddingBag(4, 2, device="xla:1")
    return str(te.EmbeddingBag(4, 2, device=torch_xla.device(1)).weight.device)


def test_a_table_must_be_on_the_device_that_sync_runs():
    cluster = launch.Cluster("device", 1, environment={"CPU_NUM_DEVICES": "2"})
    try:
        assert cluster.run(on_the_second_device) == ["xla:1"]
    finally:
        cluster.close()


def mesh_of_interleaved_hosts(_place):
    from torch_xla import runtime

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime, "process_count", lambda: 2)
        patch.setattr(runtime, "process_index", itertools.cycle([1, 0]).__next__)  # as each device is asked
        return te.xla_mesh().device_ids.tolist()


def test_the_mesh_puts_the_devices_of_each_host_side_by_side():
    assert launch.run("mesh", 4, mesh_of_interleaved_hosts) == [[1, 3, 0, 2]]


def with_a_group_of_one(place):
    from torch_xla import runtime

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime, "process_count", lambda: 2)
        patch.setattr(dist, "is_initialized", lambda: True)
        patch.setattr(dist, "get_world_size", lambda: 1)
        with pytest.raises(RuntimeError, match=r"2 hosts.*after te.xla_mesh\(\)"):
            MeshExchange(place.shard_over).swap([], None)


def test_a_process_group_that_lacks_some_hosts_is_refused():
    launch.run("mesh", 4, with_a_group_of_one)


def test_every_host_reads_the_dense_tensors_that_only_the_first_saves():
    from torch_xla.debug import metrics

    tensors = {"dense": torch.ones(3, device=te.xla_device()).cumsum(0)}
    metrics.clear_metrics()
    _, streams = saving.streams_of(tensors, SimpleNamespace(rank=1, size=2))
    assert not streams
    assert "TransferFromDeviceTime" in metrics.metric_names()
