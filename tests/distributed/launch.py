"""Processes that run functions on a mesh of virtual XLA devices, as its hosts, or as gloo ranks."""

import datetime
import multiprocessing
import os
import pickle
import tempfile
import traceback
from typing import Any, NamedTuple

import pytest
import torch
import torch.distributed as dist
from distributed import hosts_double

import torchtpuemb as te

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch._dynamo", "torchtpuemb", "pytest"])


class Place(NamedTuple):
    """Where a function is running. It is the function's first argument."""

    shard_over: Any = None
    device: Any = "cpu"
    rank: int = 0
    ranks: int = 1

    def share(self, count):
        """This process's examples, of `count`."""
        return slice(self.rank * count // self.ranks, (self.rank + 1) * count // self.ranks)


def _serve(connection, kind, shards, rank, folder, timeout, environment):
    os.environ.update(environment, PJRT_DEVICE="CPU")  # a TPU serves only one process
    torch.set_num_threads(1)
    kind, _, tiled = kind.partition(", ")
    if kind == "mesh":
        os.environ["CPU_NUM_DEVICES"] = str(shards)
        place = Place(te.xla_mesh(shards, tpu_layout=bool(tiled)), te.xla_device())
    elif kind == "hosts":
        hosts_double.become_host(rank, shards, folder)
        place = Place(te.xla_mesh(tpu_layout=bool(tiled)), te.xla_device(), rank, shards)
        dist.init_process_group("gloo", "xla://", datetime.timedelta(seconds=timeout))
    elif kind == "device":
        place = Place(None, te.xla_device(tpu_layout=bool(tiled)))
    else:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store, limit = f"file://{folder}/store", datetime.timedelta(seconds=timeout)
        dist.init_process_group("gloo", store, limit, shards, rank)
        place = Place(dist.group.WORLD, "cpu", rank, shards)
    while call := pickle.loads(connection.recv_bytes()):
        function, arguments = call
        torch.manual_seed(0)
        try:
            result = function(place, *arguments)
            if kind == "hosts":
                hosts_double.check()
            connection.send_bytes(pickle.dumps((True, result)))
        except BaseException:
            connection.send_bytes(pickle.dumps((False, traceback.format_exc())))


class Cluster:
    """`kind` is "ranks", or on XLA "mesh", "device" or "hosts", to which ", tiled" may be added.

    For "hosts", `shards` counts the hosts of `hosts_double`, each with two. Functions must be importable.
    """

    def __init__(self, kind, shards, timeout=60, environment=()):
        self._folder = tempfile.TemporaryDirectory()
        self.connections, self.processes = [], []
        # The fork server may be older than the tests' S3 server.
        environment = {k: v for k, v in os.environ.items() if k.startswith(("AWS_", "no_"))} | dict(
            environment
        )
        for rank in range(shards if kind.startswith(("ranks", "hosts")) else 1):
            ours, theirs = _CONTEXT.Pipe()
            arguments = (theirs, kind, shards, rank, self._folder.name, timeout, dict(environment))
            self.processes.append(_CONTEXT.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.connections.append(ours)
            theirs.close()

    def start(self, function, *arguments):
        for connection in self.connections:
            connection.send_bytes(pickle.dumps((function, arguments)))

    def result(self, rank):
        if not self.connections[rank].poll(180):
            raise TimeoutError(f"rank {rank} hangs")
        succeeded, result = pickle.loads(self.connections[rank].recv_bytes())
        if not succeeded:
            raise RuntimeError(f"on rank {rank}:\n{result}")
        return result

    def run(self, function, *arguments):
        """The result of `function(place, *arguments)` in each process."""
        self.start(function, *arguments)
        return [self.result(rank) for rank in range(len(self.processes))]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def each_kind(devices, ranks):
    """Give a test the `cluster`: a mesh under each layout, and ranks."""
    meshes = [
        pytest.param((kind, devices), marks=pytest.mark.xla, id=kind) for kind in ("mesh", "mesh, tiled")
    ]
    return pytest.mark.parametrize("cluster", [*meshes, pytest.param(("ranks", ranks), id="ranks")])


_kept = {}  # clusters by kind and shards, the one that was used last at the end
_MOST_KEPT = 4  # with one of every kind, the workers would fill 16 GB


def run(kind, shards, function, *arguments):
    """`Cluster.run` on processes that are kept for later tests, unless this one fails."""
    cluster = _kept.pop((kind, shards), None)
    while len(_kept) >= _MOST_KEPT:
        _kept.pop(next(iter(_kept))).close()
    cluster = cluster or Cluster(kind, shards)
    try:
        results = cluster.run(function, *arguments)
    except BaseException:
        cluster.close()
        raise
    _kept[kind, shards] = cluster
    return results


def run_here(function, *arguments):
    """The unsharded answer."""
    torch.manual_seed(0)
    return function(Place(), *arguments)
