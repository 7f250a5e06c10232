"""Run by test_strategies.py. Lightning starts the second rank by running this file again."""

import sys
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from user_module import BATCHES, EPOCHS, Regression, by_hand, make_trainer

from torchtpuemb.lightning import PlanAhead, ProcessGroupStrategy

IDS, TARGETS = BATCHES[0]


class Sharded(Regression):
    def __init__(self):
        lightning.LightningModule.__init__(self)

    def configure_model(self):
        self.build("cpu", torch.distributed.group.WORLD)

    def train_dataloader(self):
        return self.loader(
            [(ids.chunk(2)[self.global_rank], y.chunk(2)[self.global_rank]) for ids, y in BATCHES]
        )


def trainer(epochs=EPOCHS, strategy=None, **options):
    strategy = strategy or ProcessGroupStrategy()
    return make_trainer(epochs, strategy=strategy, accelerator="cpu", devices=2, **options)


def predictions(module):
    return torch.cat([module.predict_step(batch) for batch in module.loader()])


folder = Path(sys.argv[1])
saver = ModelCheckpoint(folder, save_last=True)
trainer(1, callbacks=[saver], enable_checkpointing=True).fit(Sharded())
trainer().fit(module := Sharded(), ckpt_path=saver.best_model_path)
torch.testing.assert_close(predictions(module), by_hand()[0])

# A DataLoader is split between the ranks although PlanAhead hides it.
module, seen = Sharded(), []
rows = torch.utils.data.DataLoader(range(4), batch_size=None)
trainer(1).fit(module, PlanAhead(rows, lambda row: seen.append(row) or ({"item": IDS, "user": IDS}, TARGETS)))
torch.distributed.all_gather_object(both := [None, None], set(seen))
assert sorted([*both[0], *both[1]]) == [0, 1, 2, 3]

trainer(precision="bf16-mixed").fit(module := Sharded())
torch.testing.assert_close(predictions(module), by_hand()[0], atol=0.02, rtol=0)

loader = Regression().loader()
torch.testing.assert_close(torch.cat(trainer().predict(Sharded(), loader)), by_hand(epochs=0)[0])
(scores,) = trainer().validate(Sharded(), loader, ckpt_path=saver.best_model_path, verbose=False)
assert scores["loss"] == pytest.approx(by_hand(epochs=1)[1].item(), rel=1e-5)

with pytest.raises(ValueError, match=r"use torchtpuemb\.lightning\.ProcessGroupStrategy"):
    trainer(strategy="ddp").fit(Sharded())
