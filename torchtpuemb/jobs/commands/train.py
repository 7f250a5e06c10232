"""Train a job on delimited text, Parquet, TFRecords, JSON Lines or libsvm files."""

from argparse import ArgumentParser, Namespace

from torchtpuemb.jobs.commands import options
from torchtpuemb.jobs.job import checks
from torchtpuemb.jobs.run.names import RUN_FILES


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "job", type=options.path, metavar="JOB.pbtxt", help="a recipe, or a draft from `torchtpuemb init`"
    )
    parser.add_argument(
        "--data", required=True, help="the files, folders or quoted patterns to train on", **options.FILES
    )
    parser.add_argument(
        "--test", help="the files to score on (default: the job's holdout, else --data)", **options.FILES
    )
    parser.add_argument(
        "--out", type=options.path, required=True, metavar="DIR", help="where to write the run"
    )
    parser.add_argument(
        "--from",
        dest="earlier",
        type=options.path,
        metavar="RUN",
        help="start from the model and optimizer of an earlier run, and keep its scaling",
    )
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="continue the run that --out holds")
    existing.add_argument("--overwrite", action="store_true", help="replace the run that --out holds")
    existing.add_argument(
        "--start-or-resume",
        action="store_true",
        help="continue the run if --out holds one, else start it: for commands that a scheduler repeats",
    )
    options.add_placement(parser)


def execute(arguments: Namespace) -> None:
    job = checks.read_job(arguments.job, options.placement(arguments))
    from torchtpuemb.jobs.run import metrics, training

    result = training.train(
        job,
        arguments.data,
        arguments.test,
        arguments.out,
        arguments.overwrite,
        arguments.resume,
        arguments.earlier,
        arguments.start_or_resume,
    )
    print(f"{metrics.summary(result)} on {result['scored_rows']:,} {result['scored_on']}")
    print(f"{arguments.out} holds {', '.join(RUN_FILES)}")
