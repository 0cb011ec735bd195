"""Keeps MindSpeed's own adaptor and ours out of one process. Both replace the same parts of Megatron."""

import re
import sys
from contextlib import AbstractContextManager
from typing import NoReturn

from mindspeed_npu.megatron.script.imports import around_imports

_ADAPTORS = re.compile(r"mindspeed(_llm|_mm)?(\.\w+)*\.megatron_adaptor(_v\d+)?")


def refuse_loaded() -> None:
    for name in filter(_ADAPTORS.fullmatch, list(sys.modules)):
        if sys.modules.get(name) is not None:
            _refuse(name)


def refusing_import() -> AbstractContextManager[None]:
    """While this is open, importing MindSpeed's adaptor fails before any of its code has run."""
    return around_imports(_ADAPTORS.fullmatch, _refuse)


def _refuse(name: str) -> NoReturn:
    # Not an ImportError, which scripts that also run without MindSpeed catch.
    raise RuntimeError(
        f"MindSpeed's adaptor ({name}) and mindspeed_npu would both patch Megatron. "
        f"Keep one: remove the import of {name}, also from the modules that the script imports"
    )
