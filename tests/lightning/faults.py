"""Run by test_checkpoints.py, in processes that have a group."""

import contextlib
import errno
import functools
import os
import shutil
import sys
from unittest import mock

import pytest
import torch.distributed as dist
from counting import counting_run
from lightning.pytorch.callbacks import ModelCheckpoint

from torchtpuemb.lightning import _replacing

_watchers = []


def _audit(event, arguments):
    if _watchers and (event.startswith(("os.", "shutil.")) or event == "open"):
        watcher = _watchers.pop()  # or it would hear of its own calls
        watcher(event, arguments)
        _watchers.append(watcher)


_add_audit_hook_once = functools.cache(lambda: sys.addaudithook(_audit))


@contextlib.contextmanager
def what_kills_would_leave(folder):
    """Copies of `folder` in each state that it has before some call on a file."""
    copies = {}

    def copy(event, arguments):
        if event == "os.symlink" and os.path.basename(arguments[1]) == "last.ckpt":
            return  # Lightning has just removed the link itself
        state = frozenset((path, path.lstat().st_ino, path.lstat().st_size) for path in folder.rglob("*"))
        if state not in copies:
            copies[state] = shutil.copytree(folder, folder.with_name(f"killed-{len(copies)}"), symlinks=True)

    _add_audit_hook_once()
    _watchers.append(copy)
    try:
        yield copies.values()
    finally:
        _watchers.clear()
    copy("", ())


def resume(folder, form, steps, save_last=True):
    """Train on from the last checkpoint, and return its step."""
    top = int(save_last == "link")
    saver = ModelCheckpoint(
        folder, save_last=save_last, save_top_k=top, every_n_train_steps=1, enable_version_counter=False
    )
    trainer, module = counting_run(form, steps, callbacks=[saver])
    trainer.fit(module, ckpt_path="last")
    return module.started_at


def kill_at_every_moment(_place, root, before, after, can_exchange):
    """The steps from which runs continue, in the order of the kills."""
    (folder := root / "run").mkdir()
    if before:
        resume(folder, before, 1)
    exchange = _replacing._exchange if can_exchange else lambda *_: False
    with mock.patch.object(_replacing, "_exchange", exchange), what_kills_would_leave(folder) as copies:
        resume(folder, after, 2)
    steps = []
    for copy in copies:
        steps.append(resume(copy, after, 3))
        assert os.listdir(copy) == ["last.ckpt"]
    return steps


def kill_a_run_that_links(_place, root, form):
    (folder := root / "run").mkdir()
    with what_kills_would_leave(folder) as copies:
        resume(folder, form, 2, "link")
    assert sorted(os.listdir(folder)) == ["epoch=1-step=2.ckpt", "last.ckpt"]
    return [resume(copy, form, 3, "link") for copy in copies]


def fill_the_disk(place, folder, before, after):
    """It fills up for the last rank that writes."""
    if before == "folder" or place.rank == 0:
        resume(folder, before, 1)
    dist.barrier()
    names, full = sorted(folder.rglob("*")), OSError(errno.ENOSPC, "No space left on device")
    dist.barrier()
    is_last = place.rank == place.ranks - 1
    with (
        mock.patch("os.fsync", side_effect=full if is_last else None),
        pytest.raises(OSError, match="No space"),
    ):
        resume(folder, after, 2)
    dist.barrier()
    assert sorted(folder.rglob("*")) == names
    return resume(folder, after, 2)


def load_while_another_run_saves(place, folder):
    resume(folder, "folder", 1)
    other, others_module = counting_run("folder", 2)
    other.fit(others_module)
    trainer, module = counting_run("folder", 3)
    module.on_load_checkpoint = lambda _: other.save_checkpoint(folder / "last.ckpt")
    trainer.fit(module, ckpt_path=folder / "last.ckpt")
    return module.started_at, resume(folder, "folder", 3)


def resume_in_a_bucket(_place, url, form, steps):
    """The step that a run starts at. It saves after each, and keeps the latest beside last.ckpt."""
    saver = ModelCheckpoint(url, save_last=True, enable_version_counter=False)
    trainer, module = counting_run(form, steps, callbacks=[saver])
    trainer.fit(module, ckpt_path="last")
    return module.started_at


def save_to_a_bad_url(_place, url, error):
    trainer, module = counting_run("folder", 1, callbacks=[ModelCheckpoint(url)])
    with pytest.raises(OSError, match=error):
        trainer.fit(module)
    return trainer.global_step
