"""`inspect`, `convert`, and models that are served without the library."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from state.training import build, train
from support import GOLDEN, assert_close, assert_same_bits, random_bags
from torch import nn

import torchtpuemb as te
from torchtpuemb.cli import main

SHARDED = GOLDEN / "checkpoint" / "sharded"
EXPECTED = dict(np.load(SHARDED / "expected.npz"))


def config_of_the_sharded_checkpoint(hosts=3):
    """TensorFlow gives `tiny` a row for each host, though the checkpoint has fewer."""
    algorithms = {
        ("accumulators", "linears"): "ftrl",
        ("momenta", "velocities"): "adam",
        ("accumulators",): "adagrad",
        (): "stochastic_gradient_descent",
    }
    config = te.proto.TPUEmbeddingConfiguration(num_hosts=hosts, mode="TRAINING")
    for name in sorted({key.split("__")[0] for key in EXPECTED}):
        slots = tuple(
            sorted(
                key.split("__")[1]
                for key in EXPECTED
                if key.startswith(f"{name}__") and "parameters" not in key
            )
        )
        rows, dim = EXPECTED[f"{name}__parameters"].shape
        parameters = {
            algorithms[slots]: {"epsilon": 1e-7} if "momenta" in slots else {},
            "learning_rate": {"constant": 0.1},
        }
        config.table_descriptor.add(
            name=name, vocabulary_size=max(rows, 3), dimension=dim, optimization_parameters=parameters
        )
    return config


def convert(folder, config):
    te.proto.write(folder / "tpu.pbtxt", config)
    return main(
        [
            "convert",
            str(SHARDED / "ckpt"),
            "--config",
            str(folder / "tpu.pbtxt"),
            "--out",
            str(folder / "out"),
        ]
    )


def test_convert_writes_tensorflows_values_and_overwrites_nothing(tmp_path, capsys):
    config = config_of_the_sharded_checkpoint()
    assert convert(tmp_path, config) == 0
    model = te.EmbeddingCollection.from_proto(config, combiners="mean")
    optimizer = te.optim.for_model(model)
    te.checkpoint.load(tmp_path / "out", model, optimizer)
    states = te.retrieve_all(model, optimizer)
    assert len(states["tiny"]["parameters"]) > len(EXPECTED["tiny__parameters"])
    for key, values in EXPECTED.items():
        table, state = key.split("__")
        assert_same_bits(states[table][state][: len(values)], torch.from_numpy(values))
    assert convert(tmp_path, config) == 2
    assert "--overwrite" in capsys.readouterr().err


def test_rows_that_hosts_do_not_explain_are_an_error(tmp_path, capsys):
    assert convert(tmp_path, config_of_the_sharded_checkpoint(hosts=1)) == 2
    assert "'tiny'" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def listed(path, capsys):
    assert main(["inspect", str(path)]) == 0
    return [line.split() for line in capsys.readouterr().out.splitlines()]


def test_inspect_lists_a_config_and_both_kinds_of_checkpoint_alike(tmp_path, capsys):
    convert(tmp_path, config_of_the_sharded_checkpoint())
    rows, dim = EXPECTED["video__parameters"].shape
    wanted = [str(rows), str(dim), "float32", "accumulators,", "linears", str(3 * 4 * rows * dim), "B"]
    shutil.copytree(tmp_path / "out", tmp_path / "run" / "checkpoint")
    for path in (tmp_path / "tpu.pbtxt", tmp_path / "out", tmp_path / "run", SHARDED / "ckpt"):
        assert [line[1:] for line in listed(path, capsys) if line and line[0].endswith("video")] == [wanted]


def test_inspect_verifies_on_request(tmp_path, capsys):
    model, optimizer, extra = build()
    train(model, optimizer, extra, range(1))
    te.checkpoint.save(tmp_path, model, optimizer)
    (data,) = tmp_path.glob("*.safetensors")
    data.write_bytes(data.read_bytes()[:-1] + b"\xff")
    assert main(["inspect", str(tmp_path), "--verify"]) == 2
    assert data.name in capsys.readouterr().err
    assert main(["inspect", str(tmp_path / "absent")]) == 2


class Model(nn.Module):
    def __init__(self, device):
        super().__init__()
        features = [
            te.Feature("bag", "t", padding_id=3),
            te.Feature("history", "t", max_sequence_length=2, keep="last"),
        ]
        self.embeddings = te.EmbeddingCollection(
            [te.Table("t", 20, 3, "sqrtn"), te.Table("u", 5, 3)], features, device=device
        )
        self.bags = nn.ModuleList(
            te.EmbeddingBag(20, 3, mode=mode, padding_idx=1, device=device) for mode in ("sqrtn", "max")
        )
        self.words = te.Embedding(20, 3, max_norm=1.0, device=device)
        self.head = nn.Linear(15, 1).to(device)

    def forward(self, values, offsets, weights, pairs):
        out = self.embeddings({"bag": te.Bags(values, offsets, weights), "history": te.Bags(values, offsets)})
        history = (out["history"] * out.mask("history")[..., None]).sum(1)
        bags = [bag(values, offsets[:-1]) for bag in self.bags]
        return self.head(torch.cat([out.concat(), history, *bags, self.words(pairs).sum(1)], 1))


def inputs(size):
    bags = random_bags(20, size, weighted=True)
    return bags.values, bags.offsets, bags.weights, torch.randint(20, (size, 2))


def test_an_exported_model_gives_the_same_scores(device):
    model, batch = Model(device), inputs(40)
    assert_close(te.export(model)(*batch), model(*batch))


SERVE = """
import sys, torch
sys.modules["torchtpuemb"] = None  # importing it now fails
torch.save(torch.export.load("model.pt2").module()(*torch.load("inputs.pt")), "scores.pt")
"""


@pytest.mark.filterwarnings("ignore")
def test_an_exported_program_runs_on_other_sizes_without_the_library(tmp_path):
    model, batch = Model("cpu"), inputs(11)
    open_sizes = [{0: torch.export.Dim.DYNAMIC}] * 4
    torch.export.save(
        torch.export.export(te.export(model), inputs(6), dynamic_shapes=open_sizes), tmp_path / "model.pt2"
    )
    torch.save(batch, tmp_path / "inputs.pt")
    subprocess.run([sys.executable, "-c", SERVE], cwd=tmp_path, check=True, capture_output=True)
    assert_close(torch.load(tmp_path / "scores.pt"), model(*batch))
