"""The half of a back end that storage and gradients use: a device's memory, and how work reaches it."""

import functools
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from torchtpuemb.distributed.exchange import Exchange
from torchtpuemb.storage.layout import Layout

OTHER_DEVICES = "*"

_WORTH_A_CHECK = 1 << 20  # bytes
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
                    f"the {limit:,} on {self.device} are left; store the tables in half precision with "
                    "storage_dtype=, keep some in the host's memory with on_host=True, or shard them with "
                    "shard_over=. To plan, build them on device='meta' and call describe()"
                )

    def materialize(self, size: int) -> None:
        """Make `size` new bytes hold their memory now, so that the next `check_room` counts them."""
        if size >= _WORTH_A_CHECK:
            self.wait()

    def layout(self, dim: int, itemsize: int = 4) -> Layout:
        """How new stacks of this width are laid out. Any but the plain one needs `gather` and `scatter`."""
        return Layout.plain(dim)

    def allocate(self, length: int, dim: int, dtype: torch.dtype, exchange: Exchange) -> Tensor:
        """A tensor of which each shard has `[length, dim]`. Its values are not set."""
        return exchange.empty(length, dim, dtype, self.device)

    def allocate_stack(self, length: int, layout: Layout, dtype: torch.dtype, exchange: Exchange) -> Tensor:
        """A buffer with room for `length` rows on each shard."""
        self.check_room(layout.lines_for(length) * layout.width * dtype.itemsize * len(exchange.local_shards))
        return self.allocate(layout.lines_for(length), layout.width, dtype, exchange)

    def send(self, tensor: Tensor) -> Tensor:
        """A tensor on this device, without waiting for it. The original must not change afterwards."""
        return tensor.to(self.device)

    def fetch(self, tensor: Tensor) -> Tensor:
        """A tensor of this device on the host."""
        return tensor.cpu()

    def gather(self, buffer: Tensor, layout: Layout, index: Tensor, is_sorted: bool = False) -> Tensor:
        """The rows `index` of one shard's buffer."""
        return buffer.index_select(0, index)

    def scatter(
        self,
        buffer: Tensor,
        layout: Layout,
        exchange: Exchange,
        index: Tensor,
        leaders: Tensor | None,
        values: Tensor,
    ) -> None:
        """Set the rows `index`, which are distinct, in each shard of a whole buffer."""
        buffer.index_copy_(0, index.long(), values)

    def write_adjacent(self, whole: Tensor, exchange: Exchange, index: Tensor, values: Tensor) -> None:
        """Set the rows `index`, which are adjacent and ascend, in each shard of a plain matrix."""
        whole.index_copy_(0, index.long(), values)

    def reinterpret(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """The same bits as another type of the same size."""
        return values.view(dtype)

    def sum_sorted(self, length: int, index: Tensor, values: Tensor) -> Tensor:
        """`[length, dim]` sums of the `values` that have each `index`, which ascends."""
        return values.new_zeros(length, values.shape[1]).index_add_(0, index, values)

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

    def note_gradient(self, gradient: Any) -> None:
        """Hear of each `RowValues` that is made."""

    def end_step(self) -> None:
        """Hear that the gradients so far have been applied, and launch."""

    def wait(self) -> None:
        """Launch, and return when the device has finished."""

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


def fetch(tensor: Tensor) -> Tensor:
    """Any tensor on the host, by the way that is quickest for its device."""
    return runtime_of(tensor.device).fetch(tensor)


def fetch_array(tensor: Tensor) -> np.ndarray:
    """Any tensor's values as an array, which may share its memory. NumPy has no bfloat16, so that widens."""
    return fetch(tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)
