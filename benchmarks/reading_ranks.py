"""How the CPU time that each rank spends on reading falls with the number of ranks.

Ranks share nothing while they read, so they take turns in this process.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from google.protobuf import text_format
from harness import heading, show, verdict

from torchtpuemb.jobs.data import formats
from torchtpuemb.jobs.data.chunk import Source
from torchtpuemb.jobs.data.dataset import Dataset
from torchtpuemb.jobs.data.dealing import Deal
from torchtpuemb.jobs.job import checks
from torchtpuemb.proto.job_pb2 import Job

PARTS, PART_ROWS, RANKS, ROWS_FOR_RANK = 16, 16_384, (1, 2, 4, 8), 1024
NUMBERS, IDS = [f"I{n}" for n in range(13)], [f"C{n}" for n in range(26)]
JOB = f"""
label {{ column: "label" }} perceptron {{}}
numeric {{ columns: {NUMBERS} log: true }} embedding {{ columns: {IDS} rows: 100000 dim: 16 }}
"""


def write_files(folder):
    """Rows in Criteo's shape."""
    random = np.random.default_rng(0)
    numbers = random.geometric(0.05, (len(NUMBERS), PART_ROWS))
    ids = random.integers(10**7, 10**8, (len(IDS), PART_ROWS)).astype(str)
    part = pa.table([random.integers(2, size=PART_ROWS), *numbers, *ids], ["label", *NUMBERS, *IDS])
    texts = [folder / f"{number}.csv" for number in range(PARTS)]
    for path in texts:
        pyarrow.csv.write_csv(part, path, pyarrow.csv.WriteOptions(quoting_style="none"))
    pyarrow.parquet.write_table(pa.concat_tables([part] * PARTS), folder / "all.parquet", PART_ROWS)
    return {f"{PARTS} CSV files": texts, f"1 Parquet file of {PARTS} row groups": [folder / "all.parquet"]}


def slowest_rank(paths, ranks):
    """Its seconds for an epoch of shuffled batches."""
    job = checks.completed(text_format.Parse(f"{JOB} batch_size: {ROWS_FOR_RANK * ranks}", Job()))
    groups = [formats.row_groups(Source(path, job.input)) for path in paths]
    deal = Deal.by_size([path.stat().st_size for path in paths], groups, ranks)
    seconds, rows = [], 0
    for rank in range(ranks):
        start = time.process_time()
        rows += sum(real for _, real in Dataset(job, paths, deal=deal).batches(0, 0, rank, ranks))
        seconds.append(time.process_time() - start)
    assert rows == PARTS * PART_ROWS
    return max(seconds)


def main():
    heading(
        f"CPU seconds of the slowest rank, to read {PARTS * PART_ROWS:,} rows into batches",
        "Files",
        *(f"{ranks} rank{'s' * (ranks > 1)}" for ranks in RANKS),
    )
    gains = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, paths in write_files(Path(folder)).items():
            slowest_rank(paths, 1)  # loads the kernels
            seconds = [slowest_rank(paths, ranks) for ranks in RANKS]
            show(name, *seconds)
            gains[name] = seconds[0] / seconds[-1]
    for name, gain in gains.items():
        verdict(f"{name}, one rank's time over that of each of {RANKS[-1]}", gain, at_least=RANKS[-1] * 0.7)


if __name__ == "__main__":
    main()
