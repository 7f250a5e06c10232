"""Draft a job from a sample of your files' rows."""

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
    parser.add_argument(
        "data",
        type=options.path,
        nargs="+",
        metavar="FILE",
        help="files, folders or quoted patterns, local or at URLs",
    )
    parser.add_argument("--label", required=True, metavar="COLUMN", help="the column to predict")
    parser.add_argument("--weight", metavar="COLUMN", help="a column of sample weights, which is no input")
    parser.add_argument(
        "--classes", action="store_true", help="the label's numbers are classes, not quantities"
    )
    parser.add_argument(
        "--from-cmd",
        type=options.path,
        metavar="CMD.pb",
        help="use the network of a Deep Water Create message",
    )
    options.add_output_file(
        parser, default=Path("job.pbtxt"), metavar="JOB.pbtxt", help="default: %(default)s"
    )
    parser.add_argument(
        "--dates", choices=("day-first", "month-first"), help="how to read dates such as 01/02/2024"
    )
    options.add_layout(parser, "text files, where their layout is not found")


def execute(arguments: Namespace) -> None:
    with options.output_file(arguments, ".pbtxt") as path:
        job, notes = _draft(arguments)
        text = text_format.MessageToString(job, as_utf8=True, use_short_repeated_primitives=True)
        path.write_text("".join(f"# {note}\n" for note in notes) + text, encoding="utf-8")
    command = shlex.join(
        [
            "torchtpuemb",
            "train",
            str(arguments.out),
            "--data",
            *map(str, arguments.data),
            "--out",
            "runs/first",
        ]
    )
    print(*notes, f"Wrote {arguments.out}. To train it:", f"  {command}", sep="\n")


def _draft(arguments: Namespace) -> tuple[Job, list[str]]:
    from torchtpuemb.jobs.data import sniffing
    from torchtpuemb.jobs.data.paths import data_files
    from torchtpuemb.jobs.drafting import deep_water, draft
    from torchtpuemb.jobs.drafting.notes import Notes
    from torchtpuemb.jobs.drafting.sample import Sample
    from torchtpuemb.jobs.drafting.spellings import Hints

    paths, notes = data_files(arguments.data), Notes()
    given, layout = (
        options.given_layout(arguments),
        options.lay_out(Job.Input(compose_accents=True), arguments),
    )
    layout = sniffing.find_shared_layout(paths, layout, given, arguments.columns or [arguments.label])
    if layout.encoding == "cp1252" and "encoding" not in given:
        notes.add("The text is read as Windows-1252. If it has another encoding, pass --encoding")
    if layout.columns[:1] == [""]:
        notes.add("Each row has one more value than the header. The first is left out, as a row's name")
    sample = Sample(paths, layout, arguments.label, weight=arguments.weight)
    name = repr(paths[0].name) if len(paths) == 1 else f"{len(paths)} files"
    source = f"Drafted from {len(sample):,} of the {sample.file_rows:,} rows of {name}. Check it before use."
    hints = Hints(arguments.decimal, arguments.dates == "day-first" if arguments.dates else None)
    if arguments.from_cmd:
        with blame(arguments.from_cmd):
            job = deep_water.job_from_cmd(proto.read(arguments.from_cmd, proto.Cmd), sample, hints, notes)
    else:
        job = draft.draft_job(sample, arguments.classes or None, hints, notes)
    checks.completed(job)
    return job, [source, *notes]
