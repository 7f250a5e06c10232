"""The columns that `predict --keep` carries to its output."""

import csv
import datetime
import decimal
import gzip
import json
import uuid
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from small_job import HEADER, JOB, LINES

from torchtpuemb.cli import main
from torchtpuemb.jobs.data.chunk import Source
from torchtpuemb.jobs.data.kept import KeptColumns
from torchtpuemb.proto.job_pb2 import Job

GOLDEN = Path(__file__).parents[2] / "golden" / "records"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keep")
    (folder / "job.pbtxt").write_text(JOB + 'input { missing: "NA" }')
    (folder / "data.csv").write_text("\n".join([HEADER, *LINES]))
    words = "train", folder / "job.pbtxt", "--data", folder / "data.csv", "--out", folder / "run"
    assert main([*map(str, words), "--device", "cpu"]) == 0
    return folder / "run"


@pytest.fixture
def predict(run, tmp_path):
    def call(files, *words, out="out.csv", status=0):
        out = tmp_path / out
        command = "predict", run, "--device", "cpu", "--out", out, "--overwrite", "--data", *files, *words
        assert main(list(map(str, command))) == status
        if status or out.suffix == ".parquet":
            return out.exists() and pq.read_table(out)
        with out.open(newline="", encoding="utf-8") as file:
            return {name: values for name, *values in zip(*csv.reader(file), strict=True)}

    return call


def write_csv(path, **columns):
    rows = len(next(iter(columns.values())))
    columns = {"x": ["1"] * rows, "type": ["2"] * rows, "tags.all": ["3"] * rows} | columns
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def write_parquet(path, **columns):
    rows = len(next(iter(columns.values())))
    pq.write_table(
        pa.table({"x": [1.0] * rows, "type": [2] * rows, "tags.all": [[3]] * rows} | columns), path
    )
    return path


@pytest.mark.parametrize("out", ["out.csv", "out.parquet"])
def test_texts_come_out_as_they_were_written(predict, tmp_path, out):
    ids = ["007", "123456789012345678901234567890", "NA", ' a, "b" ', "1.0", "Zürich"]
    numbers = ["1.50", "1e3", "NA", "-0.5", "02", "7"]
    data = write_csv(tmp_path / "a.csv", ID=ids, x=numbers)
    found, plain = (predict([data], *words, out=out) for words in (["--keep", "id", "x", "--keep", "id"], []))
    found, plain = (table if out == "out.csv" else table.to_pydict() for table in (found, plain))
    assert list(found.items()) == [("id", ids), ("x", numbers), *plain.items()]


def test_parquets_types_stay_in_parquet_and_are_spelled_out_in_csv(predict, tmp_path):
    columns = {
        "big": pa.array([2**64 - 1, None], pa.uint64()),
        "money": pa.array([decimal.Decimal("-1.10"), None]),
        "day": pa.array([datetime.date(2024, 2, 1), None]),
        "vector": pa.array([[0.1, -2], None], pa.list_(pa.float32())),
        "bytes": pa.array([b"\xff\x00", b"=a"]),
        "uuid": pa.array([uuid.UUID(int=5).bytes, None], pa.uuid()),
        "long": pa.array(["@a", None], pa.large_string()),
        "map": pa.array([[("é", 1)], []], pa.map_(pa.string(), pa.int8())),
        "half": pa.array([-0.5, None], pa.float16()),
    }
    data = write_parquet(tmp_path / "a.parquet", **columns, outer=[{"inner": -1}, None])
    columns["outer.inner"] = pa.array([-1, None])
    kept = predict([data], "--keep", *columns, out="out.parquet").drop_columns("probability")
    assert kept.equals(pa.table(columns))
    assert list(predict([data], "--keep", *columns).values())[:-1] == [
        ["18446744073709551615", ""],
        ["-1.10", ""],
        ["2024-02-01", ""],
        ["[0.1, -2.0]", ""],
        ["ff00", "'=a"],
        ["00000000-0000-0000-0000-000000000005", ""],
        ["'@a", ""],
        ['[["é", 1]]', "[]"],
        ["-0.5", ""],
        ["-1", ""],
    ]


def test_files_that_differ_in_type_or_format_lose_nothing(predict, tmp_path):
    def kept(*files):
        return predict(files, "--keep", "id", out="out.parquet")["id"].to_pylist()

    ids = [pa.array([1], pa.int8()), [2**62 + 1], pa.nulls(1), [0.5], pa.array(["a"]).dictionary_encode()]
    parts = [write_parquet(tmp_path / f"{n}.parquet", id=values) for n, values in enumerate(ids)]
    assert kept(*parts[:3]) == [1, 2**62 + 1, None]
    written = ["1.50", "2", "1E5", "12345678901234567890123", '"007"', "true", '[1, "é"]']
    lines = [f'{{"x": 1, "type": 2, "tags.all": [3], "id": {value}}}' for value in written]
    (tmp_path / "a.jsonl").write_text("\n".join([*lines, "", '{"x": 2}']), encoding="utf-8")
    (tmp_path / "b.jsonl").write_text("\n".join(lines[:2]))
    texts = write_csv(tmp_path / "a.csv", id=["01"]), tmp_path / "a.jsonl", tmp_path / "b.jsonl"
    assert kept(*parts, *texts) == [
        *("1", str(2**62 + 1), None, "0.5", "a", "01"),
        *(value.strip('"') for value in written),
        *(None, "1.50", "2"),
    ]


def test_a_records_list_of_one_is_its_value():
    rows = list(map(json.loads, gzip.decompress((GOLDEN / "clicks.jsonl.gz").read_bytes()).splitlines()))
    kept = KeptColumns([Source(GOLDEN / "clicks.tfrecord.gz", Job.Input())], ["item", "history"], [])
    found = pa.Table.from_batches(kept.batches()).to_pydict()
    assert found["item"] == [str(row["item"]) for row in rows]
    bags = [row["history"] for row in rows]
    assert found["history"] == [json.dumps(b) if len(b) > 1 else str(b[0]) if b else None for b in bags]


def test_each_value_stays_beside_its_rows_prediction(predict, tmp_path, small_blocks):
    small_blocks(10_000)
    lines = [f"{n},{n % 7},2,3" if n % 11 else ",,," for n in range(9000)]
    header = "row,x,type,tags.all"
    text = "\n".join(["New rows", header, *lines[:20], "", header, *lines[20:], "Total,1,,"])
    (tmp_path / "a.csv").write_text(text)
    other = write_parquet(tmp_path / "b.parquet", row=list(range(7)), x=list(range(7)))
    found = predict([tmp_path / "a.csv", other], "--keep", "row")
    assert found["row"] == [line.partition(",")[0] for line in lines] + list("0123456")
    chances = list(map(float, found["probability"]))
    assert len(set(chances[-7:])) == 7
    for row, chance in zip(found["row"], chances, strict=True):
        assert chance == pytest.approx(chances[int(row) % 7 - 7] if row else chances[0], abs=1e-6)


def test_no_text_becomes_a_formula_in_a_spreadsheet(predict, tmp_path):
    formulas = [
        "=1+1",
        "+1+1",
        "-1+1",
        "@SUM(A1)",
        "\t=1",
        "\r=1",
        " =1",
        "-A1",
        "+4930123",
        "\uff1d1",
        "-1e",
    ]
    harmless = ["-1", "-1.5e-3", "-.5", "-1,5", "-", "a=1", "1-1", "'a"]
    data = write_parquet(tmp_path / "a.parquet", **{"=name": formulas + harmless})
    assert predict([data], "--keep", "=name")["'=name"] == [f"'{text}" for text in formulas] + harmless
    assert predict([data], "--keep", "=name", out="out.parquet")["=name"].to_pylist() == formulas + harmless


def test_a_column_that_is_absent_or_named_like_an_output_is_an_error(predict, tmp_path, capsys):
    good, lacking = write_csv(tmp_path / "a.csv", id=["1"]), write_csv(tmp_path / "b.csv", Probability=["1"])
    (tmp_path / "c.jsonl").write_text('{"x": 1, "type": 2, "tags.all": [3]}')
    for files, name, message in [
        ([good, lacking], "id", "b.csv: there is no column 'id' among 'x', 'type'"),
        ([good, write_parquet(tmp_path / "b.parquet", a=[1])], "id", "b.parquet: there is no column 'id'"),
        ([tmp_path / "c.jsonl"], "id", "c.jsonl: no row has a column 'id'; there are 'x'"),
        ([lacking], "Probability", "--keep Probability: the output has a column of that name"),
    ]:
        assert not predict(files, "--keep", name, status=2)
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("other", [{"key": None}, {}])
def test_a_json_object_is_kept_as_json(predict, tmp_path, other):
    rows = [{"x": 1, "type": 2, "tags": {"all": [3]}} | own for own in ({"key": {"a": 1, "b": "é"}}, other)]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = predict([path], "--keep", "key", "key.a")
    assert (found["key"], found["key.a"]) == (['{"a": 1, "b": "é"}', ""], ["1", ""])
