"""Running a kernel on torch's threads."""

import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from torchtpuemb._jit import inline, kernel, last_at_most

_ELEMENTS_PER_THREAD = 1 << 15  # below this, waking a thread costs more than it saves
_QUEUE_WORDS = 16  # so that no two threads count their tasks on one cache line
_EMPTIED = 8  # the word in which a thread counts the queues that it has found empty
_ONLY_PRANGE = dict.fromkeys(
    ("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion"), False
)
_launch = threading.Lock()
_is_forked = False


def _note_fork() -> None:
    global _is_forked
    _is_forked = True  # OpenMP's threads do not survive a fork, and Numba kills a child that asks for them


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def threads_for(elements: int) -> int:
    if _is_forked or elements < 2 * _ELEMENTS_PER_THREAD:
        return 1
    return min(elements // _ELEMENTS_PER_THREAD, torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


def _turn() -> contextlib.AbstractContextManager[Any]:
    """What lets a thread start others. Numba's fallback for OpenMP and TBB cannot be entered twice."""
    with contextlib.suppress(ValueError):  # no layer is chosen until the first start
        if numba.threading_layer() != "workqueue":
            return contextlib.nullcontext()
    return _launch


def threaded(share: Callable[..., None]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """For a kernel `(queues, *arguments)` whose `prange` calls `share(thread, queues, *arguments)`.

    The result is called with `(threads, *arguments)`. `queues` has a row for each thread, for `claim`.
    One thread runs its share directly: even an idle `prange` wakes the others, and is slow to compile.
    """

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        parallel = kernel(function, parallel=dict(_ONLY_PRANGE))

        def run(threads: int, *arguments: Any) -> None:
            queues = np.zeros((threads, _QUEUE_WORDS), np.int64)
            if threads == 1:
                return share(0, queues, *arguments)
            with _turn():
                torch_threads = torch.get_num_threads()
                numba.set_num_threads(min(torch_threads, numba.config.NUMBA_NUM_THREADS))
                parallel(queues, *arguments)
                # They share OpenMP, and Numba sets it at start-up.
                if torch.get_num_threads() != torch_threads:
                    torch.set_num_threads(torch_threads)

        return run

    return decorate


@intrinsic
def _next_task(_typing: Any, counter: Any) -> Any:
    """Add 1 to `counter[0]` atomically, and return what it was."""

    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        data = context.make_array(counter)(context, builder, values[0]).data
        return builder.atomic_rmw("add", data, ir.IntType(64)(1), "monotonic")

    return types.int64(counter), emit


@inline
def claim_one(queues: np.ndarray, thread: int, tasks: int) -> int:
    """One of `tasks` that no thread has taken, or -1.

    Each thread does its own share of them before it helps the others, so that rows are mostly updated by the
    core whose cache they were looked up into.
    """
    threads = len(queues)
    while queues[thread, _EMPTIED] < threads:
        owner = (thread + queues[thread, _EMPTIED]) % threads
        task = tasks * owner // threads + _next_task(queues[owner])
        if task < tasks * (owner + 1) // threads:
            return task
        queues[thread, _EMPTIED] += 1
    return -1


@inline
def claim(queues: np.ndarray, thread: int, first_tasks: np.ndarray) -> tuple[int, int]:
    """`claim_one` as (item, number among its tasks), where item `i` has the tasks `first_tasks[i:i + 2]`."""
    task = claim_one(queues, thread, first_tasks[-1])
    if task < 0:
        return -1, 0
    item = last_at_most(first_tasks, task, 0, len(first_tasks))
    return item, task - first_tasks[item]
