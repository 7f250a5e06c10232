"""A CPU training step and a lookup alone, beside FBGEMM and `nn.EmbeddingBag(sparse=True)`."""

import argparse
import statistics

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from harness import WORKLOADS, check_equal, heading, race, show, verdict
from torch import nn

import torchtpuemb as te

RATE, EPS = 0.01, 1e-3
# Ours, FBGEMM's and torch's; and the targets for the geometric mean and for the worst workload.
TASKS = {
    "adagrad": (te.optim.Adagrad, EmbOptimType.EXACT_ADAGRAD, torch.optim.Adagrad, (5, 2)),
    "sgd": (te.optim.SGD, EmbOptimType.EXACT_SGD, torch.optim.SGD, (2.5, 1.2)),
    "row-wise": (te.optim.RowWiseAdagrad, EmbOptimType.EXACT_ROWWISE_ADAGRAD, None, (2.5, 1.2)),
    "lookup": (None, EmbOptimType.EXACT_SGD, None, (1.3, 1)),
}


def training(forward, optimizer, upstream):
    def step(batch):
        forward(batch).backward(upstream)
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()

    return step


def measure(workload, task):
    our_optimizer, fused_optimizer, torch_optimizer, _ = TASKS[task]
    settings = {"lr": RATE} if task == "sgd" else {"lr": RATE, "eps": EPS}
    names = [f"t{number}" for number in range(len(workload.rows))]
    ours = te.EmbeddingCollection(
        [te.Table(name, rows, workload.dim, "sum") for name, rows in zip(names, workload.rows, strict=True)]
    )
    specs = [(rows, workload.dim, EmbeddingLocation.HOST, ComputeDevice.CPU) for rows in workload.rows]
    fbgemm = SplitTableBatchedEmbeddingBagsCodegen(
        specs, optimizer=fused_optimizer, learning_rate=RATE, eps=EPS
    )
    for theirs, weight in zip(fbgemm.split_embedding_weights(), ours.parameters(), strict=True):
        theirs.copy_(weight.detach())
    forwards = {
        "ours": lambda batch: ours(batch["named"]).concat(),
        "fbgemm": lambda batch: fbgemm(*batch["flat"]),
    }
    optimizers = {"ours": our_optimizer and our_optimizer(ours.parameters(), **settings), "fbgemm": None}
    trained = [fbgemm.split_embedding_weights()]
    if torch_optimizer or task == "lookup":
        bags = nn.ModuleList(
            nn.EmbeddingBag.from_pretrained(weight.detach().clone(), freeze=False, mode="sum", sparse=True)
            for weight in ours.parameters()
        )
        forwards["torch"] = lambda batch: torch.cat(
            [bag(ids) for bag, ids in zip(bags, batch["named"].values(), strict=True)], 1
        )
        optimizers["torch"] = torch_optimizer and torch_optimizer(bags.parameters(), **settings)
        trained.append(list(bags.parameters()))

    # Each contender's input is made beforehand, in the form that it prefers.
    offsets = torch.arange(len(names) * workload.batch_size + 1) * workload.bag_size
    batches = [
        {"named": dict(zip(names, ids, strict=True)), "flat": (torch.cat(ids).flatten(), offsets)}
        for ids in workload.batches(48 if workload.batch_size > 1000 else 808)
    ]
    if task == "lookup":
        with torch.no_grad():
            check_equal(forwards["ours"](batches[0]), forwards["fbgemm"](batches[0]))
            return race(forwards, batches)
    upstream = torch.randn(workload.batch_size, len(names) * workload.dim) / 10
    times = race({name: training(forwards[name], optimizers[name], upstream) for name in forwards}, batches)
    for weights in trained:
        for weight, theirs, ids in zip(
            ours.parameters(), weights, batches[-1]["named"].values(), strict=True
        ):
            check_equal(weight[ids], theirs[ids])
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    arguments = parser.parse_args()
    for task in arguments.tasks:
        heading(f"CPU, {task} (ms)", "workload", "ours", "FBGEMM", "torch", "vs FBGEMM", "vs the faster")
        ratios = []
        for name in arguments.workloads:
            times = measure(WORKLOADS[name], task)
            ours = times.pop("ours")
            ratios.append(min(times.values()) / ours)
            show(name, ours, times["fbgemm"], times.get("torch", "-"), times["fbgemm"] / ours, ratios[-1])
        verdict("geometric mean", statistics.geometric_mean(ratios), at_least=TASKS[task][3][0])
        verdict("worst workload", min(ratios), at_least=TASKS[task][3][1])


if __name__ == "__main__":
    main()
