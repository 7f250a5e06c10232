"""Everything that this library asks of torch_xla. No other module imports it."""

import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

_INSTALL = "pip install torch==2.9.0 torch-xla==2.9.0"
_INSTALL_FOR_TPU = "pip install torch==2.9.0 'torch-xla[tpu]==2.9.0'"
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE_VENDOR_ID = "0x1ae0"
_TPU_DEVICE_IDS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}

_wants_tpu_layout = False


def is_installed() -> bool:
    return importlib.util.find_spec("torch_xla") is not None


def has_tpu() -> bool:
    """Whether a TPU chip is attached. Importing torch_xla to ask would take seconds."""
    return bool(_tpu_chips())


def _tpu_chips() -> list[str]:
    """The PCI device id of each, which tells its generation."""
    found = [
        [(pci / name).read_text().strip() for name in ("vendor", "device")] for pci in _PCI_DEVICES.glob("*")
    ]
    return [chip for vendor, chip in found if vendor == _GOOGLE_VENDOR_ID and chip in _TPU_DEVICE_IDS]


def stay_offline_without_tpu() -> None:
    """Keep torch_xla from asking a cloud metadata server about a TPU that is not there.

    Every Lightning `Trainer` asks it for the TPU's version, so it has to be given one.
    """
    if is_installed() and not has_tpu():
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v4-8")


@functools.cache
def _torch_xla() -> Any:
    if not is_installed():
        raise ModuleNotFoundError(
            "the XLA device needs torch_xla: " + (_INSTALL_FOR_TPU if has_tpu() else _INSTALL),
            name="torch_xla",
        )
    if not has_tpu():
        os.environ.setdefault("PJRT_DEVICE", "CPU")
    elif not ({"PJRT_DEVICE", "TPU_LIBRARY_PATH"} & set(os.environ) or importlib.util.find_spec("libtpu")):
        # torch_xla would log a line and leave the TPU idle.
        raise ModuleNotFoundError(
            f"this machine has a TPU, but not its runtime: {_INSTALL_FOR_TPU}, "
            "or set PJRT_DEVICE=CPU for XLA's CPU device",
            name="libtpu",
        )
    try:
        import torch_xla
    except ImportError as error:
        raise ImportError(
            f"torch_xla is installed but does not load ({error}). It needs the torch of its own version "
            f"({_INSTALL}), and Python's shared library, libpython, on the loader's path (LD_LIBRARY_PATH)"
        ) from error
    import torch_xla.core.xla_builder
    import torch_xla.debug.metrics
    import torch_xla.distributed.spmd

    return torch_xla


def device(*, tpu_layout: bool | None = None) -> torch.device:
    """Start XLA and return its device. Call it before the process's first `backward()`.

    Args:
        tpu_layout: Whether tables and slots that are made from now on are stored as they are on a TPU, which
            always does so. On XLA's CPU device it shows the programs that a TPU would get, and is slower.
    """
    global _wants_tpu_layout
    found = _torch_xla().device()
    if tpu_layout is False and is_tpu():
        raise ValueError("tpu_layout=False is not for a TPU, which would copy such tables at each step")
    _wants_tpu_layout = _wants_tpu_layout if tpu_layout is None else tpu_layout
    return found


def has_tpu_layout() -> bool:
    return _wants_tpu_layout or is_tpu()


def is_tpu() -> bool:
    """Whether XLA runs on a TPU. It may run on its CPU device although a chip is attached."""
    return _torch_xla().runtime.device_type() == "TPU"


def tpu_memory() -> tuple[int, int] | None:
    """The bytes in use on the TPU, and all that it has. Under SPMD torch_xla refuses to say."""
    xla = _torch_xla()
    if xla.runtime.is_spmd():
        return None
    found = xla.core.xla_model.get_memory_info(device())
    return found["bytes_used"], found["bytes_limit"]


def sync() -> None:
    """Launch everything that has been traced."""
    _torch_xla().sync()


def wait() -> None:
    """Launch everything that has been traced, and wait for the device to finish."""
    sync()
    _torch_xla().core.xla_model.wait_device_ops()


def manual_seed(seed: int) -> None:
    """`torch.manual_seed` does not reach XLA's generator."""
    _torch_xla().manual_seed(seed)


def compiles() -> int:
    """How many programs this process has compiled, those that gather a sharded tensor included."""
    count, *_ = _torch_xla().debug.metrics.metric_data("CompileTime") or [0]
    return count


def fallbacks() -> list[str]:
    """The operations that torch_xla has had to run on the CPU."""
    return [name for name in _torch_xla().debug.metrics.counter_names() if name.startswith("aten::")]


def device_name() -> str:
    chips = ", ".join(sorted(set(_tpu_chips())))
    return f"TPU (PCI device {chips})" if is_tpu() else "XLA's CPU device, with a TPU's layout"


def builder() -> Any:
    """torch_xla's module for writing XLA operations."""
    return _torch_xla().core.xla_builder


def operation(build: Callable[..., Any]) -> Callable[..., Tensor]:
    """A function of tensors, from one of the builder's values. Its keywords are constants."""

    @functools.lru_cache(maxsize=1024)
    def computation(signatures: tuple[tuple[torch.dtype, torch.Size], ...], **constants: Any) -> Any:
        shapes = [
            builder().mkshape(builder().Op.from_torch_type(dtype), tuple(shape))
            for dtype, shape in signatures
        ]
        with torch.device("cpu"):  # the builder reads its constants from tensors of the default device
            return builder().create_computation(build.__name__, build, shapes, **constants)

    @functools.wraps(build)
    def run(*tensors: Tensor, **constants: Any) -> Tensor:
        built = computation(tuple((tensor.dtype, tensor.shape) for tensor in tensors), **constants)
        return _torch_xla()._XLAC._xla_user_computation(f"xla::{build.__name__}", tensors, built)[0]

    return run


def to_host(tensor: Tensor) -> Tensor:
    """`tensor.cpu()`, which for a sharded tensor would compile a new program every time."""
    xla = _torch_xla()
    if not xla.runtime.is_spmd() or xla.runtime.process_count() > 1 or type(tensor) is not Tensor:
        return tensor.cpu()
    wait()
    if not hasattr(sharded := xla.distributed.spmd.wrap_if_sharded(tensor.detach()), "local_shards"):
        return tensor.cpu()
    whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    for shard in sharded.local_shards:
        part = whole[shard.indices if shard.indices is Ellipsis else tuple(shard.indices)]
        part.copy_(shard.data[tuple(map(slice, part.shape))])  # the last shard may end in padding
    return whole


def replicas() -> int:
    """The number of replicas under `torch_xla.launch`, else 1."""
    runtime = _torch_xla().runtime
    return 1 if runtime.is_spmd() else runtime.world_size()


def hosts() -> int:
    """The number of processes that run one SPMD program together, else 1."""
    runtime = _torch_xla().runtime
    return runtime.process_count() if runtime.is_spmd() else 1


def holds(tensor: Tensor) -> bool:
    return tensor.device.type == "xla"


def is_split(tensor: Tensor) -> bool:
    """Whether the devices hold different parts of a tensor that has been computed."""
    return "devices=" in _torch_xla()._XLAC._get_xla_sharding_spec(tensor)


def mesh(shards: int | None = None, *, tpu_layout: bool | None = None) -> Any:
    """Turn on SPMD and return a mesh of all devices. Without a TPU, `shards` virtual ones are made.

    Args:
        tpu_layout: As for `xla_device`.
    """
    if shards is not None:
        os.environ.setdefault("CPU_NUM_DEVICES", str(shards))
    xla = _torch_xla()
    if not xla.runtime.is_spmd():
        xla.runtime.use_spmd()
    found = xla.runtime.global_runtime_device_count()
    if shards not in (None, found):
        raise ValueError(f"{shards} shards were asked for, but a mesh spans all of XLA's {found} devices")
    device(tpu_layout=tpu_layout)
    in_order = xla.distributed.spmd.Mesh(np.arange(found), (found,), ("shards",))
    if xla.runtime.process_count() == 1:
        return in_order
    # A slice may number its chips by position, so that one host has 0, 1, 4 and 5. Each says whose it is.
    spmd = Spmd(in_order)
    own = [torch.tensor([xla.runtime.process_index()], device="cpu").int() for _ in spmd.local_shards]
    by_host = np.argsort(spmd.from_host(own).cpu().numpy(), kind="stable")
    return xla.distributed.spmd.Mesh(by_host, (found,), ("shards",))


def is_mesh(candidate: object) -> bool:
    return "torch_xla" in sys.modules and isinstance(candidate, _torch_xla().distributed.spmd.Mesh)


class Spmd:
    """Manual sharding of the first axis over all devices of a mesh, in the mesh's order.

    This uses torch_xla's private calls: the public ones look for jax every time, which makes tracing
    four times slower.
    """

    def __init__(self, mesh: Any) -> None:
        xla = _torch_xla()
        if not xla.runtime.is_spmd():
            raise RuntimeError("call torch_xla.runtime.use_spmd() before sharding over a Mesh")
        spmd = xla.distributed.spmd
        device_ids = mesh.device_ids.ravel().tolist()
        self.shards = len(device_ids)
        self.hosts: int = xla.runtime.process_count()
        self._calls = xla._XLAC
        self._mesh = spmd.Mesh(device_ids, (self.shards,))
        self._manual = self._calls.OpSharding([], [], [], spmd.ShardingType.MANUAL)
        local_ids = [int(name.split(":")[1]) for name in self._calls._xla_get_runtime_devices()]
        self._by_device = [device_ids.index(device_id) for device_id in local_ids]
        self.local_shards = sorted(self._by_device)

    def _split(self, rank: int) -> Any:
        return self._mesh.get_op_sharding((0,) + (None,) * (rank - 1))

    def mark(self, tensor: Tensor) -> Tensor:
        """Split `tensor` over the devices, in place."""
        self._calls._xla_mark_sharding(tensor, self._split(tensor.dim()))
        return tensor

    def to_shard(self, tensor: Tensor) -> Tensor:
        """One device's part of `tensor`. Operations on it run on each device separately."""
        return self._calls._spmd_full_to_shard_shape(self.mark(tensor))

    def to_whole(self, shard: Tensor) -> Tensor:
        """The inverse of `to_shard`."""
        self._calls._mark_manual_sharding(shard, self._manual)
        shape = (len(shard) * self.shards, *shard.shape[1:])
        return self._calls._spmd_shard_to_full_shape(shard, self._split(shard.dim()), shape, shard.dtype)

    def from_host(self, shards: Sequence[Tensor]) -> Tensor:
        """A whole tensor, from the part of each of `local_shards`."""
        by_device = [shards[self.local_shards.index(shard)] for shard in self._by_device]
        return self._calls._global_tensor_from_cpu_shards(by_device, self._split(shards[0].dim()))

    def to_host(self, tensor: Tensor) -> list[Tensor]:
        """The inverse of `from_host`."""
        self.mark(tensor)
        wait()
        by_device = self._calls._get_local_shards([tensor])[0]
        return [by_device[self._by_device.index(shard)][0] for shard in self.local_shards]
