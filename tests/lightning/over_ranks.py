"""Runs with sharded tables under Fabric, and under Lightning's averaging, for other processes to import."""

import copy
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
    state |= {"other": copy.deepcopy(model), "norm": torch.nn.BatchNorm1d(1)}
    state["norm"].running_mean.fill_(place.rank + 1)
    if load_from:
        with pytest.raises(KeyError, match="epoch"):
            fabric.load(load_from, state | {"epoch": 0})
        untrained = values(model)
        fabric.load(load_from, {"other": model})
        torch.testing.assert_close(values(model), untrained)
        assert fabric.load(load_from, dict(reversed(state.items())) | {"step": 0}) == {"note": "of rank 0"}
        assert fabric.load(load_from, state) and state["norm"].running_mean == 1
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

    def validation_step(self, _):
        self.rows_seen = te.retrieve(self, table_id=0)["parameters"].unique().tolist()


def with_averaging(_place, folder):
    """The rows that are scored after two steps, and those at the end of three more."""
    trainer, _ = counting_run("folder", 2, callbacks=[WeightAveraging()])
    trainer.callbacks.append(
        lightning.pytorch.callbacks.LambdaCallback(
            on_train_epoch_end=lambda trainer, _: trainer.save_checkpoint(folder / "last.ckpt")
        )
    )
    trainer.fit(first := Averaged())
    trainer.save_checkpoint(folder / "weights.ckpt", weights_only=True)
    counting_run("folder", 0)[0].validate(first, [0], ckpt_path=folder / "last.ckpt", verbose=False)
    trainer, _ = counting_run("folder", 5, callbacks=[WeightAveraging()])
    trainer.fit(resumed := Averaged(), ckpt_path=folder / "last.ckpt")
    ended = te.retrieve(resumed, table_id=0)["parameters"].unique().tolist()
    trainer.validate(resumed, [0], ckpt_path=folder / "last.ckpt", verbose=False)
    return first.rows_seen, resumed.started_at, ended, resumed.rows_seen
