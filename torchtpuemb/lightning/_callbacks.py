"""Callbacks that watch over a model's tables."""

from typing import Any

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from torchtpuemb import _torch
from torchtpuemb.backends.xla.mesh import MeshExchange
from torchtpuemb.distributed.exchange import GroupExchange
from torchtpuemb.lightning._checkpoints import is_checkpoint_folder
from torchtpuemb.lightning._mesh_strategy import XLAMeshStrategy
from torchtpuemb.lightning._process_group import ProcessGroupStrategy
from torchtpuemb.lightning._teardown import follow_move
from torchtpuemb.nn.module import TableModule
from torchtpuemb.storage.view import exchange_of
from torchtpuemb.transfer.catalog import tables_of

_STRATEGY_FOR = {MeshExchange: XLAMeshStrategy, GroupExchange: ProcessGroupStrategy}


class ShardGuard(Callback):
    """A callback that keeps Lightning's own strategies from damaging tables.

    It refuses one that would broadcast, average or move a sharded table. When one moves other tables at the
    end of `fit`, it lets the optimizers follow. The package's `lightning.pytorch.callbacks_factory` entry
    point adds one to every `Trainer`.
    """

    def __init__(self) -> None:
        self._trained: dict[str, Tensor] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._check(trainer, pl_module)
        strategy = trainer.strategy
        if is_overridden("configure_model", pl_module) and _may_damage_shards(strategy):
            # No hook comes between building the tables there and the strategy's moving or broadcasting them.
            def checked_setup(trainer: Trainer) -> None:
                del strategy.setup
                self._check(trainer, pl_module)
                strategy.setup(trainer)

            strategy.setup = checked_setup  # type: ignore[method-assign]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trained = dict(pl_module.named_parameters()) if tables_of(pl_module) else {}

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._trained:
            follow_move(trainer.optimizers, self._trained, pl_module)
        self._trained = {}

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._trained = {}
        if isinstance(exception, IsADirectoryError) and is_checkpoint_folder(trainer.ckpt_path):
            exception.add_note(
                f"This is the checkpoint of a sharded run, which {type(trainer.strategy).__name__} cannot "
                "load; on one CPU or GPU, use strategy=torchtpuemb.lightning.OneDeviceStrategy(device)"
            )

    def _check(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for name, parameter in pl_module.named_parameters():
            needed = _STRATEGY_FOR.get(type(exchange_of(parameter)))
            if needed and not isinstance(trainer.strategy, needed):
                # Lightning tears down after an error, and that would move the table too.
                trainer.strategy.teardown = lambda: None  # type: ignore[method-assign]
                raise ValueError(
                    f"{type(trainer.strategy).__name__} would damage the sharded table {name!r}; "
                    f"use torchtpuemb.lightning.{needed.__name__}"
                )


def _may_damage_shards(strategy: Strategy) -> bool:
    """Whether `strategy` is not for sharded tables, though a process group or XLA is there to build one."""
    can_shard = (dist.is_available() and dist.is_initialized()) or strategy.root_device.type == "xla"
    return can_shard and not isinstance(strategy, tuple(_STRATEGY_FOR.values()))


class TableMonitor(Callback):
    """Logs what `describe()` knows of the latest lookup, every `log_every_n_steps` steps."""

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if not interval or trainer.global_step % interval or _torch.is_accumulating(trainer):
            return
        figures: dict[str, float] = {}
        for path, module in pl_module.named_modules():
            if isinstance(module, TableModule):
                report = module.describe()
                for name in ("padding_waste", "shard_balance", "compiles"):
                    figures[f"{path}/{name}"] = getattr(report, name)
                for table in report.tables:
                    for name in ("ids", "distinct_ids", "bytes"):
                        figures[f"{path}/{table.name}/{name}"] = getattr(table, name)
                for keyed in report.keyed:
                    for name in ("occupancy", "admissions", "evictions", "misses"):
                        figures[f"{path}/{keyed.name}/{name}"] = getattr(keyed, name)
        for logger in trainer.loggers:
            logger.log_metrics(figures, step=trainer.global_step)
