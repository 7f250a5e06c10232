"""What XLA compiles for a training step. These run in a process of their own, which dumps its programs."""

import os
import re
from pathlib import Path

import torch
from support import random_bags

import torchtpuemb as te
from torchtpuemb.backends.xla import xla
from torchtpuemb.optim._generated import CLASSES

ROWS = 200_000
DIM = 16


def compiled_during(action):
    """The optimized HLO of each program that `action` compiles."""
    folder = Path(os.environ["XLA_FLAGS"].split("--xla_dump_to=")[1].split()[0])
    xla.wait()
    before = set(folder.glob("*after_optimizations.txt"))
    action()
    xla.wait()
    return [path.read_text() for path in sorted(set(folder.glob("*after_optimizations.txt")) - before)]


def build(place, layout):
    placed = {"device": place.device, "shard_over": place.shard_over}
    if layout == "lone":
        bags = torch.nn.ModuleList(te.EmbeddingBag(ROWS, DIM, **placed) for _ in range(3))
        return bags, lambda ids: torch.cat([bag(ids) for bag in bags], 1)
    tables = [te.Table("a", ROWS, DIM), te.Table("b", ROWS, DIM), te.Table("c", ROWS, 2 * DIM)]
    embeddings = te.EmbeddingCollection(tables, **placed)
    return embeddings, lambda ids: embeddings(dict.fromkeys("abc", ids)).concat()


def step_programs(place, layout, algorithm, batch_size=64, clip=False):
    model, look_up = build(place, layout)
    optimizer = CLASSES[algorithm](list(model.parameters())[::-1])
    for weight in model.parameters():
        optimizer.slots(weight)

    def step():
        for _ in range(2):
            out = look_up(torch.randint(ROWS, (batch_size, 8)))
            (out.sum() if algorithm == "adagrad" else out.square().sum()).backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step(), optimizer.zero_grad()

    return compiled_during(step)


def instructions(program):
    """(operation, elements of its largest float result, whole line) for those outside fusions."""
    outside = re.sub(r"^%?(fused|wrapped)\S* \(.*?^}", "", program, flags=re.MULTILINE | re.DOTALL)
    for line in outside.splitlines():
        if found := re.match(r"\s+(?:ROOT )?\S+ = (.*?) ([a-z\-]+)\(", line):
            shapes = re.findall(r"f32\[([\d,]*)\]", found[1])
            yield (
                found[2],
                max((torch.Size(map(int, filter(None, s.split(",")))).numel() for s in shapes), default=0),
                line,
            )


def counters_in_training(place):
    """Compiles after warm-up, for a short last batch, and for a second epoch; and the CPU fallbacks."""
    from torch_xla.debug import metrics

    tables = [te.Table("a", 5000, 8), te.Table("b", 300, 8, "sum"), te.Table("c", 300, 3, "sqrtn")]
    features = [
        *(te.Feature(name, name) for name in "abc"),
        te.Feature("s", "a", max_sequence_length=4, keep="last"),
    ]
    embeddings = te.EmbeddingCollection(tables, features, device=place.device, shard_over=place.shard_over)
    bag = te.EmbeddingBag(300, 4, mode="max", max_norm=3.0, device=place.device, shard_over=place.shard_over)
    model = torch.nn.ModuleList([embeddings, bag, torch.nn.Linear(31, 1).to(place.device)])
    optimizer = te.optim.for_model(model, dense=te.optim.Adam, tables=te.optim.Ftrl)
    metrics.clear_counters()

    def compiles_in(sizes):
        before = xla.compiles()
        for size in sizes:
            rate = [0.0, 1.0, 0.9, torch.rand(()).item() / 100][int(torch.randint(4, ()))]
            for group in optimizer.param_groups:
                group["lr"] = rate
            batch = {
                name: random_bags(5000 if name in "as" else 300, size, 10, name == "c") for name in "abcs"
            }
            out = embeddings(batch)
            pooled = (out["s"] * out.mask("s")[..., None]).sum(1)
            model[2](torch.cat([out.concat(), pooled, bag(batch["b"])], 1)).tanh().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step(), optimizer.zero_grad()
        return xla.compiles() - before

    compiles_in([256] * 3)
    counts = [compiles_in([256] * 100), compiles_in([37]), compiles_in([256] * 5 + [37])]
    return counts, [name for name in metrics.counter_names() if name.startswith("aten::")]


def traced_operations(place, tables):
    from torch_xla.debug import metrics

    embeddings = te.EmbeddingCollection(
        [te.Table(str(k), 100, 4) for k in range(tables)], device=place.device, shard_over=place.shard_over
    )
    optimizer = te.optim.Adagrad(embeddings.parameters())
    for _ in range(2):
        metrics.clear_counters()
        embeddings(
            {str(k): torch.randint(100, (8,)) for k in range(tables)}
        ).concat().square().sum().backward()
        optimizer.step(), optimizer.zero_grad()
    return sum(metrics.counter_value(name) for name in metrics.counter_names() if name.startswith("xla::"))


def dense_programs(place):
    table = torch.nn.Embedding(ROWS, DIM).to(place.device)
    optimizer = torch.optim.Adagrad(table.parameters())
    return compiled_during(
        lambda: (table(torch.arange(8).to(place.device)).sum().backward(), optimizer.step())
    )
