"""Shapes and features that nothing was tuned for, beside plain PyTorch on the same device."""

import argparse
import tracemalloc

import torch
from harness import Workload, check_equal, device_named, heading, race, show, training, verdict
from torch import nn

import torchtpuemb as te

SETTINGS = {"lr": 1e-3, "initial_accumulator_value": 0.1}
USUAL = (100_000, 1024, 10)  # rows, batch size, bag size
SHAPES = {
    **{f"width {dim:,}": ([dim], USUAL, {}) for dim in (1, 3, 17, 100, 1024)},
    **{f"batch of {size:,}": ([32], (1_000_000, size, 4), {}) for size in (1, 64, 65_536)},
    "500 tables of 5 widths": ([4, 8, 16, 24, 32] * 100, (2_000, 256, 2), {}),
    "lone bag": ([32], USUAL, {"lone": True}),
    "lone bag, batch of 1": ([32], (100_000, 1, 4), {"lone": True}),
    "lone embedding": ([32], USUAL, {"lone": True, "sequence": True}),
    "mean": ([32], USUAL, {"combiner": "mean"}),
    "max": ([32], USUAL, {"lone": True, "combiner": "max"}),
    "uneven bags": ([32], USUAL, {"uneven": True}),
    "weights": ([32], USUAL, {"weights": "fixed"}),
    "learned weights": ([32], USUAL, {"weights": "learned"}),
    "sequences": ([32], USUAL, {"sequence": True}),
    "4 micro-batches": ([32], USUAL, {"accumulate": 4}),
    "clipping": ([32], USUAL, {"clip": True}),
    "1 thread": ([32], USUAL, {"threads": 1}),
}


def contenders(device, widths, sizes, combiner="sum", lone=False, uneven=False, weights=None, **options):
    """Our model and torch's with the same rows, each with its forward pass."""
    rows, batch_size, bag_size = sizes
    sequence, names = options.get("sequence"), [str(number) for number in range(len(widths))]
    offsets = (
        (torch.linspace(0, 1, batch_size + 1) ** (30 if uneven else 1) * batch_size * bag_size).round().long()
    )
    gains = weights and torch.rand(batch_size * bag_size, requires_grad=weights == "learned")

    # Torch has no sparse gradient on XLA, for `max` or for clipping.
    sparse = not (device.type == "xla" or combiner == "max" or options.get("clip"))
    arguments = {} if sequence else {"mode": combiner, "include_last_offset": True}
    kind = "Embedding" if sequence else "EmbeddingBag"
    if lone:
        ours = getattr(te, kind)(rows, widths[0], device=device, **arguments)
    else:
        ours = te.EmbeddingCollection(
            [te.Table(name, rows, dim, combiner) for name, dim in zip(names, widths, strict=True)],
            [te.Feature(name, name, max_sequence_length=bag_size if sequence else None) for name in names],
            device=device,
        )
    theirs = nn.ModuleList(
        getattr(nn, kind).from_pretrained(
            weight.detach().cpu().clone(), freeze=False, sparse=sparse, **arguments
        )
        for weight in ours.parameters()
    ).to(device)

    def call(module, ids, place):
        inputs = [ids] if sequence else [ids.view(-1), offsets, gains]
        return module(*(tensor if tensor is None else tensor.to(place) for tensor in inputs))

    def our_forward(batch):
        if lone:
            return call(ours, batch[0], "cpu")
        if sequence:
            return ours({"0": batch[0]})["0"]
        bags = [te.Bags(ids.view(-1), offsets, gains) for ids in batch]
        return ours(dict(zip(names, bags, strict=True))).concat()

    def their_forward(batch):
        parts = [call(module, ids, device) for module, ids in zip(theirs, batch, strict=True)]
        return torch.cat(parts, 1) if parts[1:] else parts[0]

    return (ours, our_forward), (theirs, their_forward)


def measure(device, widths, sizes, accumulate=1, threads=None, **options):
    (ours, our_forward), (theirs, their_forward) = contenders(device, widths, sizes, **options)
    loop = accumulate, options.get("clip", False)
    steps = {
        "ours": training(our_forward, te.optim.Adagrad(ours.parameters(), **SETTINGS), *loop),
        "torch": training(their_forward, torch.optim.Adagrad(theirs.parameters(), **SETTINGS), *loop),
    }
    usual = torch.get_num_threads()
    torch.set_num_threads(threads or usual)
    times = race(steps, Workload([sizes[0]] * len(widths), 0, *sizes[1:]).batches(20), turn=4)
    torch.set_num_threads(usual)
    check_equal(next(ours.parameters()), theirs[0].weight)
    return times


def growth(device):
    """Uniform ids, so that the distinct rows grow as fast as they can. Memory is the host's."""
    steps, batches, memory = {}, {}, {}
    for scale in (1, 10):
        bag = te.EmbeddingBag(1_000_000 * scale, 64, mode="sum", device=device)
        steps[scale] = training(bag, te.optim.Adagrad(bag.parameters(), **SETTINGS))
        batches[scale] = torch.randint(bag.num_embeddings, (24, 2048 * scale, 20))
        steps[scale](batches[scale][0])
        tracemalloc.start()
        steps[scale](batches[scale][1])
        memory[scale] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    times = race({scale: lambda k, s=scale: steps[s](batches[s][k]) for scale in steps}, range(24))
    print("\nTen times the rows and the ids\n")
    verdict(f"time ({times[10]:.3g} ms over {times[1]:.3g} ms)", times[10] / times[1], at_most=10)
    verdict("memory of a step's plan and kernels", memory[10] / memory[1], at_most=10)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "xla", "cuda"], default="cpu")
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=list(SHAPES), metavar="NAME")
    arguments = parser.parse_args()
    device, ratios = device_named(arguments.device), []
    heading(f"Other shapes on {device.type}, Adagrad (ms)", "shape", "ours", "torch", "ratio")
    for name in arguments.shapes:
        widths, sizes, options = SHAPES[name]
        if device.type == "xla" and len(widths) > 100:  # torch's program for 500 takes minutes to compile
            name, widths = "50 tables of 5 widths", widths[:50]
        ours, theirs = measure(device, widths, sizes, **options).values()
        ratios.append(theirs / ours)
        show(name, ours, theirs, ratios[-1])
    if ratios:
        verdict("the worst", min(ratios), at_least=1)
    growth(device)


if __name__ == "__main__":
    main()
