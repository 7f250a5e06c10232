from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import make_job, write

from torchtpuemb.jobs.data import formats
from torchtpuemb.jobs.data.chunk import Source
from torchtpuemb.jobs.data.dataset import Dataset
from torchtpuemb.jobs.data.dealing import Deal, Extent

COUNTING = 'label { column: "n" regression: true drop_missing: true } numeric { columns: "x" } perceptron {}'


def random_files(folder, random):
    """Files of both kinds, some without rows. The labels count up, but some are missing."""
    paths, labels = [], []
    for number in range(random.integers(1, 6)):
        count = random.choice([0, 1, 7, 60, 200])
        own = [None if random.random() < 0.1 else len(labels) + row for row in range(count)]
        labels += own
        if random.random() < 0.5:
            lines = "".join(f"{'' if n is None else n},0\n" for n in own)
            paths.append(write(folder / f"{number}.csv", "n,x\n" + lines))
        else:
            table = pa.table({"n": pa.array(own, pa.int64()), "x": np.zeros(count)})
            pq.write_table(table, path := folder / f"{number}.parquet", row_group_size=random.integers(5, 50))
            paths.append(path)
    return paths, [n for n in labels if n is not None]


def deal_of(job, paths, count):
    groups = [formats.row_groups(Source(path, job.input)) for path in paths]
    return Deal.by_size([path.stat().st_size for path in paths], groups, count)


def steps(data, ranks, **options):
    """The labels of each global batch, in order of size."""
    found = []
    for rank in range(ranks):
        for step, (part, rows) in enumerate(data.batches(rank=rank, ranks=ranks, **options)):
            found += [[]] * (step == len(found))
            found[step] = sorted(found[step] + (part["label"][:rows].to_pylist() if rows else []))
    return found


@pytest.mark.parametrize("seed", range(25))
def test_any_ranks_finish_an_epoch_with_each_row_once(tmp_path, seed):
    random = np.random.default_rng(seed)
    paths, labels = random_files(tmp_path, random)
    size, count = random.integers(1, 40), random.integers(2, 8)
    job = make_job(f"batch_size: {size} shuffle_rows: {random.choice([0, 16, 1000])} holdout: 0.3", COUNTING)
    held_out = sorted(chain(*steps(Dataset(job, paths, "held out"), 1)))
    deal = deal_of(job, paths, count)
    if is_counted := random.random() < 0.5:
        data = Dataset(job, paths, "kept", deal=deal)
        data.read_through(lambda rows: None, to_shuffle=bool(job.shuffle_rows))
    else:
        data = Dataset(job, paths, "kept", deal=deal.with_rows(random.integers(10, 100, count).tolist()))

    unbroken = steps(data, count, epoch=1)
    assert sorted(chain(*unbroken, held_out)) == labels
    assert sorted(chain(*steps(Dataset(job, paths, "held out", deal=data.deal), count))) == held_out
    assert max(map(len, unbroken), default=0) <= size
    if is_counted:
        # Files without rows keep one place, in case they are mended.
        vacant = sum(bool(deal.shares[share]) and not data.share(share).has_rows() for share in range(count))
        assert sum(size - len(batch) for batch in unbroken[:-1]) <= vacant
    for ranks in (1, count - 1, count + 1, 3 * count):
        start = random.integers(len(unbroken) + 1)
        assert steps(data, ranks, epoch=1, start=start) == unbroken[start:]


@pytest.mark.parametrize("seed", range(10))
def test_the_shares_end_to_end_are_the_files(tmp_path, seed):
    random = np.random.default_rng(seed)
    paths, labels = random_files(tmp_path, random)
    job, count = make_job(base=COUNTING), random.integers(2, 8)
    data = Dataset(job, paths, deal=deal_of(job, paths, count))
    parts = [part for share in range(count) for part in data.share(share).rows(None)]
    assert [n for part in parts for n in part["label"].to_pylist()] == labels


def test_shares_have_about_equal_bytes_and_only_parquet_is_cut():
    deal = Deal.by_size([3000, 1000, 10], [[5, 0, 5, 5], [], []], 4)
    assert deal.shares == (
        (Extent(0, 0, 5),),
        (Extent(0, 5, 10),),
        (Extent(0, 10, None),),
        (Extent(1), Extent(2)),
    )
    assert sorted(map(len, Deal.by_size([1000], [[]], 3).shares)) == [0, 0, 1]


def test_a_file_that_was_written_anew_with_other_row_groups_loses_no_row(tmp_path):
    job, table = make_job(base=COUNTING), pa.table({"n": range(100), "x": np.zeros(100)})
    pq.write_table(table[:90], path := tmp_path / "a.parquet", row_group_size=10)
    data = Dataset(job, [path], deal=deal_of(job, [path], 3))
    pq.write_table(table, path, row_group_size=23)
    assert steps(data, 3) == [list(range(100))]


@pytest.mark.parametrize("seed", range(10))
def test_no_part_is_longer_than_the_bound(seed):
    random = np.random.default_rng(seed)
    count, size = int(random.integers(1, 20)), int(random.integers(1, 300))
    deal = Deal(((Extent(0),),) * count, tuple(random.integers(1, 1000, count).tolist()))
    parts = np.diff(
        [[deal.taken(share, step * size) for share in range(count)] for step in range(50)], axis=0
    )
    assert (parts.sum(1) == size).all()
    assert 0 <= parts.min() <= parts.max() <= deal.most_rows(size, count)


def test_equal_shares_need_no_filling():
    assert Deal(((Extent(0),),) * 6, (500,) * 6).most_rows(48, 6) == 8
