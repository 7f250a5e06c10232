"""Making, moving and filling the parameters of a module's tables."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchtpuemb import _torch, _xla
from torchtpuemb.engines import choice
from torchtpuemb.engines.exchange import Exchange, MeshExchange
from torchtpuemb.engines.memory import check_room
from torchtpuemb.engines.stack import TableView, allocate, copy_rows, exchange_of, fill_rows
from torchtpuemb.init import Initializer
from torchtpuemb.nn.stock_optimizers import watch_stock_optimizers
from torchtpuemb.traits import Traits, attach, traits_of

HALF_DTYPES = (torch.float16, torch.bfloat16)


class Weighted(nn.Module):
    """A module whose `weight` is a table, whichever parameter is assigned to it."""

    weight: Tensor
    _traits: Traits

    def table(self) -> Tensor:
        """`weight`, found faster."""
        weight = _torch.own_parameters(self).get("weight")
        return self.weight if weight is None else weight

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        theirs = traits_of(param) if name == "weight" and param is not None else None
        if theirs and theirs.keys is not self._traits.keys:
            raise ValueError(
                f"tables {self._traits.name!r} and {theirs.name!r} cannot be tied, since a keyed table's "
                "rows follow its own keys; give one table several features"
            )
        super().register_parameter(name, param)
        self._attach_traits()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._attach_traits()

    def _attach_traits(self) -> None:
        if (weight := _torch.own_parameters(self).get("weight")) is not None:
            own = traits_of(weight)  # a tied weight has them already
            self._traits = own if own and not own.is_stale else self._traits
            attach(weight, self._traits)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        # The weight is left out: `TableModule` moves it, together with those that it is stacked with.
        with _torch.parameter_hidden(self, "weight"):
            return super()._apply(fn, recurse)


def resolve_device(device: Any, exchange: Exchange) -> torch.device:
    on_mesh = isinstance(exchange, MeshExchange)
    if device is None:
        device = torch.get_default_device()
        device = "xla" if on_mesh and device.type != "meta" else device
    if str(device).startswith("xla"):
        _xla.device()
    device = torch.empty(0, device=device).device
    if device.type == "xla":
        _xla.check_can_hold_tables(device)
    if exchange.is_sharded and device.type != "meta" and on_mesh != (device.type == "xla"):
        raise ValueError(
            f"tables on XLA are sharded over a Mesh, and others over a ProcessGroup; these are on {device}"
        )
    return device


def table_dtype(dtype: torch.dtype) -> torch.dtype:
    """A half-precision model keeps float32 tables, whose small updates would otherwise be lost."""
    if dtype not in (*choice.TABLE_DTYPES, *HALF_DTYPES):
        raise TypeError(f"a table's dtype must be a floating-point type, not {dtype}")
    return torch.float32 if dtype in HALF_DTYPES else dtype


def empty_tables(
    shapes: Sequence[Sequence[int]], dtype: torch.dtype, device: torch.device, exchange: Exchange
) -> list[Tensor]:
    """Tables of one width are stacked on an accelerator, where each tensor costs its own operations."""
    size = sum(rows * dim for rows, dim in shapes) * dtype.itemsize
    check_room(size * len(exchange.local_shards) // exchange.shards, device)
    by_width = defaultdict(list)
    for table, (_, dim) in enumerate(shapes):
        by_width[dim].append(table)
    tables: dict[int, Tensor] = {}
    for dim, members in by_width.items():
        stacked = len(members) > 1 and not choice.is_fused(device)
        made = allocate(
            [shapes[table][0] for table in members], dim, dtype, device, exchange, stacked=stacked
        )
        tables.update(zip(members, made, strict=True))
    return [tables[table] for table in range(len(shapes))]


def initialize(weight: Tensor, initializer: Initializer) -> int:
    """Fill a table that is not on the meta device, and return the seed that was drawn for it."""
    if weight.is_meta:
        return 0
    seed = int(torch.randint(2**62, (), device="cpu"))
    fill_rows(weight, initializer.filler(weight.shape[0], weight.shape[1], seed))
    return seed


def move(holders: Sequence[Weighted], dtype: torch.dtype, device: torch.device, exchange: Exchange) -> None:
    """Store the weights anew, as they should be stored on `device`."""
    old = list({id(holder.weight): holder.weight for holder in holders}.values())
    moved = {}
    for weight, table in zip(
        old, empty_tables([weight.shape for weight in old], dtype, device, exchange), strict=True
    ):
        if not (weight.is_meta or table.is_meta):
            copy_rows(table, weight.detach())
        gradient = None if weight.grad is None or table.is_meta else _moved_gradient(weight, table)
        if {type(weight), type(table)} <= {nn.Parameter, Tensor} and {weight.device.type, device.type} <= {
            "cpu",
            "cuda",
        }:
            weight.grad, weight.data = None, table  # as torch does, so that an optimizer keeps hold of it
            moved[id(weight)] = weight
        else:
            moved[id(weight)] = nn.Parameter(table, weight.requires_grad)
            if traits := traits_of(weight):
                attach(weight, dataclasses.replace(traits, is_stale=True))
                watch_stock_optimizers()
        moved[id(weight)].grad = gradient
    for holder in holders:
        holder.weight = moved[id(holder.weight)]


def _moved_gradient(weight: Tensor, table: Tensor) -> Tensor:
    if exchange_of(weight).is_sharded or exchange_of(table).is_sharded:
        raise RuntimeError("a sharded table cannot be moved while it has a gradient; call zero_grad() first")
    return weight.grad.to(table.device, table.dtype)  # type: ignore[union-attr]


def is_in_place(weights: Sequence[Tensor], exchange: Exchange) -> bool:
    """Whether the weights are sharded and stacked as `empty_tables` would have them."""
    if weights[0].is_meta:
        return True
    if exchange.is_sharded:
        return all(exchange_of(weight) is exchange for weight in weights)
    plain_widths = [
        weight.shape[1]
        for weight in {id(w): w for w in weights}.values()
        if not isinstance(weight, TableView)
    ]
    return choice.is_fused(weights[0].device) or len(set(plain_widths)) == len(plain_widths)
