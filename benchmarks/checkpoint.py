"""Time and extra memory of te.checkpoint, against torch.save with a flush and torch.load. Linux only."""

import argparse
import os
import re
import tempfile
import time
from pathlib import Path

import torch

import torchtpuemb as te


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def measure(name, action):
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before, start = megabytes("VmRSS"), time.perf_counter()
    action()
    print(
        f"{name:20}{time.perf_counter() - start:7.2f} s{megabytes('VmHWM') - before:7.0f} MB extra",
        flush=True,
    )


def torch_save(model, path):
    torch.save(model.state_dict(), path)
    with path.open("rb") as file:
        os.fsync(file.fileno())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4)
    rows = int(parser.parse_args().gigabytes * 1e9) // (4 * 64 * 4)
    model = te.EmbeddingCollection([te.Table(name, rows, 64) for name in "abcd"])
    with tempfile.TemporaryDirectory() as folder:
        measure("te.checkpoint.save", lambda: te.checkpoint.save(folder, model))
        measure("te.checkpoint.load", lambda: te.checkpoint.load(folder, model))
    with tempfile.TemporaryDirectory() as folder:
        measure("torch.save", lambda: torch_save(model, Path(folder, "model.pt")))
        measure("torch.load", lambda: torch.load(Path(folder, "model.pt")))
