"""Kernels that cut a lookup or an update into tasks for the inner loop.

No two tasks write the same row, and each row's terms are added in the order of the input. So the result has
the same bits however many threads share the tasks. Tensors are given as (address, bytes from row to row).
"""

from typing import Any

import numpy as np
from numba import prange

from torchtpuemb._jit import inline
from torchtpuemb.engines.cpu.inner_loop import call
from torchtpuemb.engines.cpu.threads import claim, threaded
from torchtpuemb.plan.distinct import distinct, spread_bits
from torchtpuemb.plan.plan import BAGS, BLOCK, COLUMN, FIRST_BAG, ROW, TABLE

DENSE_WIDTH = 64  # a dense tensor is updated as rows of this width, and then one element at a time

_CHUNK = 256  # bags, or rows of a dense tensor, in one task
_COUNTING = np.arange(_CHUNK + 1)


@threaded
def pool(threads: int, loop: int, plan: Any, tables: np.ndarray, blocks: np.ndarray, row_bytes: int) -> None:
    """Sum each bag of `plan`, which is (ids, offsets, gains, segments), into `blocks`."""
    ids, offsets, gains, segments = plan
    # Threads share the work even if it is a few long bags.
    chunk = _CHUNK if threads == 1 else min(_CHUNK, len(offsets) // (4 * threads) + 1)
    first_tasks = np.zeros(len(segments) + 1, np.int64)
    for segment in range(len(segments)):
        first_tasks[segment + 1] = first_tasks[segment] + (segments[segment, BAGS] + chunk - 1) // chunk
    queue = np.zeros(1, np.int64)
    if threads == 1:
        _pool_tasks(queue, first_tasks, chunk, loop, ids, offsets, gains, segments, tables, blocks, row_bytes)
    else:
        for _ in prange(threads):
            _pool_tasks(
                queue, first_tasks, chunk, loop, ids, offsets, gains, segments, tables, blocks, row_bytes
            )


@inline
def _pool_tasks(
    queue: np.ndarray,
    first_tasks: np.ndarray,
    chunk: int,
    loop: int,
    ids: np.ndarray,
    offsets: np.ndarray,
    gains: np.ndarray,
    segments: np.ndarray,
    tables: np.ndarray,
    blocks: np.ndarray,
    row_bytes: int,
) -> None:
    target = np.empty(2, np.int64)
    number, part = claim(queue, first_tasks)
    while number >= 0:
        segment, done = segments[number], part * chunk
        first, count = segment[FIRST_BAG] + done, min(chunk, segment[BAGS] - done)
        table, block = tables[segment[TABLE]], blocks[segment[BLOCK]]
        target[0], target[1] = (
            block[0] + (segment[ROW] + done) * block[1] + segment[COLUMN] * row_bytes,
            block[1],
        )
        last_id = offsets[segment[FIRST_BAG] + segment[BAGS]] - 1
        call(
            loop,
            (
                count,
                offsets[first:],
                ids,
                last_id,
                table[0],
                table[1],
                gains,
                len(gains),
                _COUNTING,
                target,
                0,
            ),
        )
        number, part = claim(queue, first_tasks)


@threaded
def update(
    threads: int, loop: int, plan: Any, blocks: np.ndarray, row_bytes: int, states: np.ndarray, scalars: int
) -> None:
    """Update the rows that `plan` reads, from the gradient in `blocks`. Skip tables whose address is 0."""
    ids, offsets, gains, segments = plan
    counts = np.zeros(len(states), np.int64)
    for number in range(len(segments)):
        table, first = segments[number, TABLE], segments[number, FIRST_BAG]
        counts[table] += (offsets[first + segments[number, BAGS]] - offsets[first]) * (states[table, 0] != 0)
    first_tasks = np.zeros(len(states) + 1, np.int64)
    for table in range(len(states)):  # a table with many of the ids is split among threads, by id
        parts = min(threads, (2 * threads * counts[table] + len(ids)) // (len(ids) + 1))
        first_tasks[table + 1] = first_tasks[table] + parts
    queue = np.zeros(1, np.int64)
    if threads == 1:
        _update_tasks(
            queue,
            first_tasks,
            counts,
            loop,
            ids,
            offsets,
            gains,
            segments,
            blocks,
            row_bytes,
            states,
            scalars,
        )
    else:
        for _ in prange(threads):
            _update_tasks(
                queue,
                first_tasks,
                counts,
                loop,
                ids,
                offsets,
                gains,
                segments,
                blocks,
                row_bytes,
                states,
                scalars,
            )


@inline
def _update_tasks(
    queue: np.ndarray,
    first_tasks: np.ndarray,
    counts: np.ndarray,
    loop: int,
    ids: np.ndarray,
    offsets: np.ndarray,
    gains: np.ndarray,
    segments: np.ndarray,
    blocks: np.ndarray,
    row_bytes: int,
    states: np.ndarray,
    scalars: int,
) -> None:
    table, part = claim(queue, first_tasks)
    while table >= 0:
        parts = first_tasks[table + 1] - first_tasks[table]
        own_ids, sources, own_gains = _collect(
            table, part, parts, counts[table], ids, offsets, gains, segments, blocks, row_bytes
        )
        rows, groups = distinct(own_ids)
        starts, sources, own_gains = _sort_by_group(groups, len(rows), sources, own_gains)
        call(
            loop,
            (
                len(rows),
                starts,
                sources,
                len(sources) - 1,
                0,
                1,
                own_gains,
                len(gains),
                rows,
                states[table],
                scalars,
            ),
        )
        table, part = claim(queue, first_tasks)


@inline
def _collect(
    table: int,
    part: int,
    parts: int,
    most: int,
    ids: np.ndarray,
    offsets: np.ndarray,
    gains: np.ndarray,
    segments: np.ndarray,
    blocks: np.ndarray,
    row_bytes: int,
) -> Any:
    """One part of a table's ids, each with the address of its bag's gradient and its gain."""
    own_ids, sources = np.empty(most, np.int64), np.empty(most, np.int64)
    own_gains = np.empty(most if len(gains) else 0, np.float64)
    count = np.uint64(0)
    for number in range(len(segments)):
        if segments[number, TABLE] != table:
            continue
        segment = segments[number]
        stride = blocks[segment[BLOCK], 1]
        source = blocks[segment[BLOCK], 0] + segment[ROW] * stride + segment[COLUMN] * row_bytes
        for bag in range(segment[FIRST_BAG], segment[FIRST_BAG] + segment[BAGS]):
            for k in range(np.uint64(offsets[bag]), np.uint64(offsets[bag + 1])):
                own_ids[count], sources[count] = ids[k], source
                if len(gains):
                    own_gains[count] = gains[k]
                share = ((spread_bits(ids[k]) >> np.uint64(8)) & np.uint64(0xFFFF)) * np.uint64(
                    parts
                ) >> np.uint64(16)
                count += np.uint64(share == np.uint64(part))
            source += stride
    return own_ids[:count], sources[:count], own_gains[:count]


@inline
def _sort_by_group(groups: np.ndarray, count: int, sources: np.ndarray, gains: np.ndarray) -> Any:
    cursors = np.zeros(count + 2, np.int64)
    for k in range(len(groups)):
        cursors[np.uint64(groups[k] + 2)] += 1
    for group in range(count):
        cursors[group + 2] += cursors[group + 1]
    sorted_sources, sorted_gains = np.empty_like(sources), np.empty_like(gains)
    for k in range(len(groups)):
        cursor = np.uint64(groups[k] + 1)  # unsigned, which saves a check for negative indices
        place = np.uint64(cursors[cursor])
        cursors[cursor] += 1
        sorted_sources[place] = sources[k]
        if len(gains):
            sorted_gains[place] = gains[k]
    return cursors, sorted_sources, sorted_gains


@threaded
def update_dense(
    threads: int, loops: Any, sizes: np.ndarray, addresses: np.ndarray, itemsize: int, scalars: int
) -> None:
    """Update contiguous tensors. Each row of `addresses` has a gradient, a weight and its slots."""
    first_tasks = np.zeros(len(sizes) + 1, np.int64)
    for tensor in range(len(sizes)):
        first_tasks[tensor + 1] = first_tasks[tensor] + sizes[tensor] // (_CHUNK * DENSE_WIDTH) + 1
    queue, wide_loop, narrow_loop = np.zeros(1, np.int64), loops[0], loops[1]
    if threads == 1:
        _dense_tasks(queue, first_tasks, wide_loop, narrow_loop, sizes, addresses, itemsize, scalars)
    else:
        for _ in prange(threads):
            _dense_tasks(queue, first_tasks, wide_loop, narrow_loop, sizes, addresses, itemsize, scalars)


@inline
def _dense_tasks(
    queue: np.ndarray,
    first_tasks: np.ndarray,
    wide_loop: int,
    narrow_loop: int,
    sizes: np.ndarray,
    addresses: np.ndarray,
    itemsize: int,
    scalars: int,
) -> None:
    targets, no_gains = np.empty((addresses.shape[1] - 1, 2), np.int64), np.empty(0, np.float64)
    tensor, part = claim(queue, first_tasks)
    while tensor >= 0:
        done = part * _CHUNK * DENSE_WIDTH
        size = min(_CHUNK * DENSE_WIDTH, sizes[tensor] - done)
        for loop, width, count in (
            (wide_loop, DENSE_WIDTH, size // DENSE_WIDTH),
            (narrow_loop, 1, size % DENSE_WIDTH),
        ):
            for state in range(len(targets)):
                targets[state, 0], targets[state, 1] = (
                    addresses[tensor, state + 1] + done * itemsize,
                    width * itemsize,
                )
            gradient = addresses[tensor, 0] + done * itemsize
            call(
                loop,
                (
                    count,
                    _COUNTING,
                    _COUNTING,
                    count - 1,
                    gradient,
                    width * itemsize,
                    no_gains,
                    0,
                    _COUNTING,
                    targets,
                    scalars,
                ),
            )
            done += count * width
        tensor, part = claim(queue, first_tasks)
