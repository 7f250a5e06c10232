"""Checkpoints of Keras whose names mislead: of layers, of attributes and of optimizers."""

import random

import numpy as np
import pytest
import torch
from support import GOLDEN, assert_same_bits
from tensorflow.test_importing import write_bundle
from tensorflow.test_objects import GRAPH, VALUE

import torchtpuemb as te
from torchtpuemb.cli import main
from torchtpuemb.proto.tensorflow_bundle_pb2 import TrackableObjectGraph
from torchtpuemb.tensorflow.bundle import Bundle
from torchtpuemb.tensorflow.naming import Naming
from torchtpuemb.tensorflow.objects import ObjectGraph

pytestmark = pytest.mark.filterwarnings("ignore:.* are not imported")

FOLDER = GOLDEN / "keras" / "names"
EXPECTED = {name: torch.from_numpy(values) for name, values in np.load(FOLDER / "expected.npz").items()}
OPTIMIZERS = {
    "adagrad": te.optim.Adagrad,
    "adadelta": te.optim.Adadelta,
    "adam": te.optim.Adam,
    "ftrl": te.optim.Ftrl,
    "lion": te.optim.Lion,
    "momentum": te.optim.Momentum,
    "rms_prop": te.optim.RmsProp,
}


def tables(*names):
    return te.EmbeddingCollection([te.Table(name, 3, 2) for name in names])


def assert_are_the_two(model, saved):
    version = saved.removeprefix("two_").removesuffix("_saved_model")
    for weight, name in zip(model.parameters(), ("position", "embedding"), strict=True):
        assert_same_bits(weight, EXPECTED[f"{version}/{name}"])


@pytest.mark.parametrize(
    ("saved", "names"),
    [
        ("two_keras_2", ["position", "embedding_1"]),
        ("two_keras_2_saved_model", ["position", "embedding_1"]),
        ("two_keras_3", ["position", "embedding"]),
        ("two_keras_3_saved_model", ["variables/0", "variables/1"]),
    ],
)
def test_inspect_convert_and_import_agree_on_each_tables_name(saved, names, tmp_path, capsys):
    assert main(["inspect", str(FOLDER / saved)]) == 0
    assert sorted(line.split()[0] for line in capsys.readouterr().out.splitlines()[3:-1]) == sorted(names)
    assert main(["convert", str(FOLDER / saved), "--weights-only", "--out", str(tmp_path / "out")]) == 0
    te.checkpoint.load(tmp_path / "out", model := tables(*names))
    assert_are_the_two(model, saved)
    for name, weight in zip(names, model.parameters(), strict=True):
        te.checkpoint.import_tensorflow(FOLDER / saved, alone := tables(name))
        assert_same_bits(alone.tables[name].weight, weight)


@pytest.mark.parametrize("saved", ["two_keras_2", "two_keras_2_saved_model"])
def test_an_attribute_that_is_another_layers_name_is_read_as_the_other_names_are(saved):
    for names in (["position", "embedding"], ["embedding", "embedding_1"]):
        te.checkpoint.import_tensorflow(FOLDER / saved, model := tables(*names))
        assert_are_the_two(model, saved)
    for scope in (None, "model" if saved == "two_keras_2" else ""):
        with pytest.raises(ValueError, match=r"'embedding' fits several .*\['embedding_1', 'position'\]"):
            te.checkpoint.import_tensorflow(FOLDER / saved, tables("embedding"), scope=scope)


@pytest.mark.parametrize("seed", range(20))
def test_every_variable_of_a_random_graph_is_found_by_its_name(seed, tmp_path):
    rng, graph, variables = random.Random(seed), TrackableObjectGraph(), {}
    words, owners = ["a", "b", "a/b", "0", "embeddings", "_embeddings"], [graph.nodes.add()]
    for number in range(1, 14):
        node = graph.nodes.add()
        for owner in rng.sample(owners, min(len(owners), rng.randint(1, 2))):
            if free := [word for word in words if word not in [c.local_name for c in owner.children]]:
                owner.children.add(node_id=number, local_name=rng.choice(free))
        if rng.random() < 0.6:
            full_name = rng.choice(["a/embeddings", "b/embeddings", "kernel"])
            node.attributes.add(checkpoint_key=f"v{number}{VALUE}", full_name=full_name)
            variables[f"v{number}{VALUE}"] = np.full((3, 2), number, np.float32)
        else:
            owners.append(node)
    write_bundle(tmp_path / "ckpt", variables | {GRAPH: graph.SerializeToString()})
    naming = Naming(objects := ObjectGraph(Bundle(tmp_path / "ckpt")))
    keys = {naming.name_of(node): node.key for node in objects.paths if node.key}
    assert len(keys) == sum(bool(node.key) for node in objects.paths)
    for names in (list(keys), *([name] for name in keys)):
        found = te.checkpoint.import_tensorflow(tmp_path / "ckpt", tables(*names)).keys
        assert found == {name: {"parameters": keys[name]} for name in names}


@pytest.mark.parametrize(
    ("version", "others", "alike"),
    [
        ("legacy", ["adamax", "nadam"], {("adamax", "adam")}),
        ("keras_2", ["adamax", "nadam", "adafactor"], {("lion", "momentum"), ("momentum", "lion")}),
        ("keras_3", ["adamax", "nadam", "adafactor", "muon"], set()),
    ],
)
def test_a_renamed_optimizer_is_known_by_its_attributes(version, others, alike):
    ours = [name for name in OPTIMIZERS if (version, name) != ("legacy", "lion")]
    accepted = set()
    for theirs in ours + others:
        for name, kind in OPTIMIZERS.items():
            model = tables(f"{theirs}_table")
            try:
                te.checkpoint.import_tensorflow(
                    FOLDER / f"renamed_{version}", model, kind(model.parameters())
                )
                accepted.add((theirs, name))
            except ValueError as error:
                assert "use the optimizer that it was trained with" in str(error)
    assert accepted == {(name, name) for name in ours} | alike


def test_batches_that_were_accumulated_are_not_taken_for_steps():
    model = tables("t")
    optimizer = te.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(2):  # the second time, the optimizer has a count of its own
        with pytest.raises(ValueError, match="give step= as 4 // gradient_accumulation_steps"):
            te.checkpoint.import_tensorflow(FOLDER / "accumulated", model, optimizer)
        te.checkpoint.import_tensorflow(FOLDER / "accumulated", model, optimizer, step=2)
    model({"t": torch.arange(3)})["t"].backward(EXPECTED["gradient"])
    optimizer.step()
    torch.testing.assert_close(
        model.tables["t"].weight.detach(), EXPECTED["accumulated"], rtol=1e-4, atol=1e-5
    )
