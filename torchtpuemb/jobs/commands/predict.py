"""Write a trained run's prediction for each row of some files, in order."""

from argparse import ArgumentParser, Namespace
from contextlib import ExitStack

from torchtpuemb.jobs.commands import options
from torchtpuemb.jobs.peers import Peers


def add_arguments(parser: ArgumentParser) -> None:
    options.add_inference(parser, "the rows to predict for, which need no label")
    options.add_output_file(parser, metavar="FILE", help="a .csv or .parquet file")
    parser.add_argument(
        "--keep",
        nargs="+",
        action="extend",
        default=[],
        metavar="COLUMN",
        help="columns of the files to write before the predictions, such as a row's id",
    )


def execute(arguments: Namespace) -> None:
    from torchtpuemb.jobs.run import inference
    from torchtpuemb.jobs.run.folder import Run

    trained = Run(arguments.run)
    job = options.inference_job(trained.job(), arguments)
    peers, path = Peers(), None
    with ExitStack() as writing:
        with peers.together():
            if peers.rank == 0:
                path = writing.enter_context(options.output_file(arguments, ".csv", ".parquet"))
        given = options.given_layout(arguments)
        rows = inference.predict(trained, job, arguments.data, path, given, arguments.keep)
        peers.first(writing.close)
    print(f"Wrote {rows:,} rows to {arguments.out}")
