"""What a block leaves alive on one device."""

from contextlib import contextmanager

import torch

from conformance.meters import NewStorages, collect_garbage
from mindspeed_npu.backends.codec.tiled import trim_drafts


@contextmanager
def device_growth(device):
    """Yields a function for the bytes, to be called inside the block or later.

    An accelerator's allocator is asked, since swapped memory looks like its storage and is the host's.
    """
    if device.type == "cpu":
        with NewStorages() as made:
            yield made.live_bytes
    else:
        before = _requested_bytes(device)
        yield lambda: _requested_bytes(device) - before


def _requested_bytes(device):
    module = torch.get_device_module(device)
    collect_garbage()
    # Memory that a side stream has used is taken back only once that stream is known to be done.
    module.synchronize()
    trim_drafts()  # As the next call of the codec would.
    module.empty_cache()
    return module.memory_stats()["requested_bytes.all.current"]
