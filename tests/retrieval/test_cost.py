"""Memory never grows with queries times rows, and XLA compiles as much for any number of rows."""

import os

import pytest
import torch
from distributed import launch
from retrieval import cases
from torch.profiler import ProfilerActivity, profile

import torchtpuemb as te
from torchtpuemb.backends.xla import xla
from torchtpuemb.backends.xla.programs import instructions, oversized


@pytest.mark.parametrize("device", ["cpu", "eager"], indirect=True)
@pytest.mark.parametrize("storage_dtype", [None, torch.bfloat16])
def test_the_peak_of_memory_grows_only_by_the_tables_gradient(device, storage_dtype):
    def peak(rows):
        table = te.Embedding(rows, 4, storage_dtype=storage_dtype)
        queries = torch.randn(256, 4, requires_grad=True)
        with cases.short_slabs(), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen:
            te.retrieval.top_k(table, queries, 5)
            te.retrieval.softmax_loss(table, queries, torch.arange(256)).backward()
        events = [one for one in seen.profiler.kineto_results.events() if one.name() == "[memory]"]
        changes = [one.nbytes() for one in sorted(events, key=lambda one: one.start_ns())]
        return torch.tensor(changes).cumsum(0).max().item()

    few, many = peak(512), peak(4096)
    assert few >= 256 * 128 * 4  # a slab was seen
    assert many - few <= 4 * 4096 * 4 * 4  # a few copies of the table; all the scores would be 64


@pytest.mark.xla
def test_xla_compiles_a_few_programs_once_and_none_holds_more_than_a_slab(tmp_path):
    shards = 4
    flags = [f"--xla_dump_to={tmp_path}", "--xla_dump_hlo_as_text", os.environ.get("XLA_FLAGS", "")]
    cluster = launch.Cluster("mesh, tiled", shards, environment={"XLA_FLAGS": " ".join(flags)})
    try:
        (for_fewer_rows,) = cluster.run(cases.programs_of_steps, 2 * 128 * shards, False)
        ((first, later, fallbacks),) = cluster.run(cases.programs_of_steps, 8 * 128 * shards, True)
    finally:
        cluster.close()
    assert len(first) <= len(for_fewer_rows) and later == fallbacks == []
    slab = cases.MANY_QUERIES * 128
    assert max(one.elements for program in first for one in instructions(program)) < 2 * slab
    assert any(oversized(program, slab) for program in first)
    crossing = [one for program in first for one in instructions(program) if one.operation.startswith("all-")]
    assert all(one.elements <= cases.MANY_QUERIES * 4 * shards for one in crossing)  # queries, and no table
    gradient = f"f32[{8 * 128},4]"  # each slab's part is written in place
    operations = {
        one.operation for program in first for one in instructions(program) if gradient in one.result
    }
    assert "dynamic-update-slice" in operations and "copy" not in operations


@pytest.mark.xla
@pytest.mark.parametrize("negatives", [None, 16])
def test_steps_compile_nothing_new_as_a_keyed_table_fills(negatives):
    model = te.EmbeddingCollection([te.KeyedTable("t", 300, 4)], device=te.xla_device())
    optimizer, compiles = te.optim.Adagrad(model.parameters()), []
    with cases.short_slabs():
        for keys in torch.arange(280).view(7, 40):
            queries = model({"t": keys[:20]})["t"]
            te.retrieval.softmax_loss(model, queries, keys[20:], negatives=negatives).backward()
            optimizer.step(), optimizer.zero_grad()
            compiles.append(xla.compiles())
    assert compiles[-1] == compiles[2]
