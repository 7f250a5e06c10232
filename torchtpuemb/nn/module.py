"""The base class of the lone tables and the collection."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import nn

from torchtpuemb import _torch
from torchtpuemb.backends import backend_of, choose_backend, exchange_over
from torchtpuemb.backends.backend import Backend
from torchtpuemb.distributed.exchange import Exchange
from torchtpuemb.lookup import pipeline
from torchtpuemb.lookup.cohort import BagOptions, Cohorts
from torchtpuemb.lookup.output import Embeddings
from torchtpuemb.lookup.preparing import Prepared
from torchtpuemb.lookup.rehearsed import as_planned, takes_rehearsed
from torchtpuemb.lookup.transformed import look_up_plainly
from torchtpuemb.nn.holder import Holder, convert_weights, restack
from torchtpuemb.nn.homes import table_dtype
from torchtpuemb.nn.rehearsal import Rehearsal
from torchtpuemb.nn.report import Report, describe
from torchtpuemb.plan.planner import BoundFeature
from torchtpuemb.stock_optimizers import watch_stock_optimizers
from torchtpuemb.storage.rounding import HALF_DTYPES


class TableModule(nn.Module, ABC):
    """A module that stores tables and looks ids up in them."""

    _exchange: Exchange
    _sorted: Cohorts | None = None
    _number = 0  # tells the ranks which sharded module another is calling

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        owner = next(one for one in cls.__mro__ if "forward" in vars(one))
        if owner is cls or not (owner is nn.Module or issubclass(owner, TableModule)):  # it may be a mixin's
            cls.forward = takes_rehearsed(cls.forward)

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        """The export of a user's subclass derives from it, but is none of our modules: it trains no table."""
        is_ours = cls.__module__.startswith("torchtpuemb.nn.")
        return False if is_ours and getattr(other, "_is_exported", False) else NotImplemented

    @abstractmethod
    def _holders(self) -> Sequence[Holder]: ...

    @abstractmethod
    def _features(self) -> Sequence[BoundFeature]:
        """The features, each with the number of its table among `_holders`."""

    def _options(self) -> BagOptions:
        return BagOptions()

    def _declaration(self) -> Any:
        """A value that changes when `_features` or `_options` would."""

    def _place(
        self, device: Any, dtype: torch.dtype | None, shard_over: Any
    ) -> tuple[torch.dtype, torch.dtype | None, Backend]:
        """Note how the module is sharded. Return its tables' type, its outputs' if half, and its back end."""
        self._exchange = exchange_over(shard_over)
        backend, dtype = choose_backend(device, self._exchange), dtype or torch.get_default_dtype()
        if self._exchange.is_sharded:
            watch_stock_optimizers()
            if backend.holds_values:  # one rank alone may plan on `meta`
                self._number = next(self._exchange.module_numbers)
        self.register_load_state_dict_post_hook(_restack_assigned)
        return table_dtype(dtype), dtype if dtype in HALF_DTYPES else None, backend

    def _cohorts(self) -> Cohorts:
        holders, weights, key = self._holders(), [], [self._declaration()]
        with _torch.without_subclasses():  # or a stacked table would answer from Python
            for holder in holders:
                # Reading `weight` takes several times as long, and is needed only if something computes it.
                if (weight := _torch.own_parameters(holder).get("weight")) is None:
                    with _torch.with_subclasses():
                        weight = holder.weight
                weights.append(weight)
                key += (
                    id(weight),
                    weight.shape,
                    weight.dtype,
                    weight.device,
                    getattr(weight, "row_keys", None),
                )
                key += holder._table.settings, holder._half, holder._outputs
        if (cohorts := self._sorted) is None or cohorts.made_from != key:
            for holder, weight in zip(holders, weights, strict=True):
                holder._check_home(weight)
            tables = [holder.in_use(weight) for holder, weight in zip(holders, weights, strict=True)]
            self._sorted = cohorts = Cohorts(tables, self._features(), self._options())
            cohorts.made_from = None if cohorts.has_stand_ins else key
        return cohorts

    @_torch.never_compiled
    def _look_up(self, read_batch: Callable[[], Any]) -> Embeddings:
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            raise RuntimeError(
                "a lookup is planned on the host, so it cannot be traced by torch.jit or torch.export; "
                "trace te.export(model)"
            )
        if not _torch.is_transforming() and (cohorts := self._cohorts())[0].backend.holds_values:
            read_batch = as_planned(read_batch, cohorts.preparer.description)
            return pipeline.look_up(cohorts, read_batch, self._number, self.training)
        tables = [holder.in_use(holder.weight) for holder in self._holders()]
        return look_up_plainly(tables, self._features(), self._options(), read_batch())

    def preparer(self, *, rehearse: bool = False) -> Callable[..., Prepared]:
        """A function that does the host's share of a lookup ahead of time, in a thread or a worker.

        It takes the ids of a lookup, and the module takes its result in place of them.

        Args:
            rehearse: For a subclass whose `forward` computes its ids. The function then takes the arguments
                of that `forward`, and runs it on a copy without weights. So what `forward` does outside
                the module happens twice.
        """
        return self._rehearsal() if rehearse else self._plain_preparer()

    def _plain_preparer(self) -> Callable[..., Prepared]:
        """One that runs none of a subclass's code."""
        if not type(self).forward.__module__.startswith("torchtpuemb."):
            raise TypeError(
                f"{type(self).__name__} has a forward of its own; plan it with preparer(rehearse=True)"
            )
        return self._rehearsal()

    def _rehearsal(self) -> Rehearsal:
        ours = [module for module in self.modules() if isinstance(module, TableModule)]
        return Rehearsal(self, {module: module._cohorts() for module in ours})

    def describe(self, shards: int | None = None, *, tpu_layout: bool = False) -> Report:
        """Sizes of the tables and their slots, and counts from the latest lookup. It never communicates.

        Args:
            shards: Show the sizes for this many shards. Build on the `meta` device to try any size.
            tpu_layout: Show the sizes on a TPU, wherever the tables are.
        """
        return describe(self._holders(), self._sorted or [], shards or self._exchange.shards, tpu_layout)

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        convert_weights(self._holders(), fn)  # all at once, so that they can be stacked
        self._forget_replaced_weights()
        return super()._apply(fn, recurse)

    def _forget_replaced_weights(self) -> None:
        """Drop cohorts that would keep the memory of earlier weights alive."""
        current = {id(_torch.own_parameters(holder).get("weight")) for holder in self._holders()}
        if any(
            id(weight) not in current for cohort in self._sorted or () for weight in cohort.weights.values()
        ):
            self._sorted = None


def _restack_assigned(module: TableModule, _keys: Any) -> None:
    """Undo what `load_state_dict(assign=True)` does: it puts plain tensors in place of stacked ones."""
    alike = defaultdict(list)
    for holder in module._holders():
        if (weight := _torch.own_parameters(holder).get("weight")) is not None and not weight.is_meta:
            alike[
                table_dtype(weight.dtype), module._exchange.device_type or holder._output_device(weight)
            ].append(holder)
    for (dtype, device), holders in alike.items():
        restack(holders, dtype, choose_backend(device, module._exchange))
        backend_of(holders[0].weight.device).launch()  # until then, a copy may share its source's buffer
    module._forget_replaced_weights()
