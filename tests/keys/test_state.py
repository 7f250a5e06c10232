"""Keys go wherever their rows go."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from distributed.launch import Place
from keys.programs import Stream, assert_same_state, keyed_state, run_stream
from keys.reference import EDGE_KEYS
from support import GOLDEN, assert_close, assert_same_bits, host

import torchtpuemb as te


def through_state_dicts(stream, embeddings, optimizer, folder):
    torch.save([embeddings.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    fresh = stream.build(Place(), seed=1)
    for target, saved in zip(fresh, torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=True):
        target.load_state_dict(saved)
    return fresh


def through_a_checkpoint(stream, embeddings, optimizer, folder):
    te.checkpoint.save(folder, embeddings, optimizer)
    te.checkpoint.load(folder, *(fresh := stream.build(Place(), seed=1)))
    return fresh


def through_pickle(stream, embeddings, optimizer, folder):
    return pickle.loads(pickle.dumps((embeddings, optimizer)))


def through_a_copy(stream, embeddings, optimizer, folder):
    twins = copy.deepcopy((embeddings, optimizer))
    stream.run(Place(), embeddings, optimizer, 200)  # which the twins must not notice
    return twins


@pytest.mark.parametrize(
    "resume", [through_state_dicts, through_a_checkpoint, through_pickle, through_a_copy]
)
@pytest.mark.parametrize("stream", [Stream("lru", 30), Stream("lfu", 250, admit_after=2)], ids=["lru", "lfu"])
def test_saving_and_resuming_in_the_middle_changes_nothing(resume, stream, tmp_path):
    embeddings, optimizer = stream.build(Place())
    for step in range(stream.steps):
        if step == stream.steps // 2:
            embeddings, optimizer = resume(stream, embeddings, optimizer, tmp_path / "checkpoint")
        stream.run(Place(), embeddings, optimizer, step)
    state = {**keyed_state(embeddings, optimizer), "map": embeddings.state_dict()["tables.t._extra_state"]}
    assert_same_state(state, run_stream(Place(), stream, range(stream.steps)), assert_same_bits)


def trained(capacity=10, keys=(*EDGE_KEYS, 5, 6, 7), device="cpu", **options):
    embeddings = te.EmbeddingCollection([te.KeyedTable("t", capacity, 2, **options)], device=device)
    optimizer = te.optim.Adagrad(embeddings.parameters(), 0.1)
    embeddings({"t": list(keys)})["t"].sin().sum().backward()
    optimizer.step(), optimizer.zero_grad()
    return embeddings, optimizer


@pytest.mark.parametrize("saved", [None, "lru", "lfu"])
@pytest.mark.parametrize("loaded", [{}, {"evict": "lru"}, {"evict": "lfu", "admit_after": 2}])
def test_a_state_dict_loads_under_another_policy(saved, loaded):
    source, target = trained(7, evict=saved)[0].eval(), trained(7, [99], **loaded)[0].eval()
    target.load_state_dict(source.state_dict())
    assert_same_bits(target({"t": [*EDGE_KEYS, 99]})["t"], source({"t": [*EDGE_KEYS, 99]})["t"])
    if loaded:
        target.train()({"t": [8, 8]})
        assert target.tables["t"].keys().tolist() == [8, *source.tables["t"].keys().tolist()[1:]]


def test_a_state_dict_that_does_not_fit_leaves_the_keys():
    embeddings = trained()[0]
    state, keys = embeddings.state_dict(), embeddings.tables["t"].keys()
    with pytest.raises(ValueError, match=r"capacity of 10.*te\.retrieve"):
        embeddings.load_state_dict(trained(20)[0].state_dict())
    for damaged in (state["tables.t._extra_state"][:-1], state["tables.t._extra_state"].float()):
        with pytest.raises(ValueError, match="damaged"):
            embeddings.load_state_dict({**state, "tables.t._extra_state": damaged})
    assert_same_bits(embeddings.tables["t"].keys(), keys)


@pytest.mark.parametrize("strategy", ["div", "mod"])
def test_retrieve_and_load_carry_keys_with_their_rows(strategy, device):
    source, target = trained(device=device), trained(20, [5, 99], device)
    other = host(target[0]({"t": [99]})["t"])
    for shard_id in (2, 0, 1):
        shard = {"table_name": "t", "num_shards": 3, "shard_id": shard_id, "strategy": strategy}
        state = te.retrieve(*source, **shard)
        assert list(state) == ["parameters", "accumulators", "keys"]
        assert_same_bits(state["parameters"], source[0]({"t": state["keys"]})["t"])
        te.load(*target, {**state, "keys": state["keys"].numpy().view(np.uint64)}, **shard)
    expected, actual = keyed_state(*source), keyed_state(*target)
    rows = [actual["keys"].tolist().index(key) for key in expected["keys"].tolist()]
    assert_same_state({name: values[rows] for name, values in actual.items()}, expected, assert_same_bits)
    assert len(actual["keys"]) == 8
    assert_same_bits(target[0]({"t": [99]})["t"], other)


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        (None, ValueError, "keys"),
        (torch.tensor([1, 2, 1, 5]), ValueError, "more than once"),
        (torch.tensor([1, 2, 3]), ValueError, "shape"),
        (torch.tensor([1.0, 2, 3, 5]), TypeError, "int64"),
        (torch.tensor([1, 2, 3, 4]), ValueError, "capacity"),
    ],
)
def test_a_load_that_is_refused_changes_nothing(keys, error, message):
    embeddings, optimizer = trained()
    before = keyed_state(embeddings, optimizer)
    state = {"parameters": torch.ones(4, 2), **({} if keys is None else {"keys": keys})}
    with pytest.raises(error, match=message):
        te.load(embeddings, None, state, table_name="t")
    assert_same_state(keyed_state(embeddings, optimizer), before, assert_same_bits)


def test_tensorflows_ops_and_checkpoints_refuse_a_keyed_table():
    embeddings, optimizer = trained()
    with pytest.raises(ValueError, match="is keyed"):
        te.ops.retrieve_tpu_embedding_adagrad_parameters(
            embeddings, optimizer, num_shards=1, shard_id=0, table_name="t"
        )
    with pytest.raises(ValueError, match="is keyed"):
        te.checkpoint.import_tensorflow(GOLDEN / "checkpoint" / "serving_ftrl" / "ckpt", embeddings)


@pytest.mark.parametrize("known", [[], [5, -1, 0], [*EDGE_KEYS, 5]], ids=["none", "some", "edges"])
def test_an_exported_program_reads_keys_as_evaluation_does(known):
    features = [te.Feature("bag", "t", padding_id=6), te.Feature("sequence", "t", max_sequence_length=4)]
    embeddings = te.EmbeddingCollection([te.KeyedTable("t", 10, 2, "mean")], features)
    for key in known:
        embeddings({"bag": [key]})
    example = {name: torch.arange(8).view(2, 4) for name in embeddings.features}
    program = torch.export.export(te.export(embeddings), (example,)).module()
    batch = {name: torch.tensor([EDGE_KEYS, [5, 6, 7, -1]]) for name in embeddings.features}
    for name, expected in embeddings.eval()(batch).items():
        assert_close(program(batch)[name], expected)
