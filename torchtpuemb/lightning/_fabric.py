"""Lightning Fabric over several processes, with tables sharded between them."""

from dataclasses import dataclass, field
from typing import Any

from lightning.fabric.strategies import DDPStrategy
from torch import nn

import torchtpuemb as te
from torchtpuemb import _torch
from torchtpuemb.checkpoint import contents, tree
from torchtpuemb.checkpoint.reader import Reader
from torchtpuemb.checkpoint.restoring import restore, with_latest
from torchtpuemb.lightning._checkpoints import has_sharded_tables, is_checkpoint_folder, warn_of
from torchtpuemb.transfer.catalog import tables_of

_INDEX = "fabric"  # the extra that holds an `_Index`


@dataclass
class _Index:
    """Which entries of Fabric's state are the model and the optimizer, and those that are plain values.

    All other entries are extras.
    """

    model: str | None
    optimizer: str | None
    values: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, state: dict[str, Any]) -> "_Index":
        return cls(
            next((name for name, value in state.items() if _has_tables(value)), None),
            next((name for name, value in state.items() if hasattr(value, "updates_rows")), None),
            {name: value for name, value in state.items() if not hasattr(value, "load_state_dict")},
        )

    def extras(self, state: dict[str, Any]) -> dict[str, Any]:
        stateful = {name: value for name, value in state.items() if hasattr(value, "load_state_dict")}
        return {name: value for name, value in stateful.items() if name not in (self.model, self.optimizer)}

    def state_dict(self) -> dict[str, Any]:
        return vars(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def _has_tables(value: Any) -> bool:
    return isinstance(value, nn.Module) and bool(tables_of(value))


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
        index: Any = _Index.of(state)
        # As in Fabric's file, the first rank stands for all, but for tables and their slots.
        extra = {
            name: value
            for name, value in (index.extras(state) | {_INDEX: index}).items()
            if self.is_global_zero or _has_tables(value) or hasattr(value, "updates_rows")
        }
        te.checkpoint.save(path, state[index.model], state.get(index.optimizer), extra=extra)

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if not is_checkpoint_folder(path):
            return super().load_checkpoint(path, state, strict, weights_only)
        if isinstance(state, nn.Module):
            warn_of(te.checkpoint.load(path, state, strict=strict))
            return {}
        if not isinstance(state, dict):
            raise TypeError(
                f"{path} has sharded tables, which are loaded in place; give fabric.load the model"
            )
        team = contents.team_of(nn.Module(), state)
        return with_latest(path, team, lambda reader: _load_entries(reader, state, strict))


def _load_entries(reader: Reader, state: dict[str, Any], strict: bool) -> dict[str, Any]:
    """Load Fabric's `state` in place, and return the saved values that it has no key for."""
    wanted = _Index.of(state)
    saved: Any = _Index(wanted.model, wanted.optimizer)  # unless the folder says
    if entry := reader.manifest["extra"].get(_INDEX):
        saved.load_state_dict(tree.decode(entry["state"], reader.read))
    if strict and (missing := wanted.values.keys() - saved.values):
        raise KeyError(
            f"the checkpoint in {reader.directory} lacks {sorted(missing)}; strict=False loads what fits"
        )
    if saved.model not in state:
        reader.manifest = reader.manifest | {"model": {"dict": []}}
    model = state.get(saved.model, nn.Module())
    warn_of(restore(reader, model, state.get(saved.optimizer), saved.extras(state), strict))
    state.update({name: saved.values.pop(name) for name in wanted.values if name in saved.values})
    return saved.values
