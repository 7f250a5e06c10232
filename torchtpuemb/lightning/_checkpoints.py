"""Lightning's checkpoints of a model with sharded tables, as folders in the format of `te.checkpoint`."""

import contextlib
import io
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from upath import UPath

import torchtpuemb as te
from torchtpuemb import _torch
from torchtpuemb._paths import AnyPath, as_path, check_writable, is_url, remove_file
from torchtpuemb.backends.xla import xla
from torchtpuemb.checkpoint import contents, directory, tree
from torchtpuemb.checkpoint.fit import Loaded
from torchtpuemb.checkpoint.reader import Reader
from torchtpuemb.checkpoint.restoring import restore
from torchtpuemb.lightning import _in_buckets, _replacing
from torchtpuemb.lightning._teardown import StaysOnDevice
from torchtpuemb.storage.runtime import fetch
from torchtpuemb.storage.view import exchange_of

_TRAINER = "lightning"  # the extra that holds the loops, callbacks, schedulers and hyperparameters
_AVERAGE = "average"  # the extra that holds the averaged model of a `WeightAveraging`
_UNAVERAGED = "current_model_state"  # where that callback moves the model's own state to


@dataclass
class Note:
    """Text or bytes to save as an `extra`."""

    content: str | bytes

    def state_dict(self) -> str | bytes:
        return self.content

    def load_state_dict(self, content: str | bytes) -> None:
        self.content = content


def _note(folder: AnyPath, manifest: directory.Manifest, name: str) -> Any:
    if name not in manifest["extra"]:
        raise ValueError(f"{folder} has no {name!r} part; open it with te.checkpoint.load")
    return tree.decode(manifest["extra"][name]["state"], str)


def has_sharded_tables(module: nn.Module) -> bool:
    return any(exchange_of(parameter).is_sharded for parameter in module.parameters())


def is_checkpoint_folder(path: Any) -> bool:
    has_query = is_url(path or "") and "?" in str(path)  # which no name can be added to
    return path is not None and not has_query and directory.has_checkpoint(as_path(path))


def warn_of(report: Loaded) -> None:
    """Say what a load that was not strict has left out, since its caller returns no report."""
    if not report.is_exact:
        rank_zero_warn(f"The checkpoint fits only in part:\n{report}")


def _on_host(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint with CPU tensors, copied one by one: torch_xla's batched copy knows no stacked table."""
    copied = apply_to_collection(checkpoint, Tensor, fetch, allow_frozen=True)
    if "state_dict" in copied:
        copied["state_dict"] = _torch.with_versions_of(checkpoint["state_dict"], copied["state_dict"])
    return copied


@contextlib.contextmanager
def _folder_for(path: AnyPath) -> Iterator[bool]:
    """Around the save of a folder that replaces whatever is at `path`: whether it is written in place."""
    if isinstance(path, UPath):
        yield True
        if path.is_file():
            remove_file(path)
    elif _replacing.is_folder(path):
        try:
            yield True
        finally:
            _replacing.remove_leftovers(path)
    else:
        with _replacing.drafting(path):
            yield False


class ShardedCheckpoints(Strategy):
    """A strategy that saves a folder if tables are sharded, else Lightning's usual file. It loads both.

    Either gets its name only when it is whole. Lightning would write a file to the system's temporary folder,
    and copy it over the old one from there.
    """

    incremental_saves = False  # whether a folder that is saved over, as last.ckpt is, takes only what changed

    lightning_module: Any
    _reader: Reader | None = None  # of the folder that is being loaded
    _latest_saved: Any = None

    def setup_optimizers(self, trainer: Trainer) -> None:
        with contents.team_of(self.lightning_module, {}).together():
            for saver in self._savers():
                if is_url(saver.dirpath or "") and self._has_usual_plugin:
                    check_writable(as_path(saver.dirpath or ""))  # now, and not after the first epoch
        super().setup_optimizers(trainer)

    @property
    def _has_usual_plugin(self) -> bool:
        return type(self.checkpoint_io) is TorchCheckpointIO

    def _savers(self) -> list[ModelCheckpoint]:
        callbacks = self.lightning_module.trainer.checkpoint_callbacks
        return [callback for callback in callbacks if isinstance(callback, ModelCheckpoint)]

    def _is_left_to_plugin(self, filepath: Any) -> bool:
        """Whether `filepath` is remote, or a user's `CheckpointIO` decides where and when to write it."""
        return is_url(filepath) or not (self._has_usual_plugin or is_checkpoint_folder(filepath))

    def _remove_remote_folder(self, filepath: Any) -> None:
        """Another plugin may know schemes that fsspec does not, so its URLs are left alone."""
        may_be_ours = self._has_usual_plugin or has_sharded_tables(self.lightning_module)
        if may_be_ours and self.is_global_zero and isinstance(path := as_path(filepath), UPath):
            directory.remove_checkpoint(path)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        state = super().lightning_module_state_dict()
        self._weights_given = dict(state) if has_sharded_tables(self.lightning_module) else {}
        return state

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if has_sharded_tables(self.lightning_module):
            if storage_options is not None:
                raise ValueError(
                    "sharded tables are saved by te.checkpoint.save, which has no storage_options"
                )
            self._save_folder(checkpoint, as_path(filepath))
        elif self.is_global_zero:
            on_host = checkpoint if self.root_device.type == "cpu" else _on_host(checkpoint)
            self._save_file(on_host, filepath, storage_options)
        self._latest_saved = filepath

    def _save_file(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any) -> None:
        if self._is_left_to_plugin(filepath):
            super().save_checkpoint(checkpoint, filepath, storage_options)
            return self._remove_remote_folder(filepath)
        if _replacing.is_folder(path := Path(filepath)) and not is_checkpoint_folder(path):
            raise IsADirectoryError(
                f"{path} is a folder that holds no checkpoint; remove it or save elsewhere"
            )
        with _replacing.drafting(path) as draft:
            super().save_checkpoint(checkpoint, draft, storage_options)
            self.checkpoint_io.teardown()  # waits for a plugin that writes in a thread

    def _save_folder(self, checkpoint: dict[str, Any], path: AnyPath) -> None:
        team = contents.team_of(self.lightning_module, {})
        with contextlib.ExitStack() as drafting:
            with team.together():
                pickled = self._trainer_state(checkpoint)
                decided = (pickled, drafting.enter_context(_folder_for(path))) if team.rank == 0 else None
            # As in Lightning's file, the first rank's loops and callbacks stand for all.
            pickled, is_in_place = team.gather(decided)[0]
            optimizer, others = (
                self._optimizers_to_store() if "optimizer_states" in checkpoint else (None, {})
            )
            folder = path if is_in_place or isinstance(path, UPath) else _replacing.draft_of(path)
            extra = {
                _TRAINER: Note(pickled),
                **others,
                **(self._average() if _UNAVERAGED in checkpoint else {}),
            }
            te.checkpoint.save(
                folder, self.lightning_module, optimizer, extra=extra, incremental=self.incremental_saves
            )
            with team.together():
                drafting.close()

    def _average(self) -> dict[str, nn.Module]:
        """The averaged model as an extra, if a callback has one."""
        callbacks = self.lightning_module.trainer.callbacks
        found = [
            _torch.averaged_model(callback) for callback in callbacks if isinstance(callback, WeightAveraging)
        ]
        return {_AVERAGE: found[0].module} if found and found[0] is not None else {}

    def _trainer_state(self, checkpoint: dict[str, Any]) -> bytes:
        """All of `checkpoint` but the model and the optimizers, pickled."""
        given, self._weights_given = self._weights_given, {}
        weights = checkpoint[_UNAVERAGED if _UNAVERAGED in checkpoint and self._average() else "state_dict"]
        if weights.keys() != given.keys() or any(weights[name] is not given[name] for name in given):
            raise ValueError(
                "an on_save_checkpoint hook changed checkpoint['state_dict'], but sharded tables are saved "
                "straight from the module; keep its changes under another key"
            )
        rest = {key: value for key, value in checkpoint.items() if key not in ("state_dict", _UNAVERAGED)}
        if "optimizer_states" in rest:
            rest["optimizer_states"] = []  # Lightning looks for the key before it asks to load them
        if isinstance(settings := rest.get("hyper_parameters"), dict):
            # The next run has a mesh of its own, and loading would refuse to unpickle this one.
            rest["hyper_parameters"] = {k: None if xla.is_mesh(v) else v for k, v in settings.items()}
        torch.save(_on_host(rest), pickled := io.BytesIO())
        return pickled.getvalue()

    def remove_checkpoint(self, filepath: Any) -> None:
        if self._is_left_to_plugin(filepath):
            self._remove_remote_folder(filepath)
            super().remove_checkpoint(filepath)
        elif self.is_global_zero:
            # Lightning moves a last.ckpt that is a link only after it has removed what that points to.
            for link in (Path(saver.last_model_path) for saver in self._savers()):
                if self._latest_saved and link.is_symlink() and link.resolve() == Path(filepath).resolve():
                    with _replacing.drafting(link) as draft:
                        draft.symlink_to(os.path.relpath(self._latest_saved, link.parent))
            _replacing.remove(Path(filepath))

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        module = nn.Module() if self.lightning_module is None else self.lightning_module
        checkpoint, self._reader = contents.team_of(module, {}).read_alike(
            checkpoint_path,
            lambda: self._open(checkpoint_path, weights_only),
            lambda found: found[1].manifest["files"] if found[1] else found[0].get("global_step"),
        )
        return checkpoint

    def _open(self, path: Any, weights_only: bool | None) -> tuple[dict[str, Any], Reader | None]:
        """A folder is held open, so that its weights come from the same save as its loops and schedulers."""
        if is_url(path) and (self._has_usual_plugin or has_sharded_tables(self.lightning_module)):
            path = str(path).removesuffix(f"/{directory.MANIFEST}")  # as `last_checkpoints` names a folder
            is_folder = is_checkpoint_folder(path)
        else:
            is_folder = not is_url(path) and (path := _replacing.current(Path(path))).is_dir()
        if not is_folder:
            return super().load_checkpoint(path, weights_only), None
        reader = Reader(path := as_path(path))
        pickled = io.BytesIO(_note(path, reader.manifest, _TRAINER))
        checkpoint = torch.load(pickled, weights_only=weights_only is not False)
        if self.lightning_module is not None and (average := self._average()):
            # The callback loads these, which changes nothing: the folder is read into both models afterwards.
            checkpoint["state_dict"] = average[_AVERAGE].state_dict()
            checkpoint[_UNAVERAGED] = self.lightning_module.state_dict()
        return checkpoint, reader

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self._reader is None:
            super().load_model_state_dict(checkpoint, strict)
        elif self.lightning_module.trainer.state.fn != TrainerFn.FITTING:  # else with the optimizer
            manifest = self._reader.manifest
            if average := manifest["extra"].get(_AVERAGE):  # which Lightning's file has as its weights
                self._reader.manifest = manifest | {"model": average["state"]}
            self._restore(self._reader, None, {})

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if self._reader is None:
            super().load_optimizer_state_dict(checkpoint)
        else:
            self._restore(self._reader, *self._optimizers_to_store())

    def _restore(self, reader: Reader, optimizer: Any, others: dict[str, Any]) -> None:
        self._reader, module, average = None, self.lightning_module, self._average()
        has_average = _AVERAGE in reader.manifest["extra"]
        warn_of(
            restore(
                reader, module, optimizer, others | (average if has_average else {}), module.strict_loading
            )
        )
        if average and not has_average:
            average[_AVERAGE].load_state_dict(module.state_dict())

    def _optimizers_to_store(self) -> tuple[Any, dict[str, Any]]:
        """The optimizer of the tables, and the others as extras."""
        ordered = sorted(self.optimizers, key=lambda optimizer: not hasattr(optimizer, "updates_rows"))
        others = {f"optimizer {number}": optimizer for number, optimizer in enumerate(ordered[1:], 1)}
        return next(iter(ordered), None), others


class OneDeviceStrategy(ShardedCheckpoints, SingleDeviceStrategy, StaysOnDevice):
    """Lightning's `SingleDeviceStrategy`, which can also load the checkpoint of a sharded run."""

    strategy_name = "torchtpuemb_one_device"


def _last_checkpoints(saver: ModelCheckpoint, trainer: Trainer, folder: Any) -> set[str] | None:
    if isinstance(trainer.strategy, ShardedCheckpoints) and isinstance(url := as_path(folder), UPath):
        return _in_buckets.last_checkpoints(saver, url)
    return None


_torch.help_to_find_last(ModelCheckpoint, _last_checkpoints)
