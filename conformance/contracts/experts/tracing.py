"""Records in which order the experts' kernels run and their asynchronous collectives start and are waited for."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch.distributed as dist

from mindspeed_npu.backends import kernel_usage

_COLLECTIVES = {
    "all_to_all": "all_to_all_single",
    "all_gather": "all_gather_into_tensor",
    "reduce_scatter": "reduce_scatter_tensor",
}


class Trace:
    """The kernels that ran between two other events are listed by name, not in their order."""

    def __init__(self):
        self.events, self._seen = [], kernel_usage()

    def note(self, *events):
        before, self._seen = self._seen, kernel_usage()
        self.events += sorted(use.kernel.removeprefix("experts.") for use in (self._seen - before).elements())
        self.events += events

    def watching(self, name, collective):
        def start(*args, **kwargs):
            work = collective(*args, **kwargs)
            if not kwargs.get("async_op"):
                return work
            self.note(f"start {name}")
            return SimpleNamespace(wait=lambda: (self.note(f"wait {name}"), work.wait()))

        return start


@contextmanager
def tracing():
    trace = Trace()
    with ExitStack() as patches:
        for name, function in _COLLECTIVES.items():
            patches.enter_context(mock.patch.object(dist, function, trace.watching(name, getattr(dist, function))))
        yield trace
    trace.note()


def kernels_of(function):
    """The kernel calls that `function()` makes, and its result."""
    before = kernel_usage()
    result = function()
    return kernel_usage() - before, result
