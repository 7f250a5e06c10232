"""A LightningModule as a user would write it, and a loop in plain PyTorch that should give the same."""

import lightning
import torch
from torch import nn

import torchtpuemb as te
from torchtpuemb.lightning import PlanAhead

ROWS, DIM, BATCH, STEPS, EPOCHS = 50, 4, 8, 7, 2
ACCUMULATE, CLIP = 2, 0.3

_random = torch.Generator().manual_seed(0)
BATCHES = [
    (torch.randint(ROWS, (BATCH, 3), generator=_random), torch.randn(BATCH, 1, generator=_random))
    for _ in range(STEPS)
]


class Regression(lightning.LightningModule):
    def __init__(self, device="cpu", shard_over=None):
        super().__init__()
        self.save_hyperparameters(logger=False)  # the mesh among them
        self.build(device, shard_over)

    def build(self, device, shard_over):
        torch.manual_seed(0)
        tables = [te.Table("item", ROWS, DIM), te.Table("user", ROWS, DIM)]
        self.embeddings = te.EmbeddingCollection(tables, device=device, shard_over=shard_over)
        self.head = nn.Linear(2 * DIM, 1)

    def loader(self, batches=BATCHES):
        prepare = self.embeddings.preparer()
        return PlanAhead(
            batches, lambda batch: (prepare({"item": batch[0], "user": batch[0][:, 0]}), batch[1])
        )

    def predict_step(self, batch):
        return self.head(self.embeddings(batch[0]).concat())

    def training_step(self, batch):
        return nn.functional.mse_loss(self.predict_step(batch).float(), batch[1])

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), batch_size=BATCH)

    def configure_optimizers(self):
        optimizer = te.optim.Adagrad(self.parameters(), lr=0.1, initial_accumulator_value=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def make_trainer(epochs=EPOCHS, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        max_epochs=epochs,
        accumulate_grad_batches=ACCUMULATE,
        gradient_clip_val=CLIP,
        **quiet | {"enable_checkpointing": False} | options,
    )


def fit_and_predict(trainer, module, **options):
    trainer.fit(module, module.loader(), module.loader(), **options)
    loss = trainer.callback_metrics["loss"].cpu()
    return torch.cat([part.cpu() for part in trainer.predict(module, module.loader())]), loss


def by_hand(epochs=EPOCHS):
    """The predictions and the validation loss after training plain parameters with torch.optim."""
    start = Regression()
    items, users = (nn.Parameter(table.weight.detach().clone()) for table in start.embeddings.tables.values())
    parameters = [items, users, *start.head.parameters()]
    optimizer = torch.optim.Adagrad(parameters, lr=0.1, initial_accumulator_value=0.01)

    def model(ids):
        return start.head(torch.cat([items[ids].mean(1), users[ids[:, 0]]], 1))

    for _ in range(epochs):
        for first in range(0, STEPS, ACCUMULATE):
            for ids, targets in BATCHES[first : first + ACCUMULATE]:
                (nn.functional.mse_loss(model(ids), targets) / ACCUMULATE).backward()
            nn.utils.clip_grad_norm_(parameters, CLIP)
            optimizer.step()
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] *= 0.9
    ids, targets = (torch.cat(parts) for parts in zip(*BATCHES, strict=True))
    predictions = model(ids).detach()
    return predictions, nn.functional.mse_loss(predictions, targets)
