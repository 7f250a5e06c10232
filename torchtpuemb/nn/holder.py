"""The module that has a table as its `weight`, and how such weights are made and moved."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchtpuemb import _torch
from torchtpuemb.backends import backend_of, choose_backend
from torchtpuemb.backends.backend import Backend
from torchtpuemb.distributed.exchange import Exchange
from torchtpuemb.init import Initializer
from torchtpuemb.keys.tensors import keys_of, with_keys
from torchtpuemb.lookup.cohort import TableInUse
from torchtpuemb.stock_optimizers import watch_stock_optimizers
from torchtpuemb.storage.stack import TABLE_DTYPES
from torchtpuemb.storage.view import TableView, empty_tables, exchange_of, span_of
from torchtpuemb.table import EmbeddingTable, Quantization, mark_moved, table_of

HALF_DTYPES = (torch.float16, torch.bfloat16)
QUANTIZATION = "simulated_quantization"  # its key in a `state_dict`, which has one only if there is any


class Holder(nn.Module):
    """A module whose `weight` is a table, whichever parameter is assigned to it."""

    weight: Tensor
    _table: EmbeddingTable
    _exchange: Exchange  # how it was asked to be sharded, which a weight on the meta device does not show
    _half: torch.dtype | None = None  # the type of its outputs, in a half-precision model

    def in_use(self, weight: Tensor) -> TableInUse:
        return TableInUse(self._table, weight, None, self._half)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight" and param is not None:
            table = table_of(param)  # a tied weight is one already
            is_own = table is not None and (table.lock, table.name) == (self._table.lock, self._table.name)
            if table and not is_own and (table.is_keyed or self._table.is_keyed):
                raise ValueError(
                    f"tables {self._table.name!r} and {table.name!r} cannot be tied, since a keyed table's "
                    "rows follow its own keys; give one table several features"
                )
            self._table = table or self._table.with_weight(param)
        super().register_parameter(name, param)

    def _initialize(self, initializer: Initializer) -> int:
        """Fill the table, and return the seed that was drawn for it."""
        seed = int(torch.randint(2**62, (), device="cpu"))
        span_of(self.weight).fill(initializer.filler(self.weight.shape[0], self.weight.shape[1], seed))
        return seed

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        convert_weights([self], fn)
        with _torch.parameter_hidden(self, "weight"):
            return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if quantization := self._table.settings.quantization:
            destination[prefix + QUANTIZATION] = torch.tensor(quantization, dtype=torch.float64, device="cpu")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        saved = state_dict.pop(prefix + QUANTIZATION, None)  # torch has made a copy of the dict
        super()._load_from_state_dict(state_dict, prefix, *args)
        if f"{prefix}weight" in state_dict:
            self._table.note_load(read_quantization(saved))


def read_quantization(saved: Tensor | None) -> Quantization | None:
    if saved is None:
        return None
    lower, upper, buckets = saved.tolist()
    return lower, upper, round(buckets)


def table_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of a model's tables. A half-precision one has float32 tables, to keep small updates."""
    if dtype not in (*TABLE_DTYPES, *HALF_DTYPES):
        raise TypeError(f"a table's dtype must be a floating-point type, not {dtype}")
    return torch.float32 if dtype in HALF_DTYPES else dtype


def empty_weights(
    shapes: Sequence[Sequence[int]], dtype: torch.dtype, backend: Backend, exchange: Exchange
) -> list[Tensor]:
    """Tables whose values are not set, with those of one width stacked if the back end prefers that."""
    size = sum(length * dim for length, dim in shapes) * dtype.itemsize
    backend.check_room(size * len(exchange.local_shards) // exchange.shards)
    by_width = defaultdict(list)
    for number, (_, dim) in enumerate(shapes):
        by_width[dim].append(number)
    weights: dict[int, Tensor] = {}
    for dim, members in by_width.items():
        lengths, stacked = (
            [shapes[number][0] for number in members],
            len(members) > 1 and backend.stacks_tables,
        )
        weights.update(
            zip(members, empty_tables(lengths, dim, dtype, backend, exchange, stacked=stacked), strict=True)
        )
    return [weights[number] for number in range(len(shapes))]


def convert_weights(holders: Sequence[Holder], convert: Callable[[Tensor], Tensor]) -> None:
    """Do to the weights what `to()` and its relatives do to a parameter by `convert`."""
    moving = defaultdict(list)
    for holder in holders:
        if (weight := _torch.own_parameters(holder).get("weight")) is None:  # it is parametrized
            continue
        probe = convert(torch.empty(0, dtype=holder._half or weight.dtype, device=weight.device))
        holder._half = probe.dtype if probe.dtype in HALF_DTYPES else None
        dtype = weight.dtype if holder._half else table_dtype(probe.dtype)
        if (weight.dtype, weight.device) != (dtype, probe.device):
            moving[dtype, choose_backend(probe.device, holder._exchange)].append(holder)
        elif backend_of(probe.device).is_shared(probe):
            span_of(weight).stack.share_memory()
    for (dtype, backend), alike in moving.items():
        move(alike, dtype, backend)


def restack(holders: Sequence[Holder], dtype: torch.dtype, backend: Backend) -> None:
    """Store the weights as new ones of that type and back end would be, unless they are already."""
    weights = list({id(holder.weight): holder.weight for holder in holders}.values())
    widths = [weight.shape[1] for weight in weights if not isinstance(weight, TableView)]
    is_in_place = not (backend.stacks_tables and len(set(widths)) < len(widths)) and all(
        exchange_of(holder.weight) is holder._exchange
        and keys_of(holder.weight) is holder._table.keys
        and span_of(holder.weight).stack.layout == backend.layout(holder.weight.shape[1])
        for holder in holders
    )
    if any((weight.dtype, weight.device) != (dtype, backend.device) for weight in weights) or not (
        is_in_place or weights[0].is_meta
    ):
        move(holders, dtype, backend)


def move(holders: Sequence[Holder], dtype: torch.dtype, backend: Backend) -> None:
    """Store the weights anew."""
    tables = list({id(holder.weight): holder._table for holder in holders}.values())
    weights = list({id(holder.weight): holder.weight for holder in holders}.values())
    empty = empty_weights([weight.shape for weight in weights], dtype, backend, holders[0]._exchange)
    moved = {
        id(weight): _moved(table, weight, new)
        for table, weight, new in zip(tables, weights, empty, strict=True)
    }
    for holder in holders:
        holder.weight = moved[id(holder.weight)]


def _moved(table: EmbeddingTable, weight: Tensor, new: Tensor) -> Tensor:
    gradient = None
    if not (weight.is_meta or new.is_meta):
        if weight.grad is not None and (exchange_of(weight).is_sharded or exchange_of(new).is_sharded):
            raise RuntimeError(
                "a sharded table cannot be moved while it has a gradient; call zero_grad() first"
            )
        span_of(new).copy_from(span_of(weight))
        gradient = None if weight.grad is None else weight.grad.to(new.device, new.dtype)
    knows_keys = keys_of(weight) is table.keys
    if knows_keys and all(
        not isinstance(one, TableView) and backend_of(one.device).rebinds_parameters for one in (weight, new)
    ):
        weight.grad, weight.data = None, new  # as torch does, so that an optimizer keeps hold of it
        parameter = weight
    else:
        keys = table.keys and table.keys.copied(table.keys.config)
        parameter = nn.Parameter(with_keys(new, keys), weight.requires_grad)
        mark_moved(weight, table.name)
        watch_stock_optimizers()
    parameter.grad = gradient
    return parameter
