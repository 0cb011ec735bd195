"""Gives one script to the reader and to real bash, whose launcher only records its arguments."""

import shutil
import subprocess
from pathlib import Path

from conformance.job.launch import read_launch
from conformance.job.shell.unresolved import is_resolved, place

TRAIN = "torchrun --nproc_per_node 8 pretrain_gpt.py --bf16"
_HARMLESS = ("bash", "basename", "cat", "dirname", "env", "expr", "nohup", "realpath")


class Folder:
    """`path` must be the working folder."""

    def __init__(self, path: Path):
        self.path = path
        for name in ("bin", "sub"):
            (path / name).mkdir()
        for name in _HARMLESS:
            (path / "bin" / name).symlink_to(shutil.which(name))
        (path / "bin/torchrun").write_text(f"#!/bin/sh\nshift 4; printf '%s\\0' \"$@\" END >> '{path}/bin/calls'\n")
        (path / "bin/torchrun").chmod(0o755)
        (path / "conf.sh").write_text("C=here\n")
        (path / "sub/conf.sh").write_text("C=sub; return; C=late\n")
        self.environment = {"PATH": str(path / "bin"), "HOME": "/home/someone", "INHERITED": "7"}

    def read(self, script):
        data = script if isinstance(script, bytes) else script.replace("TRAIN", TRAIN).encode()
        (self.path / "job.sh").write_bytes(data)
        return read_launch(["@job.sh"], self.environment)

    def run(self):
        """The words of each launch in the script that was read last."""
        calls = self.path / "bin/calls"
        calls.write_text("")
        subprocess.run(["bash", "job.sh"], env=self.environment, input=b"", capture_output=True, timeout=60)
        return [["--bf16", *call.split("\0")[:-1]] for call in calls.read_text().split("END\0")[:-1]]


def doubts(launch):
    """Where the reader says that it may be wrong."""
    return [f"{place(word)}:" for word in launch.words if not is_resolved(word)] + launch.unresolved
