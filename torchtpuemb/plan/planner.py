"""From the inputs of some features to one checked plan."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from torchtpuemb.config import Feature
from torchtpuemb.plan import combiners, packing
from torchtpuemb.plan.inputs import MAX_IDS, Input, plain_copy
from torchtpuemb.plan.plan import NO_GAINS, SEGMENT_FIELDS, Block, Plan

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


def make_plan(features: Sequence[BoundFeature], inputs: Sequence[Input]) -> Plan:
    """The checked plan of some features' inputs. Its segment `i` is that of `features[i]`."""
    described: list[int] = []
    shapes = []
    converted = []  # kept alive while the kernel reads them
    for values, offsets, weights, shape, bag_size in inputs:
        if weights is not None:
            converted.append(plain_copy(weights, torch.float64))
        described += (
            values.data_ptr(),
            0 if offsets is None else offsets.data_ptr(),
            0 if weights is None else converted[-1].data_ptr(),
            values.numel(),
            math.prod(shape),
        )
        shapes.append((shape, bag_size, weights is not None))

    count = sum(described[packing.ID_COUNT :: packing.INPUT_FIELDS])
    declared, segments, blocks, bags, weighted = _outline(tuple(features), tuple(shapes))
    if count > MAX_IDS or bags > MAX_IDS:
        raise ValueError(
            f"{count:,} ids in {bags:,} bags in one call, for tables of one width; "
            f"the limit is {MAX_IDS:,} of each"
        )
    ids, bounds = np.empty(count, np.int64), np.empty(bags + 1, np.int64)
    gains = np.empty(count) if weighted else NO_GAINS
    fault, number, position, value = packing.pack(np.array(described), declared, ids, bounds, gains)
    if fault != packing.FINE:
        raise _error(fault, features[number], inputs[number], position, value)
    if (kept := bounds.item(-1)) < count:
        ids, gains = ids[:kept], gains[:kept]
    return Plan(ids, bounds, gains, segments, blocks, weighted)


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
        declared.append(
            (bound.length, has_padding, feature.padding_id or 0, combiner, length, _KEEP[feature.keep])
        )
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


def _error(kind: int, bound: BoundFeature, given: Input, position: int, value: int) -> Exception:
    feature = bound.feature
    where = f"feature {feature.name!r}:"
    if kind == packing.BAD_ID:
        advice = "declare it as padding if it is" if value < 0 else "add rows or hash the ids"
        return IndexError(
            f"{where} id {value} is outside table {feature.table!r} (rows 0..{bound.length - 1}); {advice}"
        )
    if kind == packing.TOO_LONG:
        return ValueError(
            f"{where} sequence {position} has {value} ids, but max_sequence_length is "
            f"{feature.max_sequence_length}; raise that, or declare keep='first' or 'last'"
        )
    if kind == packing.BAD_START:
        return ValueError(f"{where} offsets must start at 0, not {value}")
    if kind == packing.BAD_END:
        return ValueError(
            f"{where} offsets must end at the number of ids, {given.values.numel()}, not {value}"
        )
    return ValueError(f"{where} offsets must not decrease, but offsets[{position}] falls to {value}")
