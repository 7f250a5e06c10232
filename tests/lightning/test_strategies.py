import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from user_module import BATCHES, DIM, STEPS, Regression, by_hand, fit_and_predict, make_trainer

import torchtpuemb as te
from torchtpuemb.backends.xla import xla
from torchtpuemb.lightning import OneDeviceStrategy, ShardGuard, TableMonitor, XLADeviceStrategy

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
    counter = LambdaCallback(on_train_batch_end=lambda *_: compiles.append(xla.compiles()))
    trainer, module = trainer_and_module("xla", epochs=4, callbacks=[counter])
    trainer.fit(module, module.loader(), module.loader())
    assert 0 < compiles[2 * STEPS] == compiles[-1]
    assert {parameter.device.type for parameter in module.parameters()} == {"xla"}


def run_script(name, folder):
    local = os.environ | {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, HERE / name, folder], env=local, check=True, timeout=180)
    return folder


@pytest.fixture(scope="module")
def from_processes(tmp_path_factory):
    """The checkpoints of two_processes.py, which has checks of its own."""
    if sys.platform != "linux":
        pytest.skip("it names Linux's loopback interface")
    return run_script("two_processes.py", tmp_path_factory.mktemp("processes"))


@pytest.mark.slow
def test_two_processes_match_the_hand_written_loop_and_each_writes_its_own_shard(from_processes):
    assert {path.name for path in from_processes.iterdir()} == {"epoch=0-step=4.ckpt", "last.ckpt"}
    assert len(list(from_processes.glob("last.ckpt/*.safetensors"))) == 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_one_device_continues_from_the_checkpoint_of_two_processes(from_processes, device):
    strategy = XLADeviceStrategy() if device == "xla" else OneDeviceStrategy("cpu")
    trainer = make_trainer(strategy=strategy, accelerator="auto" if device == "xla" else "cpu")
    module = Regression(strategy.root_device)
    resumed = fit_and_predict(trainer, module, ckpt_path=from_processes / "last.ckpt")
    torch.testing.assert_close(resumed, by_hand())


@pytest.mark.slow
def test_one_device_replaces_the_folder_that_it_resumed_from_by_a_file(from_processes, tmp_path):
    last = shutil.copytree(from_processes / "last.ckpt", tmp_path / "last.ckpt")
    trainer = make_trainer(strategy=OneDeviceStrategy("cpu"), accelerator="cpu")
    fit_and_predict(trainer, Regression(), ckpt_path=last)
    trainer.save_checkpoint(last)
    module = Regression.load_from_checkpoint(last)
    torch.testing.assert_close(torch.cat(list(map(module.predict_step, module.loader()))), by_hand()[0])
    assert list(tmp_path.iterdir()) == [last]


@pytest.mark.slow
def test_a_stock_trainer_given_a_folder_names_the_strategy_that_loads_it(from_processes):
    with pytest.raises(IsADirectoryError, match="OneDeviceStrategy"):
        fit_and_predict(*trainer_and_module("cpu"), ckpt_path=from_processes / "last.ckpt")


@pytest.mark.xla
def test_lightning_does_not_say_that_the_tpu_is_unused(monkeypatch, recwarn):
    monkeypatch.setattr("lightning.pytorch.accelerators.XLAAccelerator.is_available", lambda: True)
    trainer_and_module("xla")
    assert not [warning for warning in recwarn if "TPU" in str(warning.message)]


@pytest.mark.slow
def test_predicting_from_a_sharded_checkpoint_loads_its_weights(from_processes):
    trainer, module = make_trainer(strategy=OneDeviceStrategy("cpu"), accelerator="cpu"), Regression()
    predictions = trainer.predict(module, module.loader(), ckpt_path=from_processes / "last.ckpt")
    torch.testing.assert_close(torch.cat(predictions), by_hand(epochs=1)[0])


@pytest.mark.xla
@pytest.mark.slow
def test_a_mesh_matches_the_hand_written_loop_from_any_checkpoint(from_processes):
    run_script("on_a_mesh.py", from_processes)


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


def test_the_monitor_logs_how_full_a_keyed_table_is(tmp_path):
    logger = CSVLogger(tmp_path)
    trainer, module = trainer_and_module(
        "cpu", epochs=1, logger=logger, callbacks=[TableMonitor()], log_every_n_steps=4
    )
    module.embeddings = te.EmbeddingCollection([te.KeyedTable(name, 100, DIM) for name in ("item", "user")])
    trainer.fit(module, module.loader(), module.loader())
    with open(logger.experiment.metrics_file_path) as file:
        logged = next(csv.DictReader(file))["embeddings/item/occupancy"]
    assert float(logged) == len(torch.cat([ids for ids, _ in BATCHES]).unique()) / 100


def test_the_guard_leaves_the_strategy_alone_where_no_table_can_be_sharded():
    class Late(Regression):
        def configure_model(self):
            self.patched = vars(self.trainer.strategy).keys() & {"setup", "teardown"}

    trainer, module = make_trainer(1, accelerator="cpu", callbacks=[ShardGuard()]), Late()
    trainer.fit(module, module.loader(), module.loader())
    assert module.patched == set()


@pytest.mark.xla
def test_tables_can_be_built_in_configure_model_where_xla_is_the_default_device():
    rows = 1237  # no other test has this shape, so the program that fills it is not cached

    class Late(Regression):
        def configure_model(self):
            torch.manual_seed(1)
            self.late = te.EmbeddingBag(rows, 7)

    trainer = make_trainer(1, strategy=XLADeviceStrategy())
    trainer.predict(module := Late(trainer.strategy.root_device), module.loader())
    torch.manual_seed(1)
    assert module.late.weight.device.type == "xla"
    assert torch.equal(module.late.weight.detach().cpu(), te.EmbeddingBag(rows, 7).weight)
