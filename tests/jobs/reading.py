"""A small file, a job for it, and helpers for the tests that read files without training."""

import pyarrow as pa
import pyarrow.parquet as pq
from google.protobuf import text_format

from torchtpuemb.hashing import hash_ids
from torchtpuemb.jobs.data.dataset import Dataset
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


def read(job, *paths, part="all", **options):
    batches = Dataset(job, paths, part).batches(**options)
    return [
        row for batch, real in batches for row in zip(*(c[:real].to_pylist() for c in batch), strict=True)
    ]


def row_of(*values):
    return hash_ids(*values, rows=1000).item()
