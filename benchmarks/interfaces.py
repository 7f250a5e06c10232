"""A step under Lightning, and moving a table's state out and in, beside plain PyTorch on the CPU."""

import itertools
import logging
import statistics
import time

import lightning
import torch
from harness import WORKLOADS, check_equal, heading, race, show, verdict
from torch import nn
from torch.utils.data import DataLoader

import torchtpuemb as te

SETTINGS = {"lr": 0.01, "initial_accumulator_value": 0.1}


class Regression(lightning.LightningModule):
    def __init__(self, tables, look_up, family):
        super().__init__()
        self.tables, self.look_up = tables, look_up
        self.optimizer, self.starts = family.Adagrad(self.parameters(), **SETTINGS), []

    def training_step(self, batch):
        self.starts.append(time.perf_counter())
        return self.look_up(batch).square().sum()

    def configure_optimizers(self):
        return self.optimizer


def under_lightning(workload):
    ours = workload.collection()
    bags = nn.ModuleList(
        nn.EmbeddingBag.from_pretrained(weight.detach().clone(), freeze=False, mode="sum", sparse=True)
        for weight in ours.parameters()
    )
    modules = [
        Regression(ours, lambda batch: ours(batch).concat(), te.optim),
        Regression(
            bags,
            lambda batch: torch.cat([bag(ids) for bag, ids in zip(bags, batch.values(), strict=True)], 1),
            torch.optim,
        ),
    ]
    batches = [dict(zip(ours.tables, ids, strict=True)) for ids in workload.batches(36)]
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    times = [[], []]
    for first in range(0, len(batches), 12):
        for module, own in zip(modules, times, strict=True):
            module.starts.clear()
            lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(
                module, DataLoader(batches[first : first + 12], batch_size=None)
            )
            own += [1000 * (stop - start) for start, stop in itertools.pairwise(module.starts)]
    check_equal(next(ours.parameters()), bags[0].weight)
    return map(statistics.median, times)


def moving_state(strategy, shards):
    """Torch's side copies the same rows of the table and its slot by slicing."""
    model = nn.ModuleDict({"item": te.EmbeddingBag(2_000_000, 64)})
    optimizer = te.optim.Adagrad(model.parameters(), **SETTINGS)
    tensors = [model["item"].weight.detach(), *optimizer.slots(model["item"].weight).values()]
    parts = [tensor[::shards] if strategy == "mod" else tensor[: len(tensor) // shards] for tensor in tensors]
    which = {"table_name": "item", "num_shards": shards, "shard_id": 0, "strategy": strategy}
    state = te.retrieve(model, optimizer, **which)
    check_equal(state["parameters"], parts[0])
    steps = {
        "retrieve": lambda _: te.retrieve(model, optimizer, **which),
        "clone": lambda _: [part.clone() for part in parts],
        "load": lambda _: te.load(model, optimizer, state, **which),
        "copy": lambda _: [part.copy_(new) for part, new in zip(parts, state.values(), strict=True)],
    }
    return race(steps, range(8), turn=2).values()


def main():
    logging.disable(logging.INFO)
    heading("A step under Lightning's Trainer (ms)", "workload", "ours", "torch", "ratio")
    ratios = []
    for name in ("criteo", "small"):
        ours, theirs = under_lightning(WORKLOADS[name])
        ratios.append(theirs / ours)
        show(name, ours, theirs, ratios[-1])
    heading("A 0.5 GB table and its slot (ms)", "shard", "te.retrieve", "clone", "te.load", "copy_")
    for strategy, shards in (("div", 1), ("div", 4), ("mod", 4)):
        retrieve, clone, load, copy = moving_state(strategy, shards)
        ratios += clone / retrieve, copy / load
        show(f"1 of {shards}, {strategy}", retrieve, clone, load, copy)
    verdict("the worst", min(ratios), at_least=1)


if __name__ == "__main__":
    main()
