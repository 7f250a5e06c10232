"""On XLA a step costs what the batch touches, and is compiled once."""

import functools
import io
import os
import re

import pytest
import torch
from backends import xla_programs as programs
from distributed.launch import Cluster
from support import Twins, assert_same_bits

import torchtpuemb as te
from torchtpuemb.backends.xla import xla

pytestmark = pytest.mark.xla
on_one_and_four = pytest.mark.parametrize("shards", [1, 4])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @functools.cache
    def cluster(shards):
        flags = f"--xla_dump_to={tmp_path_factory.mktemp('hlo')} --xla_dump_hlo_as_text"
        clusters.append(Cluster("mesh" if shards > 1 else "device", shards, environment={"XLA_FLAGS": flags}))
        return clusters[-1]

    clusters = []
    yield lambda shards, *call: cluster(shards).run(*call)[0]
    for started in clusters:
        started.close()


def table_sized(compiled, shards):
    """Instructions that make a table-sized value, other than the scatters that update one in place."""
    free = ("parameter", "tuple", "get-tuple-element", "bitcast", "scatter")
    return [
        line
        for program in compiled
        for operation, size, line in programs.instructions(program)
        if size >= programs.ROWS * programs.DIM // shards
        and operation not in free
        and not re.search(r"(calls|to_apply)=%\S*scatter", line)
    ]


@on_one_and_four
@pytest.mark.parametrize("layout", ["lone", "stacked"])
@pytest.mark.parametrize(
    ("algorithm", "clip"), [("adagrad", False), ("adam", True), ("ftrl", False), ("row_wise_adagrad", False)]
)
def test_no_table_is_copied(run, shards, layout, algorithm, clip):
    compiled = run(shards, programs.step_programs, layout, algorithm, 64, clip)
    assert any("scatter" in program for program in compiled)
    assert table_sized(compiled, shards) == []


def test_the_search_for_copies_finds_those_of_a_dense_update(run):
    assert table_sized(run(1, programs.dense_programs), 1)


def test_rows_cross_twice_for_each_width_and_nothing_else_is_gathered(run):
    compiled = run(4, programs.step_programs, "stacked", "momentum", 72)
    operations = [operation for program in compiled for operation, _, _ in programs.instructions(program)]
    assert operations.count("all-to-all") == 2 * 2
    assert not {"all-gather", "all-reduce", "collective-permute"} & set(operations)


def test_the_bytes_that_one_device_touches_hardly_grow_with_the_devices(run):
    touched = [
        sum(
            size
            for program in run(shards, programs.step_programs, "stacked", "adagrad", 512 * shards)
            for operation, size, _ in programs.instructions(program)
            if size < programs.ROWS * programs.DIM // shards
            and operation not in ("parameter", "tuple", "get-tuple-element", "bitcast")
        )
        for shards in (2, 8)
    ]
    assert 0 < touched[1] <= 1.3 * touched[0]


@on_one_and_four
def test_ragged_batches_and_changing_rates_compile_nothing_new(run, shards):
    (after_warm_up, short_batch, next_epoch), fallbacks = run(shards, programs.counters_in_training)
    assert (after_warm_up, next_epoch, fallbacks) == (0, 0, [])
    assert short_batch <= 2  # a step is two programs


@on_one_and_four
def test_tracing_does_not_grow_with_the_number_of_tables(run, shards):
    assert 0 < run(shards, programs.traced_operations, 26) == run(shards, programs.traced_operations, 2)


def test_torch_xlas_save_writes_the_logical_tables():
    from torch_xla.core import xla_model

    twins, file = Twins(te.xla_device()), io.BytesIO()
    xla_model.save(twins.ours.state_dict(), file)
    for saved, plain in zip(torch.load(io.BytesIO(file.getvalue())).values(), twins.plain, strict=True):
        assert_same_bits(saved, plain)


def test_several_replicas_are_refused(monkeypatch):
    from torch_xla import runtime

    monkeypatch.setattr(runtime, "world_size", lambda: 4)
    with pytest.raises(RuntimeError, match="shard_over="):
        te.EmbeddingBag(4, 2, device="xla")(torch.tensor([[0]]))


@pytest.mark.parametrize("chip", [True, False])
def test_the_tpu_variables_are_set_only_where_there_is_no_tpu(tmp_path, monkeypatch, chip):
    from torch_xla._internal import tpu

    assert set(tpu._TPU_PCI_DEVICE_IDS) == xla._TPU_DEVICE_IDS
    (tmp_path / "0").mkdir()
    (tmp_path / "0" / "vendor").write_text("0x1ae0\n")
    (tmp_path / "0" / "device").write_text("0x005e\n" if chip else "0x0042\n")  # a TPU v4, or a network card
    monkeypatch.setattr(xla, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(os, "environ", {})
    xla.stay_offline_without_tpu()
    assert set(os.environ) == (set() if chip else {"TPU_SKIP_MDS_QUERY", "TPU_ACCELERATOR_TYPE"})
