"""The key map alone, against a dict and a plain model of the policy."""

import numpy as np
import pytest
from keys.reference import EDGE_KEYS, Policy

import torchtpuemb as te
from torchtpuemb.keys.index import ABSENT, Index
from torchtpuemb.keys.map import KeyMap, SavedMap


def random_keys(generator, count):
    return generator.integers(-(2**63), 2**63 - 1, count, endpoint=True)


def look_up(key_map, keys, held=()):
    rows = key_map.index.find(keys)
    held_rows = key_map.index.find(np.array(held, np.int64))
    key_map.apply(key_map.decide(rows, keys[rows == ABSENT], [held_rows]))


@pytest.mark.parametrize("capacity", [1, 4, 7, 300, 20_000])
def test_the_index_agrees_with_a_dict_while_keys_come_and_go(capacity):
    generator, index, rows = np.random.default_rng(0), Index(capacity), {}
    universe = np.concatenate([EDGE_KEYS, random_keys(generator, 2 * capacity)])
    for _ in range(min(300, 200_000 // capacity)):
        free = np.setdiff1d(np.arange(capacity), list(rows.values()))
        new = generator.permutation(np.setdiff1d(universe, np.array(list(rows), np.int64)))[: len(free)]
        index.add(new, free)
        rows |= zip(new.tolist(), free.tolist(), strict=True)
        assert index.find(universe).tolist() == [rows.get(key, ABSENT) for key in universe.tolist()]
        assert index.keys(np.array(list(rows.values()))).tolist() == list(rows)
        index.remove(np.array([rows.pop(key) for key in list(rows) if generator.random() < 0.4], np.int64))
    index.remove(np.array(list(rows.values()), np.int64))
    assert index.extra_probes == 0


PATTERNS = {
    **{
        f"steps of {step}": np.arange(100_000) * step for step in (1, 3, 1000, 31_251, 2**20, 2**32, -(2**33))
    },
    "high bits": np.arange(100_000) << 47,
    "both halves alike": np.arange(100_000) * (2**32 + 1),
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_regular_keys_need_no_more_probes_than_random_ones(pattern):
    def probes_a_key(keys):
        index = Index(len(keys))
        index.add(keys, np.arange(len(keys)))
        return 1 + index.extra_probes / len(keys)

    random = probes_a_key(random_keys(np.random.default_rng(0), 100_000))
    assert random < 1.15
    assert probes_a_key(PATTERNS[pattern]) < 1.01 * random


@pytest.mark.parametrize("evict", ["lru", "lfu"])
@pytest.mark.parametrize(("admit_after", "window"), [(1, None), (3, None), (2, 150), (2, 5)])
@pytest.mark.parametrize("capacity", [100, 333])
def test_ten_thousand_keys_follow_the_policy_step_by_step(evict, admit_after, window, capacity):
    table = te.KeyedTable("t", capacity, 1, evict=evict, admit_after=admit_after, admission_window=window)
    generator, key_map, policy = np.random.default_rng(0), KeyMap(table, 0), Policy(table)
    universe, held = np.concatenate([EDGE_KEYS, random_keys(generator, 9996)]), []
    for step, unseen in enumerate(universe.reshape(-1, 20)):
        keys = np.concatenate([unseen, universe[generator.zipf(1.2, 25) % (20 * step + 20)]])
        look_up(key_map, generator.permutation(keys), held)
        policy.look_up(keys.tolist(), held)
        assert key_map.keys().tolist() == policy.keys()
        held = keys.tolist() if step % 2 else []
        if step % 97 == 0:
            key_map = KeyMap.from_saved(
                key_map.config, SavedMap(key_map.config, key_map.saved().array.copy())
            )
    totals = key_map.totals
    assert (totals.admissions, totals.evictions) == (policy.admissions, policy.evictions)
    assert totals.misses == policy.misses
    assert totals.evictions > 0 or window == 5


def test_the_map_takes_at_most_48_bytes_a_row():
    for capacity in (1_000_000, 2**20 + 1):
        table = te.KeyedTable("t", capacity, 1, evict="lfu", admit_after=2)
        assert KeyMap(table, 0).nbytes <= 48 * capacity


def test_lookups_large_enough_to_share_among_threads_count_every_use():
    generator, key_map = np.random.default_rng(0), KeyMap(te.KeyedTable("t", 5000, 1, evict="lfu"), 0)
    keys = np.sort(random_keys(generator, 5000))
    used = generator.zipf(1.01, 200_000) % 5000
    look_up(key_map, keys), look_up(key_map, keys[used])
    by_count = np.argsort(np.bincount(used, minlength=5000), kind="stable")
    assert key_map.usage.least_used(5000, 5000, used[:0]).tolist() == by_count.tolist()
