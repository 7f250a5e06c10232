"""Train on a generated click log, and compare the AUC with the best possible one."""

import sys
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

from torchtpuemb.jobs.commands import options
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.jobs.job import checks
from torchtpuemb.jobs.stopping import Stopped

_JOB = Path(__file__).with_name("demo.pbtxt")
_TEST_ROWS = 50_000


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--rows", type=int, default=1_000_000, help="rows to train on (default: %(default)s)")
    parser.add_argument(
        "--out", type=options.path, metavar="DIR", help="where to keep the run (default: nowhere)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the run that --out holds")
    options.add_placement(parser)


def execute(arguments: Namespace) -> None:
    job = checks.read_job(_JOB, options.placement(arguments))
    if arguments.rows < 1:
        raise JobError(f"--rows must be at least 1, got {arguments.rows}")
    from torchtpuemb.jobs.commands.click_log import ClickLog
    from torchtpuemb.jobs.run import metrics, training

    with tempfile.TemporaryDirectory(prefix="torchtpuemb-demo-") as name:
        folder, log = Path(name), ClickLog()
        print(f"Generating a click log of {arguments.rows:,} rows", file=sys.stderr)
        data, test = folder / "train.parquet", folder / "test.parquet"
        best = metrics.auc(*log.write(test, _TEST_ROWS))
        log.write(data, arguments.rows)
        try:
            result = training.train(job, [data], [test], arguments.out or folder, arguments.overwrite)
        except Stopped as stopped:
            raise Stopped(stopped.args[0], "the demo cannot be resumed") from None
    print(f"AUC {result['auc']:.4f}; the best possible, from the true click probabilities, is {best:.4f}")
