"""Hosts that run one program must size their buffers alike, however their batches differ."""

import numpy as np
import torch
from distributed import launch

import torchtpuemb as te
from torchtpuemb.backends.tensor.backend import TensorBackend
from torchtpuemb.distributed.exchange import GroupExchange
from torchtpuemb.gradient.space import RowSpace
from torchtpuemb.plan import inputs
from torchtpuemb.plan.partition import Partition
from torchtpuemb.plan.planner import BoundFeature, make_plan


class Compiling(TensorBackend):
    fixed_shapes = True


def buffer_sizes(place):
    exchange, backend, sizes = GroupExchange(place.shard_over), Compiling(torch.device("cpu")), []
    exchange.shards_in_whole = exchange.shards  # as on a mesh
    feature, generator = te.Feature("f", "t"), np.random.default_rng(place.rank)
    for _ in range(20):
        space = RowSpace(Partition([9], 2), 1, torch.float32, backend, exchange)
        for count in (500 * generator.lognormal(0, 0.7, 15)).astype(int):
            bags = te.Bags(torch.zeros(count, dtype=torch.int64), torch.tensor([0, count]))
            plan = make_plan([BoundFeature(feature, 0, 9, "sum")], [inputs.read(feature, bags)])
            lineup = backend.line_up([plan], space.sizing, of_replies=True, training=True)
            backend.pooling(space, lineup, training=True)
            sizes.append(lineup.size)
    return sizes


def test_two_hosts_pad_to_the_same_sizes():
    first, second = launch.run("ranks", 2, buffer_sizes)
    assert first == second
