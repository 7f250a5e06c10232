"""Beside a back end such as NCCL, messages go through a gloo group of our own."""

import contextlib
import datetime
import importlib
import time

import torch.distributed as dist
from distributed import launch
from distributed.scenarios import error_of

from torchtpuemb.backends.xla import xla
from torchtpuemb.distributed.team import Team


def wait_for_a_silent_rank(place):
    dist.Backend.register_backend("other", dist.ProcessGroupGloo, devices=["cpu"])  # gloo, but not by name
    group = dist.new_group(timeout=datetime.timedelta(seconds=3), backend="other")
    if xla.is_installed():
        importlib.import_module("torch_xla.distributed.xla_backend")  # which replaces `new_group`
    dist.barrier()
    team, start = Team(group), time.monotonic()
    error = error_of(lambda: team.largest([1])) if place.rank == 0 else None
    waited = time.monotonic() - start
    dist.barrier()
    return error, waited


def test_it_gives_up_after_the_timeout_of_the_users_group():
    # Not the shared ranks, whose `torch.distributed` this would change.
    with contextlib.closing(launch.Cluster("ranks", 2)) as ranks:
        (error, waited), _ = ranks.run(wait_for_a_silent_rank)
    assert "Timed out waiting 3000ms" in error and waited < 30
