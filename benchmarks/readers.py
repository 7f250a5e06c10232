"""How fast each format is read into batches, and how `init` grows with the width of a file and of a row."""

import contextlib
import gzip
import io
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import tfrecord
from google.protobuf import text_format
from harness import heading, show, verdict

from torchtpuemb import cli
from torchtpuemb.jobs.data.dataset import Dataset
from torchtpuemb.jobs.job import checks
from torchtpuemb.proto.job_pb2 import Job

ROWS, COPIES, TURNS = 10_000, 6, 3
NUMBERS, IDS = [f"I{n}" for n in range(13)], [f"C{n}" for n in range(26)]
BAG = "bags: true weights: AS_GIVEN"


def job_of(inputs):
    text = f'label {{ column: "label" }} perceptron {{}} batch_size: 2048 {inputs}'
    return checks.completed(text_format.Parse(text, Job()))


def embedding(columns, more=""):
    return f"embedding {{ columns: {json.dumps(columns)} rows: 100000 dim: 16 {more} }}"


def write_files(folder):
    """The same rows in Criteo's shape, in each format. Returns each file with a job for it."""
    random = np.random.default_rng(0)
    labels, numbers = random.integers(2, size=ROWS), random.geometric(0.05, (len(NUMBERS), ROWS))
    ids = random.integers(10**7, 10**8, (len(IDS), ROWS))
    table = pa.table([labels, *numbers, *ids.astype(str)], ["label", *NUMBERS, *IDS])
    rows = table.to_pylist()

    def lines(line):
        return "".join(line(row) + "\n" for row in rows).encode() * COPIES

    def sparse(row, with_fields):
        pairs = [f"{n}:{row[name]}" for n, name in enumerate(NUMBERS)] + [f"{row[name]}:1" for name in IDS]
        return " ".join([str(row["label"]), *(f"{n}:" * with_fields + pair for n, pair in enumerate(pairs))])

    writer = tfrecord.TFRecordWriter(str(folder / "once"))
    for row in rows:
        writer.write({name: (v.encode(), "byte") if name in IDS else (v, "int") for name, v in row.items()})
    writer.close()
    records = (folder / "once").read_bytes() * COPIES
    pyarrow.parquet.write_table(pa.concat_tables([table] * COPIES), parquet := io.BytesIO())
    text = ",".join(table.column_names).encode() + b"\n" + lines(lambda row: ",".join(map(str, row.values())))
    inputs = f"numeric {{ columns: {json.dumps(NUMBERS)} log: true }} {embedding(IDS)}"
    files = {
        "CSV": ("a.csv", text, inputs),
        "Parquet": ("a.parquet", parquet.getvalue(), inputs),
        "Two colons": ("a.dat", text.replace(b",", b"::"), inputs + 'input { separator: "::" }'),
        "JSON Lines": ("a.jsonl", lines(json.dumps), inputs),
        "libsvm and libFM": ("a.libsvm", lines(lambda row: sparse(row, False)), embedding(["features"], BAG)),
        "libffm": (
            "a.ffm",
            lines(lambda row: sparse(row, True)),
            embedding([f"field_{n}" for n in range(39)], BAG),
        ),
        "TFRecords": ("a.tfrecord", records, inputs),
        "TFRecords, gzipped": ("a.tfrecord.gz", gzip.compress(records, 1), inputs),
    }
    for name, content, _ in files.values():
        (folder / name).write_bytes(content)
    return {kind: (folder / name, job_of(inputs)) for kind, (name, _, inputs) in files.items()}


def ours(path, job):
    return sum(rows for _, rows in Dataset(job, [path]).batches())


def theirs(path):
    """It only parses: nothing is hashed, scaled or put in batches. A tenth of the rows shows its rate."""
    examples = tfrecord.tfrecord_loader(
        str(path), None, compression_type="gzip" if path.suffix == ".gz" else None
    )
    return sum(1 for _ in zip(range(ROWS * COPIES // 10), examples, strict=False))


def rates(contenders):
    """Each one's best rows a second. They take turns, and the first also compiles."""
    best = dict.fromkeys(contenders, 0.0)
    for _ in range(TURNS):
        for name, (function, *arguments) in contenders.items():
            start = time.perf_counter()
            best[name] = max(best[name], function(*arguments) / (time.perf_counter() - start))
    return best


def seconds_of_init(folder, header, rows):
    (folder / "wide.csv").write_text("\n".join([header, *rows]))
    command = [
        "init",
        str(folder / "wide.csv"),
        "--label",
        "y",
        "--out",
        str(folder / "j.pbtxt"),
        "--overwrite",
    ]
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        assert cli.main(command) == 0
    return time.process_time() - start


def wide(folder, columns):
    rows = (",".join([str(n % 2), *[str(n / 7)] * columns]) for n in range(20))
    return seconds_of_init(folder, ",".join(["y", *(f"c{n}" for n in range(columns))]), rows)


def long(folder, ids):
    return seconds_of_init(folder, "y,items", ["0,1|2", "1," + "|".join(map(str, np.arange(ids) % 9999))])


def main():
    with tempfile.TemporaryDirectory() as name:
        files = write_files(folder := Path(name))
        records = [kind for kind in files if kind.startswith("TFRecords")]
        assert {ours(*file) for file in files.values()} == {ROWS * COPIES}
        found = rates(
            {kind: (ours, *file) for kind, file in files.items()}
            | {f"{kind}, by the tfrecord package": (theirs, files[kind][0]) for kind in records}
        )
        heading("From a file to batches, 40 columns", "Format", "Thousand rows a second")
        for kind, rate in found.items():
            show(kind, round(rate / 1000))
        print()
        for kind in list(files)[1:]:
            peer = f"{kind}, by the tfrecord package" if kind in records else "CSV"
            verdict(f"{kind} over {peer}", found[kind] / found[peer], at_least=2 if kind in records else 0.5)
        wide(folder, 10)  # imports
        verdict("init, 20,000 columns over 2,000", wide(folder, 20_000) / wide(folder, 2000), at_most=15)
        verdict(
            "init, a row of 20 MB over one of 2 MB",
            long(folder, 4 * 10**6) / long(folder, 4 * 10**5),
            at_most=15,
        )


if __name__ == "__main__":
    main()
