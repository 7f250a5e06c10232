"""What the lone table and the collection have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchtpuemb import _torch, _xla
from torchtpuemb.engines.exchange import exchange_over
from torchtpuemb.engines.stack import TableView, exchange_of
from torchtpuemb.nn import storage
from torchtpuemb.nn.groups import Binding, Groups, Options, fingerprint
from torchtpuemb.nn.report import Report, describe
from torchtpuemb.nn.requests import Request
from torchtpuemb.nn.stock_optimizers import watch_stock_optimizers
from torchtpuemb.nn.storage import Weighted


class TableModule(nn.Module, ABC):
    """A module that stores tables and looks ids up in them."""

    _grouped: tuple[Any, Groups] | None = None
    _number = 0  # tells the ranks which sharded module another is calling

    @abstractmethod
    def _holders(self) -> Sequence[Weighted]: ...

    @abstractmethod
    def _declaration(self) -> Any:
        """Anything that changes when `_bindings` would."""

    @abstractmethod
    def _bindings(self) -> tuple[Sequence[Binding], Options]: ...

    def _settle(
        self, device: Any, dtype: torch.dtype | None, shard_over: Any
    ) -> tuple[torch.dtype, torch.device]:
        """Note how the module was asked for, and return the type and device of its tables."""
        self._exchange = exchange_over(shard_over)
        dtype = dtype or torch.get_default_dtype()
        self._half = dtype if dtype in storage.HALF_DTYPES else None
        device = storage.resolve_device(device, self._exchange)
        if self._exchange.is_sharded and device.type != "meta":  # one rank alone may plan on `meta`
            self._number = next(self._exchange.module_numbers)
        if self._exchange.is_sharded:
            watch_stock_optimizers()
        self.register_load_state_dict_post_hook(_restore_storage)
        return storage.table_dtype(dtype), device

    def _groups(self) -> Groups:
        weights = [holder.table() for holder in self._holders()]
        with _torch.without_subclasses():  # or a stacked table would answer from Python
            key = (self._declaration(), fingerprint(weights))
        if self._grouped is None or self._grouped[0] != key:
            if not weights[0].is_meta and any(
                exchange_of(weight) is not self._exchange for weight in weights
            ):
                raise RuntimeError(
                    "a parameter that is sharded differently was assigned to a table; use weight.copy_()"
                )
            self._grouped = key, Groups(weights, *self._bindings())
        return self._grouped[1]

    @_torch.never_compiled
    def _look_up(self, make_batch: Callable[[], Any]) -> tuple[list[Request], list[list[Tensor]]]:
        if torch.jit.is_tracing():
            raise RuntimeError(
                "a lookup is planned on the host, so it cannot be traced; trace te.export(model)"
            )
        groups = self._groups()
        try:
            requests = groups.preparer.requests(make_batch(), learn_weights=torch.is_grad_enabled())
        except Exception as error:
            self._exchange.fail(error)
        blocks = groups.look_up(requests, self._number, counting=self.training)
        if self._half:
            blocks = [[block.to(self._half) for block in own] for own in blocks]
        return requests, blocks

    def describe(self, shards: int | None = None) -> Report:
        """Sizes of the tables and their slots, and counts from the latest lookup. It never communicates.

        Args:
            shards: Show the sizes for this many shards. Build on the `meta` device to try any size.
        """
        return describe(self._holders(), self._grouped and self._grouped[1], shards or self._exchange.shards)

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        weights = [holder.weight for holder in self._holders()]
        probe = fn(torch.empty(0, dtype=self._half or weights[0].dtype, device=weights[0].device))
        dtype = weights[0].dtype if probe.dtype in storage.HALF_DTYPES else storage.table_dtype(probe.dtype)
        device = storage.resolve_device(probe.device, self._exchange)
        if any((weight.dtype, weight.device) != (dtype, device) for weight in weights):
            storage.move(self._holders(), dtype, device, self._exchange)
            self._grouped = None
        elif device.type == "cpu" and probe.is_shared():
            for weight in weights:
                (weight.stack.buffer if isinstance(weight, TableView) else weight).share_memory_()
        self._half = probe.dtype if probe.dtype in storage.HALF_DTYPES else None
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_grouped": None}


def _restore_storage(module: TableModule, _keys: Any) -> None:
    """`load_state_dict(assign=True)` puts plain tensors in place of stacked and sharded ones."""
    weights = [holder.weight for holder in module._holders()]
    if any(weight.is_meta for weight in weights):
        return
    dtype = storage.table_dtype(weights[0].dtype)
    if dtype != weights[0].dtype or not storage.is_in_place(weights, module._exchange):
        device = storage.resolve_device(
            None if module._exchange.local_shards[1:] else weights[0].device, module._exchange
        )
        storage.move(module._holders(), dtype, device, module._exchange)
    elif weights[0].device.type == "xla":
        _xla.sync()  # until then, a table that was copied on XLA shares its source's buffer
