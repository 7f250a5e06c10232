"""The arguments that several commands take."""

import os
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchtpuemb.jobs import spec
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.proto.job_pb2 import Job

FILES: dict[str, Any] = {"type": Path, "nargs": "+", "action": "extend", "metavar": "FILE", "default": []}


def add_run(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="DIR", help="the --out of `torchtpuemb train`")


def add_placement(parser: ArgumentParser) -> None:
    parser.add_argument("--device", choices=spec.DEVICES, help="auto is a TPU, else CUDA, else the CPU")
    parser.add_argument(
        "--shards", type=int, metavar="N", help="spread each table over N XLA devices, GPUs or CPU processes"
    )


def placement(arguments: Namespace) -> Job:
    """A job of nothing but the device and shards that were asked for."""
    if arguments.shards is not None and not 0 < arguments.shards < 2**32:
        raise JobError(f"--shards must be a number of devices, got {arguments.shards}")
    return Job(device=arguments.device, shards=arguments.shards)


def add_layout(parser: ArgumentParser, title: str) -> None:
    text = parser.add_argument_group(title)
    text.add_argument("--separator", help=r"such as ';' or '\t' (default: a tab for .tsv, else a comma)")
    text.add_argument("--encoding", help="default: UTF-8")
    text.add_argument("--columns", nargs="+", metavar="NAME", help="all names, for a file with no header")
    text.add_argument("--missing", nargs="+", metavar="TEXT", help="texts that mean that there is no value")


def layout(arguments: Namespace) -> Job.Input:
    given = Job.Input(
        separator="\t" if arguments.separator == r"\t" else arguments.separator,
        encoding=arguments.encoding,
        columns=arguments.columns,
        missing=arguments.missing,
    )
    spec.check_input(given)
    return given


def add_inference(parser: ArgumentParser, data_help: str) -> None:
    add_run(parser)
    parser.add_argument("--data", required=True, help=data_help, **FILES)
    add_placement(parser)
    add_layout(parser, "text files that are laid out unlike the job's")


def inference_job(trained: Job, arguments: Namespace) -> Job:
    """The job of a run, for the files and the machine at hand."""
    trained.ClearField("device")
    trained.ClearField("shards")
    trained.MergeFrom(placement(arguments))
    if arguments.columns:
        trained.input.ClearField("columns")
    trained.input.MergeFrom(layout(arguments))
    trained.batch_size += -trained.batch_size % (arguments.shards or 1)
    return spec.completed(trained)


def add_output_file(parser: ArgumentParser, **options: Any) -> None:
    parser.add_argument("--out", type=Path, required="default" not in options, **options)
    parser.add_argument("--overwrite", action="store_true", help="replace --out if it exists")


@contextmanager
def output_file(arguments: Namespace, *suffixes: str) -> Iterator[Path]:
    """A path to write to, which becomes --out only if the block ends well."""
    out: Path = arguments.out
    if out.suffix.lower() not in suffixes:
        raise JobError(f"{out}: the name of --out must end in {' or '.join(suffixes)}")
    if out.exists() and not arguments.overwrite:
        raise JobError(f"{out} exists already; choose another --out, or pass --overwrite")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".torchtpuemb-", dir=out.parent) as folder:
        yield Path(folder, out.name)
        os.replace(Path(folder, out.name), out)
