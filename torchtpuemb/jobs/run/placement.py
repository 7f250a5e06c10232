"""Where a job runs: one device, a mesh of XLA devices, or one process for each shard."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy
from torch import Tensor
from tqdm import tqdm

import torchtpuemb as te
from torchtpuemb.backends import backend_class, backend_of
from torchtpuemb.backends.inspection import Inspection
from torchtpuemb.backends.xla import xla
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.jobs.launchers import find_launch
from torchtpuemb.jobs.peers import ALONE, Peers
from torchtpuemb.jobs.progress import progress_bar
from torchtpuemb.jobs.run.processes import call_on_ranks
from torchtpuemb.lightning import ProcessGroupStrategy, XLADeviceStrategy, XLAMeshStrategy
from torchtpuemb.proto.job_pb2 import Job
from torchtpuemb.storage.runtime import fetch


class _StartedAlready(LightningEnvironment):
    """Processes that Lightning need not start, and whose ranks it must not read from a scheduler."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self._rank = rank

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self._rank


@dataclass(frozen=True)
class Place:
    """This process's part in a job."""

    strategy: Strategy
    device: torch.device
    shard_over: Any = None
    peers: Peers = ALONE

    @property
    def rank(self) -> int:
        return self.peers.rank

    @property
    def ranks(self) -> int:
        return self.peers.size

    @property
    def shards(self) -> int:
        return 1 if self.shard_over is None else int(self.shard_over.size())

    @property
    def spans_hosts(self) -> bool:
        """Whether the ranks are the hosts of a mesh. They run one program, on the global batch."""
        return self.ranks > 1 and xla.is_mesh(self.shard_over)

    def own_rows(self, outputs: Tensor, length: int) -> Tensor:
        """The model's outputs for this rank's part of a batch, on the host. Every rank must call it."""
        backend_of(outputs.device).launch()
        return te.local_batch(outputs, self.shard_over, length) if self.spans_hosts else fetch(outputs)

    def trainer_arguments(self) -> dict[str, Any]:
        """To Lightning each rank is a node with one device, wherever it is and whoever started it."""
        is_ours = self.strategy.accelerator is not None
        return {
            "accelerator": "auto" if is_ours else self.device.type,
            "strategy": self.strategy,
            "devices": 1 if is_ours or self.device.index is None else [self.device.index],
            "num_nodes": 1 if is_ours else self.ranks,
            "plugins": _StartedAlready(self.rank),
        }

    def say(self, message: str) -> None:
        if self.rank == 0:
            print(message, file=sys.stderr)

    def progress_bar(self, action: str, rows: int, initial: int = 0, leave: bool = True) -> tqdm:
        return progress_bar(action, rows, initial, leave, is_shown=self.rank == 0)


def call_placed[Result](job: Job, function: Callable[[Place], Result]) -> Result:
    """Call `function` on the job's device: in each rank of a launch, else in as many as its shards need."""
    if (peers := Peers()).size > 1:
        return function(_as_launched(job, peers))
    kind = _device_kind(job)
    if kind == "xla":
        return function(_on_xla(job.shards, peers))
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


def _as_launched(job: Job, peers: Peers) -> Place:
    with peers.together():
        kind = _device_kind(Job(device=job.device, shards=1))
    peers.require_alike(kind, "have different devices; pass --device")
    if kind == "xla":
        return _on_xla(job.shards, peers)
    if job.shards not in (1, peers.size):
        raise JobError(
            f"{job.shards} shards were asked for, but each of the {peers.size} ranks is one; leave shards out"
        )
    index = launch.local_rank if (launch := find_launch()) else peers.rank
    with peers.together():
        if kind == "cuda" and torch.cuda.device_count() == 1:
            index = 0  # SLURM may show each task only its own
        if kind == "cuda" and index >= torch.cuda.device_count():
            raise JobError(
                f"rank {peers.rank} is number {index + 1} on a machine with {torch.cuda.device_count()} "
                "GPUs; start one rank for each GPU"
            )
    if kind == "cuda":
        gpus = peers.gather(str(torch.cuda.get_device_properties(index).uuid))
        if len(set(gpus)) < len(gpus):
            raise JobError(f"the {peers.size} ranks have {len(set(gpus))} GPUs; start one rank for each GPU")
    return Place(ProcessGroupStrategy(), _device(kind, index), dist.group.WORLD, peers)


def _on_xla(shards: int, peers: Peers) -> Place:
    try:
        is_mesh = shards > 1 or peers.size > 1
        strategy = XLAMeshStrategy(shards if shards > 1 else None) if is_mesh else XLADeviceStrategy()
    except (ImportError, ValueError) as error:
        raise JobError(str(error)) from error
    if strategy.world_size != peers.size:
        raise JobError(
            f"XLA's devices are on {strategy.world_size} host(s), but the command has {peers.size} rank(s); "
            "start it once on each TPU host, with srun or torchrun --nproc-per-node 1"
        )
    return Place(strategy, strategy.root_device, getattr(strategy, "mesh", None), peers)


def _call_on_rank[Result](kind: str, function: Callable[[Place], Result]) -> Result:
    peers = Peers()
    return function(Place(ProcessGroupStrategy(), _device(kind, peers.rank), dist.group.WORLD, peers))


def _device(kind: str, index: int) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
