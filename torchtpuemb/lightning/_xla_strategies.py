"""Lightning on one XLA device, with or without a TPU."""

import warnings
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning_utilities import apply_to_collection
from torch import Tensor

from torchtpuemb.backends.xla import xla
from torchtpuemb.backends.xla.backend import keep_host_copy
from torchtpuemb.backends.xla.batches import tensors_in
from torchtpuemb.lightning._checkpoints import OneDeviceStrategy
from torchtpuemb.storage.runtime import fetch


class XLAAccelerator(Accelerator):
    """Whatever device torch_xla has. Lightning's own accelerator refuses XLA's CPU device."""

    def setup_device(self, device: torch.device) -> None:
        """The strategy has started XLA already."""

    def teardown(self) -> None:
        xla.wait()

    def get_device_stats(self, device: Any) -> dict[str, Any]:
        return {"compiles": xla.compiles()}

    @staticmethod
    def parse_devices(devices: Any) -> int:
        if devices not in (1, "1", "auto"):
            raise ValueError(
                f"devices={devices!r}: leave it out, and use XLAMeshStrategy for several devices"
            )
        return 1

    @staticmethod
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        return [xla.device()]

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def is_available() -> bool:
        return xla.is_installed()

    @staticmethod
    def name() -> str:
        return "torchtpuemb_xla"


class XLADeviceStrategy(OneDeviceStrategy):
    """One XLA device: `Trainer(strategy=XLADeviceStrategy())`. The model stays there afterwards."""

    strategy_name = "torchtpuemb_xla_device"

    def __init__(self) -> None:
        # Lightning says this of every accelerator but its own, and its advice would be an error here.
        warnings.filterwarnings("ignore", "TPU available but not used")
        super().__init__(xla.device(), XLAAccelerator())

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        # XLA tensors fail in inference mode, which Lightning avoids only for its own XLA accelerator.
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            loop.inference_mode = False
        if isinstance(self.precision_plugin, MixedPrecision):
            if self.precision_plugin.precision != "bf16-mixed":
                raise ValueError("XLA's mixed precision is bfloat16: use precision='bf16-mixed'")
            self.precision_plugin.device = "xla"  # the Trainer takes every device but the CPU for CUDA

    def batch_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        moved = super().batch_to_device(batch, *args, **kwargs)
        originals, copies = tensors_in(batch), tensors_in(moved)
        for original, sent in zip(originals, copies, strict=True) if len(originals) == len(copies) else ():
            if (
                original.is_cpu
                and sent is not original
                and not original.is_floating_point()
                and self._only_moves()
            ):
                keep_host_copy(sent, original)  # they may be ids, which a lookup needs on the host
        return moved

    def _only_moves(self) -> bool:
        """Whether Lightning's own hook moves the batch. The user's may change the values too."""
        hosts = (self.lightning_module, self.lightning_module and self.lightning_module.trainer.datamodule)
        return not any(host and is_overridden("transfer_batch_to_device", host) for host in hosts)

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        xla.wait()  # or each tensor would run the pending program for itself
        super().save_checkpoint(*args, **kwargs)

    def backward(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().backward(*args, **kwargs)
        # Otherwise accumulated batches pile up in one graph, which differs with their number.
        xla.sync()
        return loss

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        result = super().optimizer_step(*args, **kwargs)
        xla.sync()  # a stock optimizer does not do it
        return result

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return _launched(super().validation_step(*args, **kwargs))

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return _launched(super().test_step(*args, **kwargs))

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._handed_back(_launched(super().predict_step(*args, **kwargs)))

    def _handed_back(self, predictions: Any) -> Any:
        if not self.lightning_module.trainer.predict_loop.return_predictions:
            return predictions
        # Lightning would move them with `cpu()`, which on a mesh compiles a program for each batch.
        return apply_to_collection(predictions, Tensor, fetch, allow_frozen=True)


def _launched(result: Any) -> Any:
    xla.sync()
    return result
