import gzip
import io
import json
import lzma
import pickle
import random
import struct
import tarfile
import zipfile
import zlib
from pathlib import Path

import google_crc32c
import numpy as np
import pyarrow as pa
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from reading import CLEAN, columns_of, make_job, read, write

from torchtpuemb.jobs.data.dataset import Dataset
from torchtpuemb.jobs.data.formats import streams
from torchtpuemb.jobs.errors import JobError

GOLDEN = Path(__file__).parents[2] / "golden" / "records"
CLICKS = """
label { column: "click" } numeric { columns: "price" } perceptron {}
embedding { columns: "item" rows: 1000 dim: 2 } embedding { columns: "history" bags: true rows: 1000 dim: 2 }
"""
# tf.train.Example's fields, for the protobuf package to write. A map is a list of entries.
EXAMPLE = """
name: "example.proto" syntax: "proto2"
message_type { name: "Bytes" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Floats"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT PACKED } }
message_type { name: "Ints" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 PACKED } }
message_type { name: "Feature" field { name: "s" number: 1 type_name: "Bytes" }
  field { name: "f" number: 2 type_name: "Floats" } field { name: "i" number: 3 type_name: "Ints" } }
message_type { name: "Entry" field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type_name: "Feature" } }
message_type { name: "Features" field { name: "feature" number: 1 label: LABEL_REPEATED type_name: "Entry" } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""


def examples(rows, packed=True):
    """Serialized rows, in which a column's first letter gives its kind."""
    schema = EXAMPLE.replace("PACKED", "options { packed: true }" * packed)
    (pool := descriptor_pool.DescriptorPool()).Add(
        text_format.Parse(schema, descriptor_pb2.FileDescriptorProto())
    )
    example = message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
    entries = ([{"key": key, "value": {key[0]: {"value": row[key]}}} for key in row] for row in rows)
    return [example(features={"feature": own}).SerializeToString() for own in entries]


def framed(records):
    def checked(content):
        crc = google_crc32c.value(content)
        return content + struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)

    return b"".join(checked(struct.pack("<Q", len(record))) + checked(record) for record in records)


@pytest.mark.parametrize("name", ["clicks.tfrecord.gz", "part-00000-of-00001"])
def test_records_that_tensorflow_wrote_hold_the_rows_that_it_was_given(tmp_path, small_blocks, name):
    small_blocks(50_000)
    packed = (GOLDEN / "clicks.tfrecord.gz").read_bytes()
    path = write(tmp_path / name, packed if name.endswith("gz") else gzip.decompress(packed))
    rows = list(map(json.loads, gzip.decompress((GOLDEN / "clicks.jsonl.gz").read_bytes()).splitlines()))
    expected = {key: [row[key] if key == "history" else [row[key]] for row in rows] for key in rows[0]}
    assert columns_of(path) == expected
    assert read(make_job(base=CLICKS), path) == read(make_job(base=CLICKS), GOLDEN / "clicks.jsonl.gz")


@pytest.mark.parametrize("seed", range(10))
def test_random_examples_read_as_protobuf_wrote_them(tmp_path, small_blocks, seed):
    chance = random.Random(seed)
    small_blocks(chance.choice([7, 500, 1 << 20]))
    makers = {
        "i": lambda: chance.randrange(-(2**63), 2**63) >> chance.randrange(64),
        "f": lambda: float(np.float32(chance.gauss(0, 1e3))),
        "s": lambda: b"a" + "é".encode() * chance.randrange(200),
    }
    keys = [kind + "x" * length for kind in makers for length in (0, 1, 150)]
    rows = [
        {
            key: [makers[key[0]]() for _ in range(chance.randrange(4))]
            for key in chance.sample(keys, chance.randrange(10))
        }
        for _ in range(60)
    ]
    found = columns_of(write(tmp_path / "a", framed(examples(rows, packed=seed % 2))))
    for key in keys:
        expected = [[v.decode() if key[0] == "s" else v for v in row.get(key, [])] for row in rows]
        assert [values or [] for values in found[key]] == expected


def test_damaged_examples_are_read_or_refused_and_never_crash(tmp_path):
    chance, refused = random.Random(0), 0
    (record,) = examples([{"i": [1, -1, 300], "f": [0.5, 2], "s": [b"abc", b""]}])
    for _ in range(300):
        damaged = bytearray(record[: chance.randint(len(record) - 3, len(record) + 9)])
        damaged[chance.randrange(len(damaged))] = chance.randrange(256)
        try:
            columns_of(write(tmp_path / "a", framed([record, bytes(damaged)])))
        except JobError as error:
            assert "row 2" in str(error)
            refused += 1
    assert 100 < refused < 300


GOOD = framed(examples([{"i": [1]}, {"i": [2]}]))
WRONG = {
    "labels.svm": ("1 3:1\n1,2 4:1\n", "row 2: it has several labels"),
    "cut.tfrecord": (GOOD[:-3], "row 2: the file ends inside this record"),
    "flipped.tfrecord": (GOOD[:-5] + b"\x03" + GOOD[-4:], "row 2: .*checksum is wrong"),
    "joined.tfrecord": (GOOD + CLEAN.encode(), "row 3: no TFRecord starts here"),
    "text.tfrecord": (framed([b"click,user"]), "row 1: this record is not a tf.train.Example"),
    "sequences.tfrecord": (framed([b"\x0a\x00\x12\x00"]), "row 1: .*SequenceExample"),
    "kinds.tfrecord": (
        GOOD + framed([examples([{"s": [b"a"]}])[0].replace(b"s", b"i")]),
        "row 3: 'i' is another kind",
    ),
    "cut.jsonl": ('{"a": 1}\n\n{"a": \n', "row 3: each line must be one whole JSON object"),
    "number.jsonl": ('{"a": 1}\n7\n', "row 2: each line must be one whole JSON object"),
    "null.jsonl": ('null\n{"a": 1}\n', "row 1: each line must be one whole JSON object"),
    "pretty.json": ('{\n  "a": 1\n}\n', "row 1: each line must be one whole JSON object"),
    "bare.libsvm": ("1 3:1\n\n0 4:1 5\n", "row 3, column 'features': '5' is not id:weight"),
    "weight.libsvm": ("1 3:1\n0 4:x\n", "row 2, column 'features': '4:x' is not id:weight"),
    "short.libffm": ("1 0:3:1\n0 4:1\n", "row 2, .*'4:1' is not field:id:weight"),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_row_is_named(tmp_path, name):
    content, message = WRONG[name]
    with pytest.raises(JobError, match=f"{name}, {message}"):
        columns_of(write(tmp_path / name, content))


def test_a_record_past_the_limit_is_refused_before_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "LONGEST_ROW", 1 << 20)
    with pytest.raises(JobError, match="row 3: it is longer than the limit"):
        columns_of(write(tmp_path / "a", GOOD + framed([bytes(2**20 + 1)])[:100]))


def test_libffm_rows_to_predict_for_may_all_lack_a_field(tmp_path):
    bags = 'embedding { columns: ["field_0", "field_1"] bags: true ids: ROW_NUMBERS rows: 9 dim: 2 }'
    job = make_job(bags, base='label { column: "label" } perceptron {}')
    Dataset(job, [path := write(tmp_path / "a.ffm", "0 0:7:1\n")], labelled=False).check()
    assert [row[1:] for row in read(job, path, labelled=False)] == [([7], [])]
    with pytest.raises(JobError, match="no row has a column 'field_0'"):
        Dataset(job, [write(tmp_path / "a.svm", "0 7:1\n")], labelled=False).check()


def test_json_keeps_its_texts_and_flattens_its_objects(tmp_path):
    row = {"at": "2024-03-01T23:30:00+02:00", "user": {"id": 2**53 + 1, "seen": ["2024-01-01"]}}
    expected = {"at": [row["at"]], "user.id": [2**53 + 1], "user.seen": [["2024-01-01"]]}
    assert columns_of(write(tmp_path / "a.jsonl", json.dumps(row))) == expected


def test_a_key_that_no_row_has_is_an_error_and_one_that_comes_late_is_not(tmp_path, small_blocks):
    small_blocks(100)
    early = '{"click": 1, "item": "a", "history": [1]}\n' * 50
    with pytest.raises(JobError, match="no row has a column 'price'; there are 'click', 'item'"):
        Dataset(make_job(base=CLICKS), [write(tmp_path / "a.jsonl", early)]).check()
    late = write(tmp_path / "a.jsonl", early + '{"click": 0, "price": 2}\n')
    Dataset(make_job(base=CLICKS), [late]).check()
    assert [row[1] for row in read(make_job(base=CLICKS), late)] == [0] * 50 + [2]


@pytest.mark.parametrize("seed", range(6))
def test_random_sparse_rows_read_as_they_were_written(tmp_path, small_blocks, seed):
    chance, has_fields = random.Random(seed), seed % 2
    small_blocks(chance.choice([40, 1 << 20]))
    rows = [
        [
            (chance.randrange(3), chance.randrange(2**64), chance.gauss(0, 9))
            for _ in range(chance.randrange(5))
        ]
        for _ in range(50)
    ]
    lines = (
        f"{'+1' if n % 2 else '-1'} qid:{n} "
        + " ".join(":".join(map(str, item[1 - has_fields :])) for item in row)
        for n, row in enumerate(rows)
    )
    text = "# made up\n" + chance.choice(["\n", " # a:b\r\n", "\n\n"]).join(lines)
    found = columns_of(write(tmp_path / "a.txt", text), format="LIBSVM")
    assert (found["label"], found["qid"]) == (["-1", "+1"] * 25, list(map(str, range(50))))
    for name in ["field_0", "field_1", "field_2"] if has_fields else ["features"]:
        expected = [
            [{"id": str(i), "weight": w} for f, i, w in row if name in ("features", f"field_{f}")]
            for row in rows
        ]
        assert [bag or [] for bag in found[name]] == expected


def test_weights_reach_the_bags_and_the_numbers(tmp_path):
    job = """label { column: "label" } perceptron {} numeric { columns: "features" weight_of: "2" }
    embedding { columns: "features" bags: true weights: AS_GIVEN ids: ROW_NUMBERS rows: 9 dim: 1 }"""
    path = write(tmp_path / "a.libfm", "1 2:0.5 7:-3\n0\n")
    assert read(make_job(base=job), path) == [
        (1, 0.5, [{"id": 2, "weight": 0.5}, {"id": 7, "weight": -3}]),
        (0, 0, []),
    ]
    maps = pa.array([[("2", 0.5), ("7", -3)], None], pa.map_(pa.string(), pa.float64()))
    parquet = write(tmp_path / "a.parquet", {"label": [1, 0], "features": maps})
    assert read(make_job(base=job), parquet) == read(make_job(base=job), path)
    with pytest.raises(JobError, match=r"row 1, .*has a weight; give its embedding weights"):
        read(make_job(base=job.replace("weights: AS_GIVEN", "")), path)


def written(writer):
    writer(file := io.BytesIO())
    return file.getvalue()


def zipped(name):
    def pack(file):
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(name, CLEAN)

    return written(pack)


KINDS = {
    "compressed with zlib": zlib.compress(GOOD),
    "one JSON object of columns": '{"click":{"0":1,"1":0},"price":{"0":2,"1":3}}',
    "a Matrix Market file": "%%MatrixMarket matrix coordinate real general\n1 1 1\n",
    "a zip archive.*unpack it": zipped("a.csv"),
    "a spreadsheet.*as CSV": zipped("[Content_Types].xml"),
    "a tar archive": gzip.compress(tarfile.TarInfo("a.csv").tobuf()),
    "compressed with xz": lzma.compress(CLEAN.encode()),
    "a NumPy array": written(lambda file: np.save(file, np.ones(3))),
    "a NumPy archive": written(lambda file: np.savez(file, np.ones(3))),
    "a pickle": pickle.dumps([1]),
    "an Arrow or Feather file": written(lambda file: pa.ipc.new_file(file, pa.schema([])).close()),
    "one JSON array": b'[\n {"a": 1}]',
    "an XML or HTML page": b"<!DOCTYPE html><title>404</title>",
    "an ARFF file": b"% iris\n\n@RELATION iris\n",
    "a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "binary data of no known kind": random.Random(0).randbytes(5000),
}


@pytest.mark.parametrize("kind", KINDS)
def test_another_kind_of_file_is_refused_by_what_it_is(tmp_path, kind):
    with pytest.raises(JobError, match=f"a.csv: this is {kind}") as refusal:
        columns_of(write(tmp_path / "a.csv", KINDS[kind]))
    assert "encoding" not in str(refusal.value).removeprefix(str(tmp_path))
