"""A lookup whose tensors have no values to plan from: on the meta device, or under a transform."""

from collections.abc import Sequence
from typing import Any

import torch

from torchtpuemb.bags import tensor_of_ids
from torchtpuemb.lookup import plain
from torchtpuemb.lookup.cohort import BagOptions, TableInUse, check_table, combined_features
from torchtpuemb.lookup.output import Column, Embeddings
from torchtpuemb.lookup.preparing import read_batch
from torchtpuemb.plan.inputs import as_bags
from torchtpuemb.plan.planner import BoundFeature
from torchtpuemb.storage.view import exchange_of


def look_up_plainly(
    tables: Sequence[TableInUse], features: Sequence[BoundFeature], options: BagOptions, batch: Any
) -> Embeddings:
    """What `pipeline.look_up` gives. The tables' gradients are dense, as those of `nn.Embedding` are."""
    batch = read_batch(batch, {bound.feature.name: bound for bound in features})
    outputs, masks = [], {}
    for bound in (bound for bound in features if bound.feature.name in batch):
        table, weight, _, half, device, _ = member = tables[bound.table]
        check_table(weight)
        if not weight.is_meta:
            _check_needs_no_host(member, options)
        if table.settings.quantization:
            weight = plain.quantized(weight, table.settings.quantization)
        bags = as_bags(batch[bound.feature.name])
        values = tensor_of_ids(bags.values) if isinstance(bags.values, list | tuple) else bags.values
        if torch.as_tensor(values).is_floating_point():
            raise TypeError(f"feature {bound.feature.name!r}: ids must be integers")
        tensors = [
            given if given is None else torch.as_tensor(given, dtype=dtype, device=weight.device)
            for given, dtype in (
                (values, torch.int64),
                (bags.offsets, torch.int64),
                (bags.weights, weight.dtype),
            )
        ]
        vectors, masks[bound.feature.name] = plain.look_up_feature(
            plain.Rows(weight), bound.feature, bound.combiner, tensors
        )
        outputs.append(vectors.to(device, half or vectors.dtype))
    columns = {name: Column(number, 0, 1) for number, name in enumerate(masks)}
    return Embeddings(combined_features(features), outputs, columns, lambda name: masks[name]())


def _check_needs_no_host(member: TableInUse, options: BagOptions) -> None:
    reasons = {
        "is keyed": member.keys,
        "is sharded": exchange_of(member.table.weight).is_sharded,
        "has a max_norm": options.max_norm is not None,
        "has scale_grad_by_freq": options.scale_grad_by_freq,
        "counts its lookups": member.table.settings.counts_hits,
    }
    for reason, holds in reasons.items():
        if holds:
            raise NotImplementedError(
                f"table {member.table.name!r} {reason}, so it cannot be looked up under torch.func, vmap or "
                "forward-mode AD; look it up first and transform what follows, or transform te.export(model)"
            )
