"""Draft a job from a look at one of your files."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from google.protobuf import text_format

from torchtpuemb import proto
from torchtpuemb.jobs.commands import options
from torchtpuemb.jobs.errors import blame
from torchtpuemb.jobs.job import checks
from torchtpuemb.proto.job_pb2 import Job


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="CSV, TSV or Parquet")
    parser.add_argument("--label", required=True, metavar="COLUMN", help="the column to predict")
    parser.add_argument(
        "--classes", action="store_true", help="the label's numbers are classes, not quantities"
    )
    parser.add_argument(
        "--from-cmd", type=Path, metavar="CMD.pb", help="use the network of a Deep Water Create message"
    )
    options.add_output_file(
        parser, default=Path("job.pbtxt"), metavar="JOB.pbtxt", help="default: %(default)s"
    )
    options.add_layout(parser, "text files")


def execute(arguments: Namespace) -> None:
    with options.output_file(arguments, ".pbtxt") as path:
        job, notes = _draft(arguments)
        text = text_format.MessageToString(job, as_utf8=True, use_short_repeated_primitives=True)
        path.write_text("".join(f"# {note}\n" for note in notes) + text, encoding="utf-8")
    command = shlex.join(
        ["torchtpuemb", "train", str(arguments.out), "--data", str(arguments.file), "--out", "runs/first"]
    )
    print(*notes, f"Wrote {arguments.out}. To train it:", f"  {command}", sep="\n")


def _draft(arguments: Namespace) -> tuple[Job, list[str]]:
    from torchtpuemb.jobs.drafting import deep_water, draft

    sample = draft.Sample(arguments.file, options.lay_out(Job.Input(), arguments), arguments.label)
    notes: list[str] = []
    if arguments.from_cmd:
        with blame(arguments.from_cmd):
            job = deep_water.job_from_cmd(proto.read(arguments.from_cmd, proto.Cmd), sample)
    else:
        job, notes = draft.draft_job(sample, arguments.classes)
    checks.completed(job)
    source = f"Drafted from the first {sample.rows:,} rows of {arguments.file.name!r}. Check it before use."
    return job, [source, *notes]
