"""Tables that start from an array or from a function."""

import copy
import gc
import io
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from distributed.launch import Place, each_kind, run, run_here
from support import assert_same_bits

import torchtpuemb as te

VALUES = torch.arange(39.0).view(13, 3)


def build(initializer, rows=13, dim=3, device=None, shard_over=None, dtype=None, **storage):
    table = te.Table("t", rows, dim, initializer=initializer, **storage)
    return te.EmbeddingCollection([table], device=device, shard_over=shard_over, dtype=dtype)


def rows_of(model):
    return te.retrieve(model, table_name="t")["parameters"]


def by_id(ids):
    return ids[:, None] * 3 + torch.arange(3)


def saved_and_loaded(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("storage", [{}, {"storage_dtype": torch.float16}, {"on_host": True}], ids=str)
def test_a_table_starts_from_the_given_rows(device, storage):
    for start in (VALUES, VALUES.to(device), by_id):
        assert_same_bits(rows_of(build(start, device=device, **storage)), VALUES)


@pytest.mark.parametrize(
    "start",
    [
        lambda: torch.nn.Parameter(VALUES.bfloat16()),
        lambda: VALUES.numpy().astype(">f8"),
        lambda: VALUES.flip(0).numpy()[::-1],
        lambda: build(VALUES, storage_dtype=torch.bfloat16).tables["t"].weight,
        lambda: lambda ids: VALUES.numpy()[ids.numpy()],
        lambda: torch.nn.Embedding.from_pretrained(VALUES, freeze=False),
    ],
)
def test_rows_may_come_in_any_form(start):
    assert_same_bits(rows_of(build(start())), VALUES)


def test_a_float64_table_gets_every_bit():
    values = torch.randn(13, 3, dtype=torch.float64)
    for start in (values, lambda ids: values[ids]):
        assert_same_bits(rows_of(build(start, dtype=torch.float64)), values)


def start_at_random(place):
    where = {"device": place.device, "shard_over": place.shard_over}
    assert_same_bits(rows_of(build(VALUES.numpy(), **where)), VALUES)
    plain = build(lambda ids: torch.randn(len(ids), 2**14) + ids[:, None], 150, 2**14, **where)
    keyed = te.KeyedTable("t", 20, 3, initializer=lambda keys: torch.rand(len(keys), 3) + keys[:, None])
    keyed = te.EmbeddingCollection([keyed], **where)
    for keys in (torch.arange(12) * 5, torch.arange(12) * 10):
        keyed({"t": keys[place.share(12)]})
    return rows_of(plain)[:, :8], te.retrieve(keyed, table_name="t"), torch.rand(1)


@each_kind(devices=4, ranks=3)
def test_any_shards_start_alike_even_from_a_random_function(cluster):
    plain, keyed, _ = wanted = run_here(start_at_random)
    assert (plain - torch.arange(150)[:, None])[:, 0].unique().numel() == 150
    assert_same_bits(keyed["parameters"].floor(), keyed["keys"][:, None].expand(-1, 3).float())
    for found in run(*cluster, start_at_random):
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_a_function_is_asked_for_each_id_once_in_bounded_chunks():
    calls = []
    build(lambda ids: calls.append(ids) or torch.zeros(len(ids), 1000), 5000, 1000)
    assert_same_bits(torch.cat(calls), torch.arange(5000))
    assert max(map(len, calls)) <= 2**20 // 1000


def test_a_memory_mapped_file_is_never_copied_whole(tmp_path):
    values = np.lib.format.open_memmap(tmp_path / "rows.npy", "w+", np.float32, (2**16, 384))
    values[-1] = 7
    build(VALUES)
    tracemalloc.start()
    try:
        model = build(np.load(tmp_path / "rows.npy", mmap_mode="r"), *values.shape)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * values.nbytes  # with the table itself
    assert model.tables["t"].weight.sum() == 7 * 384


def test_the_module_neither_shares_nor_keeps_nor_saves_the_array():
    values = torch.randn(1000, 30)
    model, before = build(values, 1000, 30), values.clone()
    model({"t": torch.tensor([1])})["t"].sum().backward()
    te.optim.SGD(model.parameters(), lr=1.0).step()
    assert_same_bits(values, before)
    model.zero_grad()
    assert len(pickle.dumps(model)) < 1.2 * values.nbytes
    for one in (copy.deepcopy(model), model):
        one.reset_parameters()
        assert_same_bits(rows_of(one), before)
    alive = weakref.ref(values)
    del values
    gc.collect()
    assert alive() is None
    for one in (model, pickle.loads(pickle.dumps(model))):
        with pytest.raises(RuntimeError, match=r"(?s)is gone.*table 't'"):
            one.reset_parameters()
        assert_same_bits(rows_of(one), before)


def test_a_table_on_meta_keeps_its_array_until_it_has_rows():
    model = build(VALUES.clone(), device="meta")
    for one in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), model):
        one.to_empty(device="cpu").reset_parameters()
        assert_same_bits(rows_of(one), VALUES)
    model = build(values := VALUES.clone(), device="meta")
    alive = weakref.ref(values)
    del values
    model.to_empty(device="cpu").load_state_dict(build(None).state_dict())
    assert alive() is None


@pytest.mark.parametrize("parents_first", [False, True])
def test_a_table_from_meta_is_reset_by_each_module_and_lets_go_of_its_array_once_used(parents_first):
    model = build(values := VALUES.numpy().copy(), device="meta")
    alive = weakref.ref(values)
    del values
    model({"t": torch.tensor([1])})  # as shape inference does
    modules = list(model.to_empty(device="cpu").modules())
    for module in modules if parents_first else reversed(modules):
        getattr(module, "reset_parameters", lambda: None)()
    assert_same_bits(model({"t": torch.arange(13)})["t"], VALUES)
    assert alive() is None


def test_a_reset_that_lacks_an_array_changes_no_table():
    model = te.EmbeddingCollection(
        [te.Table("a", 3, 3), te.KeyedTable("k", 3, 3), te.Table("t", 13, 3, initializer=VALUES.clone())]
    )
    model({"k": torch.tensor([7])})
    before = te.retrieve_all(model)
    with pytest.raises(RuntimeError, match=r"(?s)is gone.*table 't'"):
        model.reset_parameters()
    torch.testing.assert_close(te.retrieve_all(model), before, rtol=0, atol=0)


def test_a_declaration_compares_prints_copies_and_saves():
    table = te.Table("t", 13, 3, initializer=(values := VALUES.numpy()))
    assert table == te.Table("t", 13, 3, initializer=values) == copy.deepcopy(table)
    assert table == te.EmbeddingCollection([table]).tables["t"].config
    assert table != te.Table("t", 13, 3, initializer=values + 1)
    assert te.Table("t", 13, 3, initializer=by_id) == te.Table("t", 13, 3, initializer=by_id)
    assert "initializer=FromArray([13, 3])" in repr(table)
    assert_same_bits(rows_of(te.EmbeddingCollection([saved_and_loaded(table)])), VALUES)
    assert te.EmbeddingCollection([table]).to_proto(8) == build(None).to_proto(8)
    with pytest.raises(TypeError, match="no Initializer message can describe FromArray"):
        table.initializer.to_proto()


def test_lightning_restores_a_module_whose_hyperparameters_hold_an_array(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, table):
            super().__init__()
            self.save_hyperparameters()
            self.embeddings = te.EmbeddingCollection([table])

    module = Module(te.Table("t", 13, 3, initializer=VALUES))
    assert module.hparams_initial["table"].initializer.values is VALUES
    te.load(module, None, {"parameters": -VALUES}, table_name="t")
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.strategy.connect(module)
    trainer.save_checkpoint(tmp_path / "saved.ckpt")
    assert_same_bits(rows_of(Module.load_from_checkpoint(tmp_path / "saved.ckpt")), -VALUES)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (VALUES.T, r"'t': the initializer must have shape \[13, 3\], not \[3, 13\]"),
        (VALUES[0], r"must have shape \[13, 3\], not \[3\]"),
        (VALUES.tolist(), "a tensor, a NumPy array or a function"),
        (VALUES.numpy().astype(str), "must hold real numbers"),
        (VALUES.to("meta"), "dense tensor with values"),
        (VALUES * 1e4, "(?s)float16 ends at 65,504.*table 't'"),
        (lambda ids: torch.ones(3), r"(?s)result for 13 ids must have shape \[13, 3\], not \[3\].*table 't'"),
        (lambda ids: None, "must be a tensor or a NumPy array, not NoneType"),
    ],
)
def test_wrong_starting_values_are_refused(start, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(start, storage_dtype=torch.float16)


def test_a_keyed_table_takes_no_array():
    with pytest.raises(ValueError, match="which key each row is for"):
        te.KeyedTable("t", 13, 3, initializer=VALUES)


def test_new_keys_start_from_the_function_also_after_an_eviction(device):
    source = build(VALUES, device=device, storage_dtype=torch.bfloat16).eval()
    table = te.KeyedTable("t", 3, 3, evict="lru", initializer=lambda keys: source({"t": keys})["t"])
    model = te.EmbeddingCollection([table], device=device)
    with torch.no_grad():
        for keys in ([9, 2, 9], [2], [12, 0, 5]):
            assert_same_bits(model({"t": torch.tensor(keys)})["t"], VALUES[keys])


@pytest.mark.parametrize(
    "start",
    [lambda ids: VALUES.numpy()[ids % 13], lambda ids: np.hstack([VALUES.numpy()[ids % 13]] * 2)[:, 3:]],
)
def test_a_function_may_index_a_numpy_array_by_a_lone_id(start):
    assert_same_bits(rows_of(build(start, rows=1)), VALUES[:1])
    model = te.EmbeddingCollection([te.KeyedTable("t", 3, 3, initializer=start)])
    for keys in ([18], [18, 2]):
        assert_same_bits(model({"t": torch.tensor(keys)})["t"], VALUES[torch.tensor(keys) % 13])
    assert model.tables["t"].keys().tolist() == [18, 2]


def test_a_state_dict_is_saved_without_the_function():
    model = te.EmbeddingCollection([te.KeyedTable("t", 3, 3, initializer=lambda keys: VALUES[keys])])
    model({"t": torch.tensor([12, 5])})
    twin = te.EmbeddingCollection([te.KeyedTable("t", 3, 3)])
    twin.load_state_dict(saved_and_loaded(model.state_dict()))
    assert_same_bits(twin({"t": torch.tensor([12, 5])})["t"], VALUES[[12, 5]])


def fail_to_start(place):
    tables = [te.KeyedTable("a", 9, 3), te.KeyedTable("t", 9, 3, initializer=lambda keys: VALUES[keys])]
    model = te.EmbeddingCollection(tables, shard_over=place.shard_over)
    keys = torch.tensor([1, 13 if place.rank == 0 else 2])
    with pytest.raises(IndexError, match="starting values of table 't'"):
        model({"a": keys, "t": keys})
    assert [len(table.keys()) for table in model.tables.values()] == [0, 0]
    assert_same_bits(model({"t": keys[:1]})["t"], VALUES[[1]])


def test_a_function_that_raises_admits_no_key_on_any_rank():
    fail_to_start(Place())
    run("ranks", 3, fail_to_start)
