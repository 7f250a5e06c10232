"""Exported programs: their size and speed under each `quantize`, and the memory that exporting takes.

python benchmarks/serving.py [--rows N] [--threads N]
"""

import argparse
import gc
import tempfile
import time
from pathlib import Path

import torch
from harness import heading, peak_bytes, show, verdict
from torch.export import Dim

import torchtpuemb as te

KINDS = ("int4", "int8", "float16", None)  # smallest first, since the peak of memory only rises
DIM, TABLES, BAG = 64, 4, 20


def batch_of(form, rows, size):
    def ids():
        if form == "one id":
            return torch.randint(rows, (size,))
        bags = torch.randint(rows, (size * BAG,)), torch.arange(size + 1) * BAG
        return (*bags, torch.rand(size * BAG)) if form == "weighted bags" else bags

    return {f"t{number}": ids() for number in range(TABLES)}


def program_of(served, form, rows):
    example = batch_of(form, rows, 3)
    sizes = {0: Dim.DYNAMIC} if form == "one id" else ({0: Dim.DYNAMIC},) * len(example["t0"])
    return torch.export.export(served, (example,), dynamic_shapes=[dict.fromkeys(example, sizes)])


def microseconds(programs, batches, turns):
    """The least time of each program for a batch. They take turns."""
    best = dict.fromkeys(programs, float("inf"))
    for turn in range(turns):
        for kind, program in programs.items():
            for batch in batches[2 * turn % len(batches) :][:2]:
                start = time.perf_counter()
                program(batch)
                best[kind] = min(best[kind], 1e6 * (time.perf_counter() - start))
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    rows = arguments.rows
    model = te.EmbeddingCollection([te.Table(f"t{number}", rows, DIM) for number in range(TABLES)])
    whole, start, peaks = 4 * DIM * rows * TABLES, peak_bytes(), {}
    for kind in KINDS:
        began = time.perf_counter()
        te.export(model, quantize=kind)
        peaks[kind] = (peak_bytes() - start) / whole, time.perf_counter() - began
        gc.collect()

    heading(
        f"{TABLES} tables of {rows:,} x {DIM}, as shares of float32",
        "quantize",
        "File",
        "Peak memory",
        "Seconds",
    )
    served, shares = {kind: te.export(model, quantize=kind) for kind in reversed(KINDS)}, {}
    with tempfile.TemporaryDirectory() as folder:
        for kind in served:
            te.serving.save(program_of(served[kind], "one id", rows), path := Path(folder, "model.pt2"))
            shares[kind] = path.stat().st_size / whole
            show(kind, shares[kind], *peaks[kind])

    heading("A program's time, as a share of float32's", "Lookup", "Batch", "float32, µs", *KINDS[:3])
    slowest = dict.fromkeys(KINDS[:3], 0.0)
    for form in ("one id", "bags", "weighted bags"):
        programs = {kind: program_of(module, form, rows).module() for kind, module in served.items()}
        for size, turns in ((1, 300), (4096, 15)):
            with torch.inference_mode():
                times = microseconds(programs, [batch_of(form, rows, size) for _ in range(16)], turns)
            ratios = {kind: times[kind] / times[None] for kind in slowest}
            slowest = {kind: max(slowest[kind], ratios[kind]) for kind in slowest}
            show(form, size, round(times[None]), *ratios.values())

    print()
    verdict("int8 file", shares["int8"], at_most=0.3)
    verdict("int4 file", shares["int4"], at_most=0.17)
    for kind, ratio in slowest.items():
        verdict(f"{kind} time, at worst", ratio, at_most=1.0)


if __name__ == "__main__":
    main()
