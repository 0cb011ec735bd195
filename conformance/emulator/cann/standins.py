"""Builds the stand-in CANN libraries, and the start-up hook beside them, once for each installed torch-npu."""

import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from conformance.emulator.chips import CHIP_VARIABLE
from conformance.emulator.errors import EmulatorError

TORCH_NPU_VERSION = "2.13.0"
# The first holds all the code. The rest only depend on it, which is enough for dlsym to find it through them.
LIBRARIES = ("ascendcl", "hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel", "opapi", "mspti")
HOOK_KEEPER = "keep_hook"

_HERE = Path(__file__).resolve().parent
_STARTUP = _HERE.parent / "startup"
_CANN_HOMES = (Path("/usr/local/Ascend"), Path("~/Ascend"))
_CANN_PACKAGES = ("ascend-toolkit/latest", "nnae/latest", "nnrt/latest", "cann")


def cann_installed() -> bool:
    """Whether this machine has CANN's runtime library, whether or not its set_env.sh has been sourced."""
    folders = [Path(folder) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if folder]
    for variable in ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME"):
        if os.environ.get(variable):
            folders.append(Path(os.environ[variable], "lib64"))
    for home in _CANN_HOMES:
        folders += [Path(os.path.expanduser(home), name, "lib64") for name in _CANN_PACKAGES]
    return any(os.path.exists(folder / "libascendcl.so") for folder in folders)


def refuse_beside_cann() -> None:
    if cann_installed():
        raise EmulatorError(
            "CANN is installed here, so its stand-ins are never loaded: run on the device, or emulate on a machine "
            "or in a container without CANN."
        )


def built() -> Path:
    """The folder that holds the stand-ins. Any number of processes may ask at once."""
    refuse_beside_cann()
    vendor_library = _vendor_library()
    status = vendor_library.stat()
    digest = hashlib.sha256(f"{_HERE} {CHIP_VARIABLE} {vendor_library} {status.st_size} {status.st_mtime_ns}".encode())
    for source in (_HERE / "runtime.c", _HERE / "standins.py", _STARTUP / "keep_hook.c", _STARTUP / "sitecustomize.py"):
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "mindspeed-conformance"
    folder = cache / f"emulator-{digest.hexdigest()[:16]}"
    if folder.is_dir():
        return folder

    compiler = _compiler()
    try:
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=cache, prefix="building-")
    except OSError as error:
        raise EmulatorError(
            f"The emulator cannot write to {cache}: set XDG_CACHE_HOME to a folder of yours."
        ) from error
    with scratch:
        draft = Path(scratch.name, "draft")
        draft.mkdir()
        _build(draft, vendor_library, compiler)
        try:
            draft.rename(folder)  # Atomic, so nobody sees half a build.
        except OSError:
            if not folder.is_dir():  # Otherwise another process finished first.
                raise
    return folder


def _vendor_library() -> Path:
    if sys.platform != "linux":
        raise EmulatorError("torch-npu exists only for Linux: run the emulator in a Linux container or machine.")
    wanted = f"pip install torch=={TORCH_NPU_VERSION} torch-npu=={TORCH_NPU_VERSION}"
    spec = importlib.util.find_spec("torch_npu")
    if spec is None or spec.origin is None or importlib.util.find_spec("torch") is None:
        raise EmulatorError(f"The emulator needs torch-npu: run `{wanted}`.")
    torch, torch_npu = (importlib.metadata.version(name) for name in ("torch", "torch-npu"))
    if not all(re.match(rf"{re.escape(TORCH_NPU_VERSION)}(?!\d)", version) for version in (torch, torch_npu)):
        raise EmulatorError(f"The emulator cannot run on torch {torch} with torch-npu {torch_npu}: run `{wanted}`.")
    torch_folder = Path(str(importlib.metadata.distribution("torch").locate_file("torch")))
    if (torch_folder / "lib" / "libtorch_cuda.so").exists():
        raise EmulatorError(
            f"torch-npu cannot load beside a CUDA build of torch: run `pip install --force-reinstall "
            f"torch=={TORCH_NPU_VERSION} --index-url https://download.pytorch.org/whl/cpu`."
        )
    return Path(spec.origin).parent / "lib" / "libtorch_npu.so"


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CC", ""))
    for command in [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    raise EmulatorError("The emulator needs a C compiler: install gcc (`apt install gcc`), or name one in CC.")


def _source(vendor_library: Path) -> str:
    """runtime.c, and a definition for each other CANN function whose name the vendor's library holds."""
    written = (_HERE / "runtime.c").read_text()
    found = re.findall(rb"\0((?:acl|rt[A-Z]|Msprof|mspti[A-Z])\w+)(?=\0)", vendor_library.read_bytes())
    names = {name.decode().removesuffix("GetWorkspaceSize") for name in found} - set(re.findall(r"\w+", written))
    return written + "".join(
        f"{'KERNEL' if name.startswith('aclnn') else 'NOTHING'}({name})\n" for name in sorted(names)
    )


def _build(folder: Path, vendor_library: Path, compiler: list[str]) -> None:
    sources = {LIBRARIES[0]: _source(vendor_library), HOOK_KEEPER: (_STARTUP / f"{HOOK_KEEPER}.c").read_text()}
    for name in (*LIBRARIES, HOOK_KEEPER):
        links = ["-pthread"] if name in sources else ["-Wl,--no-as-needed", "-L.", f"-l{LIBRARIES[0]}"]
        result = subprocess.run(
            [*compiler, "-shared", "-fPIC", "-w", "-xc", "-", f"-Wl,-soname,lib{name}.so", f"-olib{name}.so", *links],
            input=sources.get(name, ""),
            cwd=folder,
            capture_output=True,
            text=True,
        )
        if result.returncode:
            reason = next((line for line in result.stderr.splitlines() if "error" in line), result.stderr.strip())
            raise EmulatorError(
                f"{compiler[0]} could not build the emulator ({reason}): install gcc and the C library's headers "
                "(`apt install gcc libc6-dev`)."
            )
    # The libraries stay off PYTHONPATH, where Python would take them for extension modules.
    (folder / "site").mkdir()
    start = f"\n\nstart({str(_HERE.parents[1])!r}, {CHIP_VARIABLE!r})\n"
    (folder / "site" / "sitecustomize.py").write_text((_STARTUP / "sitecustomize.py").read_text() + start)
