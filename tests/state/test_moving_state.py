"""Load, retrieve, checkpoints, import and export, against golden data and uninterrupted training."""

import inspect
import json

import numpy as np
import pytest
import torch
from sharding.launch import run, run_here
from state.training import build, flat, stint, train
from support import GOLDEN, assert_close, assert_same_bits, golden_cases, host, random_bags

import torchtpuemb as te
from torchtpuemb.optim._generated import CLASSES


@pytest.mark.parametrize("rule", CLASSES)
def test_training_resumes_bit_for_bit_in_a_new_process(rule, tmp_path):
    run_here(stint, None, range(10), tmp_path, rule)
    (resumed,) = run("ranks", 1, stint, tmp_path, range(10, 20), None, rule)
    assert_same_bits(resumed, run_here(stint, None, range(20), None, rule))


@pytest.mark.parametrize(
    ("saver", "loader"),
    [(("ranks", 3), ("ranks", 2)), pytest.param(("mesh", 4), ("mesh", 8), marks=pytest.mark.xla)],
)
def test_a_checkpoint_resumes_on_any_shards(saver, loader, tmp_path):
    saved = run(*saver, stint, None, range(4), tmp_path)[0]
    assert_same_bits(run_here(stint, tmp_path, (), None), saved)
    for cluster in (loader, ("ranks", 3)):
        for resumed in run(*cluster, stint, tmp_path, range(4, 6), None):
            assert_close(resumed, run_here(stint, None, range(6), None))


def flip(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("suffix", "damage", "rule", "message"),
    [
        ("safetensors", flip, "adam", "checksum"),
        ("safetensors", lambda p: p.write_bytes(p.read_bytes()[:-1]), "adam", "bytes, not"),
        ("safetensors", lambda p: p.unlink(), "adam", "missing"),
        ("json", flip, "adam", "damaged"),
        ("json", lambda p: p.write_text('{"version": 2}'), "adam", "upgrade"),
        ("json", lambda p: None, "ftrl", "under adam"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(suffix, damage, rule, message, tmp_path):
    run_here(stint, None, range(2), tmp_path)
    damage(next(tmp_path.glob(f"*.{suffix}")))
    model, optimizer, extra = build(rule)
    before = flat(model, optimizer)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        te.checkpoint.load(tmp_path, model, optimizer, extra=extra)
    assert_same_bits(flat(model, optimizer), before)


def test_a_full_disk_keeps_the_last_checkpoint_and_other_files(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "mine.safetensors").write_text("mine")
    saved, files = run_here(stint, None, range(2), tmp_path), set(tmp_path.iterdir())
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(OSError, match="No space"):
        run_here(stint, None, range(3), tmp_path)
    assert set(tmp_path.iterdir()) == files and (tmp_path / "mine.safetensors").exists()
    assert_same_bits(run_here(stint, tmp_path, (), None), saved)


def test_the_first_format_still_opens():
    expected = run_here(stint, None, range(4), None)
    assert_close(run_here(stint, GOLDEN / "version_1", range(2, 4), None), expected)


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


def test_ops_take_tensorflows_tensors():
    ours = {name.replace("_", ""): getattr(te.ops, name) for name in te.ops.__all__}
    for release in json.loads((GOLDEN / "ops.json").read_text()).values():
        for name, op in release.items():
            arguments = list(inspect.signature(ours[name.lower()]).parameters)[2:]
            assert arguments[: len(op["inputs"])] == op["inputs"]
            assert {attribute["name"] for attribute in op["attrs"]} - {"NumTables"} <= set(arguments)


def test_ops_move_tables_and_slots(device):
    source, (one, each) = build("ftrl"), [build("ftrl", device=device)[:2] for _ in range(2)]
    train(*source, range(2))
    for shard in range(3):
        lists = te.ops.retrieve_all_tpu_embedding_parameters(*source[:2], 2, "", 3, shard)
        te.ops.load_all_tpu_embedding_parameters(*one, *lists, "", 3, shard)
        for table in range(2):
            state = te.ops.retrieve_tpu_embedding_ftrl_parameters(*source[:2], 3, shard, table)
            te.ops.load_tpu_embedding_ftrl_parameters(*each, *(t.numpy() for t in state), 3, shard, table)
    for target in (one, each):
        assert_same_bits(flat(*target), flat(*source[:2]))


@pytest.mark.parametrize("case", golden_cases("checkpoint"), ids=lambda case: case["name"])
def test_tensorflows_checkpoints_import_exactly(case, device):
    folder = GOLDEN / "checkpoint" / case["name"]
    arrays, weights = (
        np.load(folder / "expected.npz"),
        [v for v in case["variables"] if v["state"] == "parameters"],
    )
    model = te.EmbeddingCollection(
        [te.Table(v["table"], *arrays[v["array"]].shape) for v in weights], device=device
    )
    classes = {"FTRL": te.optim.Ftrl, "Adam": te.optim.Adam, "Adagrad": te.optim.Adagrad, "SGD": te.optim.SGD}
    optimizer = te.optim.Combined(
        [classes[v["optimizer"]]([model.tables[v["table"]].weight]) for v in weights]
    )
    assert not te.checkpoint.import_tensorflow(folder / "ckpt", model, optimizer, step=5).unused
    states = te.retrieve_all(model, optimizer)
    for v in case["variables"]:
        assert_same_bits(states[v["table"]][v["state"]], torch.from_numpy(arrays[v["array"]]))


def test_an_exported_program_gives_the_same_vectors():
    features = [
        te.Feature("bag", "t"),
        te.Feature("last", "t", max_sequence_length=2, keep="last", padding_id=1),
    ]
    model = te.EmbeddingCollection([te.Table("t", 5, 3, "sqrtn")], features)
    bags = random_bags(5, 9, weighted=True)
    plain = {"bag": (bags.values, bags.offsets, bags.weights), "last": (bags.values, bags.offsets)}
    served = torch.export.export(te.export(model), (plain,)).module()(plain)
    for name, vectors in model({name: te.Bags(*parts) for name, parts in plain.items()}).items():
        assert_close(served[name], host(vectors))
