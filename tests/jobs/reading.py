"""A small file, a job for it, and helpers for the tests that read files without training."""

import contextlib
import io

import pyarrow as pa
import pyarrow.parquet as pq
from google.protobuf import text_format

from torchtpuemb.cli import main
from torchtpuemb.hashing import hash_ids
from torchtpuemb.jobs.data.chunk import Source
from torchtpuemb.jobs.data.dataset import Dataset
from torchtpuemb.jobs.data.formats import read_chunks
from torchtpuemb.jobs.job import checks
from torchtpuemb.proto.job_pb2 import Job

JOB = """
label { column: "click" }
numeric { columns: "price" log: true }
embedding { columns: ["user", "city"] rows: 1000 dim: 2 }
embedding { columns: "tags" bags: true ids: ROW_NUMBERS rows: 10 dim: 2 }
perceptron {}
"""
CLEAN = "click,price,user,city,tags\n1,3,18446744073709551615,Zürich,1|2\n0,,7,,\n1,-0.5,8,New York,9\n"
HEADER, *ROWS = CLEAN.splitlines(keepends=True)


def make_job(extra="", base=JOB):
    return checks.completed(text_format.Merge(extra, text_format.Parse(base, Job())))


def write(path, content):
    if isinstance(content, dict):
        pq.write_table(pa.table(content), path, row_group_size=2)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(job, *paths, split="all", labelled=True, **options):
    """Each row's label, then its numbers, then its ids."""
    dataset = Dataset(job, paths, split, labelled)
    if "epoch" in options:
        dataset.read_through(lambda rows: None, to_shuffle=True)
    rows = [row for batch, real in dataset.batches(**options) for row in batch[:real].to_pylist()]
    return [(row.pop("label"), *row.pop("numeric", ()), *row.values()) for row in rows]


def row_of(*values):
    return hash_ids(*values, rows=1000).item()


def columns_of(path, **layout):
    """All of a file's values, by column."""
    chunks = list(read_chunks(Source(path, Job.Input(**layout))))
    names = dict.fromkeys(name for chunk in chunks for name in chunk.arrays)
    return {name: [v for chunk in chunks for v in chunk.column(name).values.to_pylist()] for name in names}


def _init(path, label, options):
    out = path.with_name("job.pbtxt")
    return main(["init", str(path), "--label", label, "--out", str(out), "--overwrite", *options]), out


def drafted(path, label="y", *options):
    """The job that `init` drafts for a file, and the notes at its top."""
    status, out = _init(path, label, options)
    assert status == 0
    notes = [line for line in out.read_text(encoding="utf-8").splitlines() if line.startswith("#")]
    return checks.read_job(out), "\n".join(notes)


def refusal(path, label="y", *options):
    """Why `init` drafts no job for a file."""
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        assert _init(path, label, options)[0] == 2
    return errors.getvalue()
