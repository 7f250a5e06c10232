"""A chain of incremental saves opens whole, trains on as it did, and takes further links."""

import shutil
from pathlib import Path

import torch
from daily import changed_rows, saves_in
from safetensors.torch import load_file
from stored.format_1 import model as format_1
from stored.format_2.write import HERE, build, train, values

import torchtpuemb as te


def assert_expected(both, stage, **tolerance):
    wanted = {
        name: v for name, v in load_file(HERE / "expected.safetensors").items() if name.startswith(stage)
    }
    torch.testing.assert_close(values(*both, stage), wanted, **tolerance)


def test_a_chain_opens():
    te.checkpoint.load(HERE / "chain", *(both := build()))
    assert_expected(both, "saved", rtol=0, atol=0)
    train(*both, range(7, 14))
    assert_expected(both, "continued", rtol=1e-2, atol=1e-4)  # one table is in half precision


def test_its_fingerprints_still_match_its_rows(tmp_path):
    te.checkpoint.load(folder := shutil.copytree(HERE / "chain", tmp_path / "chain"), *(both := build()))
    te.checkpoint.save(folder, *both, incremental=True)
    assert saves_in(folder) == 4
    for entry in ("wide.weight", "narrow.weight", "half%.weight", "keyed.weight", "keyed._extra_state"):
        assert changed_rows(folder, f"model/tables.{entry}") == []


def test_a_chain_can_start_from_format_1(tmp_path):
    folder = shutil.copytree(Path(format_1.__file__).with_name("two_ranks"), tmp_path / "run")
    model, loaded = format_1.Model(keyed=True), format_1.Model(keyed=True)
    te.checkpoint.load(folder, model, (training := format_1.optimize(model))[0])
    format_1.train(model, *training, range(1))
    te.checkpoint.save(folder, model, training[0], incremental=True)
    assert saves_in(folder) == 2
    te.checkpoint.load(folder, loaded, optimizer := format_1.optimize(loaded)[0])
    torch.testing.assert_close(
        format_1.values(loaded, optimizer), format_1.values(model, training[0]), rtol=0, atol=0
    )
