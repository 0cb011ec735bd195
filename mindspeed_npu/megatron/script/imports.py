"""Acts when a module is imported, without importing it."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Around = Callable[[str], AbstractContextManager[None]]


class _SurroundingLoader(Loader):
    def __init__(self, loader: Any, around: Around) -> None:
        self._loader, self._around = loader, around

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        # Nothing of this stays on the module, so a reload is an ordinary one.
        module.__loader__ = module.__spec__.loader = self._loader
        with self._around(module.__name__):
            self._loader.exec_module(module)


class _Finder(MetaPathFinder):
    def __init__(self, selects: Callable[[str], object], around: Around) -> None:
        self._selects, self._around = selects, around

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not self._selects(name):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                if spec.loader:
                    spec.loader = _SurroundingLoader(spec.loader, self._around)
                return spec
        return None


@contextmanager
def around_imports(selects: Callable[[str], object], around: Around) -> Iterator[None]:
    """While this is open, the code of each module whose name `selects` takes runs inside `around(name)`."""
    finder = _Finder(selects, around)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        # The list is gone if this is closed only as the interpreter shuts down.
        if finder in (sys.meta_path or ()):
            sys.meta_path.remove(finder)
