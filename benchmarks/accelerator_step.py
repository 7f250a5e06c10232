"""A step on XLA or CUDA beside torch's embeddings with dense Adagrad, and the host's share of it."""

import argparse

import numpy as np
import torch
from harness import Workload, check_equal, device_named, heading, race, show, training, verdict
from torch import nn

import torchtpuemb as te
from torchtpuemb.backends.xla import xla
from torchtpuemb.plan.distinct import distinct

DIM, BATCH_SIZE, BAG_SIZE = 64, 2048, 20
SETTINGS = {"lr": 0.01, "initial_accumulator_value": 0.1}
TARGETS = {1_000: 0.8, 1_000_000: 25, 4_000_000: 75}


def id_batches(rows, count):
    return [ids for (ids,) in Workload([rows], DIM, BATCH_SIZE, BAG_SIZE).batches(count)]


def our_step(rows, device, shard_over=None):
    bag = te.EmbeddingBag(rows, DIM, mode="sum", device=device, shard_over=shard_over)
    return bag, training(bag, te.optim.Adagrad(bag.parameters(), **SETTINGS))


def against_torch(rows, device):
    ours, step = our_step(rows, device)
    start = ours.weight.detach().cpu()
    table = nn.Embedding.from_pretrained(start.to(device), freeze=False)
    bag = nn.EmbeddingBag.from_pretrained(start.to(device), freeze=False, mode="sum")
    steps = {
        "ours": step,
        "embedding": training(
            lambda ids: table(ids.to(device)).sum(1), torch.optim.Adagrad(table.parameters(), **SETTINGS)
        ),
        "bag": training(lambda ids: bag(ids.to(device)), torch.optim.Adagrad(bag.parameters(), **SETTINGS)),
    }
    times = race(steps, id_batches(rows, 15 if rows > 10_000 else 50), turn=5)
    check_equal(ours.weight, table.weight)
    return times


def in_both_layouts(rows, dim):
    """On XLA's CPU device, which alone has a choice."""
    steps = {}
    for tpu_layout in (True, False):
        bag = te.EmbeddingBag(rows, dim, mode="sum", device=te.xla_device(tpu_layout=tpu_layout))
        optimizer = te.optim.Adagrad(bag.parameters(), **SETTINGS)
        optimizer.slots(bag.weight)
        steps[tpu_layout] = training(bag, optimizer)
    return race(steps, id_batches(rows, 30), turn=5)


def host_time(device):
    """Tiny rows, so that the device takes no time."""
    steps = {}
    for count in (1, 26):
        embeddings = te.EmbeddingCollection(
            [te.Table(str(k), 26_000 // count, 2) for k in range(count)], device=device
        )
        batch = {name: torch.randint(1000, (26 * 128 // count,)) for name in embeddings.features}
        optimizer = te.optim.Adagrad(embeddings.parameters())
        steps[count] = training(lambda _, e=embeddings, b=batch: e(b).concat(), optimizer)
    return race(steps, range(200))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["xla", "cuda"], default="xla")
    parser.add_argument("--rows", nargs="*", type=int, default=[1_000, 100_000, 1_000_000, 4_000_000])
    arguments = parser.parse_args()
    device = device_named(arguments.device)

    heading(
        f"{device.type} step (ms)", "rows", "ours", "nn.Embedding + sum", "nn.EmbeddingBag", "vs the faster"
    )
    ratios = {}
    for rows in arguments.rows:
        ours, embedding, bag = against_torch(rows, device).values()
        ratios[rows] = min(embedding, bag) / ours
        show(f"{rows:,}", ours, embedding, bag, ratios[rows])
    for rows in sorted(TARGETS.keys() & ratios):
        verdict(f"at {rows:,} rows", ratios[rows], at_least=TARGETS[rows])

    if device.type == "xla" and not xla.is_tpu():
        heading("layouts (ms)", "rows", "width", "a TPU's", "plain")
        for rows, dim in [(100_000, 64), (4_000_000, 64), (1_000_000, 128), (1_000_000, 16), (1_000_000, 1)]:
            show(f"{rows:,}", dim, *in_both_layouts(rows, dim).values())

    batches = {rows: id_batches(rows, 40) for rows in (1_000_000, 16_000_000)}
    steps = {rows: our_step(rows, device)[1] for rows in batches}
    small, large = race(
        {rows: lambda k, r=rows: steps[r](batches[r][k]) for rows in batches}, range(40)
    ).values()
    verdict(f"16M rows ({large:.3g} ms) over 1M ({small:.3g} ms)", large / small, at_most=1.5)

    one, many = host_time(device).values()
    verdict(f"host time for 26 tables ({many:.3g} ms) over one ({one:.3g} ms)", many / one, at_most=2)

    flat = [ids.numpy().ravel() for ids in batches[1_000_000]]
    ours, numpy = race(
        {"ours": distinct, "numpy": lambda ids: np.unique(ids, return_inverse=True)}, flat
    ).values()
    verdict(f"np.unique ({numpy:.3g} ms) over our de-duplication ({ours:.3g} ms)", numpy / ours, at_least=2.5)


if __name__ == "__main__":
    main()
