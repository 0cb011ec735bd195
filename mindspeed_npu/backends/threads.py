"""Spreads a compiled kernel over `torch.get_num_threads()` threads.

numba's own pools do not fit: the OpenMP one ends a forked child, and the built-in one aborts when two threads use it
at once. Compiled kernels release the GIL, so Python's threads serve.
"""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache, partial
from itertools import pairwise
from typing import TypeVar

import torch

R = TypeVar("R")

# Waking a thread costs about as much as a pass over this much memory.
_MIN_PART_BYTES = 1 << 20


def in_parts(work: Callable[[slice], R], count: int, item_bytes: int, multiple: int = 1) -> list[R]:
    """Calls `work` on slices that together cover `range(count)` once, side by side, and returns the results in order.

    `item_bytes` is the memory that one item reads and writes. Each slice starts at a multiple of `multiple`; how many
    there are depends on the thread count, so an item's result must not depend on its slice. `work` should call only
    compiled kernels, since torch's modes do not reach other threads. Any thread may call this, also from `work`.
    """
    threads, units = torch.get_num_threads(), -(-count // multiple)
    parts = min(threads, units, count * item_bytes // _MIN_PART_BYTES)
    if parts < 2:
        return [work(slice(0, count))]

    edges = [min(units * part // parts * multiple, count) for part in range(parts + 1)]
    results: list[Future[R]] = [Future() for _ in range(parts)]
    waiting: deque[tuple[Future[R], Callable[[], R]]] = deque(
        zip(results, (partial(work, slice(*ends)) for ends in pairwise(edges)), strict=True)
    )
    # The caller takes every part that no other thread has begun, so a busy pool cannot block it, nor one that
    # refuses work, as it does while the interpreter exits.
    helpers = []
    try:
        with suppress(RuntimeError):
            for _ in range(parts - 1):
                helpers.append(_pool(threads - 1).submit(_serve, waiting))
        _serve(waiting)
        wait(results)
    except BaseException:
        # An interrupt. The caller may free what `work` writes to, so no part may outlast this call.
        waiting.clear()
        wait([helper for helper in helpers if not helper.cancel()])
        raise
    return [result.result() for result in results]


def _serve(waiting: deque[tuple[Future[R], Callable[[], R]]]) -> None:
    while True:
        try:
            result, part = waiting.popleft()
        except IndexError:
            return
        try:
            value = part()
        except Exception as error:  # noqa: BLE001 - the caller raises it, once no thread is writing
            result.set_exception(error)
        else:
            del part  # the caller may count on its tensors being freed as soon as it drops them
            result.set_result(value)


@cache
def _pool(size: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size, thread_name_prefix="mindspeed-kernel")


# A forked child has none of its parent's threads.
os.register_at_fork(after_in_child=_pool.cache_clear)
