"""The body of the emulator's sitecustomize: arranges for the emulator to start when torch_npu is imported.

Every Python process under the emulator runs a copy of this file, so it imports little, and nothing of the project
until torch_npu is asked for.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType


class EmulatorFinder:
    """Wraps the import of torch_npu, which `import torch` also triggers."""

    def __init__(self, libraries: str, package: str) -> None:
        self.stand_in_libraries = libraries
        self.package = package

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch_npu" else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_emulated(module: ModuleType) -> None:
            self._import_package()
            from conformance.emulator.startup.bootstrap import emulating

            with emulating(self.stand_in_libraries):
                execute(module)

        spec.loader.exec_module = execute_emulated  # type: ignore[method-assign]
        return spec

    def _import_package(self) -> None:
        # By its path, since a script that runs elsewhere cannot see a checkout that is not installed.
        if "conformance" not in sys.modules:
            _run(importlib.machinery.PathFinder.find_spec("conformance", [os.path.dirname(self.package)]))


def _run(spec: importlib.machinery.ModuleSpec | None) -> None:
    if spec is not None and spec.loader is not None:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def start(package: str, chip_variable: str) -> None:
    """Installs the import hook, then runs the sitecustomize that this one hides."""
    here = os.path.dirname(os.path.abspath(__file__))
    hooked = any(hasattr(finder, "stand_in_libraries") for finder in sys.meta_path)  # By another copy.
    if os.environ.get(chip_variable) and not hooked:
        sys.meta_path.insert(0, EmulatorFinder(os.path.dirname(here), package))
    folders = [os.path.abspath(folder) for folder in sys.path]
    later = [folder for folder in folders[folders.index(here) :] if folder != here]
    _run(importlib.machinery.PathFinder.find_spec("sitecustomize", later))
