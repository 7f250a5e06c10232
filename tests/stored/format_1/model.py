"""The model and the training that the stored files come from. It uses only public names."""

import lightning
import torch
from torch import nn

import torchtpuemb as te

STEPS_BEFORE, STEPS_AFTER = 4, 3


class Model(nn.Module):
    def __init__(self, keyed, **placement):
        super().__init__()
        # So small that keys wait and are evicted, both before the save and after it.
        users = te.KeyedTable("user", 8, 2, admit_after=2, admission_window=16, evict="lfu")
        tables = [te.Table("item.id", 11, 2, "sqrtn"), users if keyed else te.Table("user", 23, 2)]
        self.tables = te.EmbeddingCollection(tables, **placement)
        self.words = te.Embedding(7, 3, padding_idx=0, **placement)
        self.tags = te.EmbeddingBag(5, 1, mode="sum", **placement)
        self.head = nn.Sequential(nn.Linear(8, 3), nn.Tanh(), nn.Linear(3, 1)).to(self.tags.weight.device)
        self.register_buffer("scale", torch.rand(()).add(1).to(self.tags.weight.device))
        self.keyed = keyed

    def forward(self, ids):
        """The loss."""
        users = ids[:, 0] * (2**58 + 1) - 2**62 if self.keyed else ids[:, 0]
        vectors = [self.tables({"item.id": ids % 11, "user": users}).concat()]
        vectors += [self.words(ids[:, 1] % 7), self.tags(ids % 5)]
        return (self.head(torch.cat(vectors, 1)) * self.scale - 1).square().mean()


def batch(step):
    first = torch.tensor([0, 0, 1, 1, 2, 5, 7, 7]) + 3 * step
    return torch.stack([first % 23, first * first + step, torch.arange(8)], 1)


def optimize(model):
    """Adam depends on its step count."""
    optimizer = te.optim.Adam(model.parameters(), lr=0.05, bias_correction=True)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)


def train(model, optimizer, schedule, steps, share=slice(None)):
    for step in steps:
        model(batch(step)[share]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def values(model, optimizer=None):
    """All rows, keys and dense layers by name, and with an optimizer all slots and step counts."""
    tables = te.retrieve_all(model, optimizer)
    found = {f"{table}/{name}": value for table, state in tables.items() for name, value in state.items()}
    found |= {"head": nn.utils.parameters_to_vector(model.head.parameters()), "scale": model.scale}
    if optimizer is not None:
        slots = [slot for dense in model.head.parameters() for slot in optimizer.slots(dense).values()]
        found["head/slots"] = nn.utils.parameters_to_vector(slots)
        found["steps"] = torch.tensor([optimizer.state[weight]["step"] for weight in model.parameters()])
    return {name: value.detach().cpu().clone() for name, value in found.items()}


class Module(lightning.LightningModule):
    """Each epoch is one step."""

    def __init__(self, keyed, sharded=False):
        super().__init__()
        self.save_hyperparameters("keyed", logger=False)
        self.sharded = sharded

    def configure_model(self):
        if not hasattr(self, "model"):
            world = torch.distributed.group.WORLD if self.sharded else None
            self.model = Model(self.hparams.keyed, shard_over=world)

    def train_dataloader(self):
        return [0]

    def training_step(self, _):
        return self.model(batch(self.global_step).chunk(self.trainer.world_size)[self.global_rank])

    def configure_optimizers(self):
        optimizer, schedule = optimize(self.model)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def fit(module, steps, ckpt_path=None, **options):
    quiet = dict.fromkeys(
        ["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False
    )
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=steps, **quiet, **options)
    trainer.fit(module, ckpt_path=ckpt_path)
    return trainer


def unusual():
    """Ties, half precision, a wrapper, a declared rule, two algorithms and a second model."""
    declared = te.proto.OptimizationParameters(ftrl={}, learning_rate={"constant": 0.1})
    table = te.KeyedTable("keys", 4, 2, optimizer=declared, initializer=te.init.RandomNormal())
    model = nn.ModuleDict({"tables": te.EmbeddingCollection([table]), "words": te.Embedding(3, 2)})
    model.update({"head": nn.Linear(2, 3), "norm": nn.BatchNorm1d(2), "low": nn.Linear(2, 1).bfloat16()})
    model.head.weight = model.words.weight
    model.register_buffer("scratch", torch.ones(1), persistent=False)
    model.register_buffer("columns", torch.rand(3, 2).T[1:])
    members = [
        te.optim.for_model(model.tables),
        te.optim.Adagrad(model.words.parameters()),
        torch.optim.AdamW([*model.norm.parameters(), model.head.bias]),
    ]
    return {"model": model, "optimizer": te.optim.Combined(members), "average": te.Embedding(3, 2)}
