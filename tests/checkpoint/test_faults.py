"""Damage, kills and full disks lose no checkpoint and change no model."""

import os
import signal

import pytest
from sharding.launch import Cluster, run_here
from support import assert_same_bits
from training import (
    build,
    flat,
    save_and_die,
    stint,
    train,
)

import torchtpuemb as te
from torchtpuemb.checkpoint.directory import MANIFEST


def flip(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("suffix", "damage", "rule", "message"),
    [
        ("safetensors", flip, "adam", "checksum"),
        ("safetensors", lambda p: p.write_bytes(p.read_bytes()[:-1]), "adam", "bytes, not"),
        ("safetensors", lambda p: p.unlink(), "adam", "missing"),
        ("json", flip, "adam", "damaged"),
        ("json", lambda p: p.write_text('{"version": 2}'), "adam", "upgrade"),
        ("json", lambda p: None, "ftrl", "under adam"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(suffix, damage, rule, message, tmp_path):
    run_here(stint, None, range(2), tmp_path)
    damage(next(tmp_path.glob(f"*.{suffix}")))
    model, optimizer, extra = build(rule)
    before = flat(model, optimizer)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        te.checkpoint.load(tmp_path, model, optimizer, extra=extra)
    assert_same_bits(flat(model, optimizer), before)


def test_a_full_disk_keeps_the_last_checkpoint_and_other_files(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "mine.safetensors").write_text("mine")
    saved, files = run_here(stint, None, range(2), tmp_path), set(tmp_path.iterdir())
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(OSError, match="No space"):
        run_here(stint, None, range(3), tmp_path)
    assert set(tmp_path.iterdir()) == files and (tmp_path / "mine.safetensors").exists()
    assert_same_bits(run_here(stint, tmp_path, (), None), saved)


def test_a_kill_keeps_the_last_checkpoint(tmp_path):
    saved, cluster = run_here(stint, None, range(2), tmp_path), Cluster("ranks", 1)
    cluster.start(save_and_die, tmp_path)
    cluster.processes[0].join(60)
    assert cluster.processes[0].exitcode == -signal.SIGKILL
    cluster.close()
    assert_same_bits(run_here(stint, tmp_path, (), tmp_path), saved)
    assert len(os.listdir(tmp_path)) == 2


def test_every_file_is_on_the_disk_before_the_manifest_points_to_it(tmp_path, monkeypatch):
    flushed, flush = {}, os.fsync

    def note(descriptor):
        if not (tmp_path / MANIFEST).exists():
            flushed[os.fstat(descriptor).st_ino] = os.fstat(descriptor).st_size
        flush(descriptor)

    monkeypatch.setattr(os, "fsync", note)
    te.checkpoint.save(tmp_path, te.Embedding(3, 2))
    files = [path.stat() for path in tmp_path.iterdir()]
    assert len(files) == 2
    assert [flushed.get(file.st_ino) for file in files] == [file.st_size for file in files]
    assert tmp_path.stat().st_ino in flushed


def test_a_checkpoint_of_another_shape_changes_nothing(tmp_path):
    te.checkpoint.save(tmp_path, te.EmbeddingCollection([te.Table("a.b/c", 13, 4), te.Table("type", 8, 4)]))
    model, optimizer, extra = build()
    train(model, optimizer, extra, range(1))
    before = flat(model, optimizer)
    with pytest.raises(ValueError, match=r"type.*\[8, 4\]"):
        te.checkpoint.load(tmp_path, model)
    assert_same_bits(flat(model, optimizer), before)
