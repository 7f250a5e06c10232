"""Lightning Fabric over several processes, with tables sharded between them."""

import contextlib
from dataclasses import dataclass
from typing import Any

from lightning.fabric.strategies import DDPStrategy
from torch import nn
from torch.optim import Optimizer

import torchtpuemb as te
from torchtpuemb import _torch
from torchtpuemb._paths import as_path
from torchtpuemb.checkpoint import tree
from torchtpuemb.checkpoint.reader import Reader
from torchtpuemb.lightning._checkpoints import has_sharded_tables, is_checkpoint_folder
from torchtpuemb.transfer.catalog import tables_of

_VALUES = "fabric"  # the extra that holds the entries without a `state_dict`


@dataclass
class _Values:
    entries: dict[str, Any]

    def state_dict(self) -> dict[str, Any]:
        return self.entries

    def load_state_dict(self, entries: dict[str, Any]) -> None:
        self.entries = entries


class FabricStrategy(DDPStrategy):
    """Fabric's `DDPStrategy`, but only the dense layers are replicated and averaged.

    Build the tables after `fabric.launch()`, with `shard_over=torch.distributed.group.WORLD`. `fabric.save`
    then writes a folder in the format of `te.checkpoint`, which `fabric.load` opens on any number of ranks.
    """

    def setup_module(self, module: nn.Module) -> Any:
        return te.distributed_data_parallel(module, **_torch.fabric_ddp_options(self))

    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        if not any(isinstance(value, nn.Module) and has_sharded_tables(value) for value in state.values()):
            return super().save_checkpoint(path, state, storage_options, filter)
        if storage_options is not None or filter:
            raise ValueError(
                "sharded tables are saved by te.checkpoint.save, which has no filter or storage_options"
            )
        model, optimizer, extra, values = _sorted(state)
        # As in Fabric's file, the first rank's stand for all.
        others = extra | {_VALUES: _Values(values)}
        own = {name: value for name, value in others.items() if self.is_global_zero or _is_everyones(value)}
        te.checkpoint.save(path, model, optimizer, extra=own, incremental=True)

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if not is_checkpoint_folder(path):
            return super().load_checkpoint(path, state, strict, weights_only)
        if isinstance(state, nn.Module):
            te.checkpoint.load(path, state, strict=strict)
            return {}
        if not isinstance(state, dict):
            raise TypeError(
                f"{path} has sharded tables, which are loaded in place; give fabric.load the model"
            )
        model, optimizer, extra, values = _sorted(state)
        with contextlib.closing(Reader(as_path(path))) as reader:
            entry = reader.manifest["extra"].get(_VALUES)
        if strict and (missing := values.keys() - (tree.entries(entry["state"]) if entry else {})):
            raise KeyError(f"the checkpoint in {path} lacks {sorted(missing)}; strict=False loads what fits")
        saved = _Values({})
        te.checkpoint.load(
            path, model, optimizer, extra=extra | ({_VALUES: saved} if entry else {}), strict=strict
        )
        state.update({name: saved.entries.pop(name) for name in values if name in saved.entries})
        return saved.entries


def _is_everyones(value: Any) -> bool:
    """Whether it may have a share of a sharded table or of its slots."""
    return isinstance(value, nn.Module | Optimizer)


def _sorted(state: dict[str, Any]) -> tuple[nn.Module, Optimizer | None, dict[str, Any], dict[str, Any]]:
    """The first module with tables, the optimizer of those, the other objects with a state, and the rest."""
    model = next(
        (value for value in state.values() if isinstance(value, nn.Module) and tables_of(value)), None
    )
    if model is None:
        raise ValueError(f"none of {list(state)} is a module with tables, which this checkpoint is of")
    optimizer = next((value for value in state.values() if hasattr(value, "updates_rows")), None)
    rest = {name: value for name, value in state.items() if value is not model and value is not optimizer}
    extra = {name: value for name, value in rest.items() if hasattr(value, "load_state_dict")}
    return model, optimizer, extra, {name: value for name, value in rest.items() if name not in extra}
