"""Draft a job from a look at one of your files."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from google.protobuf import text_format

from torchtpuemb import proto
from torchtpuemb.jobs import spec
from torchtpuemb.jobs.errors import JobError, blame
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
    parser.add_argument(
        "--out", type=Path, default=Path("job.pbtxt"), metavar="JOB.pbtxt", help="default: %(default)s"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace --out if it exists")
    text = parser.add_argument_group("text files")
    text.add_argument("--separator", help=r"such as ';' or '\t' (default: a tab for .tsv, else a comma)")
    text.add_argument("--encoding", help="default: UTF-8")
    text.add_argument("--columns", nargs="+", metavar="NAME", help="all names, for a file with no header")
    text.add_argument("--missing", nargs="+", metavar="TEXT", help="texts that mean that there is no value")


def run(arguments: Namespace) -> None:
    from torchtpuemb.jobs import deep_water, drafting

    out: Path = arguments.out
    if out.suffix != ".pbtxt":
        raise JobError(f"{out}: a draft is written as text, so its name must end in .pbtxt")
    if out.exists() and not arguments.overwrite:
        raise JobError(f"{out} exists already; choose another --out, or pass --overwrite")
    layout = Job.Input(
        separator="\t" if arguments.separator == r"\t" else arguments.separator,
        encoding=arguments.encoding,
        columns=arguments.columns,
        missing=arguments.missing,
    )
    spec.check_input(layout)
    sample = drafting.Sample(arguments.file, layout, arguments.label)
    notes: list[str] = []
    if arguments.from_cmd:
        with blame(arguments.from_cmd):
            job = deep_water.job_from_cmd(proto.read(arguments.from_cmd, proto.Cmd), sample)
    else:
        job, notes = drafting.draft_job(sample, arguments.classes)
    spec.completed(job)
    notes.insert(
        0, f"Drafted from the first {sample.rows:,} rows of {arguments.file.name!r}. Check it before use."
    )
    text = text_format.MessageToString(job, as_utf8=True, use_short_repeated_primitives=True)
    out.write_text("".join(f"# {note}\n" for note in notes) + text, encoding="utf-8")
    command = shlex.join(
        ["torchtpuemb", "train", str(out), "--data", str(arguments.file), "--out", "runs/first"]
    )
    print(*notes, f"Wrote {out}. To train it:", f"  {command}", sep="\n")
