"""Run by test_strategies.py. Lightning starts the second rank by running this file again."""

import lightning
import pytest
import torch
from user_module import BATCHES, Regression, by_hand, make_trainer

from torchtpuemb.lightning import ProcessGroupStrategy, ShardGuard


class Sharded(Regression):
    def __init__(self):
        lightning.LightningModule.__init__(self)

    def configure_model(self):
        self.build("cpu", torch.distributed.group.WORLD)

    def train_dataloader(self):
        return self.loader(
            [(ids.chunk(2)[self.global_rank], y.chunk(2)[self.global_rank]) for ids, y in BATCHES]
        )


options = {"accelerator": "cpu", "devices": 2, "callbacks": [ShardGuard()]}
module = Sharded()
make_trainer(strategy=ProcessGroupStrategy(), **options).fit(module)
torch.testing.assert_close(torch.cat([module.predict_step(batch) for batch in module.loader()]), by_hand()[0])

untrained = Regression()
predictions = make_trainer(strategy=ProcessGroupStrategy(), **options).predict(Sharded(), untrained.loader())
torch.testing.assert_close(predictions, [untrained.predict_step(batch) for batch in untrained.loader()])

with pytest.raises(ValueError, match=r"use torchtpuemb\.lightning\.ProcessGroupStrategy"):
    make_trainer(strategy="ddp", **options).fit(Sharded())
