"""Programs that run the same way on any number of shards. `launch` gives each its `place`."""

import contextlib
import copy
import io
import math
import os
import time

import numpy as np
import torch
import torch.distributed as dist
from support import assert_same_bits, host, random_bags, tensor_backend_on_the_cpu
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import torchtpuemb as te
from torchtpuemb.backends.xla import xla
from torchtpuemb.distributed.exchange import GroupExchange
from torchtpuemb.distributed.team import Tag
from torchtpuemb.optim._generated import CLASSES
from torchtpuemb.plan.plan import Plan
from torchtpuemb.storage.view import span_of

TABLES = [
    te.Table("one", 1, 4, "sum"),
    te.Table("three", 3, 4, "mean"),
    te.Table("many", 4091, 4, "sqrtn"),
    te.Table("wide", 40, 3, "mean"),
]
FEATURES = [
    te.Feature("single", "one"),
    te.Feature("pair", "three"),
    te.Feature("weighted", "many"),
    te.Feature("history", "many", max_sequence_length=3, keep="last"),
    te.Feature("long", "wide"),
]


def placed(place):
    return {"device": place.device, "shard_over": place.shard_over}


def held_rows(table):
    """The rows that this process holds, and zeros for the others. Summed over ranks, it is the table."""
    return span_of(table).read(np.arange(len(table)))


def share_of(place, given):
    share = place.share(len(given))
    if not isinstance(given, te.Bags):
        return given[share]
    offsets = given.offsets[share.start : share.stop + 1]
    ids = slice(offsets[0], offsets[-1])
    return te.Bags(
        given.values[ids], offsets - offsets[0], None if given.weights is None else given.weights[ids]
    )


def global_batch(size):
    weighted = random_bags(4091, size, weighted=True)
    weighted.values[::3] = 7  # an id that every shard's batch holds
    return {
        "single": torch.zeros(size, dtype=torch.int64),
        "pair": torch.randint(3, (size, 2)),
        "weighted": weighted,
        "history": random_bags(9, size),
        "long": random_bags(40, size, longest=40, weighted=True),
    }


def states_of(module, optimizer):
    return [
        held_rows(state)
        for weight in module.parameters()
        for state in (weight, *optimizer.slots(weight).values())
    ]


def train(place, algorithm, settings, sizes, accumulate=1, clip=None, prepare=False, eager=False):
    """Each step's outputs for this process's examples, and what it holds of the tables and slots."""
    with tensor_backend_on_the_cpu() if eager else contextlib.nullcontext():
        embeddings = te.EmbeddingCollection(TABLES, FEATURES, **placed(place))
        optimizer, outputs = CLASSES[algorithm](embeddings.parameters(), **settings), []
        for number, size in enumerate(sizes):
            batch = {name: share_of(place, given) for name, given in global_batch(size).items()}
            out = embeddings(embeddings.preparer()(batch) if prepare else batch)
            vectors = torch.cat([out.concat(), out["history"].flatten(1)], 1)
            upstream = torch.randn(size, vectors.shape[1])[place.share(size)].to(place.device)
            (place.ranks * (vectors * upstream).sum()).backward()  # ranks' gradients are averaged
            if number % accumulate == accumulate - 1:
                if clip:
                    nn.utils.clip_grad_norm_(embeddings.parameters(), 0.5, clip)
                optimizer.step(), optimizer.zero_grad()
            outputs.append(host(vectors))
        return outputs, states_of(embeddings, optimizer)


def train_bag(place, arguments, batches, learn_weights=False):
    bag = te.EmbeddingBag(4091, 2, **arguments, **placed(place))
    optimizer, outputs = te.optim.Adagrad(bag.parameters(), 0.1, initial_accumulator_value=1.0), []
    for ids in batches:
        ids = share_of(place, ids)
        weights = (1.0 + ids % 3).requires_grad_() if learn_weights else None
        out = bag(ids, per_sample_weights=weights)
        (place.ranks * out.sin().sum()).backward()
        optimizer.step(), optimizer.zero_grad()
        outputs += [host(out), *([weights.grad / place.ranks] if learn_weights else [])]
    return outputs, states_of(bag, optimizer)


class Model(nn.Module):
    def __init__(self, place):
        super().__init__()
        self.bag = te.EmbeddingBag(50, 4, **placed(place))
        self.words = te.Embedding(50, 4, padding_idx=0, **placed(place))
        self.head = nn.Linear(4, 1).to(place.device)

    def forward(self, ids):
        return self.head(self.bag(ids) + self.words(ids[:, 0]))


def train_model(place):
    model = Model(place)
    wrapped = te.distributed_data_parallel(model) if place.ranks > 1 else model
    optimizer = te.optim.for_model(model, dense=torch.optim.AdamW, tables=te.optim.Adam)
    for _ in range(4):
        wrapped(share_of(place, torch.randint(50, (24, 3)))).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step(), optimizer.zero_grad()
    return [], [
        held_rows(model.bag.weight),
        held_rows(model.words.weight),
        host(model.head.weight) / place.ranks,
    ]


def train_under_plain_ddp(place):
    model = Model(place._replace(shard_over=None))
    wrapped = nn.parallel.DistributedDataParallel(model) if place.ranks > 1 else model
    optimizer = te.optim.Momentum(model.parameters(), 0.1)
    for _ in range(3):
        wrapped(share_of(place, torch.randint(50, (12, 3)))).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
    return [], [host(parameter) / place.ranks for parameter in model.parameters()]


def on_two_axes(place):
    from torch_xla.distributed.spmd import Mesh

    mesh = Mesh(np.array([2, 0, 3, 1]), (2, 2), ("data", "model"))
    return train(place._replace(shard_over=mesh), "adagrad", {"initial_accumulator_value": 0.1}, [8, 5])


def overflow_on_one_rank(place):
    model = Model(place)
    wrapped = te.distributed_data_parallel(model)
    optimizer, scaler = te.optim.Adagrad(model.parameters()), torch.amp.GradScaler("cpu", init_scale=4.0)
    before = states_of(model.bag, optimizer)
    ids = torch.tensor([[3]])  # the head's gradient stays finite, and only one shard has this row
    loss = wrapped(ids + 1).sum() + model.bag(ids).sum() * (math.inf if place.rank == 1 else 1)
    scaler.scale(loss).backward()
    scaler.step(optimizer), scaler.update()
    for state, old in zip(states_of(model.bag, optimizer), before, strict=True):
        assert_same_bits(state, old)
    return scaler.get_scale()


def evaluate_unevenly(place, counts):
    model, batches = Model(place).eval(), torch.randint(50, (sum(counts), 3, 2))
    own = batches if place.ranks == 1 else batches.split(counts)[place.rank]
    with torch.no_grad(), te.uneven_batches(model):
        scores = [model(ids) for ids in own]
    return [torch.cat([torch.empty(0, 1), *scores]), model(batches[0])]


def error_of(action):
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def bad_id_on_one_rank(place):
    embeddings = te.EmbeddingCollection(TABLES, FEATURES, **placed(place))
    errors = [
        error_of(lambda: embeddings({"pair": [0], "long": [40 if place.rank == 1 else 0]})),
        error_of(lambda: embeddings({"pair" if place.rank else "single": [0]})),
    ]
    return errors, host(embeddings({"pair": [2]})["pair"])


def disagree(place):
    sized_by_rank = te.EmbeddingBag(10 + 10_000 * place.rank, 2, **placed(place))
    twins = [te.EmbeddingBag(10, 2, **placed(place)) for _ in range(2)]
    return [
        error_of(lambda: sized_by_rank([[9 + 9_000 * place.rank]])),
        error_of(lambda: twins[place.rank % 2]([[1]])),
    ]


def average_weights(place):
    bag = te.EmbeddingBag(9, 2, **placed(place))
    average = AveragedModel(bag, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    for _ in range(3):
        bag(torch.tensor([[1], [5]])).sum().backward()
        te.optim.SGD(bag.parameters(), 1.0).step()
        average.update_parameters(bag)
    return [], [held_rows(average.module.weight)]


def lose_a_rank(place):
    bag = te.EmbeddingBag(9, 2, **placed(place))
    bag(torch.tensor([[1]]))
    dist.barrier()
    if place.rank == 1:
        os._exit(1)
    start = time.monotonic()
    return error_of(lambda: bag(torch.tensor([[1]]))), time.monotonic() - start


def misuse(place):
    model = Model(place)
    before = held_rows(model.bag.weight)
    model(torch.ones(4, 2, dtype=torch.int64)).sum().backward()
    errors = {
        "torch optimizer": error_of(torch.optim.AdamW(model.parameters()).step),
        "dense gradient": error_of(lambda: model.bag.weight.grad.mean()),
        "pickle": error_of(lambda: torch.save(model, io.BytesIO())),
        "write to a slice": error_of(lambda: model.bag.weight.data[3].mul_(2)),
        "write to a slice's data": error_of(lambda: model.bag.weight.data[3].data.zero_()),
        "tied use": error_of(lambda: model.bag.weight.sum().backward()),
    }
    if place.ranks > 1:
        errors["ddp"] = error_of(lambda: nn.parallel.DistributedDataParallel(model))
        errors["save"] = error_of(lambda: torch.save(model.state_dict(), io.BytesIO()))
    else:  # ranks can set a slice, though not read it
        errors["set a slice"] = error_of(lambda: model.bag.weight.data[3].zero_())
    assert_same_bits(held_rows(model.bag.weight), before)
    return errors


def write_and_copy(place):
    embeddings = te.EmbeddingCollection(TABLES, device="meta", shard_over=place.shard_over)
    embeddings.to_empty(device=place.device).reset_parameters()
    twin = copy.deepcopy(embeddings)
    state = {name: torch.randn(value.shape) for name, value in embeddings.state_dict().items()}
    embeddings.load_state_dict(state)
    assigned = te.EmbeddingCollection(TABLES, device="meta", shard_over=place.shard_over)
    assigned.load_state_dict(state, assign=True)
    with torch.no_grad():
        embeddings.tables["three"].weight.fill_(2.0)
        if place.ranks == 1:
            twin.tables["many"].weight[5] = 1.0
            nn.init.constant_(twin.tables["one"].weight, 3.0)
        else:
            twin.tables["many"].weight.copy_(
                host(held_rows_everywhere(twin.tables["many"].weight)).index_fill(0, torch.tensor([5]), 1.0)
            )
            twin.tables["one"].weight.fill_(3.0)
    converted = te.convert(nn.Embedding(9, 2), shard_over=place.shard_over)
    modules = (embeddings, twin.double(), assigned, converted)
    return [], [held_rows(weight) for module in modules for weight in module.parameters()]


def held_rows_everywhere(table):
    rows = held_rows(table)
    dist.all_reduce(rows)
    return rows


def rows_read(place, ids):
    bag = te.EmbeddingBag(1_000_000, 1, **placed(place))
    bag(share_of(place, ids))
    return [shard.rows_read for shard in bag.describe().shards if shard.rows_read is not None]


def stored_elements(place):
    """How much of a 4091-row table, and of its slot, one device or rank holds."""
    bag = te.EmbeddingBag(4091, 2, **placed(place))
    tables = (bag.weight, te.optim.Adagrad(bag.parameters()).slots(bag.weight)["accumulators"])
    return [
        max(part.numel() for part in table.span.stack.exchange.to_host(table.span.stack._buffer))
        for table in tables
    ]


def compiles_over_ragged_batches(place, count):
    bag = te.EmbeddingBag(100_000, 2, **placed(place))
    optimizer, growths = te.optim.Adagrad(bag.parameters()), 0
    for step in range(count):
        before = xla.compiles()
        bag(random_bags(100_000, 64, longest=30)).sum().backward()
        optimizer.step(), optimizer.zero_grad()
        growths += step > 1 and xla.compiles() > before
    return growths


def swap_between_hosts(place):
    """Two processes with two shards each, as the hosts of a TPU slice are."""
    local_shards = [[3, 0], [1, 2]][place.rank]
    hosts = GroupExchange(place.shard_over)
    hosts.shards = hosts.shards_in_whole = 4
    hosts.local_shards, hosts._shards_of_ranks = local_shards, hosts.team.gather(local_shards)
    requests = [
        [Plan.of_single_ids(np.full(owner, 10 * source + owner), [0], [owner]) for owner in range(4)]
        for source in local_shards
    ]
    received = hosts.swap(requests, Tag(0, 0, 0))
    return {
        owner: [plan.ids.tolist() for plan in row] for owner, row in zip(local_shards, received, strict=True)
    }, [*hosts.agree([place.rank, 5 - place.rank]), *hosts.for_outputs(torch.tensor([place.rank])).tolist()]
