"""No card has vouched for the Triton kernels, so each family shows on each device that it agrees with the host."""

from collections.abc import Callable
from functools import cache

import torch
import triton

from mindspeed_npu.backends.ascend_operators import A2, A3, A5, chip_of
from mindspeed_npu.backends.triton_switch import VARIABLE

Finding = Callable[[torch.device], str | None]


def tried(family: str, first_disagreement: Finding) -> Finding:
    """Makes the objection of a family's kernels to a device: a reason if the card is too old, and else None.

    Its first call for a device runs the trial, which names the first wrong result. It raises if the kernels should
    work there and do not. No tensor of the caller's has been touched by then.
    """

    @cache
    def objection(device: torch.device) -> str | None:
        if device.type == "npu" and chip_of(device) not in (A2, A3, A5):
            return "Triton needs an Atlas A2, A3 or 950"
        if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
            return "Triton needs compute capability 8.0"
        ours, advice = f"our {family} kernels", f"Set {VARIABLE}=0 to run without them"
        try:
            # The first call may come from anywhere in a training step.
            with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
                wrong = first_disagreement(device)
        except Exception as error:
            raise RuntimeError(f"Triton {triton.__version__} cannot run {ours} on {device}. {advice}") from error
        if wrong:
            raise RuntimeError(f"With Triton {triton.__version__} on {device}, {ours} get {wrong} wrong. {advice}")
        return None

    return objection
