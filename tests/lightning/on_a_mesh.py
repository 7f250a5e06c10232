"""Run by test_strategies.py, with the folder of two_processes.py. SPMD needs a process of its own."""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from user_module import EPOCHS, Regression, by_hand, fit_and_predict, make_trainer

import torchtpuemb as te
from torchtpuemb.lightning import OneDeviceStrategy, XLAMeshStrategy
from torchtpuemb.storage.view import TableView, exchange_of


def on_the_mesh(epochs=EPOCHS, **options):
    strategy = XLAMeshStrategy(shards=4)
    return make_trainer(epochs, strategy=strategy, **options), Regression(strategy.root_device, strategy.mesh)


no_whole_tables = mock.patch.object(TableView, "to_host", side_effect=AssertionError("a table was staged"))
with tempfile.TemporaryDirectory() as folder, no_whole_tables:
    saver = ModelCheckpoint(folder)
    fit_and_predict(*on_the_mesh(1, callbacks=[saver], enable_checkpointing=True))
    fit_and_predict(stock := make_trainer(1, accelerator="cpu"), Regression())
    stock.save_checkpoint(one_file := Path(folder, "unsharded.ckpt"))
    for checkpoint in (saver.best_model_path, Path(sys.argv[1], "last.ckpt"), one_file):
        trainer, module = on_the_mesh()
        torch.testing.assert_close(fit_and_predict(trainer, module, ckpt_path=checkpoint), by_hand())
        weight = module.embeddings.tables["item"].weight
        assert exchange_of(trainer.optimizers[0].slots(weight)["accumulators"]).shards == 4

    trainer.save_checkpoint(one_file)  # a folder in place of the file
    assert {path.name for path in Path(folder).glob("unsharded*") if path.is_dir()} == {one_file.name}
    te.checkpoint.load(one_file, on_one := Regression())
    torch.testing.assert_close(torch.cat(list(map(on_one.predict_step, on_one.loader()))), by_hand()[0])

    on_the_cpu = make_trainer(strategy=OneDeviceStrategy("cpu"), accelerator="cpu")
    resumed = fit_and_predict(on_the_cpu, Regression(), ckpt_path=saver.best_model_path)
    torch.testing.assert_close(resumed, by_hand())

    module.on_save_checkpoint = lambda checkpoint: checkpoint["state_dict"].pop("head.bias")
    with pytest.raises(ValueError, match="hook changed"):
        trainer.save_checkpoint(Path(folder, "edited.ckpt"))

predictions, _ = fit_and_predict(*on_the_mesh(precision="bf16-mixed"))
torch.testing.assert_close(predictions.float(), by_hand()[0], atol=0.02, rtol=0)

with pytest.raises(ValueError, match=r"use torchtpuemb\.lightning\.XLAMeshStrategy"):
    make_trainer(accelerator="cpu").fit(module, module.loader())
