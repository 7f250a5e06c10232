"""Where and how a table's rows are kept, and making weights there."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torchtpuemb.backends import HOST
from torchtpuemb.backends.backend import Backend
from torchtpuemb.config import KeyedTable, Table
from torchtpuemb.distributed.exchange import Exchange
from torchtpuemb.storage.rounding import HALF_DTYPES
from torchtpuemb.storage.stack import TABLE_DTYPES
from torchtpuemb.storage.view import empty_tables, exchange_of, storage_dtype_of


class Home(NamedTuple):
    """A table's types, the back end that holds its rows, and how they are sharded."""

    dtype: torch.dtype
    storage_dtype: torch.dtype
    backend: Backend
    exchange: Exchange

    @classmethod
    def of(cls, config: Table | KeyedTable, dtype: torch.dtype, backend: Backend, exchange: Exchange) -> Self:
        """The home of a table in a module that has these three."""
        if config.storage_dtype and dtype is not torch.float32:
            raise TypeError(
                f"table {config.name!r} is stored as {config.storage_dtype}, so it computes in float32, and "
                f"cannot be {dtype}"
            )
        if config.on_host and backend.holds_values:
            backend, exchange = HOST, exchange_for(config, exchange)
        return cls(dtype, config.storage_dtype or dtype, backend, exchange)

    def holds(self, weight: Tensor) -> bool:
        """Whether `weight` is here. One on the meta device shows neither its precision nor its shards."""
        is_stored_so = storage_dtype_of(weight) is self.storage_dtype and exchange_of(weight) is self.exchange
        return (weight.dtype, weight.device) == (self.dtype, self.backend.device) and (
            is_stored_so or weight.is_meta
        )


def exchange_for(config: Table | KeyedTable, exchange: Exchange) -> Exchange:
    """How a table is sharded in a module that has this exchange."""
    return exchange.for_host_tables() if config.on_host else exchange


class OutputDevice(NamedTuple):
    """The device that a host table's vectors go to. It is pickled as a tensor, to follow `map_location`."""

    device: torch.device

    def __reduce__(self) -> Any:
        return _device_of, (torch.empty(0, device=self.device),)


def _device_of(tensor: Tensor) -> OutputDevice:
    return OutputDevice(tensor.device)


def table_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of a model's tables. A half-precision one has float32 tables, to keep small updates."""
    if dtype not in (*TABLE_DTYPES, *HALF_DTYPES):
        raise TypeError(f"a table's dtype must be a floating-point type, not {dtype}")
    return torch.float32 if dtype in HALF_DTYPES else dtype


def empty_weights(shapes: Sequence[Sequence[int]], homes: Sequence[Home]) -> list[Tensor]:
    """Tables whose values are not set. Those of one width and home are stacked if their back end prefers."""
    sizes: Counter[Backend] = Counter()
    alike = defaultdict(list)
    for number, ((length, dim), home) in enumerate(zip(shapes, homes, strict=True)):
        share = len(home.exchange.local_shards) / home.exchange.shards
        sizes[home.backend] += round(length * dim * home.storage_dtype.itemsize * share)
        alike[dim, home].append(number)
    for backend, size in sizes.items():
        backend.check_room(size)
    weights: dict[int, Tensor] = {}
    for (dim, (_, storage_dtype, backend, exchange)), members in alike.items():
        lengths, stacked = (
            [shapes[number][0] for number in members],
            len(members) > 1 and backend.stacks_tables,
        )
        tables = empty_tables(lengths, dim, storage_dtype, backend, exchange, stacked=stacked)
        weights.update(zip(members, tables, strict=True))
    return [weights[number] for number in range(len(shapes))]


torch.serialization.add_safe_globals([_device_of])
