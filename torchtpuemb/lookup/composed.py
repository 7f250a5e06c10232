"""Bags that are combined by ordinary torch operations, because their vectors must pass through autograd.

The back end looks up each id alone, for learned weights, `max`, quantization and `scale_grad_by_freq`.
"""

import numpy as np
import torch
from torch import Tensor

from torchtpuemb.backends import backend_of
from torchtpuemb.lookup.cohort import Cohort
from torchtpuemb.lookup.plain import bag_sums, combined, quantized
from torchtpuemb.lookup.preparing import CohortPlan
from torchtpuemb.plan.distinct import distinct


def compose(cohort: Cohort, planned: CohortPlan, vectors: Tensor) -> Tensor:
    """A feature's output, from the vector of each of its ids. They may end in padding."""
    plan, combiner, size, dtype = planned.plan, planned.features[0].combiner, len(vectors), vectors.dtype

    def by_id(values: np.ndarray, filler: float, device: torch.device = vectors.device) -> Tensor:
        padded = torch.from_numpy(np.concatenate([values, np.full(size - len(values), filler, values.dtype)]))
        backend = backend_of(device)
        return backend.send(padded.to(dtype if padded.is_floating_point() else backend.index_dtype))

    bags = by_id(np.repeat(np.arange(plan.bags), np.diff(plan.offsets)), plan.bags)
    if cohort.options.scale_grad_by_freq and vectors.requires_grad:
        _, positions = distinct(plan.ids)
        counts = by_id(np.bincount(positions)[positions].astype(np.float64), 1)[:, None]
        vectors = vectors.clone()
        vectors.register_hook(lambda gradient: gradient / counts)
    if cohort.settings.quantization:
        vectors = quantized(vectors, cohort.settings.quantization)
        if (mapped := planned.mapped) and mapped.may_miss:  # 0 need not be one of the levels
            vectors = vectors * by_id((mapped.rows >= 0).astype(np.float64), 0)[:, None]

    if planned.learned:
        learned, positions = planned.learned
        index = by_id(positions, learned.numel(), learned.device)
        weights = torch.nn.functional.pad(learned.reshape(-1), (0, 1)).index_select(0, index).to(vectors)
        result = combined(vectors, weights, bags, plan.bags, combiner)
    elif combiner == "max":
        is_maximum = cohort.output_backend.first_maxima(plan, bags, vectors.detach())
        result = bag_sums(torch.where(is_maximum, vectors, 0), bags, plan.bags)
    else:
        result = bag_sums(
            vectors * by_id(plan.gains, 0)[:, None] if plan.weighted else vectors, bags, plan.bags
        )
    return result.view(*plan.blocks[0].shape, vectors.shape[1])
