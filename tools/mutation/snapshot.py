"""A frozen copy of the checkout, in which the package is probed or mutated.

Edits are planted as bytecode. So every process gets them, whatever its search path, while the source stays as it was
for tests that read it, and for numba, whose cache is tied to the source file.
"""

import ast
import marshal
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import MAGIC_NUMBER, cache_from_source
from pathlib import Path

# PEP 552: bytecode that is not checked against its source, and then the hash that nobody checks.
_UNCHECKED = (0b01).to_bytes(4, "little") + bytes(8)


class Snapshot:
    def __init__(self, folder: Path) -> None:
        self.root = folder / "checkout"
        self.package = self.root / "mindspeed_npu"
        self._unedited = folder / "unedited"

    def take(self, checkout: Path) -> None:
        """Copies what git tracks, unless an earlier run has."""
        if self._unedited.exists():  # that run was killed with an edit in place
            self._restore()
        if self.root.exists():
            return
        partial = self.root.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        listing = subprocess.check_output(["git", "ls-files", "-coz", "--exclude-standard"], cwd=checkout, text=True)
        for name in listing.split("\0"):
            if (checkout / name).is_file():
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(checkout / name, partial / name)
        partial.rename(self.root)

    def source(self, file: str) -> str:
        return (self.package / file).read_text("utf-8")

    @contextmanager
    def probing(self, modules: dict[str, ast.Module]) -> Iterator[None]:
        """Kernels that are compiled meanwhile stay in the cache: they have no probes."""
        try:
            for file, module in modules.items():
                self._write_bytecode(file, module)
            yield
        finally:
            for file in modules:
                self._bytecode(file).unlink(missing_ok=True)

    @contextmanager
    def mutating(self, file: str, source: str, *, recompile: bool) -> Iterator[None]:
        """Nothing that is written into the package meanwhile is kept, so no cache holds on to the mutant."""
        self.package.rename(self._unedited)
        try:
            shutil.copytree(self._unedited, self.package)
            self._write_bytecode(file, source)
            if recompile:
                self._forget_kernels_that_use(self.package / file)
            if "@triton.jit" in source:
                (self.package / file).write_text(source, "utf-8")  # Triton compiles the text
            yield
        finally:
            self._restore()

    def _forget_kernels_that_use(self, changed: Path) -> None:
        others = {path: path.read_text("utf-8") for path in self.package.rglob("*.py")}
        pending = [changed]
        while pending:
            path = pending.pop()
            for index in path.parent.glob(f"__pycache__/{path.stem}.*.nbi"):
                index.unlink()
            parent = ".".join(path.parent.relative_to(self.root).parts)
            imports = re.compile(rf"{parent}(\.| import (\([^)]*|.*)\b){path.stem}\b")
            users = [other for other, source in others.items() if imports.search(source)]
            others = {other: source for other, source in others.items() if other not in users}
            pending += users

    def _write_bytecode(self, file: str, source: str | ast.Module) -> None:
        code = compile(source, self.package / file, "exec", dont_inherit=True)
        self._bytecode(file).parent.mkdir(exist_ok=True)
        self._bytecode(file).write_bytes(MAGIC_NUMBER + _UNCHECKED + marshal.dumps(code))

    def _bytecode(self, file: str) -> Path:
        return Path(cache_from_source(str(self.package / file)))

    def _restore(self) -> None:
        shutil.rmtree(self.package, ignore_errors=True)
        self._unedited.rename(self.package)
