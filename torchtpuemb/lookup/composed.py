"""Bags that are combined by ordinary torch operations, because their vectors must pass through autograd.

The back end looks up each id alone, for learned weights, `max`, quantization and `scale_grad_by_freq`.
"""

import math

import numpy as np
import torch
from torch import Tensor

from torchtpuemb.backends import backend_of
from torchtpuemb.backends.backend import BagsOfIds
from torchtpuemb.distributed.exchange import UNSHARDED
from torchtpuemb.lookup.cohort import Cohort
from torchtpuemb.lookup.plain import bag_sums, combined, quantized
from torchtpuemb.lookup.preparing import CohortPlan, HostBatch
from torchtpuemb.plan.distinct import distinct
from torchtpuemb.plan.pieces import ids_of_sources, places_of_ids


class _Places:
    """Where a plan's ids are among the vectors, which may include padding and those of other hosts."""

    def __init__(self, cohort: Cohort, planned: CohortPlan, vectors: Tensor) -> None:
        self._exchange = exchange = cohort.module_exchange if planned.share else UNSHARDED
        self._size = len(vectors) // exchange.hosts_in_whole
        self._dtype, self._device, shards = vectors.dtype, vectors.device, len(exchange.local_shards)
        self._own: slice | np.ndarray = slice(len(planned.plan.ids))
        if planned.share:
            self._own = places_of_ids(ids_of_sources(planned.plan, shards), self._size // shards)

    def positions(self) -> np.ndarray:
        return (self._exchange.host * self._size + np.arange(self._size))[self._own]

    def send(self, by_id: np.ndarray, filler: float, device: torch.device | None = None) -> Tensor:
        """A value for each vector, from one for each of the plan's ids."""
        padded, backend = np.full(self._size, filler, by_id.dtype), backend_of(device or self._device)
        padded[self._own] = by_id
        own = torch.from_numpy(padded).to(self._dtype if padded.dtype.kind == "f" else backend.index_dtype)
        return self._exchange.from_host(own.chunk(len(self._exchange.local_shards)), backend.send)


def compose(cohort: Cohort, planned: CohortPlan, vectors: Tensor) -> Tensor:
    """A feature's output, from the vector of each of its ids, and padding."""
    plan, combiner, places = planned.plan, planned.features[0].combiner, _Places(cohort, planned, vectors)
    sizes = np.diff(plan.offsets)
    share = planned.share or HostBatch(plan.blocks[0].shape, 0, 0, int(sizes.max(initial=0)))
    total = math.prod(share.shape)
    bags = places.send(np.repeat(np.arange(share.first_bag, share.first_bag + plan.bags), sizes), total)
    if cohort.options.scale_grad_by_freq and vectors.requires_grad:
        _, positions = distinct(plan.ids)
        counts = places.send(np.bincount(positions)[positions].astype(np.float64), 1)[:, None]
        vectors = vectors.clone()
        vectors.register_hook(lambda gradient: gradient / counts)
    if cohort.settings.quantization:
        vectors = quantized(vectors, cohort.settings.quantization)
        # 0 need not be one of the levels. Another host may miss a key where this one does not.
        if (mapped := planned.mapped) and (mapped.may_miss or planned.share):
            vectors = vectors * places.send((mapped.rows >= 0).astype(np.float64), 0)[:, None]

    if planned.learned:
        learned, positions, _ = planned.learned
        index = places.send(share.first_weight + positions, learned.numel(), learned.device)
        weights = torch.nn.functional.pad(learned.reshape(-1), (0, 1)).index_select(0, index).to(vectors)
        result = combined(vectors, weights, bags, total, combiner)
    elif combiner == "max":

        def lasts() -> Tensor:
            return places.send(places.positions()[np.repeat(plan.offsets[1:] - 1, sizes)], 0)

        of_ids = BagsOfIds(bags, total, share.longest_bag, plan.offsets, lasts)
        is_maximum = cohort.output_backend.first_maxima(of_ids, vectors.detach())
        result = bag_sums(torch.where(is_maximum, vectors, 0), bags, total)
    else:
        weighted = vectors * places.send(plan.gains, 0)[:, None] if plan.weighted else vectors
        result = bag_sums(weighted, bags, total)
    return result.view(*share.shape, vectors.shape[1])
