"""Turns the import of torch_npu into an emulated NPU. It starts no thread and no device, so the process can fork."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, TextIO, cast

from conformance.emulator import runtime, standins

# Kernels must launch on the calling thread, and memory must come from plain allocations. Triton's need a real chip.
_SETTINGS = {"TASK_QUEUE_ENABLE": "0", "ACL_OP_INIT_MODE": "1", "MINDSPEED_TRITON": "0"}
_NO_CANN_WARNING = "Warning: ASCEND_HOME_PATH environment variable is not set."


def apply_settings() -> None:
    """Overrides what launch scripts commonly set for speed on a device, and the stand-ins cannot follow."""
    os.environ.update(_SETTINGS)
    os.environ.pop("PER_STREAM_QUEUE", None)
    options = os.environ.get("PYTORCH_NPU_ALLOC_CONF", "").split(",")
    kept = [option for option in options if option and "expandable_segments" not in option]
    os.environ["PYTORCH_NPU_ALLOC_CONF"] = ",".join([*kept, "expandable_segments:False"])


class _WithoutTheWarning:
    """A stream that passes on all but one line. Loggers that the import sets up keep it, so it goes on working."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._dropping = False

    def write(self, text: str) -> int:
        ends_dropped_line, self._dropping = self._dropping and text == "\n", text == _NO_CANN_WARNING
        return len(text) if ends_dropped_line or self._dropping else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def _without_variable(name: str) -> Iterator[None]:
    value = os.environ.pop(name, None)
    try:
        yield
    finally:
        if value is not None:
            os.environ[name] = value


@contextmanager
def emulating(libraries: str) -> Iterator[None]:
    """Surrounds the execution of torch_npu's `__init__`."""
    standins.refuse_beside_cann()
    runtime.load(Path(libraries))
    apply_settings()
    # If torch_npu saw LD_PRELOAD, it would warn, and change how it looks CANN's functions up.
    with redirect_stdout(cast(TextIO, _WithoutTheWarning(sys.stdout))), _without_variable("LD_PRELOAD"):
        yield

    from conformance.emulator import hccl, hooks, interception

    interception.install()
    hccl.install()
    hooks.install()
