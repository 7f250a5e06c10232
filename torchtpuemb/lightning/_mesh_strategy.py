"""Lightning on an SPMD mesh, of one host or several."""

import contextlib
import datetime
import itertools
import warnings
import zlib
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor, nn
from torchmetrics import Metric

from torchtpuemb import _torch
from torchtpuemb.backends import exchange_over
from torchtpuemb.backends.xla import xla
from torchtpuemb.backends.xla.batches import global_batch, map_leaves, own_rows, tensors_in
from torchtpuemb.bags import Bags
from torchtpuemb.lightning._checkpoints import _on_host, has_sharded_tables
from torchtpuemb.lightning._in_step import InStep, stop_repeating
from torchtpuemb.lightning._plan_ahead import PlanAhead
from torchtpuemb.lightning._xla_strategies import XLADeviceStrategy
from torchtpuemb.lookup.preparing import Prepared
from torchtpuemb.nn.module import TableModule
from torchtpuemb.storage.runtime import fetch

_REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "avg": torch.mean, "min": torch.amin, "max": torch.amax}


@ParallelStrategy.register  # Lightning asks only those for the arguments of a sampler
class XLAMeshStrategy(XLADeviceStrategy):
    """All XLA devices as one SPMD program. Build the tables with `shard_over=strategy.mesh`.

    The module sees the global batch, whose tensors are split over the devices along their first axis.
    Create the strategy before anything else uses XLA. On several hosts, run the same script on each: a host
    is then a rank, and loads its own examples.

    Args:
        shards: How many devices all hosts have. Without a TPU, XLA's CPU device makes that many.
        timeout: How long a host waits for the others, if the strategy has to start their process group.
    """

    strategy_name = "torchtpuemb_xla_mesh"

    def __init__(self, shards: int | None = None, *, timeout: datetime.timedelta | None = None) -> None:
        self.mesh = xla.mesh(shards)
        self._spmd = xla.Spmd(self.mesh)
        super().__init__()
        self.parallel_devices = [self.root_device]
        self.is_distributed = self._spmd.hosts > 1  # Lightning then gives loaders a `DistributedSampler`
        if self.is_distributed and not dist.is_initialized():
            dist.init_process_group("gloo", "xla://", timeout)
        self._exchange = exchange_over(self.mesh)
        self._team = self._exchange.team
        self._cuts: set[tuple[int, ...]] = set()  # of the current batch
        self.global_rank = self.node_rank = self._team.rank
        self.world_size = self._team.size
        if self.is_distributed:
            rank_zero_only.rank = self.global_rank  # type: ignore[attr-defined]
            warnings.filterwarnings("ignore", "Using `DistributedSampler`")  # ours repeats no example

    # Ranks

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._team.largest([0])

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return (
            obj if self._is_global(obj) else self._team.gather(obj if self.global_rank == src else None)[src]
        )

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return tensor if self._is_global(tensor) else torch.stack(self._team.gather(tensor.detach()))

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self._is_global(tensor):
            return tensor
        name = str(getattr(reduce_op, "name", reduce_op or "sum")).lower()
        if name not in _REDUCTIONS:
            raise ValueError(f"reduce_op must be one of {', '.join(_REDUCTIONS)}, not {reduce_op!r}")
        of_hosts = self.all_gather(torch.as_tensor(tensor))
        if name in ("mean", "avg") and not of_hosts.is_floating_point():
            of_hosts = of_hosts.double()
        reduced = _REDUCTIONS[name](of_hosts, 0)  # type: ignore[operator]
        return reduced if isinstance(tensor, Tensor) else reduced.item()

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return (min if all else max)(self._team.gather(bool(decision)))

    def _is_global(self, value: Any) -> bool:
        """Whether `value` stands for all hosts already, as a tensor on the mesh does."""
        if not (self.is_distributed and isinstance(value, Tensor) and xla.holds(value)):
            return not self.is_distributed
        # Lightning moves a host's own value to the mesh before it asks for it to be gathered or reduced.
        xla.wait()
        if not xla.is_split(value):
            own = fetch(value.detach()).contiguous().flatten().view(torch.uint8).numpy()
            if len(set(self._team.gather(zlib.crc32(own)))) > 1:
                raise ValueError(
                    "a tensor on the mesh stands for all hosts, but each has given another to "
                    "self.all_gather or self.log(sync_dist=True); give a host's own value, on the CPU, to "
                    "trainer.strategy.all_gather or trainer.strategy.reduce"
                )
        return True

    # The model

    def setup(self, trainer: Trainer) -> None:
        if self.is_distributed:
            self._copy_from_first_host(self.lightning_module)
            for module in self.lightning_module.modules():
                if isinstance(module, Metric):  # it sees the global batch, and would add up the hosts' copies
                    module.distributed_available_fn = bool
        super().setup(trainer)

    @torch.no_grad()
    def _copy_from_first_host(self, model: nn.Module) -> None:
        """XLA takes the dense layers of all hosts to be equal, and does not check."""
        holders = [module for module in model.modules() if isinstance(module, TableModule)]
        of_tables = {id(tensor) for holder in holders for tensor in _state_of(holder)}
        for tensor in _state_of(model):
            if id(tensor) not in of_tables and not nn.parameter.is_lazy(tensor):
                tensor.copy_(self._team.broadcast(fetch(tensor.detach()).contiguous(), 0))

    def block_backward_sync(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # gradients are those of the global batch already

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if self.is_distributed:  # the first host writes it, but to read a tensor may run a program on all
            xla.wait()
            streamed = ("state_dict", "optimizer_states") if has_sharded_tables(self.lightning_module) else ()
            checkpoint = checkpoint | _on_host({k: v for k, v in checkpoint.items() if k not in streamed})
        super().save_checkpoint(checkpoint, *args, **kwargs)

    # Batches

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def process_dataloader(self, dataloader: Any) -> Any:
        if not self.is_distributed:
            return dataloader
        if isinstance(dataloader, PlanAhead):  # Lightning gives a sampler only to a bare `DataLoader`
            batches = _torch.as_trainer_loads(self.lightning_module.trainer, dataloader.batches).batches
            dataloader = PlanAhead(batches, dataloader.prepare, dataloader.depth, threads=dataloader.threads)
        stop_repeating(dataloader)
        return InStep(dataloader, self._team)

    def batch_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if self.is_distributed:
            map_leaves(batch, _MovesItself, _refuse)
            self._exchange.heard_cuts = self._cuts = set()  # type: ignore[attr-defined]
            return super().batch_to_device(global_batch(batch, self.mesh), *args, **kwargs)
        batch = super().batch_to_device(batch, *args, **kwargs)
        for tensor in tensors_in(batch):
            # XLA would pad an uneven split, so such a tensor stays whole on every device.
            if xla.holds(tensor) and tensor.dim() and len(tensor) % self._spmd.shards == 0:
                self._spmd.mark(tensor)
        return batch

    def _handed_back(self, predictions: Any) -> Any:
        if self.is_distributed:  # its own, as under DDP
            return own_rows(predictions, self._exchange, self._cut_of)
        return super()._handed_back(predictions)

    def _cut_of(self, total: int) -> tuple[int, ...] | None:
        """How many of `total` rows each host gave, if a tensor or a lookup of this batch had so many."""
        cuts = sorted(cut for cut in self._cuts if sum(cut) == total)
        if len(cuts) > 1:
            raise ValueError(
                f"a prediction has {total} rows, which the hosts gave as {cuts[0]} to one part of the batch "
                f"and as {cuts[1]} to another; return te.local_batch of it from predict_step"
            )
        return cuts[0] if cuts else None


def _state_of(module: nn.Module) -> Any:
    return itertools.chain(module.parameters(), module.buffers())


class _ByMethod(type):
    def __instancecheck__(cls, value: Any) -> bool:
        is_handled = isinstance(value, Tensor | Bags | Prepared) and not getattr(value, "is_nested", False)
        return callable(getattr(value, "to", None)) and not is_handled


class _MovesItself(metaclass=_ByMethod):
    """Anything else that Lightning would move by its `to`, as if all hosts had the same."""


def _refuse(part: Any) -> None:
    raise TypeError(
        f"a {type(part).__name__} in a batch cannot be joined with those of the other hosts; "
        "give plain tensors, and ragged ids as te.Bags"
    )
