"""List the tables, shapes, slots and bytes of a config, a checkpoint or a TensorFlow checkpoint."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from torchtpuemb.checkpoint.inspection import summary
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.jobs.run.names import CHECKPOINT


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "path",
        type=Path,
        help="a TPUEmbeddingConfiguration file, a run's or a checkpoint's directory, or a TensorFlow prefix",
    )
    parser.add_argument("--verify", action="store_true", help="also read a checkpoint and test its checksums")


def execute(arguments: Namespace) -> None:
    of_run = arguments.path / CHECKPOINT
    try:
        print(summary(of_run if of_run.is_dir() else arguments.path, arguments.verify))
    except ValueError as error:
        raise JobError(str(error)) from error
