"""Programs that run the same way on any device and any number of shards."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from distributed.scenarios import placed, share_of
from keys.reference import EDGE_KEYS, Policy
from support import assert_close, assert_same_bits, host, random_bags

import torchtpuemb as te
from torchtpuemb.backends.xla import xla
from torchtpuemb.optim._generated import CLASSES

COMBINERS = ("sum", "mean", "sqrtn")
UNIVERSE = torch.cat(
    [torch.tensor(EDGE_KEYS), torch.from_numpy(np.random.default_rng(0).integers(-(2**63), 2**63, 9996))]
)


def keyed_state(embeddings, optimizer, name="t"):
    return te.retrieve(embeddings, optimizer, table_name=name)


def train_beside_a_dict(place, algorithm="adam", settings=()):
    """Keyed tables and a plain one share a stack. The plain twin is whole, on the CPU, in each process."""
    features = [
        *(te.Feature(name, name) for name in (*COMBINERS, "plain")),
        te.Feature("history", "sum", max_sequence_length=4),
    ]

    def build(kind, **placement):
        torch.manual_seed(1)
        tables = [*(kind(name, 30, 4, name) for name in COMBINERS), te.Table("plain", 30, 4)]
        embeddings = te.EmbeddingCollection(tables, features, **placement)
        return embeddings, CLASSES[algorithm](embeddings.parameters(), lr=0.05, **dict(settings))

    (keyed, optimizer), (plain, plain_optimizer) = build(te.KeyedTable, **placed(place)), build(te.Table)
    row_of = {key: row for row, key in enumerate(UNIVERSE[:30].tolist())}
    untrained, _ = build(te.KeyedTable)
    for key in row_of:
        untrained({name: [key] for name in COMBINERS})
    for name in COMBINERS:
        plain.tables[name].weight.data.copy_(untrained.tables[name].weight.detach())

    for _ in range(4):
        rows = {feature.name: random_bags(30, 8, weighted=feature.name == "sqrtn") for feature in features}
        rows["mean"] = te.Bags(torch.cat([torch.arange(4), torch.randint(30, (12,))]), torch.arange(0, 17, 2))
        keys = {name: te.Bags(UNIVERSE[b.values], b.offsets, b.weights) for name, b in rows.items()}
        keys["plain"] = rows["plain"]
        outputs = keyed({name: share_of(place, bags) for name, bags in keys.items()}), plain(rows)
        ours, theirs = (torch.cat([out.concat(), out["history"].flatten(1)], 1) for out in outputs)
        (place.ranks * ours.sin().sum()).backward(), theirs.sin().sum().backward()
        for one in (optimizer, plain_optimizer):
            one.step(), one.zero_grad()
        assert_close(ours, theirs[place.share(8)])

    for name in COMBINERS:
        ours, theirs = keyed_state(keyed, optimizer, name), keyed_state(plain, plain_optimizer, name)
        rows = [row_of[key] for key in ours["keys"].tolist()]
        for slot in theirs:
            assert_close(ours[slot], theirs[slot][rows])


class Stream(NamedTuple):
    """Keys that keep coming, with some that come back, through 100 rows."""

    evict: str
    steps: int
    admit_after: int = 1
    accumulate: int = 1

    @property
    def table(self):
        return te.KeyedTable("t", 100, 2, "sum", evict=self.evict, admit_after=self.admit_after)

    def build(self, place, seed=0):
        torch.manual_seed(seed)
        embeddings = te.EmbeddingCollection([self.table], **placed(place))
        return embeddings, te.optim.Adagrad(embeddings.parameters(), 0.1, initial_accumulator_value=0.5)

    def positions(self, step):
        """In `UNIVERSE`, as `[examples, 2]`."""
        generator, count = np.random.default_rng(step), 40 // self.accumulate
        new = np.arange(count * step, count * (step + 1))
        old = (new[0] - generator.zipf(1.1, count)) % (new[-1] + 1)
        return torch.from_numpy(generator.permutation(np.concatenate([new, old]))).view(-1, 2)

    def run(self, place, embeddings, optimizer, step):
        out = embeddings({"t": share_of(place, UNIVERSE[self.positions(step)])})["t"]
        (place.ranks * out.square().sum() / 2).backward()
        if (step + 1) % self.accumulate == 0:
            optimizer.step(), optimizer.zero_grad()
        return host(out)


def assert_follows(place, stream):
    """The model has a row for every key of the universe, which it resets when the policy admits the key."""
    torch.manual_seed(0)
    starts = te.EmbeddingCollection([te.KeyedTable("t", len(UNIVERSE), 2)])({"t": UNIVERSE})["t"].detach()
    position_of = {key: position for position, key in enumerate(UNIVERSE.tolist())}
    (weights, gradients), accumulators = torch.zeros(2, *starts.shape), torch.ones_like(starts)
    (embeddings, optimizer), policy, held = stream.build(place), Policy(stream.table), []
    for step in range(stream.steps):
        out, positions = stream.run(place, embeddings, optimizer, step), stream.positions(step)
        keys = UNIVERSE[positions].flatten().tolist()
        admitted = [position_of[key] for key in policy.look_up(keys, held)]
        weights[admitted], accumulators[admitted] = starts[admitted], 0.5
        has_row = torch.tensor([key in policy.rows for key in keys]).view(-1, 2, 1)
        expected = (weights[positions] * has_row).sum(1)
        assert embeddings.tables["t"].keys().tolist() == policy.keys()
        assert_close(out, expected[place.share(len(expected))])

        gradients.index_add_(0, positions.flatten(), (expected[:, None] * has_row).view(-1, 2))
        held += [key for key in keys if key in policy.rows]
        if (step + 1) % stream.accumulate == 0:
            accumulators += gradients.square()
            weights -= 0.1 * gradients / accumulators.sqrt()
            gradients.zero_(), held.clear()
    report = embeddings.describe().keyed[0]
    assert (report.admissions, report.evictions, report.misses) == (
        policy.admissions,
        policy.evictions,
        policy.misses,
    )
    assert report.evictions > 0


def run_stream(place, stream, steps, load_from=None, save_to=None):
    """The table's state afterwards."""
    embeddings, optimizer = stream.build(place, seed=0 if load_from is None else 1)
    if load_from:
        te.checkpoint.load(load_from, embeddings, optimizer)
    for step in steps:
        stream.run(place, embeddings, optimizer, step)
    if save_to:
        te.checkpoint.save(save_to, embeddings, optimizer)
    return {**keyed_state(embeddings, optimizer), "map": embeddings.state_dict()["tables.t._extra_state"]}


def assert_same_state(actual, expected, check=assert_close):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        (check if values.is_floating_point() else assert_same_bits)(actual[name], values)


def compiles_once_settled(place, admit_after):
    """The share of new keys swings between none and all, under a model with dense layers on both sides."""
    table = te.KeyedTable("t", 600, 4, evict="lru", admit_after=admit_after)
    embeddings = te.EmbeddingCollection([table, te.Table("plain", 9, 4)], **placed(place))
    bottom = torch.nn.Linear(3, 8, device=place.device)
    optimizer = te.optim.Adagrad([*embeddings.parameters(), *bottom.parameters()], 0.1)
    keys, unseen = UNIVERSE[:128].clone(), 128
    for step, new in enumerate([128, 128, 0, 64, 0, 1, 0, 128, 5, 128, 128, 0, 0, 30, 128, 100]):
        if step == 4:
            settled = xla.compiles()
        keys[:new], unseen = UNIVERSE[unseen : unseen + new], unseen + new
        dense = bottom(torch.ones(128, 3).to(place.device))
        batch = {
            "t": torch.stack([keys, keys if step % 4 else keys.flip(0)], 1),
            "plain": torch.arange(128) % 9,
        }
        (dense * embeddings(batch).concat()).sum().backward()
        optimizer.step(), optimizer.zero_grad()
    assert embeddings.describe().keyed[0].evictions > 0
    return xla.compiles() - settled


def uneven_calls(place):
    """Rank `r` makes `r + 1` calls in training mode, and one process makes the same global batches."""
    table = te.KeyedTable("t", 9, 2, evict="lru", admit_after=2)
    embeddings = te.EmbeddingCollection([table], **placed(place))
    ranks = range(4) if place.ranks == 1 else [place.rank]
    with te.uneven_batches(embeddings), torch.no_grad():
        for call in range(max(ranks) + 1):
            keys = [key for rank in ranks if rank >= call for key in (*[10 * call + rank] * 2, 99, -rank)]
            embeddings({"t": keys})
    with te.uneven_batches(embeddings.eval()), torch.no_grad():
        for _ in range(max(ranks)):
            assert embeddings({"t": [99, 12345]})["t"].any(1).tolist() == [True, False]
    return {**keyed_state(embeddings, None), "map": embeddings.state_dict()["tables.t._extra_state"]}


def graph_kept_on_one_rank(place, training):
    embeddings = te.EmbeddingCollection([te.KeyedTable("t", 2, 2, evict="lru")], **placed(place))
    embeddings({"t": [1]})
    kept = embeddings.train(training)({"t": [1]})
    embeddings.train()
    if place.rank != 1:
        del kept
    with torch.no_grad():
        embeddings({"t": [2]}), embeddings({"t": [3]})
    return embeddings.tables["t"].keys().tolist()


def seeded_by_rank(place):
    torch.manual_seed(place.rank)
    embeddings = te.EmbeddingCollection([te.KeyedTable("t", 16, 2)], **placed(place))
    return host(embeddings({"t": torch.arange(16)})["t"])


def refusals(place):
    """Each is raised on every rank, and they can go on."""
    tables = [te.KeyedTable("t", 4, 2)]
    embeddings = te.EmbeddingCollection(tables, **placed(place))
    with pytest.raises(RuntimeError, match="is full"):
        embeddings({"t": [place.rank, place.rank + 10]})
    embeddings({"t": [place.rank]})
    assert embeddings.tables["t"].keys().tolist() == [0, 1, 2, 3]
    if place.rank == 2:
        embeddings.reset_parameters()
    with pytest.raises(RuntimeError, match="other keys on some ranks"):
        embeddings({"t": [0]})

    replicated = torch.nn.parallel.DistributedDataParallel(te.EmbeddingCollection(tables))
    with pytest.raises(RuntimeError, match="shard_over="):
        replicated({"t": [place.rank]})


class Scorer(torch.nn.Module):
    def __init__(self, place):
        super().__init__()
        self.embeddings = te.EmbeddingCollection([te.KeyedTable("t", 20, 2, evict="lru")], **placed(place))
        self.top = torch.nn.Linear(2, 1)

    def forward(self, keys):
        return self.top(self.embeddings({"t": keys})["t"])


def under_our_ddp(place):
    model = Scorer(place)
    wrapped = te.distributed_data_parallel(model) if place.ranks > 1 else model
    optimizer = te.optim.SGD(model.parameters(), 0.1)
    for keys in UNIVERSE[:48].view(4, 12):
        wrapped(share_of(place, keys)).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
    return keyed_state(model, optimizer)


def move_by_shards(place, stream):
    """Each rank retrieves and loads a shard of its own, into a larger table."""
    embeddings, optimizer = stream.build(place)
    for step in range(stream.steps):
        stream.run(place, embeddings, optimizer, step)
    larger = te.EmbeddingCollection([te.KeyedTable("t", 150, 2)], **placed(place))
    larger_optimizer = te.optim.Adagrad(larger.parameters(), 0.1)
    shard = {"table_name": "t", "num_shards": place.ranks, "shard_id": place.rank}
    te.load(larger, larger_optimizer, te.retrieve(embeddings, optimizer, **shard), **shard)
    assert_same_state(
        keyed_state(larger, larger_optimizer), keyed_state(embeddings, optimizer), assert_same_bits
    )


def wide_rows(place):
    """XLA writes only four rows of this width at a time."""
    tables = [te.KeyedTable(name, 40, 2**15, initializer=te.init.RandomUniform()) for name in "ab"]
    embeddings = te.EmbeddingCollection(tables, **placed(place))
    return host(embeddings({"a": UNIVERSE[:40], "b": UNIVERSE[:40] % 7}).concat())[:, ::4097]
