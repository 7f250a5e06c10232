import gzip
import tempfile

import numpy as np
import pyarrow as pa
import pytest
from reading import make_job, read, write

from torchtpuemb.jobs.data.dataset import Dataset
from torchtpuemb.jobs.errors import JobError

COUNTING = """
label { column: "n" regression: true } numeric { columns: "x" } perceptron {}
batch_size: 12 shuffle_rows: 200
"""


def counting_file(path, numbers, end="\n"):
    return write(path, f"n,x{end}" + "".join(f"{n},0{end}" for n in numbers))


def order(job, *paths, **options):
    return [int(row[0]) for row in read(job, *paths, **options)]


@pytest.fixture
def thousand(tmp_path):
    return counting_file(tmp_path / "thousand.csv", range(1000))


@pytest.mark.parametrize("buffer", [1, 7, 200, 1000, 5000])
def test_an_epoch_holds_every_row_once_in_an_order_of_its_own(thousand, buffer):
    job = make_job(f"shuffle_rows: {buffer}", COUNTING)
    first, second = order(job, thousand, epoch=0), order(job, thousand, epoch=1)
    assert sorted(first) == sorted(second) == list(range(1000))
    assert first == order(job, thousand, epoch=0) != second
    assert first != order(make_job(f"shuffle_rows: {buffer} seed: -1", COUNTING), thousand, epoch=0)


def test_data_that_fits_the_buffer_is_shuffled_evenly(thousand):
    shuffled = order(make_job("shuffle_rows: 1200", COUNTING), thousand, epoch=0)
    assert abs(np.corrcoef(shuffled, range(1000))[0, 1]) < 0.1


@pytest.mark.parametrize("seed", range(3))
def test_every_stretch_of_an_epoch_is_a_fair_sample_of_a_sorted_file(tmp_path, seed):
    path = counting_file(tmp_path / "sorted.csv", range(100_000))
    job = make_job(f"shuffle_rows: 10000 batch_size: 2000 seed: {seed}", COUNTING)
    stretches = np.reshape(order(job, path, epoch=seed), (50, 2000))
    tenths = np.array([np.bincount(rows // 10_000, minlength=10) for rows in stretches])
    assert np.abs(tenths - 200).max() < 65  # a perfect shuffle has a deviation of 13.4


def test_shuffling_holds_little_more_than_its_buffer_in_memory(tmp_path, small_blocks):
    small_blocks(4096)
    path = counting_file(tmp_path / "a.csv", range(200_000))  # 1.6 MB as featurized rows
    dataset = Dataset(make_job("shuffle_rows: 4000 batch_size: 500", COUNTING), [path])
    before, held = pa.total_allocated_bytes(), []
    dataset.read_through(lambda rows: held.append(pa.total_allocated_bytes()), to_shuffle=True)
    held += [pa.total_allocated_bytes() for _ in dataset.batches(epoch=0)]
    assert max(held) - before < 200_000


def test_a_full_disk_is_an_error_that_says_what_to_do(thousand, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: open("/dev/full", "wb", **options))  # noqa: SIM115
    with pytest.raises(JobError, match=r"No space left.*set TMPDIR"):
        order(make_job(base=COUNTING), thousand, epoch=0)


def test_unshuffled_batches_come_before_the_file_has_been_read(tmp_path, small_blocks):
    small_blocks(1024)
    path = counting_file(tmp_path / "a.csv", [*range(5000), "broken"])
    batches = Dataset(make_job("shuffle_rows: 0", COUNTING), [path]).batches(epoch=0)
    assert next(batches)[1] == 12
    with pytest.raises(JobError, match="row 5002"):
        list(batches)


def test_the_shuffle_does_not_depend_on_how_the_file_is_read(tmp_path, thousand, small_blocks):
    job = make_job("holdout: 0.2", COUNTING)
    expected = order(job, thousand, split="kept", epoch=0)
    small_blocks(300)
    assert (
        order(job, counting_file(tmp_path / "b.csv", range(1000), "\r\n\r\n"), split="kept", epoch=0)
        == expected
    )


def test_an_epoch_resumes_at_any_batch(thousand):
    job = make_job(base=COUNTING)
    assert order(job, thousand, epoch=3, start=17) == order(job, thousand, epoch=3)[17 * 12 :]


def test_ranks_get_equal_slices_of_the_batches_of_one_rank(thousand):
    dataset = Dataset(make_job(base=COUNTING), [thousand])
    ranks = [dataset.batches(epoch=0, rank=rank, ranks=4) for rank in range(4)]
    for (whole, real), *parts in zip(dataset.batches(epoch=0), *ranks, strict=True):
        assert [len(part) for part, _ in parts] == [3] * 4
        assert [n for part, count in parts for n in part["label"][:count].to_pylist()] == whole["label"][
            :real
        ].to_pylist()
    assert [count for _, count in parts] == [3, 1, 0, 0]


def test_the_holdout_is_a_share_of_the_rows_that_training_never_sees(thousand):
    job = make_job("holdout: 0.2", COUNTING)
    kept, held_out = order(job, thousand, split="kept", epoch=1), order(job, thousand, split="held out")
    assert sorted(kept + held_out) == list(range(1000))
    assert 160 < len(held_out) < 240


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
def test_the_estimate_of_the_rows_is_close(tmp_path, name):
    text = "n,x\n" + "".join(f"{n},{n}\n" for n in np.random.default_rng(0).integers(10**9, size=150_000))
    path = write(tmp_path / name, gzip.compress(text.encode(), 1) if name.endswith("gz") else text)
    assert Dataset(make_job(base=COUNTING), [path]).estimate_rows() == pytest.approx(150_000, rel=0.15)
