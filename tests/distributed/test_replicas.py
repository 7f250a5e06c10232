"""Under plain DDP, the replicas of a table train as one process would on the whole batch."""

import pytest
import torch
from distributed import launch
from support import assert_close, assert_same_bits, host
from torch import nn

import torchtpuemb as te


class Hinged(nn.Module):
    """Most of the rows that it looks up get a gradient of exactly 0."""

    def __init__(self):
        super().__init__()
        self.table, self.unused = te.Embedding(40, 3), te.Embedding(4, 3)
        self.head = nn.Linear(3, 1)

    def forward(self, ids, uses_both):
        return self.head(-self.table(ids)).relu().mean() + (
            self.unused(ids % 4).sum() * 0 if uses_both else 0
        )


def train(place, kind, accumulate=1, uses_both=(True, True), **options):
    model = Hinged()
    wrapped = nn.parallel.DistributedDataParallel(model, **options) if place.ranks > 1 else model
    optimizer = te.optim.for_model(model, dense=te.optim.SGD, tables=getattr(te.optim, kind))
    for batches in torch.randint(40, (8, accumulate, 6)):
        for ids in batches:
            wrapped(ids[place.share(6)], uses_both[place.rank]).backward()
        optimizer.step(), optimizer.zero_grad()
    return [
        host(state)
        for t in (model.table, model.unused)
        for state in (t.weight, *optimizer.slots(t.weight).values())
    ]


def train_with(place, arguments, options):
    return train(place, *arguments, **options)


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        (["Adam"], {}),
        (["Momentum", 2], {}),
        (["Adam"], {"gradient_as_bucket_view": True}),
        (["Adam"], {"find_unused_parameters": True}),
        (["FrequencyEstimator"], {}),
    ],
)
def test_replicas_equal_one_process(arguments, options):
    first, second = launch.run("ranks", 2, train_with, arguments, options)
    for ours, theirs, alone in zip(first, second, launch.run_here(train, *arguments), strict=True):
        assert_same_bits(ours, theirs), assert_close(ours, alone)


def test_replicas_stay_equal_when_only_one_rank_uses_a_table():
    replicas = launch.run(
        "ranks", 2, train_with, ["Adam", 1, (True, False)], {"find_unused_parameters": True}
    )
    for ours, theirs in zip(*replicas, strict=True):
        assert_same_bits(ours, theirs)


def look_up_keys_that_one_rank_has(place):
    model = nn.ModuleDict(
        {"tables": te.EmbeddingCollection([te.KeyedTable("u", 4, 2)]), "head": nn.Linear(1, 1)}
    )
    model["tables"]({"u": [1, 2] if place.rank == 0 else [3]})
    model.forward = lambda: model["tables"]({"u": [1]})["u"]
    model["tables"].requires_grad_(False).eval()
    with pytest.raises(RuntimeError, match="other keys on some ranks"):
        nn.parallel.DistributedDataParallel(model)()


def test_a_frozen_keyed_table_must_have_the_same_keys_on_every_rank():
    launch.run("ranks", 2, look_up_keys_that_one_rank_has)
