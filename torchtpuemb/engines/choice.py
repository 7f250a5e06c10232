"""Which engine serves a device."""

import torch
from torch import Tensor

from torchtpuemb.engines.cpu.engine import CpuEngine
from torchtpuemb.engines.engine import Engine
from torchtpuemb.engines.stack import exchange_of
from torchtpuemb.engines.tensor import TensorEngine
from torchtpuemb.plan.layout import Layout

TABLE_DTYPES = (torch.float32, torch.float64)


def is_fused(device: torch.device) -> bool:
    return device.type == "cpu"


def engine_class(device: torch.device) -> type[Engine]:
    return CpuEngine if is_fused(device) else TensorEngine


def engine_for(table: Tensor, layout: Layout) -> Engine:
    """An engine for tables like `table`, laid out by `layout`."""
    return engine_class(table.device)(layout, table.shape[1], table.dtype, table.device, exchange_of(table))
