"""The host's share of a step in the shape of MLPerf's DLRM-DCNv2, beside Google's `jax-tpu-embedding`."""

import argparse
import contextlib
import functools
import multiprocessing
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from harness import draw_ids, heading, show, verdict

import torchtpuemb as te
from torchtpuemb.backends.xla import xla

ROWS = [
    min(rows, 10_000_000)
    for rows in (
        40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10,
        2209, 11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36,
    )
]  # fmt: skip
BAG_SIZES = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
KINDS = ("multi-hot", "one-hot", "ragged", "weighted")
BATCH_SIZE, BATCHES, TURNS = 16_384, 4, 6
DIM = 2  # the host's work does not depend on it, and the tables have to fit this machine


def batches_of(kind):
    """For each batch, each table's ids, offsets and weights."""
    generator, by_table = np.random.default_rng(0), []
    for rows, size in zip(ROWS, BAG_SIZES, strict=True):
        sizes = np.full((BATCHES, BATCH_SIZE), 1 if kind == "one-hot" else size)
        if kind == "ragged":
            sizes = generator.integers(2 * sizes + 1)
        ids = np.split(draw_ids(generator, rows, (sizes.sum(),), 1.05), sizes.sum(1).cumsum()[:-1])
        weights = [generator.random(len(own) * (kind == "weighted"), np.float32) for own in ids]
        by_table.append(zip(ids, np.pad(sizes.cumsum(1), ((0, 0), (1, 0))), weights, strict=True))
    return list(zip(*by_table, strict=True))


def as_ours(batch, kind):
    def bags(ids, offsets, weights):
        if kind == "ragged":
            return te.Bags(ids, offsets)
        ids = ids.view(BATCH_SIZE, -1)
        return te.Bags(ids, None, weights.view_as(ids)) if len(weights) else ids

    return {str(number): bags(*map(torch.from_numpy, parts)) for number, parts in enumerate(batch)}


@contextlib.contextmanager
def google(python, batches, shards):
    """A function from one of the peer's two ways and a batch's number to its milliseconds."""
    arrays = {
        f"{part} {batch} {table}": array
        for batch, by_table in enumerate(batches)
        for table, parts in enumerate(by_table)
        for part, array in zip(("ids", "offsets", "weights"), parts, strict=True)
    }
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, rows=ROWS, batches=len(batches), **arrays)
        command = [python, Path(__file__).with_name("host_peer.py"), file.name, str(shards)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

            def milliseconds(way, batch):
                print(way, batch, file=peer.stdin, flush=True)
                return {way: float(peer.stdout.readline())}

            yield milliseconds


def our_stages(shards, tpu_layout, keyed):
    """Functions that time the preparer on a batch, and all that is then left for the main thread."""
    tables = [
        te.KeyedTable(str(number), min(rows, 2_000_000), DIM, "sum", **keyed)
        if keyed is not None
        else te.Table(str(number), rows, DIM, "sum")
        for number, rows in enumerate(ROWS)
    ]
    mesh = te.xla_mesh(shards, tpu_layout=tpu_layout) if shards > 1 else None
    device = te.xla_device(tpu_layout=tpu_layout)
    model = te.EmbeddingCollection(tables, device="meta", shard_over=mesh).to_empty(device=device)
    optimizer = te.optim.Adagrad(model.parameters())
    prepare = model.preparer()

    def preparer(batch):
        start = time.perf_counter()
        prepare(batch)
        return {"preparer": 1000 * (time.perf_counter() - start)}

    def rest(batch):
        # The virtual devices run on the same cores, so the clock would count the waits for a core.
        prepared, start = prepare(batch), time.thread_time()
        model(prepared).concat().square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        milliseconds = 1000 * (time.thread_time() - start)
        xla.wait()
        return milliseconds

    return preparer, rest


def measure(python, kind, shards, tpu_layout, keyed=None):
    """The median milliseconds of Google's preprocessor, of our preparer, and of our main thread."""
    batches, (preparer, rest) = batches_of(kind), our_stages(shards, tpu_layout, keyed)
    ours, times = [as_ours(batch, kind) for batch in batches], {}
    # The first steps compile, and admit the keys.
    main = statistics.median([*map(rest, ours * 2)][BATCHES:]) if kind == "multi-hot" and shards > 1 else None
    with google(python, batches, shards) as peer:
        contenders = [functools.partial(peer, way) for way in ("stacked", "unstacked")]
        for turn in range(TURNS):
            for contender in [*contenders, lambda batch: preparer(ours[batch])]:
                for batch in range(BATCHES):
                    for name, milliseconds in contender(batch).items():
                        times.setdefault(name, []).extend([milliseconds] * (turn > 0))
    medians = {name: statistics.median(measured) for name, measured in times.items()}
    return min(medians["stacked"], medians["unstacked"]), medians["preparer"], main


def in_a_new_process(*arguments):
    """A process can have only one set of XLA's devices."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure, arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python that has jax-tpu-embedding")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--shards", nargs="+", type=int, default=[8, 1])
    arguments = parser.parse_args()
    columns = "batch", "shards", "layout", "Google", "preparer", "ratio", "main thread", "of Google's"
    heading("The host (ms)", *columns)
    results = {}
    for shards in arguments.shards:
        for kind in arguments.kinds if shards > 1 else arguments.kinds[:1]:
            for layout in ("TPU", "plain"):
                times = in_a_new_process(arguments.peer_python, kind, shards, layout == "TPU")
                peer, preparer, rest = results[kind, shards, layout] = times
                show(
                    kind,
                    shards,
                    layout,
                    peer,
                    preparer,
                    peer / preparer,
                    *((rest, rest / peer) if rest else "--"),
                )
    for (kind, shards, layout), (peer, preparer, rest) in results.items():
        is_headline, name = kind == "multi-hot" and shards > 1, f"{kind}, {shards} shards, {layout} layout"
        verdict(f"preparer, {name}", peer / preparer, at_least=2.5 if is_headline else 2)
        if is_headline:
            verdict(f"main thread, {name}", rest / peer, at_most=0.3)
        for options in ({}, {"evict": "lru"}) if is_headline and layout == "TPU" else ():
            its_peer, *keyed = in_a_new_process(arguments.peer_python, kind, shards, True, options)
            # Each over the peer's time beside it, since the speed of a shared machine drifts.
            ratio = sum(keyed) / its_peer / ((preparer + rest) / peer)
            verdict(f"keyed tables {options} ({sum(keyed):.3g} ms) over plain ones", ratio, at_most=1.5)


if __name__ == "__main__":
    main()
