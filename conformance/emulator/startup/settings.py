"""The settings of torch_npu that the stand-ins need."""

import os

# Kernels must launch on the calling thread, and memory must come from plain allocations. Triton's need a real chip.
_SETTINGS = {"TASK_QUEUE_ENABLE": "0", "ACL_OP_INIT_MODE": "1", "MINDSPEED_TRITON": "0"}


def apply_settings() -> None:
    """Overrides what launch scripts commonly set for speed on a device, and the stand-ins cannot follow."""
    os.environ.update(_SETTINGS)
    os.environ.pop("PER_STREAM_QUEUE", None)
    options = os.environ.get("PYTORCH_NPU_ALLOC_CONF", "").split(",")
    kept = [option for option in options if option and "expandable_segments" not in option]
    os.environ["PYTORCH_NPU_ALLOC_CONF"] = ",".join([*kept, "expandable_segments:False"])
