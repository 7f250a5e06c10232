"""An incremental save writes what changed, and loads as a full one would."""

import hashlib
import os

import daily
import numpy as np
import pytest
import torch
from daily import changed_rows, saves_in
from distributed.launch import Place, run, run_here

import torchtpuemb as te
from torchtpuemb.checkpoint import increments, reader
from torchtpuemb.checkpoint.directory import files_of, read_manifest
from torchtpuemb.storage import span
from torchtpuemb.storage.view import span_of


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_each_day_starts_where_the_last_one_ended(monkeypatch, tmp_path):
    monkeypatch.setattr(reader, "_CHUNK_BYTES", 700)
    monkeypatch.setattr(increments, "_COMPARED_AT_ONCE", 170)
    monkeypatch.setattr(span, "_CHUNK_BYTES", 5000)
    ended = run_here(daily.day, tmp_path, 0)[1]
    for seed in range(1, 8):
        started, ended_next = run_here(daily.day, tmp_path, seed)
        assert_same(started, ended)
        ended = ended_next
    assert saves_in(tmp_path) == 24


def test_a_device_finds_the_rows_that_differ_from_those_that_the_cpu_saved(device, monkeypatch, tmp_path):
    monkeypatch.setattr(increments, "_COMPARED_AT_ONCE", 128)
    monkeypatch.setattr(span, "_CHUNK_BYTES", 64 * 64)
    te.checkpoint.save(tmp_path, te.Embedding(256, 16))
    te.checkpoint.load(tmp_path, model := te.Embedding(256, 16, device=device))
    model(torch.tensor([3, 200, 255])).sum().backward()
    te.optim.SGD(model.parameters(), lr=1).step()
    te.checkpoint.save(tmp_path, model, incremental=True)
    assert changed_rows(tmp_path, "model/weight") == [3, 200, 255]
    te.checkpoint.load(tmp_path, loaded := te.Embedding(256, 16))
    assert_same(te.retrieve_all(loaded), te.retrieve_all(model))


@pytest.mark.parametrize("cluster", [pytest.param(("mesh, tiled", 4), marks=pytest.mark.xla), ("ranks", 3)])
def test_a_chain_may_change_its_shards_at_every_link(cluster, tmp_path):
    ended = run_here(daily.day, tmp_path, 0)[1]
    for seed, where in enumerate([cluster, None, ("ranks", 2), cluster, None], 1):
        results = (
            run(*where, daily.day, tmp_path, seed, 2) if where else [run_here(daily.day, tmp_path, seed, 2)]
        )
        for started, _ in results:
            assert_same(started, ended)
        ended = results[0][1]
        assert changed_rows(tmp_path, "model/tables.tables.wide.weight") is not None
    assert saves_in(tmp_path) == 13


def change_the_first_ranks_rows(place, folder):
    model = te.Embedding.from_pretrained(torch.zeros(400, 16), shard_over=place.shard_over)
    te.checkpoint.save(folder, model)
    own = np.concatenate([*span_of(model.weight).local_ids()])
    ids = own if place.rank == 0 else own[:1]
    te.load(model, None, {"parameters": torch.ones(len(ids), 16)}, table_id=0, ids=ids)
    te.checkpoint.save(folder, model, incremental=True)
    return ids


def test_a_table_is_saved_whole_if_most_rows_of_one_rank_have_changed(tmp_path):
    changed = np.concatenate(run("ranks", 2, change_the_first_ranks_rows, tmp_path))
    te.checkpoint.load(tmp_path, loaded := te.Embedding(400, 16))
    assert_same(loaded.weight, torch.zeros(400, 16).index_fill(0, torch.from_numpy(changed), 1))
    assert saves_in(tmp_path) == 1


WRITES = {
    "data": lambda weight: weight.data.__setitem__(7, 1.0),
    "numpy": lambda weight: weight.detach().numpy().__setitem__((7, -1), 3.0),
    "signs": lambda weight: weight.detach().numpy()[7].__imul__(-1),
    "swapped columns": lambda weight: weight.data.__setitem__(7, weight.data[7].flip(0)),
    "last bit": lambda weight: weight.detach().numpy().view(np.uint8)[7, :1].__ixor__(1),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(("dim", "dtype"), [(2, torch.float32), (64, torch.float32), (9, torch.float64)])
def test_a_direct_write_is_found_and_nothing_else_is_written(write, dim, dtype, tmp_path):
    te.checkpoint.save(tmp_path, model := te.Embedding(100, dim, dtype=dtype))
    WRITES[write](model.weight)
    te.checkpoint.save(tmp_path, model, incremental=True)
    assert changed_rows(tmp_path, "model/weight") == [7]
    te.checkpoint.load(tmp_path, loaded := te.Embedding(100, dim, dtype=dtype))
    assert_same(loaded.weight, model.weight)


@pytest.mark.parametrize("storage_dtype", [None, torch.bfloat16, torch.float16])
def test_every_device_computes_the_fingerprint_that_the_format_defines(device, storage_dtype):
    table = span_of(te.Embedding(9, 5, device=device, storage_dtype=storage_dtype).weight)
    stored = table.read(np.arange(9)).to(storage_dtype or torch.float32)
    size, stream = stored.element_size(), hashlib.shake_128(b"torchtpuemb").digest(40)
    factors = [int.from_bytes(stream[start : start + 8], "little") | 1 for start in range(0, 40, 8)]
    wanted = [
        sum((word ^ word >> 4 * size) * factor for word, factor in zip(row, factors, strict=True)) % 2**64
        for row in stored.view(torch.uint8).numpy().view(f"<u{size}").tolist()
    ]
    assert table.fingerprints(np.arange(9)).view(np.uint64).tolist() == wanted


@pytest.mark.parametrize("keyed", [False, True])
def test_a_hundredth_of_the_rows_costs_under_three_hundredths_of_the_bytes(keyed, tmp_path):
    table = te.KeyedTable("t", 20_000, 64, evict="lru", admit_after=2) if keyed else te.Table("t", 20_000, 64)
    optimizer = te.optim.Adagrad((model := te.EmbeddingCollection([table])).parameters())
    random = np.random.default_rng(0)

    def step(ids):
        model({"t": torch.as_tensor(ids)})["t"].sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(np.r_[:20_000, :20_000, 20_000:35_000] if keyed else np.arange(20_000))
    te.checkpoint.save(tmp_path, model, optimizer)
    full = size_of(tmp_path)
    ids = random.choice(40_000 if keyed else 20_000, 200, replace=False)  # old, waiting and new keys
    step(ids)
    te.checkpoint.save(tmp_path, model, optimizer, incremental=True)
    assert 0.005 < size_of(tmp_path) / full - 1 < 0.03
    if not keyed:
        assert changed_rows(tmp_path, "optimizer/state/0/accumulators") == sorted(ids)


@pytest.mark.parametrize(("rows_changed", "saves", "longest"), [(1, 40, 32), (2_000, 10, 3)])
def test_a_chain_is_folded_before_it_is_long_or_large(rows_changed, saves, longest, tmp_path):
    te.checkpoint.save(tmp_path, model := te.Embedding(10_000, 64))
    full, lengths = size_of(tmp_path), []
    for _ in range(saves):
        model.weight.data[:rows_changed] += 1
        te.checkpoint.save(tmp_path, model, incremental=True)
        lengths.append(saves_in(tmp_path))
        assert size_of(tmp_path) < 1.5 * full and len(os.listdir(tmp_path)) == lengths[-1] + 1
    assert (min(lengths), max(lengths)) == (1, longest)
    te.checkpoint.load(tmp_path, loaded := te.Embedding(10_000, 64))
    assert_same(loaded.weight, model.weight)


@pytest.mark.parametrize("lost", [0, 1, 2])
def test_a_missing_piece_is_an_error_and_the_next_save_mends_it(lost, tmp_path):
    run_here(daily.day, tmp_path, 0)
    (tmp_path / (name := list(files_of(read_manifest(tmp_path)))[lost])).unlink()
    model, optimizer = daily.build(Place())
    before = daily.everything(model, optimizer)
    with pytest.raises(FileNotFoundError, match=f"{name} is missing"):
        te.checkpoint.load(tmp_path, model, optimizer)
    assert_same(daily.everything(model, optimizer), before)
    te.checkpoint.save(tmp_path, model, optimizer, incremental=True)
    assert_same(run_here(daily.day, tmp_path, 1, 0)[0], before)


def test_damage_to_an_earlier_save_is_found(tmp_path):
    run_here(daily.day, tmp_path, 0)
    path = tmp_path / next(iter(files_of(read_manifest(tmp_path))))
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(ValueError, match="checksum"):
        run_here(daily.day, tmp_path, 1)


def test_a_save_replaces_one_whose_header_is_damaged(tmp_path):
    te.checkpoint.save(tmp_path, model := te.Embedding(50, 16))
    (path,) = tmp_path.glob("*.safetensors")
    path.write_bytes(path.read_bytes().replace(b"{", b"?", 1))
    te.checkpoint.save(tmp_path, model, incremental=True)
    te.checkpoint.load(tmp_path, loaded := te.Embedding(50, 16))
    assert_same(loaded.weight, model.weight)


def test_it_compares_with_what_is_there_and_not_with_what_this_model_saved(tmp_path):
    first, second = te.Embedding(50, 16), te.Embedding(50, 16)
    second.weight.data[5:] = first.weight.data[5:]
    for model in (first, second, first):
        te.checkpoint.save(tmp_path, model, incremental=True)
        te.checkpoint.load(tmp_path, loaded := te.Embedding(50, 16))
        assert_same(loaded.weight, model.weight)
    assert changed_rows(tmp_path, "model/weight") == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "other", [{"num_embeddings": 60}, {"embedding_dim": 17}, {"storage_dtype": torch.float16}]
)
def test_a_table_of_another_shape_or_type_is_written_whole(other, tmp_path):
    settings = {"num_embeddings": 50, "embedding_dim": 16}
    te.checkpoint.save(tmp_path, te.Embedding(**settings))
    te.checkpoint.save(tmp_path, model := te.Embedding(**settings | other), incremental=True)
    te.checkpoint.load(tmp_path, loaded := te.Embedding(**settings | other))
    assert_same(te.retrieve_all(loaded), te.retrieve_all(model))
    assert len(os.listdir(tmp_path)) == 2


def test_a_table_that_leaves_float16s_range_only_in_an_earlier_save_loads(tmp_path):
    (model := te.Embedding(50, 16)).weight.data[3] = 1e6
    te.checkpoint.save(tmp_path, model)
    model.weight.data[3] = 1
    te.checkpoint.save(tmp_path, model, incremental=True)
    te.checkpoint.load(tmp_path, half := te.Embedding(50, 16, storage_dtype=torch.float16))
    assert_same(te.retrieve(half, table_id=0)["parameters"], model.weight.half().float())
