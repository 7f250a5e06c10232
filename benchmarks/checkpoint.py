"""Time and extra memory of te.checkpoint, beside torch.save with a flush and torch.load.

Then an incremental save after a step on a hundredth of the rows, beside a full one. Linux only.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
from harness import heading, peak_bytes, race, show, training, verdict

import torchtpuemb as te


def measure(action, *arguments):
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before, start = peak_bytes(), time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start, (peak_bytes() - before) / 1e6


def torch_save(folder, *stateful):
    torch.save([one.state_dict() for one in stateful], folder / "model.pt")
    with (folder / "model.pt").open("rb") as file:
        os.fsync(file.fileno())


def torch_load(folder, model):
    torch.load(folder / "model.pt")


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def incremental(gigabytes, dim, kind):
    """Seconds for a full and an incremental save, the latter's share of the bytes, and its extra MB."""
    rows = int(gigabytes * 1e9) // (4 * dim * 4 * 2)
    model = te.EmbeddingCollection([kind(name, rows, dim) for name in "abcd"])
    optimizer = te.optim.Adagrad(model.parameters())

    def step(ids):
        model(dict.fromkeys("abcd", ids)).concat().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for ids in torch.arange(rows).split(1 << 18):
        step(ids)
    runs = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as name:
            full, _ = measure(te.checkpoint.save, folder := Path(name), model, optimizer)
            size = size_of(folder)
            step(torch.randperm(rows)[: rows // 100])
            seconds, extra = measure(partial(te.checkpoint.save, incremental=True), folder, model, optimizer)
            runs.append((full, seconds, 100 * (size_of(folder) / size - 1), extra))
        os.sync()
    return [statistics.median(column) for column in zip(*runs, strict=True)]


def cost_to_a_step():
    """A step's time for tables that are saved incrementally, over that for tables that were never saved."""
    steps, batches = {}, [{"a": torch.randint(1_000_000, (4096, 10))} for _ in range(200)]
    for name in ("never saved", "saved"):
        model = te.EmbeddingCollection([te.Table("a", 1_000_000, 64)])
        optimizer = te.optim.Adagrad(model.parameters())
        steps[name] = training(lambda batch, model=model: model(batch)["a"], optimizer)
    with tempfile.TemporaryDirectory() as folder:
        for batch in batches[:2]:
            steps["saved"](batch)
            te.checkpoint.save(folder, model, optimizer, incremental=True)
        times = race(steps, batches)
    return times["saved"] / times["never saved"]


def compare_incremental(gigabytes):
    keyed = partial(te.KeyedTable, evict="lru")
    cases = {
        "width 64": (64, te.Table),
        "width 16": (16, te.Table),
        "width 8": (8, te.Table),
        "keyed, width 64": (64, keyed),
    }
    heading("With Adagrad's slots", "tables", "full (s)", "incremental (s)", "% of the bytes", "extra MB")
    results = {}
    for name, case in cases.items():
        results[name] = incremental(gigabytes, *case)
        show(name, *results[name])
    for name, (full, seconds, share, _) in results.items():
        verdict(f"{name}: a full save's time over an incremental one's", full / seconds, at_least=10)
        verdict(f"{name}: % of the bytes", share, at_most=3)


def compare_with_torch(gigabytes):
    rows = int(gigabytes * 1e9) // (4 * 64 * 4)
    model = te.EmbeddingCollection([te.Table(name, rows, 64) for name in "abcd"])
    contenders = {"ours": (te.checkpoint.save, te.checkpoint.load), "torch": (torch_save, torch_load)}
    measured = defaultdict(list)
    for _ in range(3):
        for name, actions in contenders.items():
            with tempfile.TemporaryDirectory() as folder:
                for task, action in zip(("save", "load"), actions, strict=True):
                    measured[task, name].append(measure(action, Path(folder), model))
            os.sync()

    heading("Checkpoints", "task", "ours (s)", "torch (s)", "our extra MB", "torch's extra MB")
    seconds = {key: statistics.median(taken for taken, _ in runs) for key, runs in measured.items()}
    megabytes = {key: round(max(extra for _, extra in runs)) for key, runs in measured.items()}
    for task in ("save", "load"):
        show(task, *(figures[task, name] for figures in (seconds, megabytes) for name in contenders))
    for task in ("save", "load"):
        verdict(
            f"torch's time to {task} over ours", seconds[task, "torch"] / seconds[task, "ours"], at_least=1
        )
        verdict(f"extra MB to {task}", megabytes[task, "ours"], at_most=256)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4)
    gigabytes = parser.parse_args().gigabytes
    compare_with_torch(gigabytes)
    compare_incremental(gigabytes)
    verdict("a step between incremental saves, over one without", cost_to_a_step(), at_most=1.03)


if __name__ == "__main__":
    main()
