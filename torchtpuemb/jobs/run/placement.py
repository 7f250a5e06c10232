"""Where a job runs: one device, a mesh of XLA devices, or one process for each shard."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy
from torch import Tensor
from tqdm import tqdm

from torchtpuemb.backends import backend_class
from torchtpuemb.backends.inspection import Inspection
from torchtpuemb.backends.xla import xla
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.jobs.progress import progress_bar
from torchtpuemb.jobs.run.processes import call_on_ranks
from torchtpuemb.lightning import ProcessGroupStrategy, XLADeviceStrategy, XLAMeshStrategy
from torchtpuemb.proto.job_pb2 import Job


@dataclass(frozen=True)
class Place:
    """This process's part in a job."""

    strategy: Strategy
    device: torch.device
    shard_over: Any = None
    rank: int = 0
    ranks: int = 1

    def gather(self, part: Tensor) -> Tensor:
        """The CPU tensors of all ranks, end to end. Every rank must call it."""
        if self.ranks == 1:
            return part
        parts = [torch.empty_like(part) for _ in range(self.ranks)]
        dist.all_gather(parts, part.contiguous())
        return torch.cat(parts)

    def say(self, message: str) -> None:
        if self.rank == 0:
            print(message, file=sys.stderr)

    def progress_bar(self, action: str, rows: int, initial: int = 0, leave: bool = True) -> tqdm:
        return progress_bar(action, rows, initial, leave, is_shown=self.rank == 0)


def call_placed[Result](job: Job, function: Callable[[Place], Result]) -> Result:
    """Call `function` on the job's device, in as many processes as its shards need."""
    kind = _device_kind(job)
    if kind == "xla":
        return function(_on_xla(job.shards))
    if job.shards > 1:
        backend = "cpu:gloo,cuda:nccl" if kind == "cuda" else "gloo"
        return call_on_ranks(job.shards, backend, partial(_call_on_rank, kind, function))
    return function(on_one_device(kind))


def to_inspect(device: str, shards: int | None, folder: Path) -> tuple[Job, Inspection]:
    """A job for `call_placed` that has only a placement, by default on all TPU chips; and its inspection."""
    kind = _device_kind(Job(device=device, shards=shards or 1))
    inspection = backend_class(torch.device(kind)).inspection_class(folder)
    if shards is None and kind == "xla" and xla.has_tpu():
        try:
            shards = int(xla.mesh().size())
        except ImportError as error:
            raise JobError(str(error)) from error
    return Job(device=kind, shards=shards or 1), inspection


def on_one_device(kind: str) -> Place:
    device = _device(kind, 0)
    return Place(SingleDeviceStrategy(device), device)


def describe(device: torch.device, shards: int) -> str:
    names = {"cpu": "the CPU", "cuda": "CUDA", "xla": "XLA's CPU device"}
    name = "TPU" if device.type == "xla" and xla.is_tpu() else names[device.type]
    return name + (f", {shards} shards" if shards > 1 else "")


def _device_kind(job: Job) -> str:
    kind = job.device
    if kind == "auto":
        has_tpu = xla.has_tpu() and xla.is_installed()
        kind = "xla" if has_tpu else "cuda" if torch.cuda.is_available() else "cpu"
    if kind == "cuda" and torch.cuda.device_count() < job.shards:
        raise JobError(
            f"the job needs {job.shards} of CUDA's devices, but PyTorch finds {torch.cuda.device_count()} "
            "here; pass --device cpu, or fewer --shards"
        )
    return kind


def _on_xla(shards: int) -> Place:
    try:
        strategy = XLAMeshStrategy(shards) if shards > 1 else XLADeviceStrategy()
    except (ImportError, ValueError) as error:
        raise JobError(str(error)) from error
    return Place(strategy, strategy.root_device, getattr(strategy, "mesh", None))


def _call_on_rank[Result](kind: str, function: Callable[[Place], Result]) -> Result:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    return function(Place(ProcessGroupStrategy(), _device(kind, rank), dist.group.WORLD, rank, ranks))


def _device(kind: str, rank: int) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    torch.cuda.set_device(rank)
    return torch.device("cuda", rank)
