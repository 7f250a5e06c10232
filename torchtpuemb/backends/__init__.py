"""The back ends, which are the only code that knows what kind of device it is on. Each folder is one."""

import importlib
import pkgutil
import weakref
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist

from torchtpuemb.backends.backend import Backend
from torchtpuemb.distributed.exchange import UNSHARDED, Exchange, GroupExchange
from torchtpuemb.storage.runtime import runtime_class, runtime_classes, runtime_of

for _folder in pkgutil.iter_modules(__path__):
    if _folder.ispkg:
        importlib.import_module(f"{__name__}.{_folder.name}.backend")

backend_of = cast(Callable[[torch.device], Backend], runtime_of)
backend_class = cast(Callable[[torch.device], type[Backend]], runtime_class)
HOST = backend_of(torch.device("cpu"))

_exchanges: dict[int, Exchange] = {}  # by the id of the mesh or group, which they must not keep alive


def choose_backend(device: Any, exchange: Exchange) -> Backend:
    """The back end for new tables, from a module's `device=` argument."""
    if device is None:
        default = torch.get_default_device()
        device = default if default.type == "meta" else exchange.device_type or default
    runtime_class(torch.device(device)).start()
    backend = backend_of(torch.empty(0, device=device).device)  # which has its index
    backend.check_can_hold(exchange)
    return backend


def exchange_over(shard_over: Any) -> Exchange:
    """The exchange for a module's `shard_over=` argument. Each mesh or group has one."""
    if shard_over is None:
        return UNSHARDED
    if id(shard_over) not in _exchanges:
        _exchanges[id(shard_over)] = _new_exchange(shard_over)
        weakref.finalize(shard_over, _exchanges.pop, id(shard_over))
    return _exchanges[id(shard_over)]


def _new_exchange(shard_over: Any) -> Exchange:
    if isinstance(shard_over, dist.ProcessGroup):
        return GroupExchange(shard_over)
    for kind in runtime_classes():
        if exchange := kind.exchange_over(shard_over):
            return exchange
    raise TypeError(f"shard_over must be a torch_xla Mesh, a ProcessGroup or None, not {shard_over!r}")
