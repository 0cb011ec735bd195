"""Runs the codec beside the model: on a worker thread for the CPU, and on a side stream for an accelerator."""

import os
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch import Tensor

Stream = Any
# Blocks until the work is done, on the CPU, or orders the current stream after it.
Wait = Callable[[], object]

# Each waiting job holds its tensor uncompressed, so a slow worker has to hold the model back.
_MAX_BACKLOG = 4
_backlog: deque[Future[None]] = deque()


def current_stream(device: torch.device) -> Stream:
    """None on the CPU."""
    return None if device.type == "cpu" else torch.get_device_module(device).current_stream(device)


def can_overlap(device: torch.device) -> bool:
    """On a single core, a worker would only take turns with the model, while both held their tensors."""
    return device.type != "cpu" or not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) > 1


def start(work: Callable[[], None], tensor: Tensor, after: Collection[Stream], *others: Tensor) -> Wait:
    """Starts `work`, which reads or writes `tensor` and `others`, behind all that is queued on the streams `after`.

    They may be dropped at any time: their memory is not handed out again before the work is done.
    """
    if tensor.is_cpu:
        _shorten_backlog(_MAX_BACKLOG - 1)
        # Handed over in a list, so that the worker has let go of the tensor by the time it reports that it is done.
        future = _worker().submit(lambda box: box.pop()(), [work])
        _backlog.append(future)
        return future.result

    device, side = tensor.device, _side_stream(tensor.device)
    for stream in after:
        side.wait_stream(stream)
    for each in (tensor, *others):
        each.record_stream(side)
    with torch.get_device_module(device).stream(side):
        work()
    done = side.record_event()
    return lambda: current_stream(device).wait_event(done)


def finish() -> None:
    """Waits for the worker thread, and raises what it raised. Streams order their own work."""
    _shorten_backlog(0)


def forget_worker() -> None:
    """For a forked child, which has none of its parent's threads."""
    _worker.cache_clear()


def _shorten_backlog(length: int) -> None:
    while len(_backlog) > length:
        _backlog.popleft().result()


@cache
def _worker() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, thread_name_prefix="mindspeed-codec")


@cache
def _side_stream(device: torch.device) -> Stream:
    return torch.get_device_module(device).Stream(device)
