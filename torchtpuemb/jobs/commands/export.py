"""Write a trained run as a torch.export program, which runs with PyTorch alone."""

from argparse import ArgumentParser, Namespace

from torchtpuemb.jobs.commands import options


def add_arguments(parser: ArgumentParser) -> None:
    options.add_run(parser)
    options.add_output_file(parser, metavar="FILE.pt2", help="where to write the program")


def execute(arguments: Namespace) -> None:
    from torchtpuemb.jobs.run import exporting
    from torchtpuemb.jobs.run.folder import Run

    trained = Run(arguments.run)
    job = trained.job()
    with options.output_file(arguments, ".pt2") as path:
        exporting.export(trained, job, path)
    print(f"Wrote {arguments.out}. Call torch.export.load(path).module()(numeric, ids) with")
    print(*exporting.describe_inputs(job), sep="\n")
