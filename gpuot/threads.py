"""Runs GIL-free kernels on every core.

Numba's own `parallel=True` is, depending on the threading layer installed, unsafe either across
threads or across `fork`, and it cannot be interrupted. Plain Python threads have neither fault.
"""

import contextvars
import functools
import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Semaphore

from numba.core import config

THREADS: int = config.NUMBA_NUM_THREADS

# Work is counted in pairs of points, of which a core does a few billion a second.
WORTH_A_THREAD = 600_000
LONGEST_TASK = 50_000_000  # Ctrl-C is only seen between tasks
TASKS_PER_THREAD = 6


@functools.cache
def _pool() -> tuple[ThreadPoolExecutor, Semaphore]:
    """The helpers, and a count of those that are idle."""
    helpers = max(THREADS - 1, 1)
    return ThreadPoolExecutor(helpers, thread_name_prefix="gpuot"), Semaphore(helpers)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # threads do not survive a fork


def run(task: Callable[[int, int], object], units: int, work: float) -> None:
    """Call `task(start, stop)` on ranges that cover `units`, which together are `work` long."""
    tasks = max(work / LONGEST_TASK, min(work / WORTH_A_THREAD, TASKS_PER_THREAD * THREADS))
    count = min(units, int(tasks))
    if count <= 1:
        task(0, units)
        return
    pending = deque((units * k // count, units * (k + 1) // count) for k in range(count))

    def drain() -> None:
        while True:
            try:
                start, stop = pending.popleft()
            except IndexError:
                return
            task(start, stop)

    def assist() -> None:
        try:
            drain()
        finally:
            idle.release()

    (pool, idle), helpers = _pool(), list[Future[None]]()
    # Work queued behind a busy helper would hold its arrays until that one was done.
    while len(helpers) < min(THREADS, count) - 1 and idle.acquire(blocking=False):
        # A copy of the context carries NumPy's error state along.
        helpers.append(pool.submit(contextvars.copy_context().run, assist))
    try:
        drain()
    finally:
        pending.clear()
    for future in helpers:
        if future.cancel():
            idle.release()
        else:
            future.result()


def each[T, R](function: Callable[[T], R], items: Sequence[T], work: float) -> list[R]:
    """The function of every item, in order. Together they are `work` long."""
    results: dict[int, R] = {}

    def task(start: int, stop: int) -> None:
        for index in range(start, stop):
            results[index] = function(items[index])

    run(task, len(items), work)
    return [results[index] for index in range(len(items))]
