"""A URL is never taken for a local path, and a file is replaced whole."""

import os
from pathlib import Path

import pytest
from fsspec.registry import known_implementations

import torchtpuemb as te
from torchtpuemb._paths import as_path, replacing
from torchtpuemb.checkpoint.converting import convert_pickle
from torchtpuemb.checkpoint.inspection import summary

CONFIG = te.proto.TPUEmbeddingConfiguration
CALLS = {
    "save": lambda path: te.checkpoint.save(path, te.Embedding(3, 2)),
    "load": lambda path: te.checkpoint.load(path, te.Embedding(3, 2)),
    "import_tensorflow": lambda path: te.checkpoint.import_tensorflow(path, te.Embedding(3, 2)),
    "proto.read": lambda path: te.proto.read(path, CONFIG),
    "proto.write": lambda path: te.proto.write(path, CONFIG()),
    "convert from": lambda path: convert_pickle(path, "out"),
    "convert to": lambda path: convert_pickle("model.pt", path),
    "inspect": lambda path: summary(as_path(path)),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (Path("memory://a/b.pb"), "lacks a slash"),
        ("s4://a/b.pb", "Protocol not known: s4"),
        ("s3://", "names no bucket"),
        ("absent://a/b.pb", "needs a driver that is not installed: Install absentfs"),
    ],
)
def test_a_bad_url_is_refused_and_nothing_is_written(call, url, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    absent = {"class": "absentfs.FileSystem", "err": "Install absentfs"}
    monkeypatch.setitem(known_implementations, "absent", absent)
    with pytest.raises(ValueError, match=cause):
        CALLS[call](url)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("url", ["memory://{}/run", "simplecache::memory://{}/run", "file://{}/run"])
def test_any_file_system_of_fsspec_holds_a_checkpoint(url, tmp_path):
    saved, loaded, url = te.Embedding(30, 16), te.Embedding(30, 16), url.format(tmp_path)
    for row in range(3):
        saved.weight.data[row] = 0
        te.checkpoint.save(url, saved, incremental=True)
        te.checkpoint.load(url, loaded)
        assert loaded.weight.equal(saved.weight)
    assert (tmp_path / "run").exists() == url.startswith("file")


@pytest.mark.parametrize("name", ["run-12:30/checkpoint", "runs/at:/checkpoint"])
def test_a_local_name_may_have_a_colon(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    te.checkpoint.save(name, saved := te.Embedding(3, 2))
    te.checkpoint.load(tmp_path / name, loaded := te.Embedding(3, 2))
    assert loaded.weight.equal(saved.weight)


def test_a_file_is_on_the_disk_before_it_replaces_another(tmp_path, monkeypatch):
    (out := tmp_path / "out").write_text("old")
    flushes = []
    monkeypatch.setattr(os, "fsync", lambda file: flushes.append((os.fstat(file).st_size, out.read_text())))
    with replacing(out) as written:
        written.write_text("newer")
    assert (flushes, out.read_text()) == ([(len("newer"), "old")], "newer")
