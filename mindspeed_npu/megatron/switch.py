"""Turns the adaptor on and off."""

import atexit
import logging
import os
import sys
import warnings
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from itertools import chain
from typing import Any

import torch

from mindspeed_npu.megatron import script, seams, versions
from mindspeed_npu.megatron.determinism import deterministic
from mindspeed_npu.megatron.device import choose_device
from mindspeed_npu.megatron.options import Options
from mindspeed_npu.megatron.patches import patches_for
from mindspeed_npu.megatron.script import rival

_logger = logging.getLogger("mindspeed_npu")
_applied = ExitStack()
_determinism = ExitStack()
# Undoing it imports part of torch, which is impossible once the interpreter shuts down.
atexit.register(_determinism.close)
_device: str | None = None


def turn_on(device: str, options: dict[str, Any]) -> None:
    global _applied, _device
    rival.refuse_loaded()
    chosen = Options.from_names(options)
    if device == "auto":
        _warn_of_hidden_npu()
    device = choose_device(device)
    seams.check_present(chosen)
    if device != _device:
        turn_off()
        with ExitStack() as applied, warnings.catch_warnings():
            # Doing without these two is the point of the adaptor.
            warnings.filterwarnings("ignore", message=".*(Transformer Engine|Apex).* not installed")
            versions.warn_if_untested()
            for patch in chain(patches_for(device), script.patches_for(device, partial(turn_on, device))):
                applied.enter_context(patch.change())
            _applied, _device = applied.pop_all(), device
    seams.options = chosen
    _determinism.close()
    if chosen.npu_deterministic:
        _determinism.enter_context(deterministic(device))
    _announce(device, chosen)


def turn_off() -> None:
    global _device
    _determinism.close()
    _applied.close()
    _device, seams.options = None, Options()


def _warn_of_hidden_npu() -> None:
    """MindSpeed's adaptor imports torch_npu, so a script written for it may not."""
    if choose_device("auto") == "cpu" and "torch_npu" not in sys.modules and find_spec("torch_npu"):
        _logger.warning("torch_npu is installed but not loaded, so Megatron runs on the CPU; import torch_npu first")


def _announce(device: str, options: Options) -> None:
    rank = str(torch.distributed.get_rank()) if torch.distributed.is_initialized() else os.environ.get("RANK", "0")
    if rank != "0":
        return
    active = ", ".join(name if value is True else f"{name}={value}" for name, value in options.given().items())
    message = f"mindspeed_npu adapts Megatron to {device}; active: {active or 'no feature'}"
    if _logger.hasHandlers():
        _logger.info(message)
    else:
        print(message, file=sys.stderr)
