"""A URL is never taken for a local path."""

from pathlib import Path

import pytest

import torchtpuemb as te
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
    "inspect": lambda path: summary(Path(path)),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("url", ["memory://a/b.pb", Path("memory://a/b.pb"), "simplecache::memory://b.pb"])
def test_a_url_is_refused_and_nothing_is_written(call, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="is a URL"):
        CALLS[call](url)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["run-12:30/checkpoint", "runs/at:/checkpoint"])
def test_a_local_name_may_have_a_colon(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    te.checkpoint.save(name, saved := te.Embedding(3, 2))
    te.checkpoint.load(tmp_path / name, loaded := te.Embedding(3, 2))
    assert loaded.weight.equal(saved.weight)
