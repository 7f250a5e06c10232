"""The arguments that several commands take."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchtpuemb._paths import AnyPath, as_path, check_writable, reaching, replacing
from torchtpuemb.jobs.errors import JobError, blame
from torchtpuemb.jobs.job import checks
from torchtpuemb.proto.job_pb2 import Job


def path(name: str) -> AnyPath:
    """The type of an argument that is a local path or a URL."""
    try:
        return as_path(name)
    except ValueError as error:  # argparse would say only that the value is invalid
        raise ArgumentTypeError(str(error)) from None


FILES: dict[str, Any] = {"type": path, "nargs": "+", "action": "extend", "metavar": "FILE", "default": []}
_LAYOUT = ("separator", "encoding", "columns", "missing", "skip_rows", "comment", "quotes", "summary_row")


def add_run(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=path, metavar="DIR", help="the --out of `torchtpuemb train`")


def add_placement(parser: ArgumentParser) -> None:
    parser.add_argument("--device", choices=checks.DEVICES, help="auto is a TPU, else CUDA, else the CPU")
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
    text.add_argument("--separator", help=r"such as ';', '\t' or '::'")
    text.add_argument("--encoding", help="such as cp1251 or shift-jis")
    text.add_argument("--columns", nargs="+", metavar="NAME", help="all names, for a file with no header")
    text.add_argument("--missing", nargs="+", metavar="TEXT", help="texts that mean that there is no value")
    text.add_argument("--skip-rows", type=int, metavar="N", help="rows above the header, such as a title")
    text.add_argument("--comment", metavar="TEXT", help="rows that start with this are not data")
    text.add_argument("--summary-row", metavar="TEXT", help="a row whose first value is this is not data")
    text.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark: . or ,")
    text.add_argument(
        "--quotes",
        type=str.upper,
        choices=Job.Input.Quotes.keys(),
        help="quoted values stay on one line (the default), may span lines, or quotes are not special",
    )


def given_layout(arguments: Namespace) -> dict[str, Any]:
    """The fields of a job's input that the arguments set."""
    given = {name: value for name in _LAYOUT if (value := getattr(arguments, name)) is not None}
    return given | ({"decimal_comma": arguments.decimal == ","} if arguments.decimal else {})


def lay_out(layout: Job.Input, arguments: Namespace) -> Job.Input:
    """Change `layout` as the arguments say, and return it. Missing texts are added to those that it has."""
    given = given_layout(arguments)
    if arguments.decimal:
        for spelling in layout.spellings.values():
            spelling.ClearField("decimal_comma")
    if given.get("separator") == r"\t":
        given["separator"] = "\t"
    for name in given.keys() - {"missing"}:
        layout.ClearField(name)
    with blame("the options for text files"):
        layout.MergeFrom(Job.Input(**given))
        checks.check_input(layout)
    return layout


def add_inference(parser: ArgumentParser, data_help: str) -> None:
    add_run(parser)
    parser.add_argument(
        "--data",
        required=True,
        help=f"{data_help}: files, folders or quoted patterns, local or at URLs",
        **FILES,
    )
    add_placement(parser)
    add_layout(parser, "text files, where their layout is not found")


def inference_job(trained: Job, arguments: Namespace) -> Job:
    """The job of a run, for the files and the machine at hand."""
    trained.ClearField("device")
    trained.ClearField("shards")
    trained.MergeFrom(placement(arguments))
    lay_out(trained.input, arguments)
    trained.batch_size += -trained.batch_size % (arguments.shards or 1)
    return checks.completed(trained)


def add_output_file(parser: ArgumentParser, **options: Any) -> None:
    parser.add_argument("--out", type=path, required="default" not in options, **options)
    parser.add_argument("--overwrite", action="store_true", help="replace --out if it exists")


@contextmanager
def output_file(arguments: Namespace, *suffixes: str) -> Iterator[Path]:
    """A local path to write to, which becomes --out only if the block ends well."""
    out: AnyPath = arguments.out
    if out.suffix.lower() not in suffixes:
        raise JobError(f"{out}: the name of --out must end in {' or '.join(suffixes)}")
    check_writable(out.parent)
    with reaching(out):
        exists, is_folder = out.exists(), out.is_dir()
    if is_folder:
        raise JobError(f"{out} is a folder; choose another --out")
    if exists and not arguments.overwrite:
        raise JobError(f"{out} exists already; choose another --out, or pass --overwrite")
    with replacing(out) as written:
        yield written
