"""The half of a back end that storage and gradients use: a device's memory, and how work reaches it."""

import functools
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchtpuemb.distributed.exchange import Exchange

OTHER_DEVICES = "*"
OUTSIDE = 2**31 - 1  # an index for padding, past the end of any buffer

_WORTH_A_CHECK = 1 << 20  # bytes
_MAX_SHARD_LENGTH = 2**31 - 2**16  # devices index rows with 32 bits
_by_device_type: dict[str, type["Runtime"]] = {}


class Runtime:
    """One device. The defaults suit one that runs each operation as it is called.

    A subclass serves the `device_type` that it names in its class statement.
    """

    # Whether each set of shapes costs a compile. Buffers then end in padding whose index is out of range,
    # which the device must clamp in a gather and drop in a scatter.
    fixed_shapes: ClassVar[bool] = False
    # Whether tables of one width should share a buffer, because each buffer costs operations of its own.
    stacks_tables: ClassVar[bool] = True
    # Whether a parameter can be given memory from or on this device, and stay the same object.
    rebinds_parameters: ClassVar[bool] = False

    # Whether its tensors have values at all, and whether the host can reach them by their address.
    holds_values: ClassVar[bool] = True
    is_host: ClassVar[bool] = False

    def __init_subclass__(cls, device_type: str | None = None) -> None:
        if device_type:
            _by_device_type[device_type] = cls

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @classmethod
    def start(cls) -> None:
        """Make the device ready for its first tensor."""

    @classmethod
    def exchange_over(cls, shard_over: Any) -> Exchange | None:
        """The exchange for a `shard_over=` that is particular to this kind of device, else None."""
        return None

    def check_can_hold(self, exchange: Exchange) -> None:
        """Raise unless tables that are sharded by `exchange` can be trained here."""
        if exchange.device_type:
            raise ValueError(
                f"that shard_over= is for tables on {exchange.device_type}, not on {self.device}"
            )

    def memory(self) -> tuple[int, int] | None:
        """The bytes that this process is known to hold here, and the most that it can. None if unknown."""
        return None

    def check_room(self, size: int) -> None:
        """Raise unless `size` more bytes fit. Allocating them would succeed, and filling them kill."""
        if size >= _WORTH_A_CHECK and (memory := self.memory()):
            used, limit = memory
            if used + size > limit:
                raise MemoryError(
                    f"the new tables or slots need {size:,} bytes, but at most {max(limit - used, 0):,} of "
                    f"the {limit:,} on {self.device} are left; shard the tables with shard_over=, "
                    "or build them on device='meta' and call describe() to plan"
                )

    def spare_length(self, length: int, row_bytes: int) -> int:
        """How many unused rows a stack of `length` rows should end in."""
        return 0

    def allocate(self, length: int, dim: int, dtype: torch.dtype, exchange: Exchange) -> Tensor:
        """A buffer of which each shard has `[length, dim]`. Its values are not set."""
        if length > _MAX_SHARD_LENGTH:
            raise ValueError(
                f"{length:,} rows of width {dim} on one device; "
                f"the limit is {_MAX_SHARD_LENGTH:,}: shard them"
            )
        return exchange.empty(length, dim, dtype, self.device)

    def scatter(self, buffer: Tensor, index: Tensor, values: Tensor, exchange: Exchange) -> None:
        """Set the rows `index`, which are distinct, in each shard of `buffer`."""
        buffer.index_copy_(0, index.long(), values)

    def is_shared(self, buffer: Tensor) -> bool:
        """Whether other processes may see writes to `buffer`."""
        return False

    def peek(self, tensor: Tensor) -> list[Any] | None:
        """The elements of a small tensor, or None if the host would have to wait for them."""
        return None

    def seed(self, seed: int) -> None:
        """Seed this device's random numbers. `torch.manual_seed` takes as long as a small step."""
        torch.manual_seed(seed)

    def launch(self) -> None:
        """Start the work that has been recorded so far."""

    def launch_before_update(self, table_bytes: Iterable[int]) -> None:
        """Start the recorded work, if tables of these sizes are best updated apart from their lookups."""

    def wait(self) -> None:
        """Launch, and return when the host is no longer needed for any of the work."""

    def compiles(self) -> int:
        """How many programs this process has compiled for the device."""
        return 0


def runtime_classes() -> list[type[Runtime]]:
    return list(_by_device_type.values())


def runtime_class(device: torch.device) -> type[Runtime]:
    return _by_device_type.get(device.type) or _by_device_type[OTHER_DEVICES]


@functools.cache
def runtime_of(device: torch.device) -> Runtime:
    return runtime_class(device)(device)
