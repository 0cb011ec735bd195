"""Turns the import of torch_npu into an emulated NPU. It starts no thread and no device, so the process can fork."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, TextIO, cast

from conformance.emulator.cann import runtime, standins
from conformance.emulator.startup.settings import apply_settings

_NO_CANN_WARNING = "Warning: ASCEND_HOME_PATH environment variable is not set."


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

    # These need torch_npu. Importing the models registers them.
    from conformance.emulator import hccl, models  # noqa: F401
    from conformance.emulator.dispatch import interception
    from conformance.emulator.startup import patches

    interception.install()
    hccl.install()
    patches.install()
