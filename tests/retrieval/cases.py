"""Retrieval beside the dense matrix of scores. Each case takes a `Place`, so it runs on any cluster."""

import contextlib
import itertools
import math

import pytest
import torch
from backends.xla_programs import compiled_during
from support import assert_close, host
from torch.nn.functional import cross_entropy

import torchtpuemb as te
from torchtpuemb.backends.cpu.scan import CpuScan
from torchtpuemb.backends.scan import Scan
from torchtpuemb.backends.xla import xla

ROWS, DIM, MANY_QUERIES = 601, 6, 256
STORAGES = {
    "plain": {},
    "half": {"storage_dtype": torch.bfloat16},
    "host": {"on_host": True},
    "keyed": {"keyed": True},
}
_ON_XLA = [("xla", "keyed"), ("xla", "host"), ("xla tiled", "plain"), ("xla tiled", "half")]
each_storage = pytest.mark.parametrize(
    ("device", "storage"),
    [
        *itertools.product(
            ["cpu", "eager", *["lazy"] * (not xla.is_installed()), *["cuda"] * torch.cuda.is_available()],
            STORAGES,
        ),
        *(pytest.param(*pair, marks=pytest.mark.xla) for pair in _ON_XLA),
    ],
    indirect=["device"],
)


@contextlib.contextmanager
def short_slabs():
    """Slabs of 128 rows, so that a small table has several."""
    with pytest.MonkeyPatch.context() as patch:
        for kind in (Scan, CpuScan):
            patch.setattr(kind, "slab_elements", 1)
        yield


def key_of(rows):
    return (rows * 7919 % 1009 - 500) * 2**40


class Setup:
    """A collection whose table "item" has these values, behind a neighbour whose rows would win."""

    def __init__(self, place, values, keyed=False, **storage):
        self.place, self.keyed, (rows, dim) = place, keyed, values.shape
        item = (
            te.KeyedTable("item", 2 * rows, dim, **storage)
            if keyed
            else te.Table("item", rows, dim, **storage)
        )
        before, after = (te.Table(name, 9, dim, initializer=te.init.Constant(99.0)) for name in "ab")
        self.model = te.EmbeddingCollection(
            [before, item, after], device=place.device, shard_over=place.shard_over, dtype=values.dtype
        )
        self.weight, self.all_ids = self.model.tables["item"].weight, self.ids(torch.arange(rows))
        te.load(self.model, None, {"parameters": values}, table_name="item", ids=self.all_ids)
        self.on_hosts = place.ranks > 1 and place.device != "cpu"

    def ids(self, rows):
        return key_of(rows) if self.keyed else rows

    def values(self):
        return te.retrieve(self.model, None, table_name="item", ids=self.all_ids)["parameters"]

    def own(self, count):
        """This process's examples. The first of several has most, and the second of three has none."""
        cuts = {1: [0, count], 2: [0, count - 2, count], 3: [0, count - 2, count - 2, count]}[
            self.place.ranks
        ]
        return slice(*cuts[self.place.rank :][:2])

    def seen(self, count):
        """The examples that this process has the queries of."""
        return slice(count) if self.on_hosts else self.own(count)

    def shares(self, count):
        """Each example's weight in the gradient: DDP averages the ranks' means."""
        if self.on_hosts or self.place.ranks == 1:
            return torch.full((count,), 1 / count)
        return torch.tensor([1 / (count - 2)] * (count - 2) + [1 / 2] * 2) / self.place.ranks


def best_by_sorting(queries, values, k, excluded):
    """The scores and the rows, one query at a time in Python."""
    scores, rows = [], []
    for own, barred in zip((queries.double() @ values.double().T).tolist(), excluded, strict=True):
        ranked = sorted(
            (-math.inf if math.isnan(s) else -s, row) for row, s in enumerate(own) if s != -math.inf
        )
        best = [row for _, row in ranked if row not in barred][:k]
        scores.append([own[row] for row in best] + [-math.inf] * (k - len(best)))
        rows.append(best + [-1] * (k - len(best)))
    return torch.tensor(scores).view(-1, k), torch.tensor(rows).view(-1, k).long()


def assert_top_k(setup, queries, values, k, excluded):
    count = len(queries)
    bags = [setup.ids(torch.tensor(bag).long()).tolist() for bag in excluded[setup.own(count)]]
    own_queries = queries[setup.seen(count)].to(setup.place.device)
    scores, ids = te.retrieval.top_k(setup.model, own_queries, k, exclude=bags, table_name="item")
    expected, rows = (one[setup.seen(count)] for one in best_by_sorting(queries, values, k, excluded))
    assert (scores.device, ids.device, scores.dtype) == (own_queries.device, own_queries.device, values.dtype)
    torch.testing.assert_close(host(ids), torch.where(rows < 0, -1, setup.ids(rows)))
    torch.testing.assert_close(host(scores), expected, rtol=0, atol=0, equal_nan=True, check_dtype=False)


@short_slabs()
def top_k_is_that_of_a_sort(place, storage):
    """Whole numbers make every score exact, and many equal. All are negative, so that zeros would win."""
    values, queries = torch.randint(1, 4, (ROWS, DIM)).float(), -torch.randint(1, 3, (7, DIM)).float()
    values[[5, 300], 0], values[17, 1], values[200, 2] = math.nan, -math.inf, math.inf
    excluded = best_by_sorting(queries, values, 30, [[]] * 7)[1][:, ::2].tolist()
    excluded[0], excluded[1], excluded[-1] = [], list(range(4, ROWS)), [3, 3, 300]
    k = 5 if storage in ("plain", "keyed") else 20  # the smaller one first picks runs of rows
    assert_top_k(Setup(place, values, **STORAGES[storage]), queries, values, k, excluded)


def top_k_of_fewer_rows_than_shards(place):
    values, queries = torch.tensor([[-1.0, -2], [-1, -2]]), torch.ones(3, 2)
    assert_top_k(Setup(place, values), queries, values, 4, [[], [0], [0, 1]])


@short_slabs()
def training_is_that_of_cross_entropy(place, storage, steps=1, batches=1, clip=None):
    """The queries come from a lookup in the same table. SGD at a rate of 1 shows the table's gradient."""
    plain = torch.randn(ROWS, DIM).bfloat16().float().requires_grad_()
    setup, count = Setup(place, plain.detach(), **STORAGES[storage]), 8
    optimizers = te.optim.SGD([setup.weight], lr=1.0), torch.optim.SGD([plain], lr=1.0)
    own, seen, shares = setup.own(count), setup.seen(count), setup.shares(count)
    for _ in range(steps):
        for _ in range(batches):
            history, targets = torch.randint(ROWS, (count, 3)), torch.randint(ROWS, (count,))
            offsets = torch.randn(count, DIM, requires_grad=True)
            losses = cross_entropy((plain[history].mean(1) + offsets) @ plain.T, targets, reduction="none")
            (losses @ shares).backward()

            own_offsets = offsets.detach()[seen].to(place.device).requires_grad_()
            queries = setup.model({"item": setup.ids(history[own])})["item"] + own_offsets
            loss = te.retrieval.softmax_loss(setup.model, queries, setup.ids(targets[own]), table_name="item")
            loss.backward()
            setup.model._cohorts()[0].output_backend.launch()
            assert_close(loss, losses[seen].mean().nan_to_num())
            assert_close(own_offsets.grad, offsets.grad[seen] * (1 if setup.on_hosts else place.ranks))
        assert type(setup.weight.grad) is te.RowGradient and setup.weight.grad.value.dense is None
        norms = [
            torch.nn.utils.clip_grad_norm_([one], clip) if clip else one.grad.norm()
            for one in (setup.weight, plain)
        ]
        assert_close(*norms)
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
        assert_close(setup.values(), plain, rtol=2**-7 if storage == "half" else 1e-4)


def sampled_step(place, storage, skewed=False):
    """The loss of each example, and the rows after a step on their sum."""
    setup, count = Setup(place, torch.randn(40, DIM), **STORAGES[storage]), 8
    frequencies = te.retrieval.Frequencies(torch.rand(40), setup.all_ids) if skewed else None
    torch.manual_seed(1)
    queries, targets = torch.randn(count, DIM), torch.randint(40, (count,))
    if place.rank:
        torch.manual_seed(place.rank + 1)  # the first process's draws count
    losses = te.retrieval.softmax_loss(
        setup.model,
        queries[setup.seen(count)].to(place.device),
        setup.ids(targets[setup.own(count)]),
        negatives=15,
        frequencies=frequencies,
        reduction="none",
        table_name="item",
    )
    losses.sum().backward()
    te.optim.SGD([setup.weight], lr=1.0 if setup.on_hosts else float(place.ranks)).step()
    return setup.seen(count), host(losses), setup.values()


def errors_of_one_process(place):
    """What each process is told when the last one's input is bad. They all go on afterwards."""
    values = torch.randn(10, DIM).round()
    setup, is_bad, errors = Setup(place, values), place.rank == place.ranks - 1, []
    queries = torch.ones(place.ranks if setup.on_hosts else 1, DIM).to(place.device)
    for call in (
        lambda: te.retrieval.top_k(setup.model, queries, 2, exclude=[[10 * is_bad]], table_name="item"),
        lambda: te.retrieval.softmax_loss(setup.model, queries, [10 * is_bad], table_name="item"),
        lambda: te.retrieval.softmax_loss(setup.model, queries[:, is_bad:], [0], table_name="item"),
        lambda: te.retrieval.top_k(setup.model, queries, 2 + is_bad, table_name="item"),
    ):
        with pytest.raises((IndexError, ValueError, RuntimeError)) as caught:
            call()
        errors.append(str(caught.value))
    assert_top_k(setup, torch.ones(4, DIM), values, 3, [[]] * 4)
    return errors


def tied_error(place):
    table = te.Embedding(10, DIM, device=place.device, shard_over=place.shard_over)
    with pytest.raises(RuntimeError) as caught:
        (torch.ones(2, DIM, device=place.device) @ table.weight.T).sum().backward()
    return str(caught.value)


@short_slabs()
def programs_of_steps(place, rows, goes_on):
    """What the first scoring compiles, what a later step does, and the operations that fell back."""
    table = te.Embedding(rows, 4, device=place.device, shard_over=place.shard_over)
    optimizer = te.optim.SGD(table.parameters())

    def score():
        queries = torch.randn(MANY_QUERIES, 4).to(place.device).requires_grad_()
        targets = torch.arange(MANY_QUERIES) % 200
        te.retrieval.top_k(table, queries, 3, exclude=torch.randint(rows, (MANY_QUERIES, 2)))
        te.retrieval.softmax_loss(table, queries, targets.roll(int(torch.randint(99, ())))).backward()

    def step():
        score(), optimizer.step(), optimizer.zero_grad()

    first = compiled_during(score)
    optimizer.zero_grad()
    if not goes_on:
        return first
    compiled_during(step)
    return first, compiled_during(step), xla.fallbacks()


class NextItem(torch.nn.Module):
    """Two tables of one stack and a dense layer. It computes its loss, or that of a tied layer."""

    def __init__(self, place):
        super().__init__()
        tables = [te.Table("user", 11, DIM), te.Table("item", 301, DIM)]
        self.tables = te.EmbeddingCollection(tables, device=place.device, shard_over=place.shard_over)
        self.layer = torch.nn.Linear(2 * DIM, DIM).to(place.device)

    def forward(self, users, history, targets, is_tied):
        queries = self.layer(self.tables({"user": users, "item": history}).concat())
        if is_tied:
            scores = queries @ self.tables.tables["item"].weight.T
            return cross_entropy(scores, targets, ignore_index=-1, reduction="sum")
        return te.retrieval.softmax_loss(
            self, queries, targets, ignore_index=-1, reduction="sum", table_name="item"
        )


@short_slabs()
def trained_model(place, algorithm, options, batches, is_tied=False):
    """The weights after clipped steps. A batch of 1 leaves the first process without examples."""
    model, is_group = NextItem(place), place.ranks > 1 and place.device == "cpu"
    wrapped = te.distributed_data_parallel(model) if is_group else model
    optimizer = getattr(te.optim, algorithm)(model.parameters(), **options)
    for count in batches:
        batch = torch.randint(11, (count,)), torch.randint(301, (count, 2)), torch.randint(301, (count,))
        batch[2][1::3] = -1
        loss = wrapped(*(one[place.share(count)] for one in batch), is_tied)
        (loss * (place.ranks if is_group else 1)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step(), optimizer.zero_grad()
    tables = [te.retrieve(model, None, table_name=name)["parameters"] for name in ("user", "item")]
    return [*tables, host(model.layer.weight)]


def best_after_evictions(place):
    model = te.EmbeddingCollection([te.KeyedTable("t", 12, 4, evict="lru")], shard_over=place.shard_over)
    optimizer = te.optim.Adagrad(model.parameters(), lr=0.1)
    for negatives in (None, 3) * 4:
        history, targets = torch.randint(30, (2, 6))[:, place.share(6)]
        te.retrieval.softmax_loss(model, model({"t": history})["t"], targets, negatives=negatives).backward()
        optimizer.step(), optimizer.zero_grad()
    return te.retrieval.top_k(model, torch.ones(1, 4), 12)


def error_in_uneven_batches(place):
    table = te.Embedding(10, 4, shard_over=place.shard_over)
    with pytest.raises(RuntimeError) as caught, te.uneven_batches(table):
        if place.rank == 0:
            te.retrieval.top_k(table, torch.ones(1, 4), 2)
    return str(caught.value)
