"""Time and extra memory of te.checkpoint, beside torch.save with a flush and torch.load. Linux only."""

import argparse
import os
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
from harness import heading, peak_bytes, show, verdict

import torchtpuemb as te


def measure(action, *arguments):
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before, start = peak_bytes(), time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start, (peak_bytes() - before) / 1e6


def torch_save(folder, model):
    torch.save(model.state_dict(), folder / "model.pt")
    with (folder / "model.pt").open("rb") as file:
        os.fsync(file.fileno())


def torch_load(folder, model):
    torch.load(folder / "model.pt")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4)
    rows = int(parser.parse_args().gigabytes * 1e9) // (4 * 64 * 4)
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


if __name__ == "__main__":
    main()
