"""Each feature beside what plain PyTorch or FAISS offers, on shapes that nothing was tuned for.

python benchmarks/features.py [--on cpu|xla|mesh] [--features NAME ...] [--shapes NAME ...]
"""

import argparse
import logging
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from checkpoint import torch_save
from harness import Workload, check_equal, heading, on_ranks, race, show, training, verdict
from interfaces import under_lightning
from retrieval import time_top_k
from torch import nn

import torchtpuemb as te

SETTINGS = {"lr": 1e-3, "initial_accumulator_value": 0.1}
SHAPES = {
    "tiny": Workload([300] * 3, 5, 7, 2),
    "many": Workload([2_000] * 150, 12, 300, 1),
    "narrow": Workload([5_000_000] * 2, 3, 30_000, 5),
    "wide": Workload([60_000], 700, 100, 37),
}


class TorchTables(nn.ModuleDict):
    """The rows of one of our collections, in torch's bags."""

    def __init__(self, ours, sparse=True):
        weights = {name: table.weight.detach().cpu().clone() for name, table in ours.tables.items()}
        options = {"freeze": False, "mode": "sum", "sparse": sparse}
        super().__init__({k: nn.EmbeddingBag.from_pretrained(v, **options) for k, v in weights.items()})

    def forward(self, batch):
        return torch.cat([bag(batch[name].to(bag.weight.device)) for name, bag in self.items()], 1)


class Joined(nn.Module):
    def __init__(self, collection):
        super().__init__()
        self.collection = collection

    def forward(self, batch):
        return self.collection(batch).concat()


def batches(workload, count):
    drawn = workload.batches(count, seed=dist.get_rank() if dist.is_initialized() else 0)
    return [{f"t{number}": ids for number, ids in enumerate(one)} for one in drawn]


def average_gradients(optimizer, *_):
    """DDP's work. With many sparse gradients, DDP itself corrupts the heap in torch 2.14."""
    gradients = [parameter.grad for parameter in optimizer.param_groups[0]["params"]]
    for pending in [dist.all_reduce(one.div_(dist.get_world_size()), async_op=True) for one in gradients]:
        pending.wait()


def steps(workload, table, device="cpu", **placement):
    """Torch's side has float32 rows, whole on each device, and needs no map from keys to rows."""
    ours, device = workload.collection(table, device=device, **placement), torch.device(device)
    theirs = TorchTables(workload.collection(), sparse=device.type == "cpu").to(device)
    their_optimizer = torch.optim.Adagrad(theirs.parameters(), **SETTINGS)
    if dist.is_initialized():
        their_optimizer.register_step_pre_hook(average_gradients)
    contenders = {
        "ours": training(Joined(ours), te.optim.Adagrad(ours.parameters(), **SETTINGS), device=device),
        "torch": training(theirs, their_optimizer),
    }
    return list(race(contenders, batches(workload, 18), turn=6).values())


def sharded_steps(workload):
    return steps(workload, te.Table, shard_over=dist.group.WORLD)


def with_checkpoints(task, workload):
    """Both sides flush what they save, and load into a model and its optimizer."""
    ours = workload.collection()
    theirs = TorchTables(ours)
    optimizers = te.optim.Adagrad(ours.parameters()), torch.optim.Adagrad(theirs.parameters())
    for forward, optimizer in zip((Joined(ours), theirs), optimizers, strict=True):
        training(forward, optimizer)(batches(workload, 1)[0])

    def torch_load(_):
        for target, state in zip((theirs, optimizers[1]), torch.load(folder / "model.pt"), strict=True):
            target.load_state_dict(state)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save = partial(te.checkpoint.save, folder, ours, optimizers[0], incremental=task == "incremental")
        contenders = {
            "ours": lambda _: save(),
            "torch": lambda _: torch_save(folder, theirs, optimizers[1]),
        }
        times = race(contenders, range(6), turn=1)
        if task == "load":
            load = partial(te.checkpoint.load, folder, ours, optimizers[0])
            times = race({"ours": lambda _: load(), "torch": torch_load}, range(6), turn=1)
    return times.values()


def served(quantize, workload):
    """Both sides are `torch.export` programs. Torch's is in float32."""
    ours, examples = workload.collection(), batches(workload, 48)
    modules = {"ours": te.export(Joined(ours), quantize=quantize), "torch": TorchTables(ours, sparse=False)}
    programs = {name: torch.export.export(one, (examples[0],)).module() for name, one in modules.items()}
    with torch.inference_mode():
        if quantize is None:
            check_equal(*(program(examples[1]) for program in programs.values()))
        return race(programs, examples).values()


def top_k(workload):
    times = time_top_k(workload.rows[0], workload.dim, min(workload.batch_size, 100), 25)
    return times.pop("ours"), min(times.values())


ON_THE_CPU = {
    "plain": lambda workload: steps(workload, te.Table),
    "keyed": lambda workload: steps(workload, partial(te.KeyedTable, evict="lru")),
    "bfloat16": lambda workload: steps(workload, partial(te.Table, storage_dtype=torch.bfloat16)),
    "2 ranks": lambda workload: on_ranks(2, partial(sharded_steps, workload)),
    "lightning": under_lightning,
    **{task: partial(with_checkpoints, task) for task in ("save", "incremental", "load")},
    "top_k": top_k,
    **{f"served {kind or 'float32'}": partial(served, kind) for kind in (None, "int8", "float16")},
}
ON_XLA = {
    "plain": lambda workload: steps(workload, te.Table, te.xla_device()),
    "keyed": lambda workload: steps(workload, partial(te.KeyedTable, evict="lru"), te.xla_device()),
    "bfloat16": lambda w: steps(w, partial(te.Table, storage_dtype=torch.bfloat16), te.xla_device()),
    "host": lambda workload: steps(workload, partial(te.Table, on_host=True), te.xla_device()),
}
ON_A_MESH = {
    "4 shards": lambda workload: steps(workload, te.Table, shard_over=te.xla_mesh(4), device=te.xla_device())
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--on", choices=["cpu", "xla", "mesh"], default="cpu")
    parser.add_argument("--features", nargs="+", metavar="NAME")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    features, ratios = {"cpu": ON_THE_CPU, "xla": ON_XLA, "mesh": ON_A_MESH}[arguments.on], []
    heading(f"On {arguments.on}: our ms (times as fast as the peer)", "feature", *arguments.shapes)
    for feature in arguments.features or features:
        times = [tuple(features[feature](SHAPES[shape])) for shape in arguments.shapes]
        ratios += [theirs / ours for ours, theirs in times]
        show(feature, *(f"{ours:.3g} ({theirs / ours:.2g}x)" for ours, theirs in times))
    verdict("the worst", min(ratios), at_least=1)


if __name__ == "__main__":
    main()
