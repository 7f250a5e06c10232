"""`inspect` and `convert`."""

import shutil

import numpy as np
import torch
from support import GOLDEN, assert_same_bits
from training import (
    build,
    train,
)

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
