"""Bags that are combined by ordinary torch operations, because their rows must pass through autograd.

The engine looks up each id alone. That serves learned weights, `max`, quantization and `scale_grad_by_freq`.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchtpuemb.engines.engine import Engine
from torchtpuemb.engines.exchange import MeshExchange
from torchtpuemb.nn.requests import Request
from torchtpuemb.plan.distinct import distinct
from torchtpuemb.plan.plan import Plan


def single_ids(engine: Engine, request: Request) -> Plan:
    """A plan for the request's ids one by one, followed by empty bags if their number varies."""
    if isinstance(engine.exchange, MeshExchange) and engine.exchange.spans_processes:
        raise NotImplementedError(
            f"feature {request.sources[0].feature.name!r}: learned weights, max and quantization "
            "are not available on a mesh of several hosts"
        )
    ids, table = request.plan.ids, request.sources[0].table
    if request.plan.bag_size or not engine.is_static:
        return Plan.of_single_ids(ids, [table], [len(ids)])
    (size,) = engine.fit(("composed", request.sources[0].feature.name), [len(ids)])
    padded = Plan.of_single_ids(np.zeros(size, np.int64), [table], [size])
    return replace(padded, ids=ids, offsets=np.minimum(padded.offsets, len(ids)), bag_size=0)


def compose(
    request: Request, rows: Tensor, quantization: tuple[float, float, int] | None, scale_grad_by_freq: bool
) -> Tensor:
    plan, combiner = request.plan, request.sources[0].combiner

    def column(values: np.ndarray, filler: float, device: torch.device = rows.device) -> Tensor:
        padded = torch.from_numpy(np.pad(values, (0, len(rows) - len(values)), constant_values=filler))
        return (padded.to(rows.dtype) if padded.is_floating_point() else padded).to(device)[:, None]

    def sums(values: Tensor) -> Tensor:
        return values.new_zeros(plan.bags + 1, values.shape[1]).index_add(0, bags[:, 0], values)[:-1]

    # Padding has a bag of its own.
    bags = column(np.repeat(np.arange(plan.bags), np.diff(plan.offsets)), plan.bags)
    if scale_grad_by_freq and rows.requires_grad:
        _, positions = distinct(plan.ids)
        counts = column(np.bincount(positions)[positions].astype(np.float64), 1)
        rows = rows.clone()
        rows.register_hook(lambda gradient: gradient / counts)
    if quantization:
        rows = quantized(rows.detach(), *quantization) + (rows - rows.detach())
        if request.rows is not None and request.may_miss:  # 0 need not be one of the levels
            rows = rows * column((request.rows >= 0).astype(np.float64), 0)

    if (learned := request.learned_weights) is not None:
        positions_ = column(plan.gains.astype(np.int64), learned.numel(), learned.device)[:, 0]
        weights = (
            torch.nn.functional.pad(learned.reshape(-1), (0, 1)).index_select(0, positions_).to(rows)[:, None]
        )
        result = sums(rows * weights)
        if combiner != "sum":
            total = sums(weights if combiner == "mean" else weights.square())
            divisor = torch.where(total == 0, 1, total)
            result = torch.where(total == 0, 0, result / (divisor if combiner == "mean" else divisor.sqrt()))
    elif combiner == "max":
        if rows.device.type == "xla":
            sizes = np.diff(plan.offsets)
            last = column(np.repeat(plan.offsets[1:] - 1, sizes), 0)  # of each id's bag
            largest = functools.partial(_largest_by_doubling, bags, last, int(sizes.max(initial=1)))
        else:
            largest = functools.partial(_largest_by_scatter, bags, plan.bags)
        result = sums(torch.where(_is_maximum(rows.detach(), largest), rows, 0))
    else:
        result = sums(rows * column(plan.gains, 0) if plan.weighted else rows)
    return result.view(*plan.blocks[0].shape, rows.shape[1])


def quantized(rows: Tensor, lower: float, upper: float, buckets: int) -> Tensor:
    step = (upper - lower) / (buckets - 1)
    return lower + step * ((rows.clamp(lower, upper) - lower) / step + 0.5).floor()


def _largest_by_scatter(bags: Tensor, count: int, values: Tensor) -> Tensor:
    """For each row, the largest values in its bag."""
    largest = values.new_zeros(count + 1, values.shape[1])
    largest = largest.scatter_reduce(0, bags.expand_as(values), values, "amax", include_self=False)
    return largest.index_select(0, bags[:, 0])


def _largest_by_doubling(bags: Tensor, last: Tensor, longest: int, values: Tensor) -> Tensor:
    """The same for XLA: on a TPU `scatter_reduce` compares every id with every bag, and starts from 0.

    A bag's rows are adjacent, and each round doubles how far back a row has looked.
    """
    rounds = 4 * math.ceil(max(longest - 1, 1).bit_length() / 4)  # few counts, so few compiles
    for power in range(rounds):
        shift = 1 << power
        is_same = bags == bags.roll(shift, 0)
        values = torch.where(is_same, torch.maximum(values, values.roll(shift, 0)), values)
    return values.index_select(0, last[:, 0])


def _is_maximum(rows: Tensor, largest_of_bag: Callable[[Tensor], Tensor]) -> Tensor:
    """Marks the largest value of each bag and column: the first of equals, as in `nn.EmbeddingBag`."""
    is_largest = (rows == largest_of_bag(rows)) | rows.isnan()
    earliness = torch.arange(len(rows), 0, -1, dtype=torch.int32, device=rows.device)[:, None]
    candidates = torch.where(is_largest, earliness, 0)
    return candidates == largest_of_bag(candidates)
