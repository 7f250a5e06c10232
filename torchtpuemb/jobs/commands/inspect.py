"""List the tables, shapes, slots and bytes of a config, a checkpoint or a TensorFlow checkpoint."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from torchtpuemb.jobs.errors import JobError
from torchtpuemb.state.inspection import summary


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "path",
        type=Path,
        help="a TPUEmbeddingConfiguration file, a checkpoint's directory, or a TensorFlow prefix",
    )
    parser.add_argument("--verify", action="store_true", help="also read a checkpoint and test its checksums")


def run(arguments: Namespace) -> None:
    try:
        print(summary(arguments.path, arguments.verify))
    except ValueError as error:
        raise JobError(str(error)) from error
