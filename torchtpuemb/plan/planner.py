"""From the inputs of some features to one checked plan."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtpuemb._parallel import threads_for
from torchtpuemb._recycling import FOR_PLANS
from torchtpuemb.config import Feature
from torchtpuemb.plan import combiners, packing
from torchtpuemb.plan.inputs import MAX_IDS, Input, bags_in, is_ready
from torchtpuemb.plan.plan import SEGMENT_FIELDS, Block, Plan

_Tensors = tuple[Tensor, Tensor | None, Tensor | None]  # the values, offsets and weights of an `Input`

_NO_GAINS: dict[type, np.ndarray] = {kind: np.empty(0, kind) for kind in (np.float32, np.float64)}
_KEEP = {None: packing.KEEP_ALL, "first": packing.KEEP_FIRST, "last": packing.KEEP_LAST}


@dataclass(frozen=True, eq=False)  # compared by identity, which is quick to hash
class BoundFeature:
    """A feature, with what planning needs to know of its table."""

    feature: Feature
    table: int  # its number among the tables that are looked up together
    length: int  # of the table, or `ANY_KEY`
    combiner: str
    order: int = 0  # among the features of its module


class _Outline(NamedTuple):
    """All of a plan that depends only on the inputs' shapes."""

    declared: np.ndarray
    segments: np.ndarray
    blocks: tuple[Block, ...]
    bags: int
    weighted: bool


class NumberTypes(NamedTuple):
    """What a plan keeps its ids and gains in. The narrower, the less memory each later pass moves."""

    ids: type = np.int64
    gains: type = np.float64


WIDE = NumberTypes()


def make_plan(features: Sequence[BoundFeature], inputs: Sequence[Input], types: NumberTypes = WIDE) -> Plan:
    """The checked plan of some features' inputs. Its segment `i` is that of `features[i]`."""
    shapes = tuple([(given.shape, given.bag_size, given.weights is not None) for given in inputs])
    if (plan := _packed(_outline(tuple(features), shapes), [given[:3] for given in inputs], types)) is None:
        raise _first_fault(features, inputs)
    return plan


def plan_tensors(features: tuple[BoundFeature, ...], given: Sequence[Any], types: NumberTypes) -> Plan | None:
    """`make_plan` of the usual batch, which is plain tensors of ids, without a call for each feature.

    It is None for any other batch, and for one with a fault.
    """
    kinds, inputs = [], []
    for ids in given:
        if type(ids) is not Tensor or ids.is_nested or not ids.is_contiguous():
            return None
        kinds.append((ids.shape, ids.dtype, ids.device))
        inputs.append((ids, None, None))
    outline = _outline_of_tensors(features, *kinds)
    return outline and _packed(outline, inputs, types)


@functools.lru_cache(maxsize=256)
def _outline_of_tensors(features: tuple[BoundFeature, ...], *kinds: Any) -> _Outline | None:
    if not all(is_ready(*kind) for kind in kinds):
        return None
    bags = [bags_in(bound.feature, shape) for bound, (shape, *_) in zip(features, kinds, strict=True)]
    return _outline(features, tuple((shape, size, False) for shape, size in bags))


def _packed(outline: _Outline, inputs: Sequence[_Tensors], types: NumberTypes) -> Plan | None:
    """The plan, or None if an id is wrong."""
    declared, segments, blocks, bags, weighted = outline
    described: list[int] = []
    count = 0
    for values, offsets, _ in inputs:
        described += values.data_ptr(), 0 if offsets is None else offsets.data_ptr(), values.numel()
        count += described[-1]
    if count > MAX_IDS or bags > MAX_IDS:
        raise ValueError(
            f"{count:,} ids in {bags:,} bags in one call, for tables of one width; "
            f"the limit is {MAX_IDS:,} of each"
        )
    ids, bounds = FOR_PLANS.empty((count,), types.ids), FOR_PLANS.empty((bags + 1,), np.int64)
    gains = _weights(inputs, count, types.gains) if weighted else _NO_GAINS[types.gains]
    tasks = np.zeros((count // packing.IDS_PER_TASK + len(segments) + 1, packing.TASK_FIELDS), np.int64)
    threads = threads_for(count // 2)
    packing.pack(threads, (np.array(described, np.int64), declared, ids, bounds, gains, tasks))
    if tasks.item(-1, packing.IS_FAULTY):
        return None
    if tasks.item(-1, packing.HAS_DROPPED):
        stops = tasks[:-1, packing.KEPT].cumsum()
        closed = [FOR_PLANS.empty((min(stops.item(-1), len(old)),), old.dtype) for old in (ids, gains)]
        packing.close_gaps(threads, (tasks, stops, bounds, ids, gains, *closed))
        ids, gains = closed
    return Plan(ids, bounds, gains, segments, blocks, weighted)


def _weights(inputs: Sequence[_Tensors], count: int, dtype: type) -> np.ndarray:
    """Room for a gain for each id, with the weights that were given in their places."""
    gains, start = FOR_PLANS.empty((count,), dtype), 0
    for values, _, weights in inputs:
        stop = start + values.numel()
        if weights is not None:
            torch.from_numpy(gains[start:stop]).view(weights.shape).copy_(weights.detach().cpu())
        start = stop
    return gains


@functools.lru_cache(maxsize=1024)
def _outline(
    features: tuple[BoundFeature, ...], shapes: tuple[tuple[tuple[int, ...], int, bool], ...]
) -> _Outline:
    declared, segments = [], []
    blocks: list[Block] = []
    shared: dict[tuple[int, ...], int] = {}  # combined features of one batch size lie side by side
    bags, weighted = 0, False
    for bound, (shape, bag_size, has_weights) in zip(features, shapes, strict=True):
        feature, length = bound.feature, bound.feature.max_sequence_length or 0
        combiner = combiners.CODES[bound.combiner] if feature.is_combined else combiners.SUM
        has_padding = feature.padding_id is not None
        declaration = (
            bound.length,
            has_padding,
            feature.padding_id or 0,
            combiner,
            length,
            _KEEP[feature.keep],
        )
        declared.append((*declaration, bags, math.prod(shape), has_weights))
        weighted |= has_weights or (combiner != combiners.SUM and bag_size != 1)
        fixed_size = 0 if has_padding or length else bag_size

        shape = (*shape, length) if length else tuple(shape)
        block = (
            shared.setdefault(shape, len(blocks)) if feature.is_combined and len(shape) == 1 else len(blocks)
        )
        if block == len(blocks):
            blocks.append(Block(shape, 0))
        segments.append(
            (bound.table, bags, blocks[block].length, block, 0, blocks[block].columns, fixed_size)
        )
        blocks[block] = Block(shape, blocks[block].columns + 1)
        bags += blocks[block].length
    return _Outline(
        np.array(declared, np.int64),
        np.array(segments, np.int64).reshape(-1, SEGMENT_FIELDS),
        tuple(blocks),
        bags,
        weighted,
    )


def _first_fault(features: Sequence[BoundFeature], inputs: Sequence[Input]) -> Exception:
    """The error for inputs that the kernel has refused. It only says that something is wrong, to be quick."""
    for bound, given in zip(features, inputs, strict=True):
        feature, ids = bound.feature, given.values.numpy().ravel()
        where = f"feature {feature.name!r}:"
        if given.offsets is None:
            offsets = np.arange(math.prod(given.shape) + 1) * given.bag_size
        else:
            offsets = given.offsets.numpy()
        if offsets[0]:
            return ValueError(f"{where} offsets must start at 0, not {offsets[0]}")
        for position in np.flatnonzero(offsets[1:] < offsets[:-1])[:1] + 1:
            return ValueError(
                f"{where} offsets must not decrease, but offsets[{position}] falls to {offsets[position]}"
            )
        if offsets[-1] != len(ids):
            return ValueError(f"{where} offsets must end at the number of ids, {len(ids)}, not {offsets[-1]}")

        is_real = ids != feature.padding_id
        is_outside = is_real & ((ids < 0) | (ids >= bound.length)) & (bound.length != packing.ANY_KEY)
        for value in ids[is_outside][:1]:
            advice = "declare it as padding if it is" if value < 0 else "add rows or hash the ids"
            return IndexError(
                f"{where} id {value} is outside table {feature.table!r} "
                f"(rows 0..{bound.length - 1}); {advice}"
            )
        if feature.max_sequence_length and feature.keep is None:
            sizes = np.diff(np.append(0, is_real.cumsum())[offsets])
            for position in np.flatnonzero(sizes > feature.max_sequence_length)[:1]:
                return ValueError(
                    f"{where} sequence {position} has {sizes[position]} ids, but max_sequence_length is "
                    f"{feature.max_sequence_length}; raise that, or declare keep='first' or 'last'"
                )
    return RuntimeError("another thread or process changed the ids while they were being read")
