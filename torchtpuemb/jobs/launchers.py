"""Join the other processes that torchrun or SLURM's srun has started with the same command."""

import contextlib
import os
import secrets
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist

from torchtpuemb.jobs.errors import JobError
from torchtpuemb.jobs.stopping import handling_signals

_FIRST_PORT, _PORTS = 15000, 10000
_POLL_SECONDS = 0.02
_LEAVING_SECONDS = 5


class Launch(NamedTuple):
    """This process's place among those that were started together, and where they meet."""

    rank: int
    ranks: int
    local_rank: int  # on its machine
    address: str
    port: int


class LostRank(JobError):
    """Another process has gone, which is no mistake of the user's."""

    exit_code = 1


def find_launch(variables: Mapping[str, str] = os.environ) -> Launch | None:
    """None for a process that was started alone."""
    if "TORCHELASTIC_RUN_ID" in variables:  # first, as srun may have started torchrun
        rank, ranks, local_rank = (int(variables[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        launch = Launch(rank, ranks, local_rank, variables["MASTER_ADDR"], int(variables["MASTER_PORT"]))
        return launch if ranks > 1 else None
    # Not SLURM_NTASKS: a batch script has that too, and runs once. So does the shell of `srun --pty`.
    if (ranks := int(variables.get("SLURM_STEP_NUM_TASKS", 1))) == 1 or "SLURM_PTY_PORT" in variables:
        return None
    from lightning.fabric.plugins.environments import SLURMEnvironment

    nodes = variables.get("MASTER_ADDR") or variables["SLURM_STEP_NODELIST"]
    # Jobs, and the steps of one, may run side by side on a node.
    own_port = _FIRST_PORT + (101 * int(variables["SLURM_JOB_ID"]) + int(variables["SLURM_STEP_ID"])) % _PORTS
    return Launch(
        int(variables["SLURM_PROCID"]),
        ranks,
        int(variables["SLURM_LOCALID"]),
        SLURMEnvironment.resolve_root_node_address(nodes),
        int(variables.get("MASTER_PORT", own_port)),
    )


class Membership:
    """This process in the process group of a launch. Without a launch, it does nothing."""

    def __init__(self, launch: Launch | None) -> None:
        self._launch = launch
        self._store: dist.Store | None = None

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        """Start the default process group. Only the first rank's standard output is kept."""
        if (launch := self._launch) is None:
            yield
            return
        try:
            host = f"[{launch.address}]" if ":" in launch.address else launch.address
            url = f"tcp://{host}:{launch.port}"
            store, _, _ = next(dist.rendezvous(url, launch.rank, launch.ranks))
            self._store = dist.PrefixStore(_fresh_prefix(store, launch), store)
            has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
            with _without_stdout():  # gloo announces itself there
                backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
                dist.init_process_group(backend, store=self._store, rank=launch.rank, world_size=launch.ranks)
        except RuntimeError as error:
            raise JobError(
                f"rank {launch.rank} of {launch.ranks} cannot meet the others at {launch.address}:"
                f"{launch.port}, which MASTER_ADDR and MASTER_PORT set: {error}"
            ) from error
        try:
            with _without_stdout() if launch.rank else contextlib.nullcontext():
                yield
        except RuntimeError as error:
            if not (isinstance(error, dist.DistError) or "gloo/transport" in str(error)):
                raise
            raise LostRank(
                f"rank {launch.rank} has lost contact with another, whose output may say why; "
                "a run continues from its last save"
            ) from error

    def is_first_to_fail(self) -> bool:
        """Whether this rank is the one to say what went wrong. Later errors repeat it, or follow from it."""
        try:
            return self._store is None or self._store.add("failed", 1) == 1
        except dist.DistError:
            return True

    def leave(self) -> None:
        """Let go of the others, and wait a little for them: a launcher ends all as soon as one has failed."""
        if self._store is None or self._launch is None:
            return
        with handling_signals(signal.SIG_IGN), contextlib.suppress(dist.DistError):
            if dist.is_initialized():
                dist.destroy_process_group()
            left, deadline = self._store.add("left", 1), time.monotonic() + _LEAVING_SECONDS
            # The store goes with the first rank, or with its torchrun. So that one looks last.
            while left < self._launch.ranks and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                left = self._store.add("left", 0)
            if self._launch.rank == 0:
                time.sleep(10 * _POLL_SECONDS)


def _fresh_prefix(store: dist.Store, launch: Launch) -> str:
    """A name that the ranks agree on. After a restart, torchrun's store still has the dead ranks' keys."""
    own = secrets.token_hex(8)
    if launch.rank:
        store.set(f"torchtpuemb/rank {launch.rank}", own)
        prefix = store.get(f"torchtpuemb/for {own}").decode()
        store.set(f"{prefix}/has {launch.rank}", "")
        return prefix
    waiting, deadline = (
        list(range(1, launch.ranks)),
        time.monotonic() + dist.default_pg_timeout.total_seconds(),
    )
    while waiting := [rank for rank in waiting if not store.check([f"{own}/has {rank}"])]:
        if time.monotonic() > deadline:
            raise RuntimeError(f"rank {waiting[0]} has not come")
        for rank in waiting:
            if store.check([key := f"torchtpuemb/rank {rank}"]):
                store.set(f"torchtpuemb/for {store.get(key).decode()}", own)
        time.sleep(_POLL_SECONDS)
    return own


@contextlib.contextmanager
def _without_stdout() -> Iterator[None]:
    """Also without what libraries write there."""
    sys.stdout.flush()
    with open(os.devnull, "w") as nowhere, open(os.dup(1), "w") as earlier:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            sys.stdout.flush()
            os.dup2(earlier.fileno(), 1)
