"""A kill, a full disk or another run loses no checkpoint, be it a file, a folder or a link."""

import contextlib
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import faults
import fsspec
import pytest
from counting import counting_run
from distributed.launch import Cluster
from lightning.pytorch.plugins import AsyncCheckpointIO

from torchtpuemb._paths import as_path, names_in
from torchtpuemb.lightning._checkpoints import is_checkpoint_folder


def cluster_of(ranks):
    """Not the shared ones: a `Trainer` changes its process."""
    cluster = Cluster("ranks", ranks)
    yield cluster
    cluster.close()


@pytest.fixture(scope="module")
def one_rank():
    yield from cluster_of(1)


@pytest.fixture(scope="module")
def two_ranks():
    yield from cluster_of(2)


@pytest.mark.parametrize(
    ("before", "after", "can_exchange"),
    [
        (None, "file", True),
        (None, "folder", True),
        ("file", "folder", True),
        ("file", "folder", False),
        ("folder", "file", True),
        ("folder", "file", False),
    ],
)
def test_after_a_kill_at_any_moment_the_run_resumes_from_its_latest_whole_save(
    one_rank, before, after, can_exchange, tmp_path
):
    (steps,) = one_rank.run(faults.kill_at_every_moment, tmp_path, before, after, can_exchange)
    assert steps == sorted(steps)
    assert set(steps) == ({1, 2} if before else {0, 1, 2})


@pytest.mark.parametrize("form", ["file", "folder"])
def test_a_last_checkpoint_that_is_a_link_never_dangles(one_rank, form, tmp_path):
    (steps,) = one_rank.run(faults.kill_a_run_that_links, tmp_path, form)
    assert steps == sorted(steps)
    assert set(steps) == {0, 1, 2}


@pytest.mark.parametrize("before", ["file", "folder"])
def test_a_full_disk_keeps_the_last_checkpoint(one_rank, two_ranks, before, tmp_path):
    assert one_rank.run(faults.fill_the_disk, tmp_path / "one", before, "file") == [1]
    assert two_ranks.run(faults.fill_the_disk, tmp_path / "two", before, "folder") == [1, 1]


def test_loops_and_weights_come_from_one_save_while_another_run_replaces_it(two_ranks, tmp_path):
    assert two_ranks.run(faults.load_while_another_run_saves, tmp_path) == [(1, 2)] * 2


@pytest.mark.slow
def test_a_run_in_a_bucket_resumes_from_its_last_save_of_either_form(bucket):
    url, starts = f"{bucket}/run", []
    with contextlib.closing(Cluster("ranks", 2)) as ranks:  # started with the server's address
        assert ranks.run(faults.save_to_a_bad_url, f"{bucket}-typo/run", "bucket does not exist") == [0, 0]
        for steps, form in enumerate(["folder", "folder", "file", "file", "folder", "file"], 1):
            if form == "folder":
                starts.append(ranks.run(faults.resume_in_a_bucket, url, form, 2 * steps)[0])
            else:
                starts.append(faults.resume_in_a_bucket(None, url, form, 2 * steps))
            names = sorted(name.rpartition("-")[2] for name in names_in(as_path(url)))
            assert names == ["last.ckpt", f"step={2 * steps}.ckpt"]
    assert starts == [0, 2, 4, 6, 8, 10]


def test_a_file_reaches_a_url_and_comes_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer, module = counting_run("file", 1)
    trainer.fit(module)
    trainer.save_checkpoint(url := "memory://bucket/one.ckpt")
    trainer, module = counting_run("file", 2)
    assert trainer.strategy.load_checkpoint(url)["global_step"] == 1
    trainer.fit(module, ckpt_path=url)
    assert module.started_at == 1 and not list(tmp_path.iterdir())
    trainer.strategy.remove_checkpoint(url)
    assert not fsspec.filesystem("memory").exists(url)


def test_a_web_address_with_a_query_is_a_file(tmp_path):
    trainer, module = counting_run("file", 1)
    trainer.fit(module)
    trainer.save_checkpoint(tmp_path / "one.ckpt")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/one.ckpt?download=true"
        assert not is_checkpoint_folder(url)
        server.shutdown()


def test_a_plugin_that_saves_in_a_thread_still_works(tmp_path):
    trainer, module = counting_run("file", 1, plugins=[plugin := AsyncCheckpointIO()])
    trainer.fit(module)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    plugin.teardown()
    assert faults.resume(tmp_path, "file", 2) == 1


def test_a_file_does_not_replace_a_folder_of_other_things(tmp_path):
    (tmp_path / "mine").write_text("mine")
    trainer, module = counting_run("file", 1)
    trainer.fit(module)
    with pytest.raises(IsADirectoryError, match="holds no checkpoint"):
        trainer.save_checkpoint(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]
