"""What commit ca46169 stored opens whole, and trains on as it did there. Only public names are used."""

from pathlib import Path

import pytest
import torch
from distributed.launch import run
from safetensors.torch import load_file
from stored.format_1 import write_export
from stored.format_1.model import (
    STEPS_AFTER,
    STEPS_BEFORE,
    Model,
    Module,
    fit,
    optimize,
    train,
    unusual,
    values,
)

import torchtpuemb as te
from torchtpuemb.cli import main
from torchtpuemb.lightning import OneDeviceStrategy

STORED = Path(__file__).parent / "format_1"
AFTER = range(STEPS_BEFORE, STEPS_BEFORE + STEPS_AFTER)


def expected(name, stage):
    found = load_file(STORED / "expected" / f"{name}.safetensors")
    return {key.partition(":")[2]: value for key, value in found.items() if key.startswith(stage)}


def assert_saved(found, name):
    torch.testing.assert_close(found, expected(name, "saved"), rtol=0, atol=0)


def assert_continued(found, name):
    torch.testing.assert_close(found, expected(name, "continued"), rtol=1e-4, atol=1e-5)


def assert_weights(model, name):
    found, saved = values(model), expected(name, "saved")
    torch.testing.assert_close(found, {key: saved[key] for key in found}, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["plain", "keyed", "two_ranks"])
def test_a_checkpoint_opens(name):
    model = Model(keyed=name != "plain")
    optimizer, schedule = optimize(model)
    te.checkpoint.load(STORED / name, model, optimizer, extra={"schedule": schedule})
    assert_saved(values(model, optimizer), name)
    train(model, optimizer, schedule, AFTER)
    assert_continued(values(model, optimizer), name)


def test_the_state_dict_of_an_exported_model_opens():
    state, wanted = torch.load(STORED / "export_state_dict.pt")
    (served := write_export.exported(seed=1)).load_state_dict(state)
    torch.testing.assert_close(write_export.vectors(served), wanted)


def continue_on_ranks(place, name):
    model = Model(keyed=True, shard_over=place.shard_over)
    optimizer, schedule = optimize(model)
    te.checkpoint.load(STORED / name, model, optimizer, extra={"schedule": schedule})
    saved = values(model, optimizer)
    train(te.distributed_data_parallel(model), optimizer, schedule, AFTER, place.share(8))
    return saved, values(model, optimizer)


@pytest.mark.parametrize("name", ["keyed", "two_ranks"])
def test_a_checkpoint_opens_on_two_ranks(name):
    for saved, continued in run("ranks", 2, continue_on_ranks, name):
        assert_saved(saved, name)
        assert_continued(continued, name)


@pytest.mark.parametrize("name", ["plain", "keyed"])
def test_state_dicts_open(name):
    model = Model(keyed=name == "keyed")
    optimizer, schedule = optimize(model)
    stored = torch.load(STORED / f"{name}_state_dicts.pt", weights_only=True)
    for key, part in {"model": model, "optimizer": optimizer, "schedule": schedule}.items():
        part.load_state_dict(stored[key])
    assert_saved(values(model, optimizer), name)
    train(model, optimizer, schedule, AFTER)
    assert_continued(values(model, optimizer), name)


@pytest.mark.parametrize("name", ["lightning_file", "lightning_folder"])
def test_lightning_resumes(name):
    for steps, check in ((AFTER.start, assert_saved), (AFTER.stop, assert_continued)):
        strategy = OneDeviceStrategy("cpu") if name == "lightning_folder" else "auto"
        trainer = fit(module := Module(keyed=True), steps, STORED / f"{name}.ckpt", strategy=strategy)
        check(values(module.model, trainer.optimizers[0]), name)


def test_a_module_is_built_from_lightnings_file():
    assert_weights(Module.load_from_checkpoint(STORED / "lightning_file.ckpt").model, "lightning_file")


def convert(name, folder, *options):
    assert main(["convert", str(STORED / name), "--out", str(folder), *options]) == 0


@pytest.mark.parametrize("call", [["module.pt"], ["module_and_optimizer.pt", "--weights-only"]], ids=str)
def test_a_pickled_module_converts_with_its_keys(call, tmp_path):
    convert(call[0], tmp_path, *call[1:])
    te.checkpoint.load(tmp_path, model := Model(keyed=True))
    assert_weights(model, "keyed")
    with pytest.raises(ValueError, match="without an optimizer"):
        te.checkpoint.load(tmp_path, model, optimize(model)[0])


@pytest.mark.parametrize(
    ("file", "name"), [("module_and_optimizer.pt", "keyed"), ("module_on_xla.pt", "xla")]
)
def test_a_pickled_module_and_optimizer_convert_and_train_on(file, name, tmp_path):
    convert(file, tmp_path)
    model = Model(keyed=True)
    optimizer, schedule = optimize(model)
    te.checkpoint.load(tmp_path, model, optimizer)
    assert_saved(values(model, optimizer), name)
    schedule.last_epoch = STEPS_BEFORE
    train(model, optimizer, schedule, AFTER)
    assert_continued(values(model, optimizer), name)


def test_an_unusual_pickle_converts_to_what_its_state_dicts_hold(tmp_path):
    convert("unusual.pkl", tmp_path)
    converted, loaded = unusual(), unusual()
    te.checkpoint.load(
        tmp_path, converted["model"], converted["optimizer"], extra={"average": converted["average"]}
    )
    stored = torch.load(STORED / "unusual_state_dicts.pt", weights_only=True)
    for name, part in loaded.items():
        part.load_state_dict(stored[name])
        found, wanted = converted[name].state_dict(), part.state_dict()
        assert found.pop("param_groups", None) == wanted.pop("param_groups", None)
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)
