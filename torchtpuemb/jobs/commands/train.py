"""Train a job on CSV, TSV or Parquet files."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from torchtpuemb.jobs import spec
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.proto.job_pb2 import Job


def add_arguments(parser: ArgumentParser) -> None:
    files: dict[str, Any] = {"type": Path, "nargs": "+", "action": "extend", "metavar": "FILE", "default": []}
    parser.add_argument(
        "job", type=Path, metavar="JOB.pbtxt", help="a recipe, or a draft from `torchtpuemb init`"
    )
    parser.add_argument("--data", required=True, help="the files to train on", **files)
    parser.add_argument(
        "--test", help="the files to score on (default: the job's holdout, else --data)", **files
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="where to write the run")
    add_run_arguments(parser)


def add_run_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=spec.DEVICES,
        help="auto is a TPU, else CUDA, else the CPU (default: the job's, else auto)",
    )
    parser.add_argument("--shards", type=int, metavar="N", help="spread each table over N XLA devices")
    parser.add_argument("--overwrite", action="store_true", help="replace the run that --out holds")


def read_job(path: Path, arguments: Namespace) -> Job:
    return spec.read_job(path, Job(device=arguments.device, shards=_checked_shards(arguments.shards)))


def _checked_shards(shards: int | None) -> int | None:
    if shards is not None and not 0 < shards < 2**32:
        raise JobError(f"--shards must be a number of devices, got {shards}")
    return shards


def run(arguments: Namespace) -> None:
    job = read_job(arguments.job, arguments)
    from torchtpuemb.jobs import training

    training.train(job, arguments.data, arguments.test, arguments.out, arguments.overwrite)
    print(f"Wrote {', '.join(training.RUN_FILES)} to {arguments.out}")
