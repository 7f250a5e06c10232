"""Step time and peak memory against the number of shards, beside stock torch_xla and TorchRec."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
import torch.distributed as dist
from accelerator_step import DIM, SETTINGS, id_batches, our_step
from harness import (
    LayerAbove,
    Workload,
    check_equal,
    heading,
    on_ranks,
    peak_bytes,
    race,
    show,
    training,
    verdict,
)
from torch import nn

import torchtpuemb as te

ROWS = 1_000_000
RANK_WORKLOAD = Workload([ROWS] * 8, DIM, 1024, 20)
RATE, EPS = 0.01, 1e-3


def on_mesh(shards, with_peer):
    mesh, device = te.xla_mesh(shards), te.xla_device()
    ours, step = our_step(ROWS, device, mesh)
    steps = {"ours": step}
    if with_peer:
        from torch_xla.distributed.spmd import mark_sharding

        table = nn.Embedding.from_pretrained(ours.weight.detach().cpu().to(device), freeze=False)
        optimizer = torch.optim.Adagrad(table.parameters(), **SETTINGS)
        for tensor in (table.weight, optimizer.state[table.weight]["sum"]):
            mark_sharding(tensor, mesh, ("shards", None))
        steps["peer"] = training(
            lambda ids: table(mark_sharding(ids.to(device), mesh, ("shards", None)).global_tensor).sum(1),
            optimizer,
        )
    times = race(steps, id_batches(ROWS, 30), turn=6)
    if with_peer:
        check_equal(ours.weight, table.weight)
    return times, peak_bytes() // 10**6


def torchrec_model(names):
    import torchrec
    from torchrec.distributed import DistributedModelParallel
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

    configs = [torchrec.EmbeddingBagConfig(ROWS, DIM, name, feature_names=[name]) for name in names]
    bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    fused = {
        "optimizer": torchrec.distributed.utils.EmbOptimType.EXACT_ADAGRAD,
        "learning_rate": RATE,
        "eps": EPS,
    }
    return DistributedModelParallel(
        bags, device=torch.device("cpu"), sharders=[EmbeddingBagCollectionSharder(fused_params=fused)]
    )


def on_rank(with_peer):
    table = partial(te.Table, initializer=te.init.Constant(0.5))
    ours = RANK_WORKLOAD.collection(table, shard_over=dist.group.WORLD)
    names, size = list(ours.tables), RANK_WORKLOAD.batch_size
    optimizer, upstream = te.optim.Adagrad(ours.parameters(), RATE, eps=EPS), torch.randn(size, 8 * DIM) / 10
    batches = [
        {"named": dict(zip(names, ids, strict=True))}
        for ids in RANK_WORKLOAD.batches(48, seed=dist.get_rank())
    ]

    def step(batch):
        LayerAbove.apply(ours(batch["named"]).concat(), upstream).backward()
        optimizer.step()
        optimizer.zero_grad()

    steps = {"ours": step}
    if with_peer:
        from torchrec import KeyedJaggedTensor

        peer = torchrec_model(names)
        for table in peer.state_dict().values():
            for shard in table.local_shards():
                shard.tensor.fill_(0.5)
        for batch in batches:
            values, lengths = torch.cat(list(batch["named"].values())).flatten(), torch.full((8 * size,), 20)
            batch["jagged"] = KeyedJaggedTensor(names, values, lengths=lengths)
        order = [names.index(name) for name in peer(batches[0]["jagged"]).keys()]  # noqa: SIM118
        reordered = upstream.view(size, 8, DIM)[:, order].flatten(1)  # TorchRec groups its output by rank
        steps["peer"] = lambda batch: LayerAbove.apply(peer(batch["jagged"]).values(), reordered).backward()
    times = race(steps, batches)
    if with_peer:
        with torch.no_grad():
            vectors, theirs = ours(batches[0]["named"]), peer(batches[0]["jagged"]).to_dict()
        for name in names:
            check_equal(vectors[name], theirs[name])
    return times, peak_bytes() // 10**6


def launch(kind, shards, with_peer=False):
    if kind == "ranks":
        return on_ranks(shards, partial(on_rank, with_peer))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(on_mesh, shards, with_peer).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=["mesh", "ranks"], default=["mesh", "ranks"])
    parser.add_argument("--peers-only", action="store_true")
    arguments = parser.parse_args()
    for kind in arguments.kinds:
        counts, peer, compared_at, target = {
            "mesh": ((1, 2, 4, 8), "nn.Embedding under mark_sharding", 4, 15),
            "ranks": ((1, 2, 4), "TorchRec", 2, 3),
        }[kind]
        heading(f"Sharded over {kind}", "shards", "step (ms)", "peak memory of a process (MB)")
        for shards in () if arguments.peers_only else counts:
            times, megabytes = launch(kind, shards)
            show(shards, times["ours"], megabytes)
        ours, theirs = launch(kind, compared_at, with_peer=True)[0].values()
        verdict(
            f"{peer} ({theirs:.3g} ms) over ours ({ours:.3g} ms), {compared_at} shards",
            theirs / ours,
            at_least=target,
        )


if __name__ == "__main__":
    main()
