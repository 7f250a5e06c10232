"""Wrote the files beside it, with the commit that added them. Never replace them: they stand for users'.

`chain` is a full save by two ranks, an incremental one by them, and another by one process.
`expected.safetensors` has the values that were saved, and those after more training.
"""

import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

import torchtpuemb as te

HERE = Path(__file__).parent


def build(**placement):
    tables = [
        te.Table("wide", 30, 16),
        te.Table("narrow", 30, 2),
        te.Table("half", 30, 32, storage_dtype=torch.bfloat16),
        te.KeyedTable("keyed", 12, 16, evict="lru", admit_after=2, admission_window=7),
    ]
    model = te.EmbeddingCollection(tables, **placement)
    return model, te.optim.Adagrad(model.parameters(), lr=0.5)


def train(model, optimizer, steps):
    for step in steps:
        ids = torch.tensor([step, step + 1, 3 * step + 2, 5 * step + 7])
        batch = dict.fromkeys(["wide", "narrow", "half"], ids % 30) | {"keyed": ids << 40}
        (model(batch).concat() - 1).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def values(model, optimizer, stage):
    states = te.retrieve_all(model, optimizer).items()
    return {f"{stage}/{table}/{name}": value for table, state in states for name, value in state.items()}


def as_a_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    both = build(shard_over=dist.group.WORLD)
    for steps in (range(4), range(4, 5)):
        train(*both, steps)
        te.checkpoint.save(HERE / "chain", *both, incremental=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(as_a_rank, (folder,), 2)
    te.checkpoint.load(HERE / "chain", *(both := build()))
    train(*both, range(5, 7))
    te.checkpoint.save(HERE / "chain", *both, incremental=True)
    saved = values(*both, "saved")
    train(*both, range(7, 14))
    save_file(saved | values(*both, "continued"), HERE / "expected.safetensors")
