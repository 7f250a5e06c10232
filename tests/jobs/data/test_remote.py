"""Data files and outputs at URLs, against the same files on a disk."""

import functools
import gc
import gzip
import http.server
import pickle
import secrets
import threading
import zipfile
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import CLEAN, columns_of, make_job, read
from small_job import ROWS

from torchtpuemb._paths import as_path
from torchtpuemb.cli import main
from torchtpuemb.jobs.data import remote, sniffing
from torchtpuemb.jobs.data.chunk import Source
from torchtpuemb.jobs.data.formats import read_chunks
from torchtpuemb.jobs.data.paths import data_files
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.proto.job_pb2 import Job

GOLDEN = Path(__file__).parents[2] / "golden" / "records"
NUMBERS = np.random.default_rng(0).integers(10**17, 10**18, 20_000)
TEXT = "".join(f"{number}\n" for number in ["a", *NUMBERS]).encode()


def as_parquet(**columns):
    pq.write_table(pa.table(columns), sink := pa.BufferOutputStream(), row_group_size=3000)
    return sink.getvalue().to_pybytes()


CONTENTS = {
    "a.csv": TEXT,
    **{f"a.csv.{codec}": pa.compress(TEXT, codec, asbytes=True) for codec in ("gzip", "zstd", "lz4")},
    "a.parquet": as_parquet(a=NUMBERS, b=[{"c": {"d": str(n)}} for n in NUMBERS]),
    "a.libsvm": "".join(f"1 {n}:2\n" for n in NUMBERS[:5000]).encode(),
    "a.tfrecord": gzip.decompress((GOLDEN / "clicks.tfrecord.gz").read_bytes()),
    "a.jsonl.gz": (GOLDEN / "clicks.jsonl.gz").read_bytes(),
}


def call(*words):
    return main([str(word) for word in words])


def files(*urls):
    return data_files(map(as_path, urls))


def put(url, content):
    as_path(url).write_bytes(content)
    return url


@pytest.fixture
def memory():
    yield f"memory://{secrets.token_hex(6)}"
    fsspec.filesystem("memory").store.clear()


@pytest.fixture(params=["memory", "bucket"])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def short_ranges(monkeypatch):
    monkeypatch.setattr(remote, "BLOCK_BYTES", 5000)


@pytest.fixture
def requests(bucket, monkeypatch):
    """The names of the calls that S3 gets."""
    import s3fs

    made, original = [], s3fs.S3FileSystem._call_s3

    def counted(self, method, *arguments, **options):
        made.append(method)
        return original(self, method, *arguments, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", counted)
    return made


def test_every_format_reads_as_it_does_from_a_disk(store, tmp_path, short_ranges):
    for name, content in CONTENTS.items():
        (tmp_path / name).write_bytes(content)
        (file,) = files(put(f"{store}/{name}", content))
        assert columns_of(pickle.loads(pickle.dumps(file))) == columns_of(tmp_path / name), name


def test_folders_and_patterns_stand_for_the_files_that_they_do_on_a_disk(store, tmp_path):
    names = ["a[1].csv", "day=1/part-0", "day=1/part-1", "day=1.5/part-0", "day=2/deep/part 0%20.csv"]
    others = ["day=1/_SUCCESS", "day=1/.part-0.crc", "_temporary/part-9", ".old/b.csv", "README.md", "none"]
    for name in names + others:
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text("" if name == "none" else CLEAN)
        put(f"{store}/{name}", (tmp_path / name).read_bytes())
    assert [str(file) for file in files(store)] == [f"{store}/{name}" for name in names]
    for name in [
        "day=1",
        "day=1/",
        "day=*",
        "day=?/*",
        "day=[12]/part-*",
        "a[1].csv",
        "**/*.csv",
        "day=2/**",
    ]:
        local = [path.relative_to(tmp_path).as_posix() for path in data_files([tmp_path / name])]
        assert [str(file).removeprefix(f"{store}/") for file in files(f"{store}/{name}")] == local, name
    assert read(make_job(), *files(store), epoch=1) == read(make_job(), *data_files([tmp_path]), epoch=1)
    for name, problem in [("*.parquet", "no file matches"), ("absent.csv", "no such file")]:
        with pytest.raises(JobError) as error:
            files(f"{store}/{name}")
        assert str(error.value).startswith(f"{store}/{name}: {problem}")


def test_files_in_an_archive_are_read_through_a_chained_url(tmp_path, short_ranges):
    with zipfile.ZipFile(tmp_path / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("parts/a.csv", TEXT)
    (file,) = files(f"zip://parts/*.csv::file://{tmp_path}/all.zip")
    assert columns_of(file) == {"a": list(map(str, NUMBERS))}


def test_small_parts_cost_one_request_each(bucket, requests, data, tmp_path):
    for number in range(12):
        put(f"{bucket}/parts/{number:02}.csv", data.read_bytes())
    for name in ("parts", "parts/*.csv"):
        requests.clear()
        out = "--out", tmp_path / "job.pbtxt", "--overwrite"
        assert call("init", f"{bucket}/{name}", "--label", "y", *out) == 0
        assert requests.count("get_object") == 12
        assert len(requests) <= 12 + 6  # to find what the name is, and to list it
    found = files(f"{bucket}/parts")
    requests.clear()
    assert ({file.stat().st_size for file in found}, requests) == ({data.stat().st_size}, [])


def test_a_look_at_either_end_of_a_large_file_fetches_little(bucket, s3_server, requests):
    (file,) = files(put(f"{bucket}/a.csv", TEXT * 160 + b"Total\n"))  # 61 MB
    source = Source(file, Job.Input())
    for look in (
        lambda: len(next(read_chunks(source))) > 0,
        lambda: sniffing.find_summary_row(source) == "Total",
    ):
        s3_server.reset()
        assert look()
        assert s3_server.received < 7 << 20
    requests.clear()
    assert sum(map(len, read_chunks(source))) == (len(NUMBERS) + 1) * 160
    assert len(requests) <= 8


def test_only_the_latest_blocks_are_kept(memory, short_ranges):
    (file,) = files(put(f"{memory}/a.csv", TEXT * 3))
    columns_of(file)
    assert [remote._LATEST.get(file, number) is None for number in (0, 99, 101, 227)] == [
        True,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gzip", "a.parquet", "a.tfrecord"])
def test_a_connection_that_is_lost_halfway_is_an_error_that_names_the_file(
    bucket, s3_server, short_ranges, name
):
    (file,) = files(put(f"{bucket}/{name}", CONTENTS[name]))
    s3_server.reset()
    s3_server.cut_replies_at = len(CONTENTS[name]) // 2
    with pytest.raises(JobError, match=f"^{bucket}/{name}: cannot be read"):
        columns_of(file)


@pytest.mark.parametrize(
    "content", [TEXT[:-19], TEXT + b"1\n", b"a\n1\n"], ids=["shorter", "longer", "short"]
)
def test_a_file_that_was_replaced_since_its_listing_is_an_error(store, short_ranges, content):
    (file,) = files(put(url := f"{store}/a.csv", TEXT))
    put(url, content)
    with pytest.raises(JobError, match=r"a\.csv: it changed while it was being read"):
        columns_of(file)
    assert len(columns_of(*files(url))["a"]) == content.count(b"\n") - 1


def test_a_presigned_url_is_one_file_and_its_secret_is_never_shown(bucket, tmp_path, capsys, short_ranges):
    path = as_path(put(f"{bucket}/new rows.tsv", b"y\tx\n" + b"1\t1,5\n0\t2,5\n" * 2000))
    signed = path.fs.sign(path.path)
    assert call("init", signed, "--label", "y", "--out", tmp_path / "job.pbtxt") == 0
    assert "4,000 rows of 'new rows.tsv'." in (tmp_path / "job.pbtxt").read_text()
    capsys.readouterr()
    for url, label in [(signed, "absent"), (signed.replace("Signature=", "Signature=0"), "y")]:
        assert call("init", url, "--label", label, "--out", tmp_path / "other.pbtxt") == 2
        errors = capsys.readouterr().err
        assert f"error: {signed.partition('?')[0]}: " in errors
        assert "Signature" not in errors
    assert "403" in errors


@pytest.mark.parametrize("tells_sizes", [True, False])
def test_a_web_server_may_send_only_whole_files(tmp_path, short_ranges, monkeypatch, tells_sizes):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_header(self, name, value):
            if tells_sizes or name != "Content-Length":
                super().send_header(name, value)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            for name in ("a.csv", "a.parquet"):
                (tmp_path / name).write_bytes(CONTENTS[name])
                (file,) = files(f"http://127.0.0.1:{server.server_port}/{name}?key=a//b*")
                assert columns_of(file) == columns_of(tmp_path / name)
            download = file.download
            del file
            gc.collect()
            assert not download.exists()
        finally:
            server.shutdown()


def test_the_commands_give_at_urls_what_they_give_on_a_disk(store, train, job, data, tmp_path, capsys):
    url, run = put(f"{store}/rows/data.csv", data.read_bytes()), tmp_path / "run"
    assert train(job, "--data", f"{store}/rows")["auc"] == train(job, "--data", data, out=run)["auc"]
    commands = {
        "job.pbtxt": lambda rows: ["init", rows, "--label", "y"],
        "out.csv": lambda rows: ["predict", run, "--data", rows, "--keep", "x"],
    }
    for name, command in commands.items():
        assert call(*command(data), "--out", tmp_path / "out" / name) == 0
        assert call(*command(url), "--out", f"{store}/out/{name}") == 0
        assert as_path(f"{store}/out/{name}").read_bytes() == (tmp_path / "out" / name).read_bytes()
        assert call(*command(url), "--out", f"{store}/out/{name}") == 2
        assert "--overwrite" in capsys.readouterr().err
        assert call(*command(url), "--out", f"{store}/out/{name}", "--overwrite") == 0
    assert sorted(path.name for path in as_path(f"{store}/out").iterdir()) == list(commands)
    capsys.readouterr()
    assert call("evaluate", run, "--data", url) == 0
    assert f'"scored_rows": {ROWS}' in capsys.readouterr().out


def test_an_upload_that_is_cut_off_leaves_the_earlier_output(
    bucket, s3_server, train, job, data, tmp_path, capsys
):
    train(job, "--data", data, out=(run := tmp_path / "run"))
    out = put(f"{bucket}/out.csv", b"earlier")
    s3_server.reset()
    s3_server.cut_at = 30_000
    assert call("predict", run, "--data", *[data] * 30, "--out", out, "--overwrite") == 2
    assert f"error: {out}: " in capsys.readouterr().err
    s3_server.reset()
    assert [path.read_bytes() for path in as_path(bucket).iterdir()] == [b"earlier"]


def test_a_place_that_cannot_be_written_to_is_reported_before_the_data_is_read(bucket, tmp_path, capsys):
    (tmp_path / "folder.pbtxt").mkdir()
    for out, named in [
        (f"{bucket}-absent/job.pbtxt", f"{bucket}-absent"),
        (tmp_path / "folder.pbtxt", "is a folder"),
    ]:
        assert call("init", tmp_path / "absent.csv", "--label", "y", "--out", out, "--overwrite") == 2
        assert named in capsys.readouterr().err


@pytest.mark.parametrize(
    ("url", "problem"), [("s3:/b/a.csv", "lacks a slash"), ("nope://a.csv", "not a URL")]
)
def test_a_bad_url_is_refused_with_its_cause(url, problem, capsys):
    with pytest.raises(SystemExit):
        call("init", url, "--label", "y")
    assert problem in capsys.readouterr().err
