"""Checks what a user gets: the wheel and a git URL, each installed and used outside the checkout.

Nothing large is downloaded. Each environment links to this one's copies of the declared dependencies, and to nothing
else, so an import that is not declared fails here as it would there. The git URL installs the last commit.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parent.parent
PROJECT = "mindspeed-conformance"
PACKAGES = ("mindspeed_ref", "mindspeed_npu", "conformance")
CONTRACT = "master_weights/test_split.py::test_every_weight_at_every_rounding_boundary"
SECONDS = 900

IMPORTS = f"""
import sys, {", ".join(PACKAGES)}
assert all(sys.modules[name].__file__.startswith(sys.prefix) for name in {PACKAGES}), "the checkout was imported"
"""
# These load Megatron and all that the other commands need.
WIDER_IMPORTS = """
mindspeed_npu.enable(reuse_fp32_param=True, moe_grouped_gemm=True, fused_norm_linear=True, compress_activation="0")
import conformance.faults.command, conformance.job.plan, conformance.job.runner, conformance.training
from conformance import *
"""


class Installation:
    def __init__(self, folder: Path, source: str) -> None:
        self.folder = folder
        venv.create(folder, symlinks=True)
        self.packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(folder)}))
        pip = (sys.executable, "-m", "pip", "--python", folder / "bin/python")
        run(folder, *pip, "install", "--no-deps", "--no-compile", source)
        (project,) = metadata.distributions(name=PROJECT, path=[str(self.packages)])
        self._link_dependencies(project, linked=set())

    def run(self, program: str, *arguments: str) -> str:
        return run(self.folder, self.folder / "bin" / program, *arguments)

    def require_files(self, names: list[str]) -> None:
        if missing := [name for name in names if not (self.packages / name).is_file()]:
            sys.exit(f"{self.folder.name} lacks {', '.join(missing)}: see tool.setuptools in pyproject.toml")

    def _link_dependencies(self, needer: metadata.Distribution, linked: set[str], extra: str = "") -> None:
        for need in map(Requirement, needer.requires or []):
            if need.marker and not need.marker.evaluate({"extra": extra}):
                continue
            found = metadata.distribution(need.name)
            if not need.specifier.contains(found.version, prereleases=True):
                sys.exit(f"{needer.name} needs {need}, and {found.version} is installed")
            for wanted in ("", *need.extras):
                if (key := f"{canonicalize_name(need.name)}[{wanted}]") not in linked:
                    linked.add(key)
                    self._link_dependencies(found, linked, wanted)
            for name in {file.parts[0] for file in found.files or []} - {"..", "__pycache__"}:
                if not (self.packages / name).is_symlink():
                    (self.packages / name).symlink_to(str(found.locate_file(name)))


def run(folder: Path, *command: str | Path) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    ended = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=SECONDS)
    if ended.returncode:
        sys.exit(f"{ended.stdout}{ended.stderr}exit status {ended.returncode}: {' '.join(map(str, command))}")
    return ended.stdout


def listed(command: str, *arguments: str) -> list[str]:
    return run(ROOT, "git", command, "-z", *arguments).rstrip("\0").split("\0")


def check_wheel(scratch: Path) -> None:
    # From a copy, so that nothing left by an earlier build can stand in for a file that is not packaged.
    for name in listed("ls-files"):
        (scratch / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, scratch / "source" / name)
    run(scratch, sys.executable, "-m", "build", "--wheel", "--outdir", scratch, scratch / "source")
    (wheel,) = scratch.glob("*.whl")
    installed = Installation(scratch / "from the wheel", str(wheel))
    installed.require_files(listed("ls-files", *PACKAGES))
    installed.run("python", "-c", IMPORTS + WIDER_IMPORTS)
    installed.run("mindspeed-verify", "--device=cpu", "--contract", CONTRACT, "--json=gate.json", "--html=gate.html")
    report = json.loads((installed.folder / "gate.json").read_text())
    if report["verdict"] != "conforms" or report["headline"] not in (installed.folder / "gate.html").read_text("utf-8"):
        sys.exit(f"the installed gate's reports do not say that it conforms: {report['headline']}")
    print(f"{wheel.name}: {report['headline']}")


def check_git_url(scratch: Path) -> None:
    installed = Installation(scratch / "from git", f"git+{ROOT.as_uri()}")
    installed.require_files(listed("ls-tree", "-r", "--name-only", "HEAD", *PACKAGES))
    installed.run("python", "-c", IMPORTS)
    installed.run("mindspeed-verify", "job", "--help")
    print("git URL: every file is installed, and the command and the imports work.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        check_wheel(Path(temporary).resolve())
        check_git_url(Path(temporary).resolve())
