"""Runs with sharded tables under Fabric, and under Lightning's averaging, for other processes to import."""

import os

import lightning
import pytest
import torch
import torch.distributed as dist
from counting import Counting, counting_run
from distributed.test_torch_tools import EXAMPLES, Model, values
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.callbacks import WeightAveraging

import torchtpuemb as te
from torchtpuemb.lightning import FabricStrategy


def with_fabric(place, load_from, last_step, save_to):
    fabric = lightning.Fabric(accelerator="cpu")
    if place.shard_over:
        os.environ["LOCAL_RANK"] = str(place.rank)
        strategy = FabricStrategy(cluster_environment=LightningEnvironment())
        (fabric := lightning.Fabric(accelerator="cpu", devices=place.ranks, strategy=strategy)).launch()
    model = Model(place)
    optimizer = te.optim.Adam(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    wrapped, optimizer = fabric.setup(model, optimizer)
    state = {"model": wrapped, "optimizer": optimizer, "schedule": schedule, "step": 0}
    if load_from:
        with pytest.raises(KeyError, match="epoch"):
            fabric.load(load_from, state | {"epoch": 0})
        assert fabric.load(load_from, state) == {"note": "of rank 0"}
    for step in range(state["step"], last_step):
        for half in range(2):
            with fabric.no_backward_sync(wrapped, enabled=not half):
                ids = torch.arange(EXAMPLES) * (step + 2) + half
                fabric.backward(wrapped(ids[place.share(EXAMPLES)]).sin().mean())
        fabric.clip_gradients(wrapped, optimizer, max_norm=0.05)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    if save_to:
        fabric.save(save_to, state | {"step": last_step, "note": f"of rank {place.rank}"})
    return values(model)


class Averaged(Counting):
    def __init__(self):
        super().__init__(dist.group.WORLD)
        self.rows_seen = []

    def test_step(self, _):
        self.rows_seen = te.retrieve(self, table_id=0)["parameters"].unique().tolist()


def with_averaging(_place, folder):
    """The rows that are tested after two steps, and those at the end of three more."""
    trainer, _ = counting_run("folder", 2, callbacks=[WeightAveraging()])
    trainer.callbacks.append(
        lightning.pytorch.callbacks.LambdaCallback(
            on_train_epoch_end=lambda trainer, _: trainer.save_checkpoint(folder / "last.ckpt")
        )
    )
    trainer.fit(Averaged())
    counting_run("folder", 0)[0].test(
        tested := Averaged(), [0], ckpt_path=folder / "last.ckpt", verbose=False
    )
    counting_run("folder", 5, callbacks=[WeightAveraging()])[0].fit(
        resumed := Averaged(), ckpt_path=folder / "last.ckpt"
    )
    return (
        tested.rows_seen,
        resumed.started_at,
        te.retrieve(resumed, table_id=0)["parameters"].unique().tolist(),
    )
