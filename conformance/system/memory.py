"""How much memory this machine can still give."""

from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_bytes() -> int:
    """The available memory, or a container's limit where that is less."""
    available: int = psutil.virtual_memory().available
    for name in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            available = min(available, int(Path(name).read_text()))
    return available
