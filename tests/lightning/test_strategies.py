import csv
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from user_module import BATCHES, STEPS, Regression, by_hand, fit_and_predict, make_trainer

from torchtpuemb import _xla
from torchtpuemb.lightning import TableMonitor, XLADeviceStrategy

HERE = Path(__file__).parent
DEVICES = ["cpu", pytest.param("xla", marks=pytest.mark.xla)]


def trainer_and_module(device, **options):
    where = {"strategy": XLADeviceStrategy()} if device == "xla" else {"accelerator": "cpu"}
    trainer = make_trainer(**where, **options)
    return trainer, Regression(trainer.strategy.root_device)


@pytest.mark.parametrize("device", DEVICES)
def test_a_trainer_that_accumulates_clips_and_schedules_matches_a_hand_written_loop(device):
    torch.testing.assert_close(fit_and_predict(*trainer_and_module(device)), by_hand())


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_gives_bfloat16_outputs_and_keeps_the_table_in_float32(device):
    trainer, module = trainer_and_module(device, precision="bf16-mixed")
    predictions, _ = fit_and_predict(trainer, module)
    assert (predictions.dtype, module.embeddings.tables["item"].weight.dtype) == (
        torch.bfloat16,
        torch.float32,
    )
    torch.testing.assert_close(predictions.float(), by_hand()[0], atol=0.02, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_training_resumed_from_a_checkpoint_ends_where_an_unbroken_run_does(device, tmp_path):
    saver = ModelCheckpoint(tmp_path)
    fit_and_predict(*trainer_and_module(device, epochs=1, callbacks=[saver], enable_checkpointing=True))
    resumed = fit_and_predict(*trainer_and_module(device), ckpt_path=saver.best_model_path)
    torch.testing.assert_close(resumed, by_hand())


@pytest.mark.xla
def test_compiling_stops_and_the_model_stays_on_the_xla_device():
    compiles = []
    counter = LambdaCallback(on_train_batch_end=lambda *_: compiles.append(_xla.compiles()))
    trainer, module = trainer_and_module("xla", epochs=4, callbacks=[counter])
    trainer.fit(module, module.loader(), module.loader())
    assert 0 < compiles[2 * STEPS] == compiles[-1]
    assert {parameter.device.type for parameter in module.parameters()} == {"xla"}


@pytest.mark.xla
def test_the_example_in_the_docs_trains(tmp_path, monkeypatch):
    page = (HERE.parents[1] / "docs" / "lightning.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(page.split("```python")[1].split("```")[0], names := {"__name__": __name__})
    assert names["module"].global_step == len(names["batches"])


ON_A_MESH = """
import pytest, sys, torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torchtpuemb.lightning import ShardGuard, XLAMeshStrategy
from user_module import *

strategy = XLAMeshStrategy(shards=4)
module = Regression(strategy.root_device, strategy.mesh)
saver = ModelCheckpoint(sys.argv[1])
first_epoch = make_trainer(1, strategy=strategy, callbacks=[ShardGuard(), saver], enable_checkpointing=True)
fit_and_predict(first_epoch, module)

module = Regression(strategy.root_device, strategy.mesh)
for trainer, resumed in [
    (make_trainer(strategy=XLAMeshStrategy()), module),
    (make_trainer(accelerator="cpu"), Regression()),
]:
    torch.testing.assert_close(fit_and_predict(trainer, resumed, ckpt_path=saver.best_model_path), by_hand())

with pytest.raises(ValueError, match="use torchtpuemb.lightning.XLAMeshStrategy"):
    make_trainer(accelerator="cpu", callbacks=[ShardGuard()]).fit(module, module.loader())
"""


@pytest.mark.xla
def test_a_mesh_matches_the_hand_written_loop_and_other_strategies_are_refused(tmp_path):
    subprocess.run([sys.executable, "-c", ON_A_MESH, tmp_path], cwd=HERE, check=True)


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
def test_two_processes_match_the_hand_written_loop_and_stock_ddp_is_refused():
    local = os.environ | {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, HERE / "two_processes.py"], env=local, check=True, timeout=120)


def test_the_monitor_logs_the_ids_of_the_latest_lookup(tmp_path):
    logger = CSVLogger(tmp_path)
    trainer, module = trainer_and_module(
        "cpu", epochs=1, logger=logger, callbacks=[TableMonitor()], log_every_n_steps=2
    )
    trainer.fit(module, module.loader(), module.loader())
    with open(logger.experiment.metrics_file_path) as file:
        rows = [(row["step"], row["embeddings/item/distinct_ids"]) for row in csv.DictReader(file)]
    logged = {int(step): int(count) for step, count in rows if count}
    assert logged == {2: len(BATCHES[3][0].unique()), 4: len(BATCHES[6][0].unique())}
