"""On XLA a step costs what the batch touches, and is compiled once."""

import contextlib
import functools
import io
import operator
import os
import re

import pytest
import torch
from backends import xla_programs as programs
from distributed.launch import Cluster
from support import Twins, assert_same_bits

import torchtpuemb as te
from torchtpuemb.backends.xla import xla
from torchtpuemb.backends.xla.programs import instructions, oversized

pytestmark = pytest.mark.xla
on_one_and_four = pytest.mark.parametrize("shards", [1, 4])
in_both_layouts = pytest.mark.parametrize("tiled", [False, True], ids=["plain", "tiled"])
TABLE = programs.ROWS * programs.DIM


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @functools.cache
    def cluster(shards, tiled):
        flags = f"--xla_dump_to={tmp_path_factory.mktemp('hlo')} --xla_dump_hlo_as_text"
        flags += " --xla_backend_optimization_level=0"  # which changes only the machine code
        kind = ("mesh" if shards > 1 else "device") + ", tiled" * tiled
        clusters.append(Cluster(kind, shards, environment={"XLA_FLAGS": flags}))
        return clusters[-1]

    clusters = []
    yield lambda shards, *call, tiled=False: cluster(shards, tiled).run(*call)[0]
    for started in clusters:
        started.close()


def find(compiled, *operations):
    return [one for program in compiled for one in instructions(program) if one.operation in operations]


def table_sized(compiled, shards):
    return [text for program in compiled for text in oversized(program, TABLE // shards)]


def buffers_not_in_tiles(compiled, elements):
    """The shapes of the large arguments that a TPU would store otherwise than they are written."""
    shapes = [
        re.search(r"\[([\d,]*)\]", one.result)[1]
        for one in find(compiled, "parameter")
        if one.elements >= elements
    ]
    assert shapes
    return [shape for shape in shapes if [*map(operator.mod, map(int, shape.split(",")), (8, 128))] != [0, 0]]


def wide_indices(compiled):
    return [
        one.text
        for program in compiled
        for one in instructions(program)
        if "s64[" in one.result and one.elements > 1
    ]


@in_both_layouts
@on_one_and_four
@pytest.mark.parametrize("layout", ["lone", "stacked"])
@pytest.mark.parametrize(
    ("algorithm", "clip"), [("adagrad", False), ("adam", True), ("ftrl", False), ("row_wise_adagrad", False)]
)
@pytest.mark.slow
def test_no_table_is_copied(run, shards, layout, algorithm, clip, tiled):
    compiled = run(shards, programs.step_programs, layout, algorithm, 64, clip, tiled=tiled)
    assert any("scatter" in program for program in compiled)
    assert table_sized(compiled, shards) == []


@in_both_layouts
@pytest.mark.parametrize("is_moved", [False, True])
def test_no_keyed_table_is_copied(run, is_moved, tiled):
    compiled = run(1, programs.programs_of_admission, is_moved, tiled=tiled)
    assert any("scatter" in program for program in compiled)
    assert table_sized(compiled, 1) == []


@on_one_and_four
@pytest.mark.parametrize("dim", [1, 16, 64, 128])
def test_a_tpus_step_touches_whole_tiles_by_narrow_indices_that_it_says_are_unique(run, shards, dim):
    compiled = run(shards, programs.programs_at_width, dim, "row_wise_adagrad", tiled=True)
    one_for_each_row = TABLE // dim // shards
    assert table_sized(compiled, shards) == wide_indices(compiled) == []
    assert buffers_not_in_tiles(compiled, max(one_for_each_row, 25_000)) == []
    scatters = find(compiled, "scatter")
    writes = [one.text for one in scatters if one.elements >= TABLE // shards]
    assert writes
    assert all("unique_indices=true" in text for text in writes)
    assert any("indices_are_sorted=true" in one.text for one in scatters)


@in_both_layouts
@on_one_and_four
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
def test_no_table_in_half_precision_is_copied_or_widened(run, shards, dtype, tiled):
    compiled = run(shards, programs.programs_of_storage, {"storage_dtype": dtype}, tiled=tiled)
    assert table_sized(compiled, shards) == wide_indices(compiled) == []
    tables = [one.result for one in find(compiled, "parameter") if one.elements >= TABLE // shards]
    assert {text.partition("[")[0].strip() for text in tables} == {"s16"}


@on_one_and_four
def test_no_array_on_the_device_grows_with_a_table_on_the_host(run, shards):
    compiled = run(shards, programs.programs_of_storage, {"on_host": True}, tiled=True)
    sizes = [one.elements for program in compiled for one in instructions(program)]
    assert 0 < max(sizes) <= 4 * 40 * programs.DIM  # the batch's vectors, with padding


def test_these_searches_find_the_faults_of_torchs_own_step(run):
    compiled = run(1, programs.dense_programs)
    assert table_sized(compiled, 1)
    assert buffers_not_in_tiles(compiled, TABLE)
    assert wide_indices(compiled)
    assert not any("unique_indices=true" in one.text for one in find(compiled, "scatter"))


@in_both_layouts
@pytest.mark.parametrize("is_ragged", [False, True])
def test_only_ragged_bags_are_pooled_by_a_scatter(run, tiled, is_ragged):
    compiled = run(1, programs.pooling_programs, is_ragged, tiled=tiled)
    assert find(compiled, "gather")
    assert bool(find(compiled, "scatter")) == is_ragged


@in_both_layouts
@pytest.mark.parametrize(("reads_loss", "expected"), [(False, 0), (True, 3)])
def test_a_tied_tables_step_does_not_wait_for_the_device(run, tiled, reads_loss, expected):
    assert run(1, programs.transfers_to_the_host, reads_loss, tiled=tiled) == expected


@in_both_layouts
def test_rows_cross_twice_for_each_width_and_nothing_else_is_gathered(run, tiled):
    compiled = run(4, programs.step_programs, "stacked", "momentum", 72, tiled=tiled)
    assert len(find(compiled, "all-to-all")) == 2 * 2
    assert find(compiled, "all-gather", "all-reduce", "collective-permute") == []


@pytest.mark.slow
def test_the_bytes_that_one_device_touches_hardly_grow_with_the_devices(run):
    touched = [
        sum(
            one.elements
            for program in run(shards, programs.step_programs, "stacked", "adagrad", 512 * shards)
            for one in instructions(program)
            if one.elements < TABLE // shards
            and one.operation not in ("parameter", "tuple", "get-tuple-element", "bitcast")
        )
        for shards in (2, 8)
    ]
    assert 0 < touched[1] <= 1.3 * touched[0]


@pytest.mark.slow
def test_accumulating_batches_of_varied_sizes_stops_compiling(run):
    counts = run(1, programs.compiles_in_accumulation)
    assert counts[-1] - counts[-16] <= 2 < counts[10] - counts[0]


def test_lightning_on_a_mesh_stops_compiling_and_describe_counts_it_all(run):
    in_fit, in_predict = run(4, programs.compiles_under_lightning)
    assert all(real == reported for real, reported in in_fit)
    assert in_fit[-1] == in_fit[5]
    assert in_predict[-1] == in_predict[3] > in_fit[-1][0]


@pytest.mark.slow
def test_a_restart_on_other_batches_finds_every_program_in_the_persistent_cache(tmp_path):
    def compiles(seed):
        with contextlib.closing(Cluster("device, tiled", 1, environment=cache)) as process:
            return process.run(programs.compiles_in_a_short_run, seed)[0]

    cache = {"XLA_PERSISTENT_CACHE_PATH": str(tmp_path)}
    assert compiles(seed=1) > 0
    assert compiles(seed=2) == 0


@in_both_layouts
@on_one_and_four
@pytest.mark.slow
def test_ragged_batches_and_changing_rates_compile_nothing_new(run, shards, tiled):
    (after_warm_up, short_batch, next_epoch), fallbacks = run(
        shards, programs.counters_in_training, tiled=tiled
    )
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
