"""A small training run that other processes can import."""

import os
import signal

import torch

import torchtpuemb as te
from torchtpuemb.optim._generated import CLASSES


def build(rule="adam", **placement):
    tables = [te.Table("a.b/c", 13, 4), te.Table("type", 7, 4, "sqrtn")]
    model = te.EmbeddingCollection(tables, **placement)
    optimizer = CLASSES[rule](model.parameters(), lr=0.1)
    return model, optimizer, {"schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 15])}


def train(model, optimizer, extra, steps):
    for step in steps:
        ids = torch.arange(12).view(6, 2) * (step + 1)
        (model({"a.b/c": ids % 13, "type": ids % 7}).concat() - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        extra["schedule"].step()


def flat(model, optimizer):
    states = te.retrieve_all(model, optimizer).values()
    return torch.cat([tensor.flatten() for state in states for tensor in state.values()])


def stint(place, load_from, steps, save_to, rule="adam"):
    model, optimizer, extra = build(rule, device=place.device, shard_over=place.shard_over)
    if load_from:
        te.checkpoint.load(load_from, model, optimizer, extra=extra)
    train(model, optimizer, extra, steps)
    if save_to:
        te.checkpoint.save(save_to, model, optimizer, extra=extra)
    return flat(model, optimizer)


def save_and_die(place, directory):
    """Be killed when the data is written and the manifest is not."""
    os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
    stint(place, None, range(3), directory)


def reshard(place):
    source, target = build(), build(device=place.device, shard_over=place.shard_over)
    train(*source, range(2))
    for name in source[0].tables:
        parts = [te.retrieve(*source[:2], table_name=name, num_shards=5, shard_id=k) for k in range(5)]
        for k in range(3)[place.share(3)]:
            state = {slot: torch.cat([part[slot] for part in parts])[k::3] for slot in parts[0]}
            te.load(*target[:2], state, table_name=name, num_shards=3, shard_id=k, strategy="mod", step=2)
    moved = flat(*target[:2]), flat(*source[:2])
    target[2]["schedule"].load_state_dict(source[2]["schedule"].state_dict())
    train(*target, range(2, 4))
    return moved, flat(*target[:2])


def through_state_dicts(place):
    """What each rank stores after loading whole tables, and whether one rank alone can ask for its state."""
    source, target = build(), build(device=place.device, shard_over=place.shard_over)
    train(*source, range(2))
    for loading, saved in zip(target[:2], source[:2], strict=True):
        loading.load_state_dict(saved.state_dict())
    shapes = None
    if place.rank == 0:
        states = [target[0].state_dict(), *target[1].state_dict()["state"].values()]
        shapes = [{name: getattr(value, "shape", value) for name, value in state.items()} for state in states]
    tables = [
        table for weight in target[0].parameters() for table in (weight, *target[1].slots(weight).values())
    ]
    return (
        flat(*target[:2]),
        flat(*source[:2]),
        shapes,
        {table.span.stack.partition.shards for table in tables},
    )


def with_a_head(place):
    return torch.nn.Sequential(te.EmbeddingBag(13, 4, shard_over=place.shard_over), torch.nn.Linear(4, 1))


def save_under_ddp(place, directory):
    wrapped = te.distributed_data_parallel(with_a_head(place))
    te.checkpoint.save(directory, wrapped)
    return te.export(wrapped)(torch.tensor([[1, 12]]))
