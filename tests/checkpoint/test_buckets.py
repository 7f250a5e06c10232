"""Checkpoints on a real S3 server, whose connections fail and whose clients are killed."""

import os
import signal
import tracemalloc

import daily
import pytest
import torch
from distributed.launch import Cluster, run_here

import torchtpuemb as te
from torchtpuemb._paths import as_path
from torchtpuemb.checkpoint import tensor_file
from torchtpuemb.checkpoint.directory import MANIFEST, files_of, read_manifest
from torchtpuemb.storage import span


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def filled(value, rows=40):
    return te.Embedding.from_pretrained(torch.full((rows, 64), float(value)))


def values_in(url, rows=40):
    te.checkpoint.load(url, model := filled(-1, rows))
    return model.weight.unique().tolist()


def names_in(url):
    return {path.name for path in as_path(url).iterdir()}


@pytest.fixture
def ranks(bucket):
    """Processes of its own, which were started with the server's address."""
    yield (cluster := Cluster("ranks", 2))
    cluster.close()


def save_and_be_killed(place, url):
    """When every rank has written its file, and the manifest is next."""
    from torchtpuemb.checkpoint import committing

    committing.manifest_bytes = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    daily.day(place, url, 3)


@pytest.mark.slow
def test_a_chain_in_a_bucket_outlives_other_shards_and_a_kill(bucket, ranks):
    url = f"{bucket}/runs/lr [0.1]"
    (as_path(url) / "mine.txt").write_text("mine")
    ended = run_here(daily.day, url, 0)[1]
    (started, ended_next), _ = ranks.run(daily.day, url, 1)
    assert_same(started, ended)
    ranks.start(save_and_be_killed, url)
    ranks.processes[0].join(60)
    assert ranks.processes[0].exitcode == -signal.SIGKILL
    assert len(names_in(url) - files_of(read_manifest(as_path(url))).keys()) == 4
    assert_same(run_here(daily.day, url, 2, 2)[0], ended_next)
    assert daily.saves_in(url) == 8
    assert names_in(url) == {"mine.txt", MANIFEST, *files_of(read_manifest(as_path(url)))}


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize(("counter", "limit"), [("sent", "cut_at"), ("received", "cut_replies_at")])
@pytest.mark.slow
def test_a_save_that_is_cut_off_anywhere_leaves_a_whole_checkpoint(
    bucket, s3_server, incremental, counter, limit
):
    def save(value):
        (model := filled(0)).weight[:3] = value
        te.checkpoint.save(bucket, model, incremental=incremental)

    save(1)
    s3_server.reset()
    save(1)
    total, outcomes = getattr(s3_server, counter), set()
    for twelfths in range(15):
        te.checkpoint.save(bucket, filled(0))
        s3_server.reset()
        setattr(s3_server, limit, total * twelfths // 12)
        try:
            save(2)
            has_failed = False
        except OSError as error:
            has_failed = bucket in str(error)
        s3_server.reset()
        outcomes.add((has_failed, *values_in(bucket)))
    assert outcomes - {(True, 0, 2)} == {(True, 0), (False, 0, 2)}  # the reply to a commit may be lost


def test_a_manifest_that_arrives_without_a_reply_keeps_its_files(bucket, monkeypatch):
    store = as_path(bucket).fs
    upload = store.pipe_file

    def lose_the_reply(path, content):
        upload(path, content)
        raise ConnectionResetError

    te.checkpoint.save(bucket, filled(0))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="ConnectionReset"):
        patch.setattr(store, "pipe_file", lose_the_reply)
        te.checkpoint.save(bucket, filled(2))
    assert values_in(bucket) == [2]


def test_a_large_file_goes_in_parts_and_a_failure_among_them_changes_nothing(bucket, s3_server, monkeypatch):
    monkeypatch.setattr(tensor_file, "_UPLOAD_BYTES", 5 << 20)  # the least that S3 takes
    te.checkpoint.save(bucket, saved := te.Embedding(50_000, 64))
    s3_server.cut_at = s3_server.sent + (8 << 20)
    with pytest.raises(OSError, match=bucket):
        te.checkpoint.save(bucket, filled(2, 50_000))
    s3_server.reset()
    te.checkpoint.load(bucket, loaded := filled(0, 50_000))
    assert_same(loaded.weight, saved.weight)

    s3_server.reset()
    saved.weight.data[::100] = 0
    te.checkpoint.save(bucket, saved, incremental=True)
    assert s3_server.sent < 0.02 * saved.weight.nbytes and s3_server.received < 0.04 * saved.weight.nbytes


def test_memory_does_not_grow_with_the_checkpoint(bucket, monkeypatch):
    monkeypatch.setattr(tensor_file, "_UPLOAD_BYTES", 5 << 20)
    monkeypatch.setattr(tensor_file._InStore, "chunk_bytes", 4 << 20)
    monkeypatch.setattr(span, "_CHUNK_BYTES", 4 << 20)
    model = te.Embedding(400_000, 64)
    te.checkpoint.save(bucket, filled(0))  # which imports the driver and compiles
    for call in (te.checkpoint.save, te.checkpoint.load):
        tracemalloc.start()  # it sees the driver's buffers and NumPy's, but not the table
        try:
            call(bucket, model)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert 4 << 20 < peak < model.weight.nbytes / 3


def test_a_connection_that_fails_while_verifying_changes_no_table(bucket, s3_server):
    te.checkpoint.save(bucket, filled(1, 4_000))
    s3_server.cut_replies_at = s3_server.received + 500_000
    with pytest.raises(OSError, match=bucket):
        te.checkpoint.load(bucket, model := filled(0, 4_000))
    assert not model.weight.any()


def test_a_load_whose_files_are_removed_under_it_ends_with_the_new_checkpoint(bucket):
    class Saver:
        has_saved = False

        def state_dict(self):
            return {}

        def load_state_dict(self, _):
            if not self.has_saved:
                self.has_saved = True
                te.checkpoint.save(bucket, filled(2), extra={"saver": self})

    te.checkpoint.save(bucket, filled(1), extra={"saver": Saver()})
    te.checkpoint.load(bucket, model := filled(0), extra={"saver": Saver()})
    assert model.weight.unique().tolist() == [2]


@pytest.mark.parametrize("others", [1, 2])
def test_of_saves_that_overlap_the_later_one_fails_and_the_checkpoint_is_whole(bucket, others, monkeypatch):
    def write_and_be_overtaken(*arguments):
        monkeypatch.setattr(tensor_file, "write", write)
        written = write(*arguments)
        for _ in range(others):
            te.checkpoint.save(bucket, filled(2))
        return written

    te.checkpoint.save(bucket, filled(1))
    write = tensor_file.write
    monkeypatch.setattr(tensor_file, "write", write_and_be_overtaken)
    with pytest.raises(OSError, match="another save replaced" if others == 1 else "is missing"):
        te.checkpoint.save(bucket, filled(3))
    assert values_in(bucket) == [2] and len(names_in(bucket)) == 2


def test_a_missing_piece_is_named(bucket):
    run_here(daily.day, bucket, 0)
    (as_path(bucket) / (name := next(iter(files_of(read_manifest(as_path(bucket))))))).unlink()
    with pytest.raises(FileNotFoundError, match=f"{name} is missing"):
        run_here(daily.day, bucket, 1)


def test_a_bucket_that_does_not_exist_is_not_made(bucket):
    with pytest.raises(FileNotFoundError, match=f"{bucket}-typo.*bucket does not exist"):
        te.checkpoint.save(f"{bucket}-typo/run", filled(1))
    with pytest.raises(FileNotFoundError, match="there is no checkpoint"):
        te.checkpoint.load(f"{bucket}/run", filled(1))
    assert not as_path(f"{bucket}-typo").exists()


def test_a_proto_goes_to_a_bucket_and_comes_back(bucket):
    te.proto.write(f"{bucket}/a/config.pbtxt", config := te.proto.TPUEmbeddingConfiguration(num_hosts=3))
    assert te.proto.read(f"{bucket}/a/config.pbtxt", type(config)) == config
