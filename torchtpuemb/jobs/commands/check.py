"""Check that a device gives right results and copies no table, and time a step on it."""

import functools
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

from torchtpuemb.jobs.errors import JobError
from torchtpuemb.jobs.job.checks import DEVICES


class CheckFailed(JobError):
    """A wrong result or a copied table, which is no mistake of the user's."""

    exit_code = 1


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--device", choices=DEVICES, default="auto", help="default: a TPU, a GPU or the CPU")
    parser.add_argument("--shards", type=int, metavar="N", help="default: all of a TPU's chips, else 1")


def execute(arguments: Namespace) -> None:
    if arguments.shards is not None and arguments.shards < 1:
        raise JobError(f"--shards must be at least 1, got {arguments.shards}")
    from torchtpuemb.jobs.run import checking, placement

    with tempfile.TemporaryDirectory(prefix="torchtpuemb-check-") as folder:
        job, inspection = placement.to_inspect(arguments.device, arguments.shards, Path(folder))
        faults = placement.call_placed(job, functools.partial(checking.check, inspection))
    if faults:
        raise CheckFailed(f"the check failed: {'; '.join(faults)}. Please report it, with the output above")
    print("\nAll checks passed.")
