"""Write a trained run as a torch.export program, which runs with PyTorch alone."""

import sys
from argparse import ArgumentParser, Namespace

from torchtpuemb.jobs.commands import options
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.serving.formats import FORMATS


def add_arguments(parser: ArgumentParser) -> None:
    options.add_run(parser)
    options.add_output_file(parser, metavar="FILE.pt2", help="where to write the program")
    parser.add_argument(
        "--quantize",
        choices=list(filter(None, FORMATS)),
        help="store the tables in about a quarter, a seventh or half of the bytes",
    )


def execute(arguments: Namespace) -> None:
    from torchtpuemb.jobs.run import exporting
    from torchtpuemb.jobs.run.stored import StoredRun

    run = StoredRun(arguments.run)
    run.job()  # or a wrong folder would leave one behind for --out
    with options.output_file(arguments, ".pt2") as path:
        job, model = run.on_cpu()
        if notice := run.unfinished_notice():
            print(notice, file=sys.stderr)
        try:
            exporting.export(job, model, path, arguments.quantize)
        except OSError as error:
            raise JobError(f"cannot write {arguments.out}: {error.strerror or error}") from error
    print(f"Wrote {arguments.out}. Call torch.export.load(path).module()(numeric, ids) with")
    print(*exporting.describe_inputs(job), sep="\n")
