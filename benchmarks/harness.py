"""Timing contenders side by side, and the workloads that they share."""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

import torchtpuemb as te
from torchtpuemb.backends.xla import xla

# The number of values of each categorical column of the Criteo Kaggle data.
CRITEO_ROWS = (
    1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194,
    27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572,
)  # fmt: skip
_NO_LOSS = torch.zeros(())


class Workload(NamedTuple):
    rows: Sequence[int]
    dim: int
    batch_size: int
    bag_size: int
    exponent: float = 1.05  # of the power law that ids follow; 0 is uniform

    def batches(self, count: int, seed: int = 0) -> list[list[torch.Tensor]]:
        """For each batch, each table's `[batch_size, bag_size]` ids."""
        generator = np.random.default_rng(seed)
        shape = (count, self.batch_size, self.bag_size)
        by_table = [torch.from_numpy(draw_ids(generator, rows, shape, self.exponent)) for rows in self.rows]
        return [[ids[batch] for ids in by_table] for batch in range(count)]

    def collection(
        self, table: Callable[..., te.Table] = te.Table, **placement: Any
    ) -> te.EmbeddingCollection:
        """Our tables, which are named t0, t1 and so on."""
        tables = [table(f"t{number}", rows, self.dim, "sum") for number, rows in enumerate(self.rows)]
        return te.EmbeddingCollection(tables, **placement)


WORKLOADS = {
    "criteo": Workload([min(rows, 2_000_000) for rows in CRITEO_ROWS], 64, 2048, 1),
    "multihot": Workload([1_000_000] * 8, 64, 2048, 20),
    "uniform": Workload([4_000_000], 128, 4096, 8, exponent=0),
    "small": Workload([10_000] * 4, 16, 128, 3),
}


def draw_ids(
    generator: np.random.Generator, rows: int, shape: tuple[int, ...], exponent: float
) -> np.ndarray:
    """Ids whose ranks follow a power law, with the ranks scattered over the table."""
    cumulative = np.cumsum(np.arange(1, rows + 1, dtype=np.float64) ** -exponent)
    ranks = np.searchsorted(cumulative, generator.random(shape) * cumulative[-1])
    return generator.permutation(rows)[ranks]


class LayerAbove(torch.autograd.Function):
    """A stand-in for a model, which gives a fresh gradient as a layer does. `race` leaves its time out."""

    seconds = 0.0

    @staticmethod
    def forward(context, vectors, gradient):
        context.gradient = gradient
        return _NO_LOSS.detach()

    @staticmethod
    def backward(context, _):
        start = time.perf_counter()
        fresh = context.gradient.clone()
        LayerAbove.seconds += time.perf_counter() - start
        return fresh, None


def race(
    steps: Mapping[str, Callable[[Any], object]], batches: Sequence[Any], turn: int = 8
) -> dict[str, float]:
    """Each contender's median milliseconds. They take turns of several steps, on the same batches.

    The first turn, which compiles and allocates, is not counted.
    """
    times: dict[str, list[float]] = {name: [] for name in steps}
    for first in range(0, len(batches), turn):
        for name, step in steps.items():
            for batch in batches[first : first + turn]:
                start = time.perf_counter()
                before = LayerAbove.seconds
                step(batch)
                times[name].append(1000 * (time.perf_counter() - start - (LayerAbove.seconds - before)))
    return {name: statistics.median(measured[turn:]) for name, measured in times.items()}


def training(
    forward: Callable[[Any], torch.Tensor],
    optimizer: torch.optim.Optimizer,
    accumulate: int = 1,
    clip: bool = False,
    device: torch.device | None = None,
) -> Callable[[Any], None]:
    """A whole step. It waits for the device, so that all of its work is counted."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    finish = {"xla": xla.wait, "cuda": torch.cuda.synchronize}.get(
        (device or parameters[0].device).type, lambda: None
    )

    def step(batch: Any) -> None:
        for _ in range(accumulate):
            forward(batch).square().sum().backward()
        if clip:
            torch.nn.utils.clip_grad_value_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        finish()

    return step


def on_ranks[Result](ranks: int, function: Callable[[], Result]) -> Result:
    """Call `function` in each process of a new gloo group, on one thread. Return rank 0's result."""
    spawning = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(ranks, spawning) as pool:
        first, *_ = pool.map(partial(_as_rank, function, f"file://{folder}/store", ranks), range(ranks))
    return first


def _as_rank[Result](function: Callable[[], Result], store: str, ranks: int, rank: int) -> Result:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
    result = function()
    dist.destroy_process_group()
    return result


def device_named(name: str) -> torch.device:
    return xla.device() if name == "xla" else torch.device(name)


def peak_bytes() -> int:
    """This process's peak memory. `getrusage` would count that of its parent too."""
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def check_equal(ours: torch.Tensor, theirs: torch.Tensor) -> None:
    """A hot row sums thousands of gradients, and each library adds them in its own order."""
    torch.testing.assert_close(ours.detach().cpu(), theirs.detach().cpu(), rtol=1e-3, atol=1e-3)


def show(*cells: object) -> None:
    print(
        "| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |",
        flush=True,
    )


def heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    show(*columns)
    show(*["---"] * len(columns))


def verdict(what: str, figure: float, *, at_least: float | None = None, at_most: float | None = None) -> None:
    met = figure >= at_least if at_least is not None else figure <= at_most
    target = f"at least {at_least}" if at_least is not None else f"at most {at_most}"
    print(f"{'met   ' if met else 'MISSED'} {what}: {figure:.3g} ({target})", flush=True)
