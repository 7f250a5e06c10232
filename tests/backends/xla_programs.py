"""What XLA compiles for a training step. These run in a process of their own, which dumps its programs."""

import os
from pathlib import Path

import numpy as np
import torch
from support import random_bags

import torchtpuemb as te
from torchtpuemb.backends.xla import programs, xla
from torchtpuemb.optim._generated import CLASSES

ROWS = 200_000
DIM = 16


def compiled_during(action):
    return programs.compiled_during(
        action, Path(os.environ["XLA_FLAGS"].partition("--xla_dump_to=")[2].split()[0])
    )


def build(place, layout):
    placed = {"device": place.device, "shard_over": place.shard_over}
    if layout == "lone":
        bags = torch.nn.ModuleList(te.EmbeddingBag(ROWS, DIM, **placed) for _ in range(3))
        return bags, lambda ids: torch.cat([bag(ids) for bag in bags], 1)
    tables = [te.Table("a", ROWS, DIM), te.Table("b", ROWS, DIM), te.Table("c", ROWS, 2 * DIM)]
    embeddings = te.EmbeddingCollection(tables, **placed)
    return embeddings, lambda ids: embeddings(dict.fromkeys("abc", ids)).concat()


def step_programs(place, layout, algorithm, batch_size=64, clip=False):
    model, look_up = build(place, layout)
    optimizer = CLASSES[algorithm](list(model.parameters())[::-1])
    for weight in model.parameters():
        optimizer.slots(weight)

    def step():
        for _ in range(2):
            out = look_up(torch.randint(ROWS, (batch_size, 8)))
            (out.sum() if algorithm == "adagrad" else out.square().sum()).backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step(), optimizer.zero_grad()

    return compiled_during(step)


def programs_at_width(place, dim, algorithm):
    """A step on a table of `ROWS * DIM` values."""
    rows = ROWS * DIM // dim
    bag = te.EmbeddingBag(rows, dim, device=place.device, shard_over=place.shard_over)
    optimizer = CLASSES[algorithm](bag.parameters())
    optimizer.slots(bag.weight)
    return compiled_during(lambda: (bag(random_bags(rows, 16)).square().sum().backward(), optimizer.step()))


def programs_of_storage(place, storage):
    """Steps on a table that is stored so, with bags of one id and of several."""
    bag = te.EmbeddingBag(ROWS, DIM, device=place.device, shard_over=place.shard_over, **storage)
    optimizer = te.optim.RowWiseAdagrad(bag.parameters())
    optimizer.slots(bag.weight)

    def steps():
        for size in (1, 8):
            bag(torch.randint(ROWS, (40, size))).square().sum().backward()
            optimizer.step(), optimizer.zero_grad()

    return compiled_during(steps)


def programs_of_admission(place, is_moved):
    """Steps on a keyed table that is the only one of its width, each with new keys."""
    placed = {} if is_moved else {"device": place.device}
    table = te.KeyedTable("t", ROWS + 8192 * (1 + is_moved), DIM, evict="lru")  # so that it is compiled anew
    model = te.EmbeddingCollection([table], **placed).to(place.device)
    optimizer = te.optim.Adagrad(model.parameters())
    optimizer.slots(model.tables["t"].weight)

    def steps():
        for _ in range(2):
            model({"t": torch.randint(2**62, (40, 8))})["t"].square().sum().backward()
            optimizer.step(), optimizer.zero_grad()

    return compiled_during(steps)


def pooling_programs(place, is_ragged):
    """A lookup of bags of 1, 3 and 8 ids, as in DLRM-DCNv2."""
    embeddings = te.EmbeddingCollection(
        [te.Table(name, 500, 8) for name in "abc"], device=place.device, shard_over=place.shard_over
    )
    batch = {name: torch.randint(500, (24, size)) for name, size in zip("abc", (1, 3, 8), strict=True)}
    batch |= {"c": random_bags(500, 24)} if is_ragged else {}
    kept = []
    return compiled_during(lambda: kept.append(embeddings(batch).concat().detach()))


def transfers_to_the_host(place, reads_loss):
    """Their number in steps of a table that is tied to the output layer."""
    from torch_xla.debug import metrics

    table = te.Embedding(200, 8, device=place.device)
    optimizer = te.optim.Adagrad(table.parameters())
    metrics.clear_metrics()
    for _ in range(3):
        loss = (table(torch.randint(200, (16,))) @ table.weight.T).logsumexp(1).sum()
        loss.backward(), optimizer.step(), optimizer.zero_grad()
        if reads_loss:
            loss.item()
    return (metrics.metric_data("TransferFromDeviceTime") or [0])[0]


def compiles_in_accumulation(place):
    """The count after each step of three batches, whose bags are 1 to 30 ids long on average."""
    bag = te.EmbeddingBag(20_000, 8, device=place.device)
    optimizer, random, counts = te.optim.Adagrad(bag.parameters()), np.random.default_rng(0), []
    for _ in range(40):
        for _ in range(3):
            offsets = torch.tensor(np.r_[0, random.poisson(30 ** random.random(), 32).cumsum()])
            bag(te.Bags(torch.randint(20_000, (int(offsets[-1]),)), offsets)).square().sum().backward()
        optimizer.step(), optimizer.zero_grad()
        counts.append(bag.describe().compiles)
    return counts


def compiles_under_lightning(place):
    """XLA's count and that of `describe` after each batch of a fit, and XLA's after each of a predict."""
    import lightning
    from torch_xla.debug import metrics

    from torchtpuemb.lightning import XLAMeshStrategy

    strategy, in_fit, in_predict = XLAMeshStrategy(4), [], []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.tables = te.EmbeddingCollection([te.Table("a", 1000, 4)], shard_over=strategy.mesh)
            self.head = torch.nn.Linear(4, 1)

        def forward(self, batch):
            return self.head(self.tables(batch).concat())

        def training_step(self, batch):
            return self(batch).square().mean()

        def on_train_batch_end(self, *_):
            in_fit.append((metrics.metric_data("CompileTime")[0], self.tables.describe().compiles))

        def on_predict_batch_end(self, *_):
            in_predict.append(metrics.metric_data("CompileTime")[0])

        def configure_optimizers(self):
            return te.optim.Adagrad(self.parameters())

    loader = torch.utils.data.DataLoader([{"a": ids} for ids in torch.randint(1000, (32 * 12, 5))], 32)
    trainer, module = lightning.Trainer(strategy=strategy, max_epochs=1, barebones=True), Module()
    trainer.fit(module, loader), trainer.predict(module, loader)
    return in_fit, in_predict


def compiles_in_a_short_run(place, seed):
    """The number of programs that a run on ragged batches does not find in the persistent cache."""
    from torch_xla.debug import metrics

    bag = te.EmbeddingBag(5000, 8, device=place.device)
    optimizer = te.optim.Adagrad(bag.parameters())
    torch.manual_seed(seed)
    for _ in range(5):
        bag(random_bags(5000, 256, 10)).square().sum().backward()
        optimizer.step(), optimizer.zero_grad()
    xla.wait()
    return metrics.counter_value("PersistentCacheMiss") or 0  # XLA's CPU device cannot load what it finds


def counters_in_training(place):
    """Compiles after warm-up, for a short last batch, and for a second epoch; and the CPU fallbacks."""
    from torch_xla.debug import metrics

    tables = [te.Table("a", 5000, 8), te.Table("b", 300, 8, "sum"), te.Table("c", 300, 3, "sqrtn")]
    features = [
        *(te.Feature(name, name) for name in "abc"),
        te.Feature("s", "a", max_sequence_length=4, keep="last"),
    ]
    embeddings = te.EmbeddingCollection(tables, features, device=place.device, shard_over=place.shard_over)
    bag = te.EmbeddingBag(300, 4, mode="max", max_norm=3.0, device=place.device, shard_over=place.shard_over)
    model = torch.nn.ModuleList([embeddings, bag, torch.nn.Linear(31, 1).to(place.device)])
    optimizer = te.optim.for_model(model, dense=te.optim.Adam, tables=te.optim.Ftrl)
    metrics.clear_counters()

    def compiles_in(sizes):
        before = xla.compiles()
        for size in sizes:
            rate = [0.0, 1.0, 0.9, torch.rand(()).item() / 100][int(torch.randint(4, ()))]
            for group in optimizer.param_groups:
                group["lr"] = rate
            batch = {
                name: random_bags(5000 if name in "as" else 300, size, 10, name == "c") for name in "abcs"
            }
            out = embeddings(batch)
            pooled = (out["s"] * out.mask("s")[..., None]).sum(1)
            model[2](torch.cat([out.concat(), pooled, bag(batch["b"])], 1)).tanh().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step(), optimizer.zero_grad()
        return xla.compiles() - before

    compiles_in([256] * 3)
    counts = [compiles_in([256] * 100), compiles_in([37]), compiles_in([256] * 5 + [37])]
    return counts, [name for name in metrics.counter_names() if name.startswith("aten::")]


def traced_operations(place, tables):
    from torch_xla.debug import metrics

    embeddings = te.EmbeddingCollection(
        [te.Table(str(k), 100, 4) for k in range(tables)], device=place.device, shard_over=place.shard_over
    )
    optimizer = te.optim.Adagrad(embeddings.parameters())
    for _ in range(2):
        metrics.clear_counters()
        embeddings(
            {str(k): torch.randint(100, (8,)) for k in range(tables)}
        ).concat().square().sum().backward()
        optimizer.step(), optimizer.zero_grad()
    return sum(metrics.counter_value(name) for name in metrics.counter_names() if name.startswith("xla::"))


def dense_programs(place):
    table = torch.nn.Embedding(ROWS, DIM).to(place.device)
    optimizer = torch.optim.Adagrad(table.parameters())
    return compiled_during(
        lambda: (table(torch.arange(8).to(place.device)).sum().backward(), optimizer.step())
    )
