"""A stand-in for a mesh of several hosts, since XLA's CPU device cannot span processes.

Each process is one host. It has every device of the mesh as a virtual one, and so runs the whole program in
real XLA. But it may feed and read only its own two, which are not adjacent, as on some TPU slices. Five calls
of torch_xla's binding are replaced: the three that say which host this is, and the two that move shards. What
the chips would pass between them goes over a gloo group that the library does not see.

Real hosts hang, or compute nonsense, unless they run the same programs on the same values. Here they raise
`HostsDiffer`, at the next transfer or message.
"""

import datetime
import functools
import os
import pickle
import re
import zlib
from pathlib import Path

import torch
import torch.distributed as dist

SHARDS_PER_HOST = 2
_COLLECTIVES = ("all_gather", "all_gather_object", "all_reduce", "all_to_all_single", "barrier", "broadcast")

calls = []  # the name of each collective call that the library has made
_chips = None


class HostsDiffer(BaseException):
    """Not an `Exception`, which the library would try to pass on to the other hosts."""


class _Chips:
    """The link between the hosts' devices."""

    def __init__(self, rank, hosts, folder, log):
        store = dist.FileStore(str(folder / "chips"), hosts)
        self._group = dist.ProcessGroupGloo(store, rank, hosts, datetime.timedelta(seconds=120))
        self._hosts, self._log = hosts, log

    def _gathered(self, tensor):
        parts = [torch.empty_like(tensor) for _ in range(self._hosts)]
        self._group.allgather([parts], [tensor]).wait()
        return parts

    def _programs(self):
        """The hashes of the graphs since the last call, and a count that includes those of `cpu()`."""
        import torch_xla
        from torch_xla.debug import metrics

        torch_xla._XLAC._xla_wait_device_ops([])
        hashes = []
        for path in self._log.parent.glob(f"{self._log.name}*"):
            hashes += re.findall(r"Graph Hash: (\w+)", path.read_text())
            path.unlink()
        return hashes, (metrics.metric_data("ExecuteReplicatedTime") or [0])[0]

    def meet(self, action, own=None):
        """Each host's `own`, if all have run the same programs and are at the same `action`."""
        sent = bytearray(pickle.dumps(((action, self._programs()), own)))
        longest = max(self._gathered(torch.tensor([len(sent)], device="cpu"))).item()
        parts = self._gathered(torch.frombuffer(sent.ljust(longest), dtype=torch.uint8))
        states, values = zip(*(pickle.loads(part.numpy().tobytes()) for part in parts), strict=True)
        if any(state != states[0] for state in states):
            raise HostsDiffer("\n".join(f"host {rank}: {state}" for rank, state in enumerate(states)))
        return values


def become_host(rank, hosts, folder):
    """Make this process one host. Call it before anything uses XLA, with a folder that all hosts share."""
    global _chips
    folder, devices = Path(folder), SHARDS_PER_HOST * hosts
    log = folder / f"graphs of host {rank}:"
    os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES=str(devices), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(XLA_SAVE_TENSORS_FILE=str(log), XLA_SAVE_TENSORS_FMT="text", MASTER_ADDR="127.0.0.1")
    import torch_xla
    from torch_xla._internal import rendezvous

    rendezvous._store = dist.FileStore(str(folder / "store"), hosts)  # or "xla://" would listen on a port
    _chips, binding = _Chips(rank, hosts, folder, log), torch_xla._XLAC
    from_all_shards, all_shards = binding._global_tensor_from_cpu_shards, binding._get_local_shards

    def from_own_shards(shards, sharding):
        described = [(tuple(shard.shape), shard.dtype) for shard in shards]
        if described != described[:1] * SHARDS_PER_HOST:
            raise HostsDiffer(f"a host must give one shard of one shape for each device, not {described}")
        of_hosts = _chips.meet(("send", described), [shard.clone() for shard in shards])
        return from_all_shards([of_hosts[k % hosts][k // hosts] for k in range(devices)], sharding)

    def own_shards(tensors):
        found = all_shards(tensors)
        _chips.meet(("read", [_checksum(shard) for shards in found for shard, _ in shards]))
        return [shards[rank::hosts] for shards in found]

    binding._xla_get_process_index, binding._xla_get_num_processes = lambda: rank, lambda: hosts
    binding._xla_get_runtime_devices = lambda: [f"CPU:{k}" for k in range(rank, devices, hosts)]
    binding._global_tensor_from_cpu_shards, binding._get_local_shards = from_own_shards, own_shards
    for name in _COLLECTIVES:
        setattr(dist, name, _watched(getattr(dist, name)))


def _checksum(tensor):
    return zlib.crc32(tensor.contiguous().view(-1).view(torch.uint8).numpy()) if tensor.numel() else 0


def _watched(collective):
    """A host that waits for a message must not have left the others waiting in a program."""

    @functools.wraps(collective)
    def watched(*args, **kwargs):
        calls.append(collective.__name__)
        _chips.meet(collective.__name__)
        return collective(*args, **kwargs)

    return watched


def check():
    """Raise unless all hosts have run the same programs. Every host must call it."""
    _chips.meet("end")
