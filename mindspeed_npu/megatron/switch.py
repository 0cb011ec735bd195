"""Turns the adaptor on and off."""

import atexit
import logging
import sys
import warnings
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from itertools import chain
from typing import Any

from mindspeed_npu.megatron import active, script, versions
from mindspeed_npu.megatron.command_line import as_flags
from mindspeed_npu.megatron.features import FLAGS, Options
from mindspeed_npu.megatron.flags import dashed
from mindspeed_npu.megatron.flags.idle import IDLE, announce, announce_idle
from mindspeed_npu.megatron.flags.refused import refuse_unsupported
from mindspeed_npu.megatron.patches.determinism import deterministic
from mindspeed_npu.megatron.patches.device import choose_device
from mindspeed_npu.megatron.patches.table import patches_for
from mindspeed_npu.megatron.script import mindspeed

_logger = logging.getLogger("mindspeed_npu")
_applied = ExitStack()
_determinism = ExitStack()
# Undoing it imports part of torch, which is impossible once the interpreter shuts down.
atexit.register(_determinism.close)
_device: str | None = None


def turn_on(device: str, options: dict[str, Any]) -> None:
    global _applied, _device
    mindspeed.refuse_loaded()
    others = as_flags({name: value for name, value in options.items() if name not in FLAGS})
    refuse_unsupported(as_flags(options))
    chosen = Options.from_names(
        {name: value for name, value in options.items() if name in FLAGS or dashed(name) not in IDLE}
    )
    if device == "auto":
        _warn_of_hidden_npu()
    device = choose_device(device)
    if device != _device:
        turn_off()
        with ExitStack() as applied, warnings.catch_warnings():
            # Doing without these two is the point of the adaptor.
            warnings.filterwarnings("ignore", message=".*(Transformer Engine|Apex).* not installed")
            versions.warn_if_untested()
            for patch in chain(patches_for(device), script.patches_for(device, partial(turn_on, device))):
                applied.enter_context(patch.change())
            _applied, _device = applied.pop_all(), device
    active.replace(chosen)
    _determinism.close()
    if chosen.npu_deterministic:
        _determinism.enter_context(deterministic(device))
    on = ", ".join(name if value is True else f"{name}={value}" for name, value in chosen.given().items())
    announce(f"mindspeed_npu adapts Megatron to {device}; active: {on or 'no feature'}")
    announce_idle(others)


def turn_off() -> None:
    global _device
    _determinism.close()
    _applied.close()
    _device = None
    active.replace(Options())


def _warn_of_hidden_npu() -> None:
    """MindSpeed's adaptor imports torch_npu, so a script written for it may not."""
    if choose_device("auto") == "cpu" and "torch_npu" not in sys.modules and find_spec("torch_npu"):
        _logger.warning("torch_npu is installed but not loaded, so Megatron runs on the CPU; import torch_npu first")
