"""Kernels that cut a lookup or an update into tasks for the inner loop.

No two tasks write the same row, and each row's terms are added in the order of the input. So the result has
the same bits however many threads share the tasks. Tensors are given by address, and if their rows may
lie apart, as (address, bytes from row to row).

Each kernel takes one flat tuple, which is what Numba can hand to its threads. Each array in it costs a small
step a microsecond, so one holds all the `tensors`: the tables or their states, and then the blocks.
"""

from typing import Any

import numpy as np
from numba import prange

from torchtpuemb._jit import inline, kernel
from torchtpuemb._parallel import claim, threaded
from torchtpuemb.backends.cpu.inner_loop import call
from torchtpuemb.plan.distinct import bin_of, distinct
from torchtpuemb.plan.partition import id_at
from torchtpuemb.plan.plan import BAGS, BLOCK, COLUMN, FIRST_BAG, START, TABLE
from torchtpuemb.storage.rounding import salt_of

DENSE_WIDTH = 64  # a dense tensor is updated as rows of this width, and then one element at a time

_CHUNK = 256  # bags, or rows of a dense tensor, in one task
_COUNTING = np.arange(_CHUNK + 1)


@kernel
def _pool_tasks(thread: int, queues: np.ndarray, job: Any) -> None:
    """Sum each bag of a plan into its place in the blocks."""
    loop, ids, offsets, gains, segments, tensors, first_block, row_bytes, stored_bytes = job
    tables, blocks = tensors[:first_block], tensors[first_block:]
    # Threads share the work even if it is a few long bags.
    chunk = _CHUNK if len(queues) == 1 else min(_CHUNK, len(offsets) // (4 * len(queues)) + 1)
    first_tasks = np.zeros(len(segments) + 1, np.int64)
    for number in range(len(segments)):
        first_tasks[number + 1] = first_tasks[number] + (segments[number, BAGS] + chunk - 1) // chunk
    target = np.empty(2, np.int64)
    number, task = claim(queues, thread, first_tasks)
    while number >= 0:
        segment, done = segments[number], task * chunk
        target[0], target[1] = _first_bag(segment, blocks, row_bytes)
        target[0] += done * target[1]
        bags = min(chunk, segment[BAGS] - done), offsets[segment[FIRST_BAG] + done :]
        last_id = offsets[segment[FIRST_BAG] + segment[BAGS]] - 1
        terms = ids, last_id, tables[segment[TABLE]], stored_bytes, gains, len(gains)
        call(loop, (*bags, *terms, _COUNTING, target, 0, _COUNTING))
        number, task = claim(queues, thread, first_tasks)


@threaded(_pool_tasks)
def pool(queues: np.ndarray, job: Any) -> None:
    for thread in prange(len(queues)):
        _pool_tasks(np.int64(thread), queues, job)


@inline
def _first_bag(segment: np.ndarray, blocks: np.ndarray, row_bytes: int) -> tuple[int, int]:
    """The address of a segment's first vector, and the bytes from one to the next."""
    address, stride = blocks[2 * segment[BLOCK]], blocks[2 * segment[BLOCK] + 1]
    return address + segment[START] * stride + segment[COLUMN] * row_bytes, stride


@kernel
def _update_tasks(thread: int, queues: np.ndarray, job: Any) -> None:
    """Update the rows that a plan reads, from the gradient in the blocks. Skip tables whose address is 0.

    In half precision `roundings` has each table's rounding state, length, shard and shards. Else it is empty.
    """
    loop, ids, offsets, gains, segments, tensors, first_block, fields, _, scalars, roundings = job
    states = tensors[:first_block].reshape(-1, fields)
    counts = np.zeros(len(states), np.int64)
    for number in range(len(segments)):
        table, first = segments[number, TABLE], segments[number, FIRST_BAG]
        counts[table] += (offsets[first + segments[number, BAGS]] - offsets[first]) * (states[table, 0] != 0)
    first_tasks = np.zeros(len(states) + 1, np.int64)
    for item, count in enumerate(counts[::-1]):  # a table with many of the ids is split among threads, by id
        bins = min(len(queues), (2 * len(queues) * count + len(ids)) // (len(ids) + 1))
        first_tasks[item + 1] = first_tasks[item] + bins
    # All is the mirror image of the lookup, so each thread begins with the rows that it read last.
    thread = len(queues) - 1 - thread
    item, own_bin = claim(queues, thread, first_tasks)
    while item >= 0:
        table, bins = len(states) - 1 - item, first_tasks[item + 1] - first_tasks[item]
        own_ids, addresses, own_gains = _collect(job, table, counts[table], own_bin, bins)
        rows, positions = distinct(own_ids)
        starts, addresses, own_gains = _sort_by_row(positions, len(rows), addresses, own_gains)
        terms = addresses, len(addresses) - 1, 0, 1, own_gains, len(gains)
        salts = _salts(rows, roundings[table]) if len(roundings) else rows
        call(loop, (len(rows), starts, *terms, rows, states[table], scalars, salts))
        item, own_bin = claim(queues, thread, first_tasks)


@threaded(_update_tasks)
def update(queues: np.ndarray, job: Any) -> None:
    for thread in prange(len(queues)):
        _update_tasks(np.int64(thread), queues, job)


@inline
def _collect(job: Any, table: int, most: int, own_bin: int, bins: int) -> Any:
    """One bin of a table's ids, each with the address of its bag's gradient and its gain."""
    _, ids, offsets, gains, segments, tensors, first_block, _, row_bytes, _, _ = job
    blocks = tensors[first_block:]
    own_ids, addresses = np.empty(most, np.int64), np.empty(most, np.int64)
    own_gains = np.empty(most if len(gains) else 0, np.float64)
    count = np.uint64(0)
    for number in range(len(segments)):
        if segments[number, TABLE] != table:
            continue
        segment = segments[number]
        address, stride = _first_bag(segment, blocks, row_bytes)
        for bag in range(segment[FIRST_BAG], segment[FIRST_BAG] + segment[BAGS]):
            for k in range(np.uint64(offsets[bag]), np.uint64(offsets[bag + 1])):
                own_ids[count], addresses[count] = ids[k], address
                if len(gains):
                    own_gains[count] = gains[k]
                count += np.uint64(bins == 1 or bin_of(ids[k], bins) == np.uint64(own_bin))
            address += stride
    return own_ids[:count], addresses[:count], own_gains[:count]


@inline
def _salts(rows: np.ndarray, rounding: np.ndarray) -> np.ndarray:
    state, length, shard, shards = rounding[0], rounding[1], rounding[2], rounding[3]
    salts = np.empty_like(rows)
    for k in range(len(rows)):
        salts[k] = salt_of(state, length, id_at(rows[k], length, shard, shards) if shards > 1 else rows[k])
    return salts


@inline
def _sort_by_row(positions: np.ndarray, count: int, addresses: np.ndarray, gains: np.ndarray) -> Any:
    cursors = np.zeros(count + 2, np.int64)
    for k in range(len(positions)):
        cursors[np.uint64(positions[k] + 2)] += 1
    for row in range(count):
        cursors[row + 2] += cursors[row + 1]
    sorted_addresses, sorted_gains = np.empty_like(addresses), np.empty_like(gains)
    for k in range(len(positions)):
        cursor = np.uint64(positions[k] + 1)  # unsigned, which saves a check for negative indices
        place = np.uint64(cursors[cursor])
        cursors[cursor] += 1
        sorted_addresses[place] = addresses[k]
        if len(gains):
            sorted_gains[place] = gains[k]
    return cursors, sorted_addresses, sorted_gains


@kernel
def first_maxima(vectors: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """`Backend.first_maxima`, in one pass."""
    marks, dim = np.zeros(vectors.shape, np.bool_), vectors.shape[1]
    largest, places = np.empty(dim, vectors.dtype), np.empty(dim, np.int64)
    for bag in range(len(offsets) - 1):
        for k in range(offsets[bag], offsets[bag + 1]):
            for column in range(dim):
                value, best = vectors[k, column], largest[column]
                wins = (k == offsets[bag]) | (value > best) | (np.isnan(value) & ~np.isnan(best))
                largest[column], places[column] = (value, k) if wins else (best, places[column])
        for column in range(dim if offsets[bag] < offsets[bag + 1] else 0):
            marks[places[column], column] = True
    return marks


@kernel
def _dense_tasks(thread: int, queues: np.ndarray, job: Any) -> None:
    """Update contiguous tensors. Each row of `tensors` has a size, a gradient, a weight and its slots."""
    wide_loop, narrow_loop, tensors, itemsize, scalars = job
    first_tasks = np.zeros(len(tensors) + 1, np.int64)
    for number in range(len(tensors)):
        first_tasks[number + 1] = first_tasks[number] + tensors[number, 0] // (_CHUNK * DENSE_WIDTH) + 1
    targets, no_gains = np.empty((tensors.shape[1] - 2, 2), np.int64), np.empty(0, np.float64)
    number, task = claim(queues, thread, first_tasks)
    while number >= 0:
        done = task * _CHUNK * DENSE_WIDTH
        stop = min(done + _CHUNK * DENSE_WIDTH, tensors[number, 0])
        for loop, width in ((wide_loop, DENSE_WIDTH), (narrow_loop, 1)):
            count, start, stride = (stop - done) // width, done * itemsize, width * itemsize
            for state in range(len(targets)):
                targets[state, 0], targets[state, 1] = tensors[number, state + 2] + start, stride
            terms = _COUNTING, count - 1, tensors[number, 1] + start, stride, no_gains, 0
            call(loop, (count, _COUNTING, *terms, _COUNTING, targets, scalars, _COUNTING))
            done += count * width
        number, task = claim(queues, thread, first_tasks)


@threaded(_dense_tasks)
def update_dense(queues: np.ndarray, job: Any) -> None:
    for thread in prange(len(queues)):
        _dense_tasks(np.int64(thread), queues, job)
