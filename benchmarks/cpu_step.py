"""A CPU training step and a lookup alone, beside FBGEMM and `nn.EmbeddingBag(sparse=True)`."""

import argparse
import functools
import statistics
from typing import Any, NamedTuple

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from harness import WORKLOADS, LayerAbove, check_equal, heading, race, show, verdict
from torch import nn

import torchtpuemb as te

RATE, EPS = 0.01, 1e-3


class Task(NamedTuple):
    """Each contender's optimizer, and the targets for the geometric mean and for the worst workload."""

    ours: Any
    fbgemm: EmbOptimType | None
    torch: Any
    targets: tuple[float, float] | None
    has_schedule: bool = False


def adam(kind, **settings):
    return lambda parameters, lr, eps: kind(parameters, lr, **settings)


ADAGRAD = te.optim.Adagrad, EmbOptimType.EXACT_ADAGRAD, torch.optim.Adagrad
TASKS = {
    "adagrad": Task(*ADAGRAD, (5, 2)),
    "sgd": Task(te.optim.SGD, EmbOptimType.EXACT_SGD, torch.optim.SGD, (2.5, 1.2)),
    "row-wise": Task(te.optim.RowWiseAdagrad, EmbOptimType.EXACT_ROWWISE_ADAGRAD, None, (2, 1.2)),
    "schedule": Task(*ADAGRAD, None, has_schedule=True),
    # FBGEMM has no Adam for the CPU. The two put epsilon in different places, so it is kept tiny.
    "adam": Task(adam(te.optim.Adam, epsilon=1e-20), None, adam(torch.optim.SparseAdam, eps=1e-20), None),
    "lookup": Task(None, EmbOptimType.EXACT_SGD, None, (1.5, 1.1)),
}


def training(forward, optimizer, upstream, has_schedule=False):
    """`optimizer` is FBGEMM's module if the update is fused."""
    is_fused = not isinstance(optimizer, torch.optim.Optimizer)

    def step(batch):
        if has_schedule and is_fused:
            optimizer.set_learning_rate(batch["rate"])
        elif has_schedule:
            optimizer.param_groups[0]["lr"] = batch["rate"]
        LayerAbove.apply(forward(batch), upstream).backward()
        if not is_fused:
            optimizer.step()
            optimizer.zero_grad()

    return step


@functools.cache
def batches_of(name):
    """Each contender's input is made beforehand, in the form that it prefers."""
    workload = WORKLOADS[name]
    offsets = torch.arange(len(workload.rows) * workload.batch_size + 1) * workload.bag_size
    return [
        {
            "named": {f"t{table}": own for table, own in enumerate(ids)},
            "flat": (torch.cat(ids).flatten(), offsets),
            "rate": RATE * 0.999**number,
        }
        for number, ids in enumerate(workload.batches(48 if workload.batch_size > 1000 else 1608))
    ]


def upstream_for(workload):
    """The gradient that the layer above gives."""
    return torch.randn(workload.batch_size, len(workload.rows) * workload.dim) / 10


def fbgemm_for(workload, task, **options):
    specs = [(rows, workload.dim, EmbeddingLocation.HOST, ComputeDevice.CPU) for rows in workload.rows]
    return SplitTableBatchedEmbeddingBagsCodegen(
        specs, optimizer=task.fbgemm, learning_rate=RATE, eps=EPS, **options
    )


def measure(name, task):
    workload, batches = WORKLOADS[name], batches_of(name)
    settings = {"lr": RATE} if task.ours is te.optim.SGD else {"lr": RATE, "eps": EPS}
    ours, upstream = workload.collection(), upstream_for(workload)
    forwards = {"ours": lambda batch: ours(batch["named"]).concat()}
    optimizers, trained = {"ours": task.ours and task.ours(ours.parameters(), **settings)}, []
    if task.fbgemm:
        fbgemm = fbgemm_for(workload, task)
        for theirs, weight in zip(fbgemm.split_embedding_weights(), ours.parameters(), strict=True):
            theirs.copy_(weight.detach())
        forwards["fbgemm"], optimizers["fbgemm"] = lambda batch: fbgemm(*batch["flat"]), fbgemm
        trained.append(fbgemm.split_embedding_weights())
    if task.torch or not task.ours:
        bags = nn.ModuleList(
            nn.EmbeddingBag.from_pretrained(weight.detach().clone(), freeze=False, mode="sum", sparse=True)
            for weight in ours.parameters()
        )
        forwards["torch"] = lambda batch: torch.cat(
            [bag(ids) for bag, ids in zip(bags, batch["named"].values(), strict=True)], 1
        )
        optimizers["torch"] = task.torch and task.torch(bags.parameters(), **settings)
        trained.append(list(bags.parameters()))

    if not task.ours:
        with torch.no_grad():
            check_equal(forwards["ours"](batches[0]), forwards["fbgemm"](batches[0]))
            return race(forwards, batches)
    steps = {who: training(forwards[who], optimizers[who], upstream, task.has_schedule) for who in forwards}
    times = race(steps, batches)
    for weights in trained:
        for weight, theirs, ids in zip(
            ours.parameters(), weights, batches[-1]["named"].values(), strict=True
        ):
            check_equal(weight[ids], theirs[ids])
    return times


def changing_numbers():
    """What a schedule and a step count add to our small step. RMSProp has two slots too, but no count."""
    steps = {}
    for name, kind, has_schedule in [
        ("constant", te.optim.Adagrad, False),
        ("schedule", te.optim.Adagrad, True),
        ("counted", te.optim.Adam, False),
        ("uncounted", te.optim.RmsProp, False),
    ]:
        ours, upstream = WORKLOADS["small"].collection(), upstream_for(WORKLOADS["small"])
        forward = functools.partial(lambda model, batch: model(batch["named"]).concat(), ours)
        steps[name] = training(forward, kind(ours.parameters()), upstream, has_schedule)
    times = race(steps, batches_of("small") * 3)
    print()
    verdict(
        "a small step with a schedule, over one without", times["schedule"] / times["constant"], at_most=1.1
    )
    verdict("a small step of Adam, over one of RMSProp", times["counted"] / times["uncounted"], at_most=1.1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=list(TASKS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    arguments = parser.parse_args()
    for task in arguments.tasks:
        heading(f"CPU, {task} (ms)", "workload", "ours", "FBGEMM", "torch", "vs the faster")
        ratios = []
        for name in arguments.workloads:
            times = measure(name, TASKS[task])
            ours = times.pop("ours")
            ratios.append(min(times.values()) / ours)
            show(name, ours, times.get("fbgemm", "-"), times.get("torch", "-"), ratios[-1])
        if targets := TASKS[task].targets:
            verdict("geometric mean", statistics.geometric_mean(ratios), at_least=targets[0])
            verdict("worst workload", min(ratios), at_least=targets[1])
    changing_numbers()


if __name__ == "__main__":
    main()
