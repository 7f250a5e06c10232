import numpy as np
import pytest

from torchtpuemb.plan.capacity import Capacities
from torchtpuemb.plan.distinct import distinct
from torchtpuemb.plan.partition import Partition


@pytest.mark.parametrize("seed", range(20))
def test_distinct_keeps_the_order_of_first_appearance(seed):
    generator = np.random.default_rng(seed)
    pool = np.array([0, -1, 2**63 - 1, -(2**63), *(generator.integers(-(2**62), 2**62, 3 ** (seed % 7)))])
    keys = generator.choice(pool, seed * 100)
    found, positions = distinct(keys)
    assert found.tolist() == list(dict.fromkeys(keys.tolist()))
    assert np.array_equal(found[positions], keys)


@pytest.mark.parametrize("shards", [1, 2, 3, 8])
@pytest.mark.parametrize("rows", [1, 3, 4091])
def test_every_id_has_one_place(rows, shards):
    layout = Partition([5, rows], shards)
    owners, places = layout.locate(1, np.arange(rows))
    for shard in range(shards):
        held = layout.ids(1, shard)
        assert held.tolist() == np.flatnonzero(owners == shard).tolist()
        assert places[held].tolist() == list(range(len(held)))


def test_sizes_settle_and_one_huge_batch_does_not_slow_the_rest():
    capacities, generator = Capacities(), np.random.default_rng(0)
    needs = [(int(n), int(n * generator.uniform(0.3, 0.4))) for n in generator.normal(10_000, 600, 1000)]
    sizes = [capacities.fit(need) for need in needs]
    assert all(
        size >= need for pair in zip(sizes, needs, strict=True) for size, need in zip(*pair, strict=True)
    )
    assert len(set(sizes)) <= 3
    assert capacities.fit((100_000, 30_000))[0] >= 100_000
    assert capacities.fit(needs[0]) == sizes[-1]
