"""Strategies and callbacks for Lightning. On one CPU or GPU the stock `Trainer` needs none of them."""

from torchtpuemb.lightning._callbacks import ShardGuard, TableMonitor
from torchtpuemb.lightning._checkpoints import OneDeviceStrategy
from torchtpuemb.lightning._fabric import FabricStrategy
from torchtpuemb.lightning._mesh_strategy import XLAMeshStrategy
from torchtpuemb.lightning._plan_ahead import PlanAhead
from torchtpuemb.lightning._process_group import ProcessGroupStrategy
from torchtpuemb.lightning._xla_strategies import XLAAccelerator, XLADeviceStrategy

__all__ = [
    "FabricStrategy",
    "OneDeviceStrategy",
    "PlanAhead",
    "ProcessGroupStrategy",
    "ShardGuard",
    "TableMonitor",
    "XLAAccelerator",
    "XLADeviceStrategy",
    "XLAMeshStrategy",
]
