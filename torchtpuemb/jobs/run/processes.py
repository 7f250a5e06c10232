"""Run one function in several processes of this machine, which form a process group."""

import os
import socket
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from signal import SIG_IGN, SIGINT, SIGTERM
from typing import Any

import torch
import torch.distributed as dist
from torch import multiprocessing
from torch.multiprocessing.spawn import ProcessException

from torchtpuemb.jobs.errors import JobError
from torchtpuemb.jobs.stopping import Stopped, StopRequest, handling_signals


def call_on_ranks(ranks: int, backend: str, function: Callable[[], Any]) -> Any:
    """What `function`, which must be picklable, returns on rank 0. A user's mistake is raised here, once."""
    outcomes, request = multiprocessing.get_context("spawn").SimpleQueue(), StopRequest()
    with tempfile.TemporaryDirectory(prefix="torchtpuemb-") as folder:
        arguments = (ranks, backend, Path(folder, "store").as_uri(), function, outcomes)
        with handling_signals(SIG_IGN, [SIGINT]):  # inherited, or Ctrl-C would print a traceback from each
            started = multiprocessing.start_processes(_serve_rank, arguments, ranks, join=False, daemon=True)

        def pass_on(number: int, frame: Any) -> None:
            request(number, frame)
            for process in started.processes:
                process.terminate()  # not SIGINT: they may have had that too, and would take it for a second

        try:
            with handling_signals(pass_on):
                while not started.join():
                    pass
        except ProcessException:
            if outcomes.empty() and not request.number:
                raise
        finally:
            for process in started.processes:
                process.kill()
    outcome = Stopped(SIGTERM, "the command did not finish") if outcomes.empty() else outcomes.get()
    if isinstance(outcome, Stopped):
        raise Stopped(request.number or outcome.args[0], outcome.args[1])
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def _serve_rank(
    rank: int, ranks: int, backend: str, store: str, function: Callable[[], Any], outcomes: Any
) -> None:
    # The loopback interface: gloo would listen on the network, and it has no authentication.
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    with open(os.devnull, "w") as nowhere:  # gloo announces itself on stdout, which is for the result
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
    torch.set_num_threads(max(torch.get_num_threads() // ranks, 1))
    dist.init_process_group(backend, store, world_size=ranks, rank=rank)
    try:
        result = function()
        dist.barrier()
        if rank == 0:
            outcomes.put(result)
    except (JobError, OSError, Stopped) as error:
        outcomes.put(error)
    finally:
        dist.destroy_process_group()
