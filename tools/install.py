"""Installs the project into the environment that runs this script: `install.py [--megatron RELEASE] [EXTRA ...]`.

It installs the tested releases of torch, megatron-core and torch-npu. The exception is the extra `npu` on a machine
with CANN, where the environment borrows the stack that is installed, since that is what the user wants judged.
`install.py --borrow FOLDER` installs nothing, and borrows all from the virtual environment in that folder.
"""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MEGATRON = "0.16.1"
# For each tested megatron-core: the torch beside it, and what else goes with it. The first is Ascend clusters' stack.
STACKS = {"0.12.1": ("2.7.1", ["numpy==1.26.4"]), "0.16.1": ("2.13.0", []), "0.19.2": ("2.13.0", ["triton"])}
CPU_WHEELS = "https://download.pytorch.org/whl/cpu"
PIP_SECONDS = 3600
OWN_PACKAGES = sysconfig.get_path("purelib")
BORROWING = Path(OWN_PACKAGES, "installed_stack.pth")

# Run by other interpreters, without importing torch.
DESCRIBE_STACK = """
import importlib.util, json, site, sys
folders = [folder for folder in sys.path if folder in (*site.getsitepackages(), site.getusersitepackages())]
found = [name for name in ("torch", "torch_npu", "megatron") if importlib.util.find_spec(name)]
print(json.dumps({"version": sys.version_info[:2], "folders": folders, "found": found}))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megatron", choices=STACKS, default=MEGATRON, help="default: %(default)s")
    parser.add_argument("--borrow", type=Path, metavar="FOLDER")
    parser.add_argument("extras", nargs="*", metavar="EXTRA")
    arguments = parser.parse_args()
    if sys.version_info < (3, 10):  # noqa: UP036 - this runs before anything has checked
        sys.exit("Python 3.10 or later is needed: try `make PYTHON=python3.11`")
    if sys.prefix == sys.base_prefix:
        sys.exit("run this with the Python of a virtual environment, or use `make`")
    sys.path.insert(0, str(ROOT))
    from conformance.emulator import cann_installed

    if folder := arguments.borrow:
        borrow(describe(folder / "bin" / "python"), f"{folder}: use {folder}/bin/tox")
    elif "npu" in arguments.extras and cann_installed():
        borrow_installed_stack([extra for extra in arguments.extras if extra != "npu"])
    else:
        install_tested_stack(arguments.extras, arguments.megatron)


def install_tested_stack(extras: list[str], megatron: str) -> None:
    BORROWING.unlink(missing_ok=True)
    release, others = STACKS[megatron]
    torch = f"torch=={release}"
    # First, as it may refuse this Python. 0.12.1 declares CUDA libraries that training never imports.
    pip("--no-deps", f"megatron-core=={megatron}")
    # PyPI's torch for Linux is a CUDA build of several gigabytes, so try the CPU wheel first: on disk, then online.
    sources = (["--no-index"], ["--index-url", CPU_WHEELS, "--retries", "1", "--timeout", "15"])
    if not any(pip("--no-deps", *source, torch, optional=True) for source in sources):
        print("PyTorch's CPU wheel cannot be had here; installing the default build, which is larger.", flush=True)
    pins = [torch, *others, *([f"torch-npu=={release}"] if "npu" in extras else [])]
    pip("--no-deps", "--editable", str(ROOT))
    pip("--no-warn-conflicts", *requirements(extras, but=("megatron-core",)), *pins)


def borrow_installed_stack(extras: list[str]) -> None:
    stack = next((found for found in map(describe, other_interpreters()) if "torch_npu" in found["found"]), None)
    if stack is None:
        sys.exit("CANN is installed, but no Python on PATH has torch-npu: activate the environment that you train in")
    borrow(stack, "torch-npu: install tox in the environment that you train in")
    kept = ("torch", "megatron-core") if "megatron" in stack["found"] else ("torch",)
    # An earlier run, before set_env.sh was sourced, installed the tested releases. They would hide the borrowed ones.
    if hiding := [name for name in (*kept, "torch-npu", "numpy") if installed(name, [OWN_PACKAGES])]:
        pip("--yes", *hiding, action="uninstall")

    pip("--no-deps", "--editable", str(ROOT))
    wanted = requirements(extras, but=("torch", "megatron-core"))
    # CANN's own Python tools are built against the installed numpy.
    held = [f"{name}=={found.version}" for name in ("torch", "numpy") for found in installed(name, stack["folders"])]
    if "megatron" not in stack["found"]:
        wanted.append(f"megatron-core=={MEGATRON}")
    pip(*wanted, *held)


def borrow(stack: dict[str, list[str]], owner_and_advice: str) -> None:
    """What this environment has of its own comes first."""
    if tuple(stack.get("version", ())) != sys.version_info[:2]:
        sys.exit(f"tox runs on another Python than {owner_and_advice}")
    BORROWING.write_text("".join(f"import site; site.addsitedir({folder!r})\n" for folder in stack["folders"]))


def requirements(extras: list[str], but: tuple[str, ...]) -> list[str]:
    """Of the installed project, with these extras."""
    (project,) = installed("mindspeed-conformance", [OWN_PACKAGES])
    if unknown := set(extras) - set(project.metadata.get_all("Provides-Extra", [])):
        sys.exit(f"there is no extra named {', '.join(sorted(unknown))}")
    wanted = []
    for need in project.requires or []:
        name, _, extra = need.partition("; extra == ")
        if (not extra or extra.strip('"') in extras) and not name.startswith(but):
            wanted.append(name)
    return wanted


def installed(name: str, folders: list[str]) -> list[metadata.Distribution]:
    """The release that an import from these folders would get, if any."""
    return list(metadata.distributions(name=name, path=folders))[:1]


def other_interpreters() -> list[Path]:
    candidates = [Path(folder, "python3") for folder in os.get_exec_path()]
    return [path for path in candidates if os.access(path, os.X_OK) and path.parent != Path(sys.executable).parent]


def describe(interpreter: Path) -> dict[str, list[str]]:
    answer = subprocess.run([interpreter, "-c", DESCRIBE_STACK], capture_output=True, text=True, timeout=60)
    return json.loads(answer.stdout.splitlines()[-1]) if answer.returncode == 0 else {"found": []}


def pip(*arguments: str, action: str = "install", optional: bool = False) -> bool:
    command = [sys.executable, "-m", "pip", action, "--quiet", *arguments]
    status = subprocess.run(command, capture_output=optional, timeout=PIP_SECONDS).returncode
    if status and not optional:
        sys.exit(status)
    return status == 0


if __name__ == "__main__":
    main()
