"""Lightning's checkpoints of a model with sharded tables, as folders in the format of `te.checkpoint`."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

import torchtpuemb as te
from torchtpuemb import _xla
from torchtpuemb.checkpoint import directory, tree
from torchtpuemb.engines.stack import exchange_of

_TRAINER = "lightning"  # the extra that holds the loops, callbacks, schedulers and hyperparameters
_FOLDER = "torchtpuemb_folder"  # the key of a loaded checkpoint whose tensors are still on disk


@dataclass
class Note:
    """Text or bytes to save as an `extra`. They can be read back before there is a model to load."""

    content: str | bytes

    def state_dict(self) -> str | bytes:
        return self.content

    def load_state_dict(self, content: str | bytes) -> None:
        self.content = content

    @staticmethod
    def read(folder: Path, name: str) -> Any:
        extra = directory.read_manifest(folder)["extra"]
        if name not in extra:
            raise ValueError(f"{folder} has no {name!r} part; open it with te.checkpoint.load")
        return tree.decode(extra[name]["state"], str)


def has_sharded_tables(module: nn.Module) -> bool:
    return any(exchange_of(parameter).is_sharded for parameter in module.parameters())


def is_checkpoint_folder(path: Any) -> bool:
    return path is not None and Path(path, directory.MANIFEST).exists()


def on_host(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Copy the tensors one by one. torch_xla's batched copy does not know stacked tables."""
    return apply_to_collection(checkpoint, Tensor, lambda tensor: tensor.cpu(), allow_frozen=True)


class ShardedCheckpoints(Strategy):
    """Saves a folder if tables are sharded, else Lightning's usual file. It loads both."""

    lightning_module: Any

    def lightning_module_state_dict(self) -> dict[str, Any]:
        state = super().lightning_module_state_dict()
        self._weights_given = dict(state) if has_sharded_tables(self.lightning_module) else {}
        return state

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        path = Path(filepath)
        if not (path.is_file() if has_sharded_tables(self.lightning_module) else is_checkpoint_folder(path)):
            return self._save(checkpoint, filepath, storage_options)
        # A run that resumed on other shards replaces a file by a folder, or a folder by a file.
        new, old = (path.with_name(f"{path.name}.{age}") for age in ("new", "old"))
        self._save(checkpoint, new, storage_options)
        self.barrier()
        if self.is_global_zero:
            path.rename(old)
            new.rename(path)
            self.remove_checkpoint(old)

    def _save(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any) -> None:
        if not has_sharded_tables(self.lightning_module):
            return super().save_checkpoint(checkpoint, filepath, storage_options)
        if storage_options is not None or "://" in str(filepath):
            raise ValueError(f"sharded tables are saved to a local or mounted folder, not to {filepath}")
        given, self._weights_given = self._weights_given, {}
        weights = checkpoint["state_dict"]
        if weights.keys() != given.keys() or any(weights[name] is not given[name] for name in given):
            raise ValueError(
                "an on_save_checkpoint hook changed checkpoint['state_dict'], but sharded tables are saved "
                "straight from the module; keep its changes under another key"
            )
        rest = {key: value for key, value in checkpoint.items() if key != "state_dict"}
        if "optimizer_states" in rest:
            rest["optimizer_states"] = []  # Lightning looks for the key before it asks to load them
        if isinstance(settings := rest.get("hyper_parameters"), dict):
            # The next run has a mesh of its own, and loading would refuse to unpickle this one.
            rest["hyper_parameters"] = {k: None if _xla.is_mesh(v) else v for k, v in settings.items()}
        torch.save(on_host(rest), pickled := io.BytesIO())
        optimizer, others = self._optimizers_to_store() if "optimizer_states" in rest else (None, {})
        extra = {_TRAINER: Note(pickled.getvalue()), **others}
        te.checkpoint.save(filepath, self.lightning_module, optimizer, extra=extra)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        folder = Path(checkpoint_path)
        if not folder.is_dir():
            return super().load_checkpoint(checkpoint_path, weights_only)
        pickled = io.BytesIO(Note.read(folder, _TRAINER))
        return torch.load(pickled, weights_only=weights_only is not False) | {_FOLDER: folder}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if _FOLDER not in checkpoint:
            super().load_model_state_dict(checkpoint, strict)
        elif self.lightning_module.trainer.state.fn != TrainerFn.FITTING:  # else with the optimizer
            te.checkpoint.load(checkpoint[_FOLDER], self.lightning_module)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if _FOLDER not in checkpoint:
            return super().load_optimizer_state_dict(checkpoint)
        optimizer, others = self._optimizers_to_store()
        te.checkpoint.load(checkpoint[_FOLDER], self.lightning_module, optimizer, extra=others)

    def _optimizers_to_store(self) -> tuple[Any, dict[str, Any]]:
        """The optimizer of the tables, whose slots are streamed, and the others as extras."""
        ordered = sorted(self.optimizers, key=lambda optimizer: not hasattr(optimizer, "updates_rows"))
        others = {f"optimizer {number}": optimizer for number, optimizer in enumerate(ordered[1:], 1)}
        return next(iter(ordered), None), others


class OneDeviceStrategy(ShardedCheckpoints, SingleDeviceStrategy):
    """Lightning's `SingleDeviceStrategy`, which can also load the checkpoint of a sharded run."""

    strategy_name = "torchtpuemb_one_device"
