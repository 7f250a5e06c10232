"""A lineup, read with NumPy as a device would, gives each bag's sum. Batches are large enough for threads."""

import numpy as np
import pytest
import torch

import torchtpuemb as te
from torchtpuemb.plan import inputs
from torchtpuemb.plan.capacity import OUTSIDE, Sizing
from torchtpuemb.plan.lanes import RAGGED
from torchtpuemb.plan.lineup import ADDS, BAG_OF, READS, ROWS
from torchtpuemb.plan.lining_up import line_up, line_up_exchange
from torchtpuemb.plan.partition import Partition
from torchtpuemb.plan.planner import BoundFeature, NumberTypes, make_plan
from torchtpuemb.plan.route import routes_of

LENGTHS, BAGS = (5, 200_003, 977), 3001
# For each feature: its table, and how its bags are given.
FEATURES = [(1, 40), (0, 1), (2, "ragged"), (1, "padded"), (2, 3), (1, 1), (1, "ragged")]


def random_plan(seed, weighted=False, gaps=False):
    """The plan, and for each feature the bag, id and weight of each of its ids."""
    generator, features, given, expected = np.random.default_rng(seed), [], [], []
    for number, (table, kind) in enumerate(FEATURES):
        sizes = (
            generator.integers(30, size=BAGS)
            if kind == "ragged"
            else np.full(BAGS, 25 if kind == "padded" else kind)
        )
        ids = (generator.random(sizes.sum()) ** 5 * LENGTHS[table]).astype(np.int64)
        ids[generator.random(len(ids)) < 0.4 * (kind == "padded")] = -1
        weights = generator.integers(1, 5, len(ids)).astype(np.float32) if weighted and number % 2 else None
        shape, offsets = ((-1,), np.append(0, sizes.cumsum())) if kind == "ragged" else ((BAGS, -1), None)
        feature = te.Feature(str(number), str(table), padding_id=-1 if kind == "padded" else None)
        bags = te.Bags(ids.reshape(shape), offsets, None if weights is None else weights.reshape(shape))
        features.append(BoundFeature(feature, table, LENGTHS[table], "sum"))
        given.append(inputs.read(feature, bags))
        kept = (ids >= 0) & ~(gaps & (ids % 3 == 0))
        gains = np.ones(len(ids)) if weights is None else weights
        expected.append((np.repeat(np.arange(BAGS), sizes)[kept], ids[kept], gains[kept]))
    plan = make_plan(features, given, NumberTypes(np.int32, np.float32))
    return plan.only(plan.ids % 3 != 0) if gaps else plan, expected


def value_of(table, ids):
    return (ids * 7 + table) % 1009 + 1.0


def expected_sums(expected):
    by_feature = zip(FEATURES, expected, strict=True)
    return np.stack([np.bincount(b, value_of(t, ids) * w, BAGS) for (t, _), (b, ids, w) in by_feature], 1)


def shard_values(partition, shard):
    values = np.zeros(partition.shard_length)
    for table in range(len(LENGTHS)):
        ids = partition.ids(table, shard)
        values[partition.starts[table] :][: len(ids)] = value_of(table, ids)
    return values


def gather(values, index):
    return np.where(index == OUTSIDE, 0, values[index.clip(max=len(values) - 1)])


def pooled(lineup, shard, values):
    """`[bags, features]`."""
    lanes, by_id, sums = lineup.lanes, gather(values, lineup[READS][shard]), []
    by_id = by_id if lineup.gains is None else by_id * lineup.gains[shard]
    for size in lanes.stretches:
        if size == RAGGED:
            index = lineup[BAG_OF][shard]
            assert (np.diff(index) >= 0).all()
            sums.append(np.bincount(index[index != OUTSIDE], by_id[index != OUTSIDE], lanes.vectors(size)))
        else:
            part, by_id = np.split(by_id, [size * lanes.vectors(size)])
            sums.append(part.reshape(-1, size).sum(1))
    return np.concatenate(sums).reshape(len(FEATURES), -1)[lineup["lanes", 0][shard]].T


def check_rows(lineup, per_lines):
    for shard, rows in enumerate(lineup.rows()):
        reads, adds = lineup[READS][shard], lineup[ADDS][shard]
        assert np.array_equal(np.sort(rows), np.unique(reads[reads != OUTSIDE]))
        assert np.array_equal(adds == OUTSIDE, reads == OUTSIDE)
        assert np.array_equal(rows[adds[adds != OUTSIDE]], reads[reads != OUTSIDE])
        for per_line in per_lines:
            _, firsts, lines = np.unique(rows // per_line, return_index=True, return_inverse=True)
            assert np.array_equal(lineup[per_line][shard, : len(rows)], firsts[lines])
        assert all((lineup[name][shard, len(rows) :] == OUTSIDE).all() for name in (ROWS, *per_lines))


def sizing_for(shards, per_lines=()):
    sizing = Sizing(Partition(LENGTHS, shards), shards, 4, fixed_shapes=True, agree=list)
    sizing.per_lines = per_lines
    return sizing


kinds = pytest.mark.parametrize(("weighted", "gaps"), [(False, False), (True, False), (True, True)])


@kinds
@pytest.mark.parametrize("few_ids", [0, 2**30], ids=["by threads", "in one pass"])
def test_one_devices_lineup(weighted, gaps, few_ids, monkeypatch):
    monkeypatch.setattr("torchtpuemb.plan.lining_up._FEW_IDS", few_ids)
    (plan, expected), sizing = random_plan(1, weighted, gaps), sizing_for(1, (42, 128))
    lineup = line_up([plan], sizing, of_replies=False, training=True)
    assert np.array_equal(pooled(lineup, 0, shard_values(sizing.partition, 0)), expected_sums(expected))
    check_rows(lineup, (42, 128))


@kinds
@pytest.mark.parametrize("shards", [3, 8])
def test_a_meshs_lineups(weighted, gaps, shards):
    (plan, expected), sizing = random_plan(shards, weighted, gaps), sizing_for(shards, (2,))
    answering, combining = line_up_exchange(plan, sizing, training=True)
    replies = [gather(shard_values(sizing.partition, k), answering[READS][k]) for k in range(shards)]
    arrived = np.reshape(replies, (shards, shards, -1)).transpose(1, 0, 2).reshape(shards, -1)
    sums = np.concatenate([pooled(combining, shard, arrived[shard]) for shard in range(shards)])
    assert np.array_equal(sums[:BAGS], expected_sums(expected))
    check_rows(answering, (2,))
    for request in answering[READS].reshape(shards * shards, -1):
        assert len(np.unique(asked := request[request != OUTSIDE])) == len(asked)


@pytest.mark.parametrize("keep_repeats", [False, True])
def test_the_routes_of_a_host_that_has_some_of_the_shards(keep_repeats):
    plan, expected = random_plan(2, weighted=True)
    sizing, sums = Sizing(partition := Partition(LENGTHS, 6), 2, 4, fixed_shapes=True, agree=list), []
    for requests, combine in routes_of(plan, sizing, keep_repeats):
        asked = [request.rows(partition.starts) for request in requests]
        assert all((len(np.unique(rows)) < len(rows)) == keep_repeats for rows in asked)
        replies = np.concatenate([shard_values(partition, owner)[rows] for owner, rows in enumerate(asked)])
        bags = np.repeat(np.arange(combine.bags), np.diff(combine.offsets))
        totals = np.bincount(bags, replies[combine.ids] * combine.gains, combine.bags)
        sums.append(totals.reshape(len(FEATURES), -1).T)
    assert np.array_equal(np.concatenate(sums), expected_sums(expected))


def test_no_index_depends_on_the_number_of_threads():
    results, usual = [], torch.get_num_threads()
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            lineups = line_up_exchange(random_plan(0, weighted=True)[0], sizing_for(4, (8,)), training=True)
            results.append([one.indices.tobytes() for one in lineups] + [lineups[1].gains.tobytes()])
    finally:
        torch.set_num_threads(usual)
    assert results[0] == results[1]


@pytest.mark.parametrize("position", [0, 30_000, 99_999])
@pytest.mark.parametrize("fault", ["id", "offset"])
def test_a_fault_anywhere_in_a_large_batch_is_named(position, fault):
    ids, offsets = torch.zeros(200_000, dtype=torch.int64), torch.arange(100_001) * 2
    ids[2 * position] = (2**32 + 1) * (fault == "id")  # which 32 bits would take for 1
    offsets[position + 1] = -(2**62) if fault == "offset" else offsets[position + 1]
    feature = te.Feature("f", "t")
    error, text = (
        (IndexError, "id 4294967297") if fault == "id" else (ValueError, rf"offsets\[{position + 1}\]")
    )
    with pytest.raises(error, match=text):
        given = inputs.read(feature, te.Bags(ids, offsets))
        make_plan([BoundFeature(feature, 0, 5, "sum")], [given], NumberTypes(np.int32))


@pytest.mark.parametrize("shards", [1, 3])
def test_a_step_may_ask_for_more_leaders_while_a_batch_is_being_prepared(shards):
    sizing, plan = sizing_for(shards, (2,)), random_plan(0)[0]
    fit, sizing.fit = sizing.fit, lambda *needs: (sizing.note_layout(128), fit(*needs))[1]
    if shards == 1:
        lineup = line_up([plan], sizing, of_replies=False, training=True)
    else:
        lineup, _ = line_up_exchange(plan, sizing, training=True)
    check_rows(lineup, [name for name in lineup.extents if isinstance(name, int)])
