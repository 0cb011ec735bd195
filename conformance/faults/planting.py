"""Plants a fault without touching the installed package.

A folder at the head of the module search path holds a stand-in named `mindspeed_npu`. Importing it loads the real
package from its real place, with the edited files compiled from memory. Every process that inherits the path gets the
fault, and numba finds its cached kernels where it left them.
"""

import ast
import linecache
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import CodeType, ModuleType

from conformance.faults.fault import Edit
from conformance.run.settings import OURS

_STAND_IN = """\
from conformance.faults.planting import import_edited

import_edited({package!r}, {sources!r})
"""


class PlantingError(Exception):
    """The fault could not be planted. That is never a catch."""


def plant(edits: Sequence[Edit], folder: Path) -> None:
    """Makes `folder` plant the edits in any process that searches it first and has yet to import the package."""
    stand_in = _STAND_IN.format(package=str(_package_folder()), sources=edited_sources(edits))
    (folder / f"{OURS}.py").write_text(stand_in, encoding="utf-8")


def edited_sources(edits: Sequence[Edit]) -> dict[str, str]:
    """The new text of each edited module, by the module's name."""
    texts: dict[str, str] = {}
    for edit in edits:
        path = _package_folder() / edit.file
        if not path.is_file():
            raise PlantingError(f"{edit.file} is gone")
        before = texts.get(edit.file) or path.read_text(encoding="utf-8")
        if (count := before.count(edit.old)) != 1:
            raise PlantingError(f"{edit.file} has {edit.old!r} {count} times, and not once")
        texts[edit.file] = before.replace(edit.old, edit.new)
    for file, text in texts.items():
        _check(file, (_package_folder() / file).read_text(encoding="utf-8"), text)
    return {_module_name(file): text for file, text in texts.items()}


def import_edited(package: str, sources: Mapping[str, str]) -> None:
    """What the stand-in runs. The package that it leaves in `sys.modules` is what the import returns."""
    finder = _EditingFinder(sources)
    sys.meta_path.insert(0, finder)
    home = [str(Path(package).parent)]
    spec = finder.find_spec(OURS, home) or PathFinder.find_spec(OURS, home)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[OURS] = module_from_spec(spec)
    spec.loader.exec_module(module)


class _EditingFinder:
    def __init__(self, sources: Mapping[str, str]) -> None:
        self._sources = sources

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self._sources else None
        if spec is not None:
            spec.loader = _EditedLoader(name, str(spec.origin), self._sources[name])
        return spec


class _EditedLoader(SourceFileLoader):
    """Neither reads nor writes cached bytecode."""

    def __init__(self, name: str, path: str, source: str) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        # Triton reads a kernel's source back through inspect. An entry without a time is never refreshed from disk.
        linecache.cache[self.path] = (len(self._source), None, self._source.splitlines(keepends=True), self.path)
        return compile(self._source, self.path, "exec", dont_inherit=True)


def _check(file: str, before: str, after: str) -> None:
    try:
        compile(after, file, "exec", dont_inherit=True)
    except SyntaxError as error:
        raise PlantingError(f"{file} no longer compiles: {error}") from None
    old, new = ast.parse(before), ast.parse(after)
    if ast.dump(old) == ast.dump(new):
        raise PlantingError(f"the edit changes no code in {file}")
    # numba would serve a caller's cached code without the fault, or file code with it where later runs find it.
    if _compiled_kernels(old) != _compiled_kernels(new):
        raise PlantingError(f"the edit changes a compiled kernel of {file}, or moves it to another line")


def _compiled_kernels(module: ast.Module) -> list[str]:
    functions = [node for node in module.body if isinstance(node, ast.FunctionDef)]
    return [
        f"{function.lineno} {ast.dump(function)}"
        for function in functions
        if any(word in ast.unparse(mark) for mark in function.decorator_list for word in ("compiled", "jit"))
        and not ast.unparse(function.decorator_list[0]).startswith("triton.")
    ]


def _package_folder() -> Path:
    spec = find_spec(OURS)
    assert spec is not None
    return Path(str(spec.origin)).absolute().parent


def _module_name(file: str) -> str:
    return ".".join([OURS, *Path(file).with_suffix("").parts]).removesuffix(".__init__")
