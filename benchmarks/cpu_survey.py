"""The CPU away from the headline workloads: every optimizer, dense layers, memory and start-up."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from harness import WORKLOADS, heading, race, show, training, verdict
from torch import nn

import torchtpuemb as te
from torchtpuemb.optim._generated import CLASSES


def optimizers():
    heading(
        "Each optimizer (one table of the multihot workload)",
        "optimizer",
        "ms",
        "time for each byte, over Adagrad's",
    )
    workload = WORKLOADS["multihot"]._replace(rows=[1_000_000])
    batches = [ids for (ids,) in workload.batches(40)]

    def contender(kind):
        bag = te.EmbeddingBag(workload.rows[0], workload.dim, mode="sum")
        return training(bag, kind(bag.parameters(), lr=1e-6))

    adagrad, ratios = contender(te.optim.Adagrad), []
    for kind in CLASSES.values():
        if kind not in (te.optim.Adagrad, te.optim.Assign):  # under Assign this loss overflows
            base, own = race({"base": adagrad, "own": contender(kind)}, batches).values()
            rows_touched = 1 + sum(
                1 / workload.dim if slot.per_row else 1 for slot in kind.rule.slots.values()
            )
            ratios.append((own / rows_touched) / (base / 2))
            show(kind.__name__, own, ratios[-1])
    verdict("the worst", max(ratios), at_most=1.3)


def dense():
    heading("`step()` on a 4-layer perceptron (ms)", "optimizer", "width", "ours", "torch.optim", "ratio")
    for name in ("SGD", "Adagrad", "Adam"):
        for width in (32, 1024):
            steps = {}
            for family in (te.optim, torch.optim):
                model = nn.Sequential(*(nn.Linear(width, width) for _ in range(4)))
                model(torch.randn(8, width)).sum().backward()
                optimizer = getattr(family, name)(model.parameters())
                steps[family.__name__] = lambda _, optimizer=optimizer: optimizer.step()
            ours, theirs = race(steps, range(80)).values()
            show(name, width, ours, theirs, theirs / ours)
    table = te.Embedding(500_000, 64)
    ours, theirs = race(
        {"ours": lambda _: table.reset_parameters(), "torch": lambda _: nn.init.normal_(table.weight)},
        range(6),
        turn=1,
    ).values()
    verdict(
        f"nn.init.normal_ ({theirs:.3g} ms) over our initializer ({ours:.3g} ms)", theirs / ours, at_least=1
    )


def floor():
    heading(
        "The Adagrad step beside its memory traffic at streaming speed",
        "workload",
        "MB",
        "floor (ms)",
        "step (ms)",
        "ratio",
    )
    large = torch.ones(1 << 28)
    for name in ("criteo", "multihot", "uniform"):
        workload = WORKLOADS[name]
        embeddings, batches = workload.collection(), workload.batches(24)
        optimizer = te.optim.Adagrad(embeddings.parameters())
        upstream = torch.randn(workload.batch_size, len(workload.rows) * workload.dim)

        def step(ids, embeddings=embeddings, optimizer=optimizer, upstream=upstream):
            embeddings(dict(zip(embeddings.features, ids, strict=True))).concat().backward(upstream)
            optimizer.step()
            optimizer.zero_grad()

        ours, stream = race({"ours": step, "stream": lambda _: large.add_(1)}, batches).values()
        # A distinct row is read once, then read and written with its slot. A bag is written, then read.
        bags = workload.batch_size * len(workload.rows)
        rows = 5 * sum(len(ids.unique()) for ids in batches[-1]) + 2 * bags
        least = stream * rows * workload.dim / (2 * len(large))
        show(name, rows * workload.dim * 4 / 1e6, least, ours, ours / least)


TRAIN_LARGE = """
import harness, torch, torchtpuemb as te
def peak(rows):
    bag = te.EmbeddingBag(rows, 64)
    optimizer = te.optim.Adagrad(bag.parameters())
    for _ in range(50):
        bag(torch.randint(rows, (2048, 20))).square().sum().backward()
        optimizer.step(), optimizer.zero_grad()
    return harness.peak_bytes()
without_tables = peak(1)
print((peak(8_000_000) - without_tables) / (8_000_000 * 64 * 4 * 2))
"""


def memory():
    print("\nPeak memory in training, beyond that of the same batches on a table of one row\n")
    ratio = float(
        subprocess.run(
            [sys.executable, "-c", TRAIN_LARGE], cwd=Path(__file__).parent, check=True, capture_output=True
        ).stdout
    )
    verdict("over the 4 GB of table and slot", ratio, at_most=1.05)


FIRST_STEP = """
import torch
{}
bag = nn.EmbeddingBag(1000, 16)
optimizer = optim.Adagrad(bag.parameters())
bag(torch.ones({}, 8, dtype=torch.int64)).sum().backward()
optimizer.step()
"""


def start_up():
    def seconds(imports, bags, cache):
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-c", FIRST_STEP.format(imports, bags)],
            check=True,
            env={**os.environ, "NUMBA_CACHE_DIR": cache},
        )
        return time.perf_counter() - start

    for bags in (1, 4096):  # a large batch also compiles the kernels for several threads
        print(f"\nImport and first step, with a batch of {bags:,}\n")
        with tempfile.TemporaryDirectory() as cache:
            cold, *warm = (
                seconds("import torchtpuemb as nn; optim = nn.optim", bags, cache) for _ in range(4)
            )
            theirs = statistics.median(seconds("from torch import nn, optim", bags, cache) for _ in range(3))
        verdict("seconds more than torch, warm cache", statistics.median(warm) - theirs, at_most=1.5)
        verdict("seconds more than torch, cold cache", cold - theirs, at_most=10)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (optimizers, dense, floor, memory, start_up)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().parts:
        parts[name]()
