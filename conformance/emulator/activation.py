"""Turns the import of torch_npu into an emulated NPU. It starts no thread and no device, so the process can fork."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from conformance.emulator import runtime, standins

# Kernels must launch on the calling thread, and memory must come from plain allocations.
_SETTINGS = {"TASK_QUEUE_ENABLE": "0", "ACL_OP_INIT_MODE": "1"}
_NO_CANN_WARNING = "Warning: ASCEND_HOME_PATH environment variable is not set.\n"


def apply_settings() -> None:
    """Overrides what launch scripts commonly set for speed on a device, and the stand-ins cannot follow."""
    os.environ.update(_SETTINGS)
    os.environ.pop("PER_STREAM_QUEUE", None)
    options = os.environ.get("PYTORCH_NPU_ALLOC_CONF", "").split(",")
    kept = [option for option in options if option and "expandable_segments" not in option]
    os.environ["PYTORCH_NPU_ALLOC_CONF"] = ",".join([*kept, "expandable_segments:False"])


@contextmanager
def emulating(libraries: str) -> Iterator[None]:
    """Surrounds the execution of torch_npu's `__init__`."""
    standins.refuse_beside_cann()
    runtime.load(Path(libraries))
    apply_settings()
    printed = io.StringIO()
    try:
        with redirect_stdout(printed):
            yield
    finally:
        if rest := printed.getvalue().replace(_NO_CANN_WARNING, ""):
            sys.stdout.write(rest)

    from conformance.emulator import hccl, hooks, interception

    interception.install()
    hccl.install()
    hooks.install()
