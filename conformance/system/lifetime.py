"""Ties a child of multiprocessing, and whatever it starts, to the life of its parent."""

import functools
import multiprocessing
import os
import subprocess


@functools.cache  # Keeps the guard's handle, which warns if it is dropped.
def lead_group_until_parent_ends() -> subprocess.Popen[bytes]:
    """Moves this process into a group of its own, with a guard that kills the group once the parent has gone.

    The guard is a process. A thread would get no turn if this process exited first, or hung with the GIL held.
    """
    parent = multiprocessing.parent_process()
    assert parent is not None
    os.setpgid(0, 0)
    # The sentinel is a pipe that reaches its end when the parent does.
    return subprocess.Popen(
        ["/bin/sh", "-c", "read line; kill -s KILL 0"],
        stdin=parent.sentinel,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
