"""List the tables, shapes, slots and bytes of a config, a checkpoint, or a TensorFlow checkpoint or model."""

from argparse import ArgumentParser, Namespace

from torchtpuemb._paths import reaching
from torchtpuemb.checkpoint.inspection import summary
from torchtpuemb.jobs.commands import options
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.jobs.run.names import CHECKPOINT


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "path",
        type=options.path,
        help="a TPUEmbeddingConfiguration, a run, a checkpoint, a SavedModel, or a TensorFlow prefix",
    )
    parser.add_argument("--verify", action="store_true", help="also read a checkpoint and test its checksums")


def execute(arguments: Namespace) -> None:
    of_run = arguments.path / CHECKPOINT
    with reaching(of_run):
        is_run = of_run.is_dir()
    try:
        print(summary(of_run if is_run else arguments.path, arguments.verify))
    except ValueError as error:
        raise JobError(str(error)) from error
