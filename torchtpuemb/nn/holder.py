"""The module that has a table as its `weight`, and how such weights are made and moved."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchtpuemb import _torch
from torchtpuemb.backends import HOST, backend_of, choose_backend
from torchtpuemb.backends.backend import Backend
from torchtpuemb.distributed.exchange import Exchange
from torchtpuemb.init import Initializer, naming
from torchtpuemb.keys.tensors import keys_of, with_keys
from torchtpuemb.lookup.cohort import TableInUse
from torchtpuemb.nn.homes import Home, OutputDevice, empty_weights, exchange_for, table_dtype
from torchtpuemb.stock_optimizers import watch_stock_optimizers
from torchtpuemb.storage.rounding import HALF_DTYPES, check_range
from torchtpuemb.storage.span import Span
from torchtpuemb.storage.view import TableView, exchange_of, half_span_of, span_of, storage_dtype_of
from torchtpuemb.table import EmbeddingTable, Quantization, mark_moved, table_of

# The keys in a `state_dict` of what only some tables have.
QUANTIZATION, ROUNDING = "simulated_quantization", "rounding_state"


class Holder(nn.Module):
    """A module whose `weight` is a table, whichever parameter is assigned to it."""

    weight: Tensor
    _table: EmbeddingTable
    _exchange: Exchange  # how it was asked to be sharded, which a weight on the meta device does not show
    _half: torch.dtype | None = None  # the type of its outputs, in a half-precision model
    _loaded_rounding: int | None = None  # until `load_state_dict(assign=True)` has stored the rows anew
    _outputs: OutputDevice | None = None  # where its vectors go, if that need not be where its rows are
    _is_exported = False  # the export of a user's subclass derives from this class, but holds no table

    def in_use(self, weight: Tensor) -> TableInUse:
        return TableInUse(self._table, weight, None, self._half, self._output_device(weight), self._exchange)

    def _output_device(self, weight: Tensor) -> torch.device:
        return self._outputs.device if self._outputs and not weight.is_meta else weight.device

    def _home(self, dtype: torch.dtype, backend: Backend) -> Home:
        """Where the table is to be kept if the module goes to this back end."""
        return Home.of(self._table.config, dtype, backend, self._exchange)

    def _arrive(self, backend: Backend) -> None:
        """The module has gone to this back end, and the weight to its `_home`."""
        self._outputs = None
        if self._table.config.on_host and backend.holds_values:
            self._outputs = OutputDevice(backend.device)
            watch_stock_optimizers()
        if (span := span_of(self.weight)).stack.is_half and not span.rounding_state:
            # Not a drawn seed, which the ranks that share a table might draw differently.
            span.set_rounding_state(zlib.crc32(self._table.name.encode()) << 30)
        self._take_rounding()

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
        with naming(self._table.name):
            span_of(self.weight).fill(initializer.filler(self.weight.shape[0], self.weight.shape[1], seed))
        return seed

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        convert_weights([self], fn)
        with _torch.parameter_hidden(self, "weight"):
            return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._is_exported:
            return
        if quantization := self._table.settings.quantization:
            destination[prefix + QUANTIZATION] = torch.tensor(quantization, dtype=torch.float64, device="cpu")
        if (span := half_span_of(self._table.weight)) is not None:
            destination[prefix + ROUNDING] = torch.tensor(span.rounding_state, device="cpu")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if self._is_exported:
            return super()._load_from_state_dict(state_dict, prefix, *args)
        # Torch has made a copy of the dict.
        quantization, rounding = (state_dict.pop(prefix + key, None) for key in (QUANTIZATION, ROUNDING))
        given, span = state_dict.get(f"{prefix}weight"), half_span_of(self._table.weight)
        if (
            span is not None
            and isinstance(given, Tensor)
            and given.shape == self._table.weight.shape
            and not given.is_meta
        ):
            self._load_nearest(span, given.detach(), f"{prefix}weight")
            state_dict[f"{prefix}weight"] = self._table.weight.detach()  # which leaves torch nothing to copy
        super()._load_from_state_dict(state_dict, prefix, *args)
        if given is not None:
            self._note_load(read_quantization(quantization), rounding)

    @staticmethod
    def _load_nearest(span: Span, values: Tensor, name: str) -> None:
        source = span_of(values)
        if span.stack.storage_dtype is torch.float16:
            for chunk in source.local_chunks():
                check_range(name, chunk, torch.float16)
        span.copy_from(source)

    def _note_load(self, quantization: Quantization | None, rounding: Tensor | None) -> None:
        self._table.note_load(quantization)
        self._loaded_rounding = None if rounding is None else int(rounding)
        self._take_rounding()

    def _take_rounding(self) -> None:
        """Give the rounding state that was loaded to the rows, once they are in half precision."""
        if (span := half_span_of(self._table.weight)) is not None and self._loaded_rounding is not None:
            span.set_rounding_state(self._loaded_rounding)
            self._loaded_rounding = None

    def _check_home(self, weight: Tensor) -> None:
        """Raise unless the table is stored as it was declared, and `weight`, which is read, is sharded so."""
        config, own = self._table.config, self._table.weight
        lacks_precision = config.storage_dtype not in (None, storage_dtype_of(own))
        if (lacks_precision or (config.on_host and own.device != HOST.device)) and not own.is_meta:
            raise RuntimeError(
                f"table {config.name!r} has a storage_dtype or is on_host, but a parameter that is stored "
                "otherwise was assigned or tied to it; use weight.copy_()"
            )
        if not weight.is_meta and exchange_of(weight) is not exchange_for(config, self._exchange):
            raise RuntimeError(
                "a parameter that is sharded differently was assigned to a table; use weight.copy_()"
            )


def read_quantization(saved: Tensor | None) -> Quantization | None:
    if saved is None:
        return None
    lower, upper, buckets = saved.tolist()
    return lower, upper, round(buckets)


def convert_weights(holders: Sequence[Holder], convert: Callable[[Tensor], Tensor]) -> None:
    """Do to the weights what `to()` and its relatives do to a parameter by `convert`."""
    going = defaultdict(list)
    for holder in holders:
        if (weight := _torch.own_parameters(holder).get("weight")) is None:  # it is parametrized
            continue
        device = holder._output_device(weight)
        probe = convert(torch.empty(0, dtype=holder._half or weight.dtype, device=device))
        holder._half = probe.dtype if probe.dtype in HALF_DTYPES else None
        dtype = weight.dtype if holder._half else table_dtype(probe.dtype)
        if (weight.dtype, device) != (dtype, probe.device):
            going[dtype, choose_backend(probe.device, holder._exchange)].append(holder)
        elif backend_of(probe.device).is_shared(probe):
            span_of(weight).stack.share_memory()
    for (dtype, backend), alike in going.items():
        _move([one for one in alike if not one._home(dtype, backend).holds(one.weight)], dtype, backend)
        for holder in alike:
            holder._arrive(backend)


def restack(holders: Sequence[Holder], dtype: torch.dtype, backend: Backend) -> None:
    """Store the weights as new ones of that type and back end would be, unless they are already."""
    by_home = defaultdict(list)
    for holder in holders:
        by_home[holder._home(dtype, backend)].append(holder)
    for home, alike in by_home.items():
        weights = list({id(holder.weight): holder.weight for holder in alike}.values())
        widths = [weight.shape[1] for weight in weights if not isinstance(weight, TableView)]
        is_in_place = not (home.backend.stacks_tables and len(set(widths)) < len(widths)) and all(
            keys_of(holder.weight) is holder._table.keys
            and span_of(holder.weight).stack.layout
            == home.backend.layout(holder.weight.shape[1], home.storage_dtype.itemsize)
            for holder in alike
        )
        if not (all(map(home.holds, weights)) and (is_in_place or weights[0].is_meta)):
            _move(alike, dtype, backend)
    for holder in holders:
        holder._arrive(backend)


def _move(holders: Sequence[Holder], dtype: torch.dtype, backend: Backend) -> None:
    """Store the weights anew."""
    distinct = list({id(holder.weight): holder for holder in holders}.values())
    empty = empty_weights(
        [one.weight.shape for one in distinct], [one._home(dtype, backend) for one in distinct]
    )
    moved = {
        id(one.weight): _moved(one._table, one.weight, new) for one, new in zip(distinct, empty, strict=True)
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
        span_of(new).set_rounding_state(span_of(weight).rounding_state * span_of(weight).stack.is_half)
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
