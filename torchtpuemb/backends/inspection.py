"""What `torchtpuemb check` can learn of a device."""

import platform
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch


class Findings(NamedTuple):
    """What a device compiled while it took some steps."""

    layouts: list[str]  # of the buffers that are as large as a table, as the compiler writes them
    oversized: list[str]  # the instructions that make such a value, other than by changing one in place
    fallbacks: list[str]  # the operations that were handed to the CPU


class Inspection:
    """A look into one kind of device. This base class is for those that compile no programs.

    Args:
        folder: For the compiler's output. An inspection has to be made before its device starts.
    """

    # The values that a table needs on each shard so that nothing else is as large. 0 if nothing is compiled.
    table_elements = 0

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def start(self, device: torch.device) -> str:
        """Get the started device ready, and return its name."""
        return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({platform.machine()})"

    def findings(self, action: Callable[[], object], elements: int) -> Findings:
        """Run `action`, which uses tables of at least `elements` values on each shard."""
        raise NotImplementedError
