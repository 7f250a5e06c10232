"""The kernel that checks a call's ids and copies them into a plan."""

from typing import Any

import numpy as np
from numba import carray

from torchtpuemb._jit import inline, kernel, pointer
from torchtpuemb.plan.combiners import SUM, divisor, term

# What came for a feature: addresses of int64 ids and offsets and of float64 weights (0 for none), and sizes.
INPUT_FIELDS = 5
VALUES, OFFSETS, WEIGHTS, ID_COUNT, BAG_COUNT = range(INPUT_FIELDS)
# How the feature was declared.
LENGTH, HAS_PADDING, PADDING_ID, COMBINER, SEQUENCE_LENGTH, KEEP = range(6)
ANY_KEY = 0  # in place of the length of a keyed table
KEEP_ALL, KEEP_FIRST, KEEP_LAST = range(3)
# What can be wrong.
FINE, BAD_ID, BAD_START, BAD_END, BAD_ORDER, TOO_LONG = range(6)


@kernel
def pack(
    inputs: np.ndarray, declared: np.ndarray, ids: np.ndarray, offsets: np.ndarray, gains: np.ndarray
) -> Any:
    """Fill `offsets`, and `ids` and `gains` as far as the last offset. `gains` may be empty.

    Return (fault, feature, position, value) for the first thing that is wrong.
    """
    first = offsets[0] = 0
    for feature in range(len(declared)):
        given, spec = inputs[feature * INPUT_FIELDS :], declared[feature]
        start, length = offsets[first], spec[SEQUENCE_LENGTH]
        own_ids, own_gains = ids[start : start + given[ID_COUNT]], gains[start : start + given[ID_COUNT]]
        bounds = np.empty(given[BAG_COUNT] + 1, np.int64)

        fault, position, value = _copy_bounds(given, bounds)
        if fault == FINE:
            fault, position, value = _copy_ids(given, spec, own_ids, own_gains)
        if fault == FINE and spec[HAS_PADDING]:
            _drop(spec[PADDING_ID], own_ids, own_gains, bounds)
        if fault == FINE and length:
            fault, position, value = _place_sequences(spec, own_ids, bounds, offsets[first:])
        if fault != FINE:
            return fault, feature, position, value

        if not length:
            for bag in range(len(bounds)):
                offsets[first + bag] = start + bounds[bag]
            if len(gains) and spec[COMBINER] != SUM:
                _normalize(spec[COMBINER], own_gains, bounds)
        first += given[BAG_COUNT] * max(length, 1)
    return FINE, 0, 0, 0


@inline
def _copy_bounds(given: np.ndarray, bounds: np.ndarray) -> Any:
    if not given[OFFSETS]:
        size = given[ID_COUNT] // max(given[BAG_COUNT], 1)
        for bag in range(len(bounds)):
            bounds[bag] = bag * size
        return FINE, 0, 0
    offsets = carray(pointer(given[OFFSETS]), len(bounds), np.int64)
    previous = 0
    for bag in range(len(bounds)):
        bounds[bag] = offsets[bag]
        if bounds[bag] < previous or bounds[0] != 0:
            return BAD_ORDER if bag else BAD_START, bag, bounds[bag]
        previous = bounds[bag]
    return FINE if previous == given[ID_COUNT] else BAD_END, len(bounds) - 1, previous


@inline
def _copy_ids(given: np.ndarray, spec: np.ndarray, ids: np.ndarray, gains: np.ndarray) -> Any:
    values, length = carray(pointer(given[VALUES]), len(ids), np.int64), np.uint64(spec[LENGTH])
    weights = carray(pointer(given[WEIGHTS]), len(gains), np.float64)
    is_weighted = given[WEIGHTS] != 0
    for k in range(len(gains)):
        gains[k] = weights[k] if is_weighted else 1.0
    outside = 0
    for k in range(len(ids)):  # no early exit, so that it is vectorised
        value = ids[k] = values[k]
        outside += 1 if np.uint64(value) >= length else 0
    for k in range(len(ids) if outside and length != ANY_KEY else 0):
        if np.uint64(ids[k]) >= length and not (spec[HAS_PADDING] and ids[k] == spec[PADDING_ID]):
            return BAD_ID, k, ids[k]
    return FINE, 0, 0


@inline
def _drop(padding_id: int, ids: np.ndarray, gains: np.ndarray, bounds: np.ndarray) -> None:
    count = start = 0
    for bag in range(1, len(bounds)):
        for k in range(start, bounds[bag]):
            ids[count] = ids[k]
            if len(gains):
                gains[count] = gains[k]
            count += ids[k] != padding_id
        start, bounds[bag] = bounds[bag], count


@inline
def _place_sequences(spec: np.ndarray, ids: np.ndarray, bounds: np.ndarray, offsets: np.ndarray) -> Any:
    """Give each place of each sequence a bag of its own, with one id or none."""
    length, count = spec[SEQUENCE_LENGTH], 0
    for sequence in range(len(bounds) - 1):
        size = bounds[sequence + 1] - bounds[sequence]
        if size > length and spec[KEEP] == KEEP_ALL:
            return TOO_LONG, sequence, size
        start = bounds[sequence] + (max(size - length, 0) if spec[KEEP] == KEEP_LAST else 0)
        for place in range(length):
            if place < size:
                ids[count] = ids[start + place]
                count += 1
            offsets[sequence * length + place + 1] = offsets[0] + count
    return FINE, 0, 0


@inline
def _normalize(combiner: int, gains: np.ndarray, bounds: np.ndarray) -> None:
    for bag in range(len(bounds) - 1):
        total = 0.0
        for k in range(bounds[bag], bounds[bag + 1]):
            total += term(combiner, gains[k])
        scale = 0.0 if total == 0 else 1 / divisor(combiner, total, np.sqrt)
        for k in range(bounds[bag], bounds[bag + 1]):
            gains[k] *= scale
