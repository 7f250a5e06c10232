"""Google's preprocessor, timed for `host.py`. It runs in an environment that has `jax-tpu-embedding`.

Its arguments are a file of batches and the number of shards. Each line of input names a contender and a
batch, and is answered by the milliseconds that it took.
"""

import functools
import logging
import os
import sys
import time

os.environ.update(JAX_PLATFORMS="cpu", TF_CPP_MIN_LOG_LEVEL="2")

import jax
import numpy as np
from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec

CORES = 2  # SparseCores of each device
DIM = 8


def feature_specs(rows, batch, shards, is_stacked):
    """With limits that no batch reaches. `preprocessor` then tightens them, as its users do."""
    specs = []
    for number, (length, (ids, offsets, _)) in enumerate(zip(rows, batch, strict=True)):
        limits = dict.fromkeys(
            ["max_ids_per_partition", "max_unique_ids_per_partition"], len(ids) // shards + 64
        )
        table = embedding_spec.TableSpec(
            name=f"t{number}",
            vocabulary_size=length,
            embedding_dim=DIM,
            initializer=jax.nn.initializers.zeros,
            optimizer=embedding_spec.AdagradOptimizerSpec(),
            combiner="sum",
            **limits,
        )
        bags, longest = len(offsets) - 1, int(np.diff(offsets).max())
        shapes = {"input_shape": (bags, longest), "output_shape": (bags, DIM)}
        specs.append(embedding_spec.FeatureSpec(name=f"f{number}", table_spec=table, **shapes))
    if is_stacked:
        most = sum(len(ids) for ids, *_ in batch) // shards
        limits = ["stack_to_max_ids_per_partition", "stack_to_max_unique_ids_per_partition"]
        embedding.auto_stack_tables(specs, shards, CORES, **dict.fromkeys(limits, lambda *_: most))
    embedding.prepare_feature_specs_for_training(specs, shards, CORES)
    return specs


def call_for(batch):
    """The function for a batch, bound to the batch in the form that is quickest for it."""
    sizes = [np.diff(offsets) for _, offsets, _ in batch]
    values = [ids.astype(np.int32) for ids, *_ in batch]
    if all(np.ptp(own) == 0 for own in sizes):
        dense = [ids.reshape(len(own), -1) for ids, own in zip(values, sizes, strict=True)]
        weights = [given.reshape(len(sizes[0]), -1) for *_, given in batch if len(given)]
        return functools.partial(embedding.preprocess_sparse_dense_matmul_input, dense, weights or None)
    indices = []
    for (ids, offsets, _), own in zip(batch, sizes, strict=True):
        bags = np.repeat(np.arange(len(own)), own)
        indices.append(np.stack([bags, np.arange(len(ids)) - offsets[bags]], 1))
    shapes = [np.array([len(own), own.max()]) for own in sizes]
    function = embedding.preprocess_sparse_dense_matmul_input_from_sparse_tensor
    return functools.partial(function, indices, values, shapes)


def tightened(specs, call, shards):
    _, used = call(specs, shards, shards, num_sc_per_device=CORES)
    for sizes in (
        used.max_ids_per_partition,
        used.max_unique_ids_per_partition,
        used.required_buffer_size_per_sc,
    ):
        for name in sizes:
            sizes[name] = (sizes[name] * 1.3).astype(int) + 32
    embedding.update_preprocessing_parameters(specs, used, CORES)
    return specs


def main():
    logging.disable(logging.WARNING)  # about the limits that `tightened` sets
    arrays, shards = np.load(sys.argv[1]), int(sys.argv[2])
    rows, parts = arrays["rows"].tolist(), ("ids", "offsets", "weights")
    batches = [
        [[arrays[f"{part} {batch} {table}"] for part in parts] for table in range(len(rows))]
        for batch in range(arrays["batches"])
    ]
    calls = list(map(call_for, batches))
    specs = {
        name: tightened(feature_specs(rows, batches[0], shards, name == "stacked"), calls[0], shards)
        for name in ("stacked", "unstacked")
    }
    for line in sys.stdin:
        name, batch = line.split()
        start = time.perf_counter()
        calls[int(batch)](specs[name], shards, shards, num_sc_per_device=CORES, allow_id_dropping=True)
        print(1000 * (time.perf_counter() - start), flush=True)


if __name__ == "__main__":
    main()
