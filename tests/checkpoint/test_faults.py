"""Damage, kills, full disks and concurrent saves lose no checkpoint and change no model."""

import os
import signal
import threading
from unittest import mock

import pytest
import torch
from distributed.launch import Cluster, run, run_here
from support import assert_same_bits
from training import build, flat, save_and_die, stint, train

import torchtpuemb as te
from torchtpuemb.checkpoint import directory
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
        ("json", lambda p: p.write_text('{"version": 99}'), "adam", "upgrade"),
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


def test_a_failed_save_keeps_the_files_of_a_manifest_that_it_cannot_read(tmp_path, monkeypatch):
    saved, manifest = run_here(stint, None, range(2), tmp_path), (tmp_path / MANIFEST).read_bytes()
    flip(tmp_path / MANIFEST)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("os.fsync", mock.Mock(side_effect=OSError(28, "No space left on device")))
        run_here(stint, None, range(3), tmp_path)
    (tmp_path / MANIFEST).write_bytes(manifest)  # from a copy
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


def uniform(value, shard_over=None):
    model = torch.nn.Sequential(te.Embedding(40, 3, shard_over=shard_over), torch.nn.Linear(3, 1))
    for parameter in model.parameters():
        parameter.detach().fill_(value)
    return model


def distinct_values(model):
    return {*te.retrieve(model, table_id=0)["parameters"].flatten().tolist(), model[1].bias.item()}


def load_with_a_save_after_the_manifest(place, folder):
    """The last rank finds that the files of its manifest are gone, when the others may have them open."""
    model, read_manifest = uniform(0, place.shard_over), directory.read_manifest

    def read_and_save(path):
        patch.undo()
        manifest = read_manifest(path)
        if place.ranks > 1:
            torch.distributed.barrier()
        if place.rank == place.ranks - 1:
            te.checkpoint.save(folder, uniform(2))
        return manifest

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(directory, "read_manifest", read_and_save)
        te.checkpoint.load(folder, model)
    return distinct_values(model)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_load_whose_files_a_save_has_just_removed_takes_the_new_ones(ranks, tmp_path):
    te.checkpoint.save(tmp_path, uniform(1))
    assert run("ranks", ranks, load_with_a_save_after_the_manifest, tmp_path) == [{2}] * ranks


def test_a_save_in_the_middle_of_a_load_does_not_reach_it(tmp_path):
    class Saver:
        def state_dict(self):
            return {}

        def load_state_dict(self, _):
            te.checkpoint.save(tmp_path, uniform(2))

    te.checkpoint.save(tmp_path, uniform(1), extra={"saver": Saver()})
    te.checkpoint.load(tmp_path, model := uniform(0), extra={"saver": Saver()})
    assert distinct_values(model) == {1}


def load_many_saves(place, folder):
    model, seen = uniform(0, place.shard_over), []
    while len(set(map(frozenset, seen))) < 10:
        te.checkpoint.load(folder, model)
        seen.append(distinct_values(model))
    return seen


def test_ranks_that_load_while_saves_run_all_get_the_same_save(tmp_path):
    def save_until_stopped():
        count = 0
        while not stopped.wait(0.002):
            te.checkpoint.save(tmp_path, uniform(count := count + 1))

    te.checkpoint.save(tmp_path, uniform(0))
    stopped, saver = threading.Event(), threading.Thread(target=save_until_stopped)
    saver.start()
    try:
        first, second = run("ranks", 2, load_many_saves, tmp_path)
    finally:
        stopped.set()
        saver.join()
    assert first == second
    assert {len(values) for values in first} == {1}


def load_own_folder(place, folder):
    te.checkpoint.save(folder / str(place.rank), uniform(place.rank))
    with pytest.raises(ValueError, match="not the same on every rank"):
        te.checkpoint.load(folder / str(place.rank), model := uniform(5, place.shard_over))
    return distinct_values(model)


def test_ranks_that_name_different_checkpoints_are_refused(tmp_path):
    assert run("ranks", 2, load_own_folder, tmp_path) == [{5}, {5}]
