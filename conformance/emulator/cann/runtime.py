"""This process's stand-in runtime: the Python side of runtime.c."""

import ctypes
from pathlib import Path

from conformance.emulator.cann.standins import LIBRARIES

_SIGNATURES = {
    "emulator_tick": ctypes.c_uint64,
    "emulator_known": ctypes.c_uint64,
    "emulator_allocator_known": ctypes.c_uint64,
}

# Keeps the interpreter lock during calls, which are short and on the hot path.
library: ctypes.PyDLL


def load(folder: Path) -> None:
    """Loads the stand-ins, so that torch_npu finds them already there when it asks for CANN."""
    global library
    library, *_ = [ctypes.PyDLL(str(folder / f"lib{name}.so"), ctypes.RTLD_GLOBAL) for name in LIBRARIES]
    for name, result in _SIGNATURES.items():
        getattr(library, name).restype = result


def counter(name: str) -> int:
    return ctypes.c_uint64.in_dll(library, f"emulator_{name}").value


class Mark:
    """A point in a stream's work, which other streams or the host can be made to follow."""

    def __init__(self, stream: int) -> None:
        self._library = library  # Still there when the interpreter shuts down.
        self._event = ctypes.c_void_p()
        library.aclrtCreateEventWithFlag(ctypes.byref(self._event))
        library.aclrtRecordEvent(self._event, ctypes.c_void_p(stream))

    def precede(self, stream: int) -> None:
        library.aclrtStreamWaitEvent(ctypes.c_void_p(stream), self._event)

    def __del__(self) -> None:
        self._library.aclrtDestroyEvent(self._event)
