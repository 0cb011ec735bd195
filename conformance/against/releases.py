"""Which release a folder of sources is. Files are only read, since importing them would run them."""

import hashlib
import re
import shutil
import subprocess
from pathlib import Path

_VERSION = r"""^(?:__version__|version)\s*=\s*["']([\w.+!-]{1,40})["']"""
_SHA1_DIGITS = 40


def version_of(package: Path) -> str | None:
    """From the checkout's or the install's metadata."""
    root = package.parent
    if package.name == "megatron":
        text = _text(package / "core" / "package_info.py")
        parts = [re.findall(rf"^{part}\s*=\s*(\d+)", text, re.M) for part in ("MAJOR", "MINOR", "PATCH")]
        return ".".join(part[0] for part in parts) if all(parts) else None
    found = [
        match for name in ("setup.py", "pyproject.toml") for match in re.findall(_VERSION, _text(root / name), re.M)
    ]
    return next(iter(found + re.findall(r"^Version: ([\w.+!-]{1,40})$", _metadata(package), re.M)), None)


def commit_of(root: Path) -> str | None:
    """Only of a checkout's own repository, never of one that it lies in."""
    return _git(root, "rev-parse", "--verify", "HEAD")


def is_edited(package: Path) -> bool:
    """Whether a Python file of the package differs from its commit's. A fault there may not be upstream's."""
    listing = _git(package.parent, "ls-tree", "--full-tree", "-rz", "HEAD", package.name) or ""
    for blob, name in re.findall(r"100\d+ blob (\w+)\t([^\0]*\.py)\0", listing):
        path = package.parent / name
        if not path.is_file():
            return True
        source, algorithm = path.read_bytes(), "sha1" if len(blob) == _SHA1_DIGITS else "sha256"
        if hashlib.new(algorithm, b"blob %d\0%b" % (len(source), source)).hexdigest() != blob:
            return True
    return False


def digest_of(package: Path) -> str:
    """Tells apart sources that have no commit, since MindSpeed's version stays the same for years."""
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(_text(path).encode())
    return digest.hexdigest()


def megatrons_for(package: Path) -> list[str]:
    """The releases of Megatron that a MindSpeed says it is for. Empty if it does not say."""
    root = package.parent
    told = re.findall(r"git checkout core_[rv](0\.\d+(?:\.\d+)?)", _text(root / "README.md") + _metadata(package))
    told += re.findall(r"core_r(0\.\d+(?:\.\d+)?)", _git(root, "rev-parse", "--abbrev-ref", "HEAD") or "")
    # Its own version is Megatron's, from 0.6 on, but some branches never raised it.
    return list(dict.fromkeys(told or re.findall(r"^0\.(?:[6-9]|\d\d)\.\d+", version_of(package) or "")))


def _git(root: Path, *arguments: str) -> str | None:
    if not (root / ".git").exists() or not shutil.which("git"):
        return None
    # Unlike `status` and `describe --dirty`, `rev-parse` and `ls-tree` start no hook, filter or monitor.
    command = ["git", "--no-pager", f"--git-dir={root / '.git'}", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    return done.stdout.strip() if done.returncode == 0 else None


def _metadata(package: Path) -> str:
    return "".join(map(_text, sorted(package.parent.glob(f"{package.name}-*.dist-info/METADATA"))))


def _text(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(2**22)
