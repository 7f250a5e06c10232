"""The kernels that check a call's ids and copy them into a plan. Each task is some bags of one feature."""

from typing import Any

import numpy as np
from numba import carray, prange

from torchtpuemb._jit import copy_values, inline, kernel, pointer
from torchtpuemb._parallel import claim, claim_one, threaded
from torchtpuemb.plan.combiners import SUM, divisor, term

# What came for a feature in this call: the addresses of its int64 ids and offsets (0 for none), and a count.
_INPUT_FIELDS = 3
VALUES, OFFSETS, ID_COUNT = range(_INPUT_FIELDS)
# How the feature was declared, and what the shapes of the inputs say of it.
LENGTH, HAS_PADDING, PADDING_ID, COMBINER, SEQUENCE_LENGTH, KEEP, FIRST_BAG, BAG_COUNT, HAS_WEIGHTS = range(9)
ANY_KEY = 0  # in place of the length of a keyed table
KEEP_ALL, KEEP_FIRST, KEEP_LAST = range(3)
# What a task has done: where its ids begin, how many it kept, and its bags. The last row has the flags.
TASK_FIELDS = 4
START, KEPT, START_BAG, STOP_BAG = range(TASK_FIELDS)
IS_FAULTY, HAS_DROPPED = range(2)

IDS_PER_TASK = 1 << 14


@kernel
def _pack_tasks(thread: int, queues: np.ndarray, job: Any) -> None:
    """Fill `offsets`, `ids` and `gains`, which has the weights already and may be empty.

    Each task's ids begin where they would if none were dropped, so after a drop they need `close_gaps`.
    """
    inputs, declared, ids, offsets, gains, tasks = job
    first_tasks, first_ids = np.zeros((2, len(declared) + 1), np.int64)
    for feature in range(len(declared)):
        count = inputs[feature * _INPUT_FIELDS + ID_COUNT]
        first_tasks[feature + 1] = first_tasks[feature] + count // IDS_PER_TASK + 1
        first_ids[feature + 1] = first_ids[feature] + count
    offsets[0] = 0
    feature, number = claim(queues, thread, first_tasks)
    while feature >= 0:
        given, spec, task = (
            inputs[feature * _INPUT_FIELDS :],
            declared[feature],
            tasks[first_tasks[feature] + number],
        )
        own_tasks, places = first_tasks[feature + 1] - first_tasks[feature], max(spec[SEQUENCE_LENGTH], 1)
        first, stop = spec[BAG_COUNT] * number // own_tasks, spec[BAG_COUNT] * (number + 1) // own_tasks
        task[START_BAG], task[STOP_BAG] = spec[FIRST_BAG] + first * places, spec[FIRST_BAG] + stop * places
        bounds = np.empty(stop - first + 1, np.int64)
        skipped = _copy_bounds(given, spec, first, bounds)
        if skipped < 0:
            tasks[-1, IS_FAULTY] = True
        else:
            start, count = first_ids[feature] + skipped, bounds[-1]
            own = ids[start : start + count], gains[start : start + count], bounds
            ends = offsets[task[START_BAG] + 1 : task[STOP_BAG] + 1]
            task[START], task[KEPT] = start, _pack_bags(given, spec, skipped, own, ends, start)
            if task[KEPT] < count:
                tasks[-1, IS_FAULTY if task[KEPT] < 0 else HAS_DROPPED] = True
        feature, number = claim(queues, thread, first_tasks)


@threaded(_pack_tasks)
def pack(queues: np.ndarray, job: Any) -> None:
    for thread in prange(len(queues)):
        _pack_tasks(np.int64(thread), queues, job)


@inline
def _copy_bounds(given: np.ndarray, spec: np.ndarray, first: int, bounds: np.ndarray) -> int:
    """Write the bounds of the bags from `first` on, counted from 0. Return the ids before, or -1 if wrong."""
    if not given[OFFSETS]:
        size = given[ID_COUNT] // max(spec[BAG_COUNT], 1)
        for bag in range(len(bounds)):
            bounds[bag] = bag * size
        return first * size
    offsets = carray(pointer(given[OFFSETS]), spec[BAG_COUNT] + 1, np.int64)
    own, skipped = offsets[first:], offsets[first]
    for bag in range(len(bounds)):
        bounds[bag] = own[bag] - skipped
    faults = (offsets[0] != 0) + (offsets[-1] != given[ID_COUNT]) + (bounds[0] != 0)
    for bag in range(len(bounds) - 1):
        faults += bounds[bag + 1] < bounds[bag]
    return -1 if faults or not 0 <= skipped <= given[ID_COUNT] - bounds[-1] else skipped


@inline
def _pack_bags(
    given: np.ndarray, spec: np.ndarray, skipped: int, own: Any, ends: np.ndarray, start: int
) -> int:
    """Return how many ids are kept, or -1 if any is wrong."""
    ids, gains, bounds = own
    values, length = (
        carray(pointer(given[VALUES]), given[ID_COUNT], np.int64)[skipped:],
        np.uint64(spec[LENGTH]),
    )
    if not spec[HAS_WEIGHTS]:
        gains[:] = 1
    outside = 0
    if spec[HAS_PADDING]:
        outside = _copy_but_padding(values, spec, ids, gains, bounds)
    else:
        for k in range(len(ids)):  # no early exit, so that it is vectorised
            value = ids[k] = values[k]
            outside += 1 if np.uint64(value) >= length else 0
    if outside and length != ANY_KEY:
        return -1
    if spec[SEQUENCE_LENGTH]:
        return _place_sequences(spec, ids, bounds, ends, start)
    for bag in range(len(ends)):
        ends[bag] = start + bounds[bag + 1]
    if len(gains) and spec[COMBINER] != SUM:
        _normalize(spec[COMBINER], gains, bounds)
    return bounds[-1]


@inline
def _copy_but_padding(
    values: np.ndarray, spec: np.ndarray, ids: np.ndarray, gains: np.ndarray, bounds: np.ndarray
) -> int:
    """Return how many ids are outside the table. A loop for each bag would be mispredicted."""
    kept_before, count, outside = np.empty(len(ids) + 1, np.uint32), np.uint64(0), 0
    padding_id, length = spec[PADDING_ID], np.uint64(spec[LENGTH])
    for k in range(len(ids)):
        value = ids[count] = values[k]
        if len(gains):
            gains[count] = gains[k]
        kept_before[k], count = count, count + np.uint64(value != padding_id)
        outside += (np.uint64(value) >= length) & (value != padding_id)
    kept_before[-1] = count
    for bag in range(len(bounds)):
        bounds[bag] = kept_before[np.uint64(bounds[bag])]
    return outside


@inline
def _place_sequences(
    spec: np.ndarray, ids: np.ndarray, bounds: np.ndarray, ends: np.ndarray, start: int
) -> int:
    """Give each place of each sequence a bag, with one id or none. Return -1 if one is too long."""
    length, count = spec[SEQUENCE_LENGTH], 0
    for sequence in range(len(bounds) - 1):
        size = bounds[sequence + 1] - bounds[sequence]
        if size > length and spec[KEEP] == KEEP_ALL:
            return -1
        first = bounds[sequence] + (max(size - length, 0) if spec[KEEP] == KEEP_LAST else 0)
        for place in range(length):
            if place < size:
                ids[count] = ids[first + place]
                count += 1
            ends[sequence * length + place] = start + count
    return count


@inline
def _normalize(combiner: int, gains: np.ndarray, bounds: np.ndarray) -> None:
    for bag in range(len(bounds) - 1):
        total = 0.0
        for k in range(np.uint64(bounds[bag]), np.uint64(bounds[bag + 1])):
            total += term(combiner, np.float64(gains[k]))
        scale = 0.0 if total == 0 else 1 / divisor(combiner, total, np.sqrt)
        for k in range(np.uint64(bounds[bag]), np.uint64(bounds[bag + 1])):
            gains[k] *= scale


@kernel
def _close_tasks(thread: int, queues: np.ndarray, job: Any) -> None:
    """Copy each task's ids and gains so that they end at `stops[task]`, and move its offsets with them."""
    tasks, stops, offsets, ids, gains, new_ids, new_gains = job
    while True:
        number = claim_one(queues, thread, len(stops))
        if number < 0:
            return
        task = tasks[number]
        start, new_start, count = task[START], stops[number] - task[KEPT], task[KEPT]
        copy_values(ids[start : start + count], new_ids[new_start:])
        copy_values(gains[start : start + count], new_gains[new_start:])
        for bag in range(task[START_BAG], task[STOP_BAG]):
            offsets[bag + 1] += new_start - start


@threaded(_close_tasks)
def close_gaps(queues: np.ndarray, job: Any) -> None:
    for thread in prange(len(queues)):
        _close_tasks(np.int64(thread), queues, job)
