"""Imports the user's MindSpeed, which runs its code. Only child processes do this: it patches torch for good."""

import json
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

from conformance.against.checkout import PACKAGES_VARIABLE
from conformance.against.errors import AgainstError, NoStandInError, why_not_checked
from conformance.emulator import active_chip, cann_installed


def load(flags: Sequence[str] = (), *, adaptor: bool = True) -> None:
    """In a process with `Against.environment()`: puts the stand-ins in place and imports the adaptor for `flags`.

    MindSpeed reads its flags from `sys.argv`, on import and later, so they stay there. It patches once in a process.
    With `adaptor=False` its packages become importable, and the caller's script imports the adaptor.
    """
    if PACKAGES_VARIABLE not in os.environ:
        raise AgainstError("load() needs a process that was started with Against.environment().")
    roots = json.loads(os.environ[PACKAGES_VARIABLE])
    sys.dont_write_bytecode = True
    sys.argv[1:] = flags
    try:
        if not any(isinstance(finder, _Packages) for finder in sys.meta_path):
            sys.meta_path.insert(0, _Packages(roots))
            _replace_graph_compiler()
            _replace_acl()
            if "mindspeed_llm" in roots:
                _replace_datasets()
            _replace_builds()
        if adaptor:
            import_module("mindspeed_llm" if "mindspeed_llm" in roots else "mindspeed.megatron_adaptor")
    except ImportError as error:
        if reason := why_not_checked(error):
            raise AgainstError(reason) from error
        raise


class _Packages:
    """Finds only these packages in their folders. On `sys.path`, their neighbours would hide ours: tools, or torch."""

    def __init__(self, roots: dict[str, str]) -> None:
        self._roots = roots

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._roots[name]]) if name in self._roots else None


class _NoGraphCompiler:
    """torchair links to CANN's graph libraries. In training, MindSpeed only registers converters with it."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if _is_torchair(name) else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = MagicMock(__path__=[], __spec__=spec, __name__=spec.name)
        module.get_npu_backend.side_effect = NoStandInError("torchair, which compiles graphs, has no stand-in.")
        return module

    def exec_module(self, module: ModuleType) -> None:
        pass


def _is_torchair(name: str) -> bool:
    return name.partition(".")[0] == "torchair"


def _replace_graph_compiler() -> None:
    if find_spec("torch_npu"):
        import_module("torch")
        import_module("torch_npu")  # It enters its own torchair in sys.modules.
    if cann_installed() and "torchair" in sys.modules:
        return
    for name in list(filter(_is_torchair, sys.modules)):
        del sys.modules[name]
    sys.meta_path.insert(0, _NoGraphCompiler())


def _replace_acl() -> None:
    """CANN's Python binding, which MindSpeed-LLM asks for the chip's name."""
    if active_chip() and not find_spec("acl"):
        acl = sys.modules["acl"] = module_from_spec(ModuleSpec("acl", None))
        vars(acl).update(get_soc_name=lambda: import_module("torch").npu.get_device_name())


def _replace_datasets() -> None:
    """MindSpeed-LLM always imports it, to prepare data. A check has samples of its own."""
    if not find_spec("datasets"):
        lacking = MagicMock(side_effect=NoStandInError("Install datasets beside mindspeed-verify."))
        datasets = sys.modules["datasets"] = module_from_spec(ModuleSpec("datasets", None))
        vars(datasets).update(dict.fromkeys(("load_dataset", "concatenate_datasets", "interleave_datasets"), lacking))


def _replace_builds() -> None:
    """On a card too, since we compile nothing of MindSpeed's."""
    from torch.utils import cpp_extension

    from conformance.against.extensions import Extension

    def build(name: str, *_: object, **__: object) -> Extension:
        return Extension(name)

    def load_built(builder: Any, *_: object, **__: object) -> Extension:
        return Extension(builder.name)

    vars(cpp_extension).update(load=build, load_inline=build)
    # The builders look for CANN's and NNAL's headers before they get that far.
    if not find_spec("mindspeed.op_builder"):
        return
    package = import_module("mindspeed.op_builder")
    for module, name in (("builder", "MindSpeedOpBuilder"), ("atb_builder", "AtbOpBuilder")):
        split = hasattr(package, "__path__") and find_spec(f".{module}", package.__name__)
        if builder := getattr(import_module(f".{module}", package.__name__) if split else package, name, None):
            builder.load = load_built
