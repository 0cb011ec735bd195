"""`tox -e mindspeed -- PATH [OPTIONS]`: the gate on that MindSpeed, and the Megatron-LM that it needs.

MindSpeed imports megatron.training, which older wheels lack. Without --megatron or a checkout on PYTHONPATH, the
release that this MindSpeed names is cloned into the environment.
"""

import subprocess
import sys
from pathlib import Path

from conformance import cli
from conformance.against import AgainstError, releases, resolve

MEGATRON_LM = "https://github.com/NVIDIA/Megatron-LM.git"
CLONE_SECONDS = 900


def main(arguments: list[str]) -> int:
    if not arguments or arguments[0].startswith("-"):
        print("usage: tox -e mindspeed -- PATH [options of mindspeed-verify]", file=sys.stderr)
        return 2
    given = any(word.partition("=")[0] == "--megatron" for word in arguments)
    return cli.main(["--against", *arguments, *([] if given else megatron_for(Path(arguments[0])))])


def megatron_for(mindspeed: Path) -> list[str]:
    """Nothing where the gate finds one by itself, or will say what is wrong."""
    try:
        resolve([mindspeed])
    except AgainstError:
        for release in releases.megatrons_for(mindspeed / "mindspeed")[:1]:
            folder = Path(sys.prefix, f"Megatron-LM-{release}")
            clone = ["git", "clone", "--quiet", "--depth=1", f"--branch=core_v{release}", MEGATRON_LM, str(folder)]
            if folder.exists() or subprocess.run(clone, timeout=CLONE_SECONDS).returncode == 0:
                return ["--megatron", str(folder)]
    return []


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
