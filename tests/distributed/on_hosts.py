"""Programs that run alike in one process and on the hosts of a mesh. `launch` gives each its `place`."""

import itertools

import torch
from distributed import hosts_double
from distributed.scenarios import error_of, placed
from support import host, random_bags
from torch import nn

import torchtpuemb as te
from torchtpuemb.backends import exchange_over
from torchtpuemb.backends.xla import xla

EVEN, UNEVEN, FIRST_EMPTY, LAST_EMPTY = (4, 4, 4), (5, 2, 3), (0, 3, 1), (3, 0, 0)


def cut(place, given, counts):
    """This host's examples, where the hosts have `counts`. The last one also takes those that are left."""
    bounds = [0, *itertools.accumulate(counts)]
    start, stop = bounds[place.rank], bounds[-1 if place.rank == place.ranks - 1 else place.rank + 1]
    if isinstance(given, dict):
        return {name: cut(place, part, counts) for name, part in given.items()}
    if not isinstance(given, te.Bags):
        return given[start:stop]
    offsets = given.offsets[start : stop + 1]
    ids = slice(offsets[0], offsets[-1])
    weights = None if given.weights is None else given.weights[ids]
    return te.Bags(given.values[ids], offsets - offsets[0], weights)


def on_mesh(place, batch):
    return batch if place.shard_over is None else te.global_batch(batch, place.shard_over)


def state_of(model, optimizer):
    """Every table and slot, whole, with the keys of keyed ones."""
    states = te.retrieve_all(model, optimizer)
    return {(table, name): host(values) for table, state in states.items() for name, values in state.items()}


class Ranker(nn.Module):
    """Tables of two widths, with each kind of feature, under a dense layer."""

    def __init__(self, place, keyed=False, rows=60, **storage):
        super().__init__()
        tables = [te.Table("item", rows, 4, "mean"), te.Table("tag", 9, 3, "sqrtn", **storage)]
        if keyed:
            tables.append(te.KeyedTable("user", 16, 4, "sum", **keyed))
        features = [
            te.Feature("pair", "item"),
            te.Feature("basket", "item"),
            te.Feature("history", "item", max_sequence_length=2, keep="last"),
            te.Feature("tags", "tag"),
            *[te.Feature("user", "user")] * bool(keyed),
        ]
        self.embeddings = te.EmbeddingCollection(tables, features, **placed(place))
        self.head = nn.Linear(21 + 4 * bool(keyed), 1).to(place.device)
        self.is_keyed = bool(keyed)

    def examples(self, size):
        ids = {
            "pair": torch.randint(60, (size, 2)),
            "basket": random_bags(60, size, weighted=True),
            "history": random_bags(60, size),
            "tags": random_bags(9, size),
        }
        ids |= {"user": torch.randint(24, (size,)) << 40} if self.is_keyed else {}
        return {"ids": ids, "dense": torch.randn(size, 2), "label": torch.randn(size, 1)}

    def forward(self, batch):
        out = self.embeddings(batch["ids"])
        return self.head(torch.cat([out.concat(), out["history"].flatten(1), batch["dense"]], 1))


def steps(place, model, optimizer, batches, clip=None, accumulate=1):
    scores = []
    for number, counts in enumerate(batches, 1):
        batch = on_mesh(place, cut(place, model.examples(sum(counts)), counts))
        (((score := model(batch)) - batch["label"]).square().sum() / 10).backward()
        if number % accumulate == 0:
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step(), optimizer.zero_grad()
        scores.append(host(score))
    return scores


def adagrad(model):
    return te.optim.Adagrad(model.parameters(), 0.1, initial_accumulator_value=0.1)


def train(place, batches, options, clip=None, accumulate=1):
    model = Ranker(place, **options)
    optimizer = adagrad(model)
    scores = steps(place, model, optimizer, batches, clip, accumulate)
    return scores, state_of(model, optimizer), host(model.head.weight)


def train_bag(place, mode, batches, learned=False, settings=(), **arguments):
    """One bag of ragged ids, whose weights may come from a dense layer."""
    bag = te.EmbeddingBag(30, 2, mode=mode, **arguments, **placed(place))
    model = nn.ModuleList([bag, attention := nn.Linear(1, 1).to(place.device)])
    groups = [{"params": bag.parameters(), **dict(settings)}]
    optimizer = te.optim.SGD([*groups, {"params": attention.parameters()}], 0.1)
    outputs = []
    for counts in batches:
        bags = cut(place, random_bags(30, sum(counts), longest=20, weighted=True), counts)
        weights = attention(on_mesh(place, bags.weights)[:, None])[:, 0].exp() if learned else None
        (out := bag(te.Bags(bags.values, bags.offsets, weights))).sin().sum().backward()
        optimizer.step(), optimizer.zero_grad()
        outputs.append(host(out))
    return outputs, state_of(model, optimizer), host(attention.weight)


def call(place, function, arguments, keywords):
    return function(place, *arguments, **keywords)


def ids_of_every_kind(place, counts):
    """Ids that `global_batch` has moved, that the model has computed, or whose form differs by host."""
    size, bag = sum(counts), te.EmbeddingBag(30, 2, **placed(place))
    words = te.Embedding(30, 2, padding_idx=3, max_norm=0.5, **placed(place))
    ids, ragged = torch.randint(6, (size, 2)), cut(place, random_bags(30, size), counts)
    moved, values, offsets = on_mesh(place, (cut(place, ids, counts), ragged.values, ragged.offsets[:-1]))
    features = [te.Feature("a", "t"), te.Feature("b", "t"), te.Feature("twice", "t")]
    embeddings = te.EmbeddingCollection([te.Table("t", 30, 2, "mean")], features, **placed(place))
    own = cut(place, ids, counts)
    batch = {
        "a": own if place.rank else te.Bags.from_lists(own.tolist()),
        "b": cut(place, random_bags(30, size), counts),
        "twice": own.flatten(),
    }
    with torch.no_grad():
        out = embeddings(embeddings.preparer()(batch))
        found = [bag(moved), bag(moved + 1), bag(values, offsets), words(moved), *out.values(), out.mask("b")]
    return list(map(host, found))


def meetings(place, keyed, training):
    """The gloo calls of one lookup, which has three widths and two features with learned weights."""
    tables = [te.Table(name, 30, dim) for name, dim in zip("abcde", (4, 3, 2, 4, 3), strict=True)]
    tables += [te.KeyedTable("f", 16, 4, evict="lru")] * keyed
    features = [te.Feature(table.name, table.name) for table in tables]
    embeddings = te.EmbeddingCollection(tables, features, **placed(place)).train(training)
    batch = {feature.name: torch.full((2 + place.rank, 2), place.rank) for feature in features}
    weights = on_mesh(place, torch.ones(2 + place.rank, 2)).requires_grad_()
    batch |= {name: te.Bags(batch[name], weights=weights) for name in "de"}
    hosts_double.calls.clear()
    with torch.set_grad_enabled(training):
        loss = embeddings(batch).concat().sum()
    if training:
        loss.backward()
        te.optim.SGD(embeddings.parameters(), 0.1).step()
    return list(hosts_double.calls)


def save(place, folder, options):
    """Save, go on, add what changed, and go on again."""
    model = Ranker(place, **options)
    optimizer = adagrad(model)
    steps(place, model, optimizer, [EVEN])
    te.checkpoint.save(folder, model, optimizer)
    steps(place, model, optimizer, [EVEN])
    te.checkpoint.save(folder, model, optimizer, incremental=True)
    return state_of(model, optimizer), host(model.head.weight)


def resume(place, folder, options, strict=True):
    torch.manual_seed(1)
    model = Ranker(place, **options)
    te.checkpoint.load(folder, model, optimizer := adagrad(model), strict=strict)
    return state_of(model, optimizer), host(model.head.weight)


def move_rows(place):
    bag = te.EmbeddingBag(30, 2, **placed(place))
    ids, rows = torch.tensor([7, 0, 29]), torch.arange(6.0).view(3, 2)
    te.load(bag, None, {"parameters": rows} if place.rank == 0 else None, table_id=0, ids=ids)
    return te.retrieve(bag, table_id=0, ids=ids.flip(0)), te.retrieve(bag, table_id=0)


def compiles_over_ragged_batches(place, count):
    """How many steps after the first compile, when each host draws other ids and other numbers of them."""
    bag = te.EmbeddingBag(10_000, 2, **placed(place))
    optimizer, growths = te.optim.SGD(bag.parameters(), 0.1), 0
    torch.manual_seed(place.rank)
    for step in range(count):
        before = xla.compiles()
        bag(random_bags(10_000, 64, longest=10 + 20 * place.rank)).sum().backward()
        optimizer.step(), optimizer.zero_grad()
        growths += step > 0 and xla.compiles() > before
    return growths


def round_trip(place, counts):
    own = cut(place, {"x": torch.randn(sum(counts), 2), "y": torch.arange(sum(counts))}, counts)
    bags = te.Bags.from_lists([[1]])
    whole = te.global_batch(own | {"name": "text", "bags": bags, "rate": torch.tensor(0.5)}, place.shard_over)
    assert whole["bags"] is bags and (whole["name"], whole["rate"].item()) == ("text", 0.5)
    back = te.local_batch([whole["x"] * 2, whole["y"]], place.shard_over, len(own["x"]))
    return own, back, host(whole["y"])


def misuse(place):
    mesh, rank = place.shard_over, place.rank
    bag, ids = te.EmbeddingBag(9, 2, mode="sum", **placed(place)), torch.tensor([[rank], [2]])
    errors = {
        "bad id": error_of(lambda: bag(ids + 8 * (rank == 1))),
        "own ids on the mesh": error_of(lambda: bag(ids.to(place.device))),
        "own weights": error_of(lambda: bag(ids, None, torch.ones(2, 1, requires_grad=True))),
        "own weights on the mesh": error_of(lambda: bag(ids, None, torch.ones(2, 1).to(place.device))),
        "unsharded": error_of(lambda: te.EmbeddingBag(9, 2, device=place.device)),
        "widths": error_of(lambda: te.global_batch(torch.ones(2, 1 + rank), mesh)),
        "structures": error_of(lambda: te.global_batch([ids] * rank, mesh)),
        "scalars": error_of(lambda: te.global_batch(torch.tensor(rank), mesh)),
        "size": error_of(lambda: te.local_batch(bag(ids), mesh, 3)),
    }
    return errors, bag(ids).shape


def diverge(place, how):
    """Break a rule of SPMD, and return what the double says."""
    tensor = te.global_batch(torch.ones(2), place.shard_over)
    try:
        if how == "program":
            (tensor.sin() if place.rank else tensor.cos()).sum().item()
        elif how == "value":
            te.local_batch(tensor * torch.tensor([2.0 + place.rank]).to(place.device), place.shard_over, 2)
        else:
            exchange_over(place.shard_over).from_host([torch.ones(1 + place.rank)] * 2, None)
        hosts_double.check()
    except hosts_double.HostsDiffer:
        return "refused"
