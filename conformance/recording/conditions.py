"""What shapes a run's results and shows in no tensor: its random draws and its arithmetic."""

import zlib

import torch
from torch import Tensor


class Draws:
    """Follows the default generators, whose states lie on the host."""

    def __init__(self) -> None:
        self._last: dict[torch.device, int] = {}
        # Megatron swaps states in and out, which draws nothing.
        self._seen: set[int] = set()

    def next_microbatch(self) -> None:
        self._last.clear()
        self._seen.clear()

    def since_last(self, device: torch.device) -> int:
        """A checksum of the states before and after, or 0 if nothing was drawn."""
        state: Tensor = (
            torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        )
        now = zlib.crc32(state.numpy().data)
        before, is_new = self._last.get(device, now), now not in self._seen
        self._last[device] = now
        self._seen.add(now)
        return before ^ now if is_new else 0


def arithmetic(device: torch.device, has_convolutions: bool) -> set[str]:
    """The coarser formats that products of fp32 tensors may go through now. Ascend's HF32 counts as TF32."""
    formats = {name_of(torch.get_autocast_dtype(device.type))} if torch.is_autocast_enabled(device.type) else set()
    if device.type == "cuda":
        matmul = torch.backends.cuda.matmul
        # From torch 2.9 on, asking the older flag raises once the newer has been set.
        is_coarse = matmul.fp32_precision == "tf32" if torch.__version__ >= "2.9" else matmul.allow_tf32
    else:
        is_coarse = device.type == "npu" and torch.get_device_module(device).matmul.allow_hf32
    # Both vendors round the operands of convolutions by default.
    return formats | {"tf32"} if is_coarse or (has_convolutions and device.type != "cpu") else formats


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
