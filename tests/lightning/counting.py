"""A run whose every weight is minus its step count, so that a checkpoint shows which step it is of."""

import os

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment

import torchtpuemb as te
from torchtpuemb.lightning import OneDeviceStrategy, ProcessGroupStrategy


class Counting(lightning.LightningModule):
    def __init__(self, shard_over=None):
        super().__init__()
        self.table = te.Embedding.from_pretrained(torch.zeros(4, 1), freeze=False, shard_over=shard_over)

    def train_dataloader(self):
        return [0]

    def on_train_start(self):
        self.started_at = self.global_step
        assert te.retrieve(self, table_id=0)["parameters"].flatten().tolist() == [-self.global_step] * 4

    def training_step(self, _):
        return self.table(torch.arange(4)).sum()

    def configure_optimizers(self):
        return te.optim.SGD(self.parameters(), lr=1.0)


def trainer_of(strategy, **options):
    saves = any(isinstance(callback, ModelCheckpoint) for callback in options.get("callbacks", ()))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(strategy=strategy, enable_checkpointing=saves, **quiet, **options)


def over_the_group(**options):
    """A strategy for ranks that have their process group already."""
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    return ProcessGroupStrategy(cluster_environment=LightningEnvironment(), **options)


def counting_run(form, steps, **options):
    """A trainer and a module whose checkpoints are of this form, "file" or "folder"."""
    options |= {"accelerator": "cpu", "max_steps": steps}
    if form == "file":
        return trainer_of(OneDeviceStrategy("cpu"), **options), Counting()
    return trainer_of(over_the_group(), devices=dist.get_world_size(), **options), Counting(dist.group.WORLD)
