"""Keeping a computation out of the caller's `torch.autocast`."""

import contextlib
from typing import Any

import torch


def without_autocast(device_type: str) -> contextlib.AbstractContextManager[Any]:
    """A block in which products keep the precision of their operands."""
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return contextlib.nullcontext()
