"""A model with every kind of table, and what happens to it between saves. Other processes can import it."""

import numpy as np
import torch
from torch import nn

import torchtpuemb as te
from torchtpuemb._paths import as_path
from torchtpuemb.checkpoint.directory import read_manifest
from torchtpuemb.checkpoint.reader import Reader

ROWS = 301


def build(place, rows=ROWS, capacity=200, seed=0):
    torch.manual_seed(seed)
    tables = [
        te.Table("wide", rows, 16),
        te.Table("narrow", rows, 3),
        te.Table("half", rows, 32, storage_dtype=torch.bfloat16),
        te.KeyedTable("keyed", capacity, 16, evict="lru", admit_after=2, admission_window=50),
    ]
    collection = te.EmbeddingCollection(tables, device=place.device, shard_over=place.shard_over)
    model = nn.ModuleDict({"tables": collection, "head": nn.Linear(67, 1)}).to(place.device)
    return model, te.optim.Adam(model.parameters(), lr=0.1)


def step(model, optimizer, ids):
    ids = torch.as_tensor(ids)
    batch = dict.fromkeys(["wide", "narrow", "half"], ids % ROWS) | {"keyed": ids.repeat(2).view(-1, 2) << 33}
    model.head(model.tables(batch).concat()).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def change(model, optimizer, random):
    """One thing that changes a few rows."""
    if random.random() < 0.6:
        return step(model, optimizer, random.integers(400, size=8))
    name, shard = (
        random.choice(["wide", "narrow", "half"]),
        {"num_shards": 50, "shard_id": int(random.integers(50))},
    )
    state = te.retrieve(model, optimizer, table_name=name, **shard)
    state[random.choice(list(state))] += 1
    te.load(model, optimizer, state, table_name=name, step=1, **shard)


def everything(model, optimizer):
    """All rows, slots, keys and dense weights, without the help of a checkpoint."""
    found = {
        f"{t}/{k}": v for t, state in te.retrieve_all(model, optimizer).items() for k, v in state.items()
    }
    found["map"] = model.tables.tables["keyed"].get_extra_state().clone()
    return found | {"head": model.head.weight.detach().cpu().clone()}


def saves_in(folder):
    return len(read_manifest(as_path(folder)).get("earlier", [])) + 1


def changed_rows(folder, name):
    """The ids of a tensor that the latest save wrote, or None if it wrote all."""
    reader = Reader(as_path(folder))
    if "changed" not in reader.manifest["tensors"][name]:
        return None
    fragments = [
        fragment
        for fragment in reader.tensors[name].fragments
        if fragment.file.path.name in reader.manifest["files"]
    ]
    ids = [p.file.read_rows(p.ids, 0, torch.empty(p.file.rows(p.ids), dtype=torch.int64)) for p in fragments]
    return sorted(torch.cat(ids).tolist())


def day(place, folder, seed, saves=3):
    """The first and the last state of a day that saves after each change. All but day 0 start with a load."""
    (model, optimizer), random = build(place, seed=seed), np.random.default_rng(seed)
    if seed:
        te.checkpoint.load(folder, model, optimizer)
    else:
        step(model, optimizer, np.arange(100))
        step(model, optimizer, np.arange(100, 196))
    first = everything(model, optimizer)
    for _ in range(saves):
        change(model, optimizer, random)
        te.checkpoint.save(folder, model, optimizer, incremental=True)
    return first, everything(model, optimizer)


def warm_start(place, folder, rows, capacity):
    model, optimizer = build(place, rows, capacity, seed=1)
    before = everything(model, optimizer)
    return before, te.checkpoint.load(folder, model, optimizer, strict=False), everything(model, optimizer)
