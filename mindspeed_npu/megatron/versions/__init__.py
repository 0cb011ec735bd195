"""All that differs between releases of megatron-core. The rest of the adaptor is written for 0.16, and asks here.

Importing this file imports no Megatron.
"""

import re
import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec

TESTED = ("0.12.1", "0.16.1", "0.19.2")


@cache
def installed() -> str:
    """The release that is imported, which a source checkout has too."""
    if not (find_spec("megatron") and find_spec("megatron.core")):
        raise ImportError(
            f"mindspeed_npu.enable() needs megatron-core, installed or on PYTHONPATH. Tested: {', '.join(TESTED)}"
        )
    # Some releases append the commit of whichever repository they lie in.
    return str(import_module("megatron.core").__version__).partition("+")[0]


def warn_if_untested() -> None:
    if installed() not in TESTED:
        warnings.warn(
            f"mindspeed_npu is tested with megatron-core {', '.join(TESTED)}, and this is {installed()}. "
            "Run mindspeed-verify in this environment before you trust it",
            stacklevel=4,
        )


def is_0_12() -> bool:
    """The last release whose layers take their process groups from global state."""
    return tuple(map(int, re.findall(r"\d+", installed())[:2])) <= (0, 12)


def full_recompute() -> tuple[str, str]:
    """The owner and the name of the function that runs a block's layers under checkpoints."""
    module = "megatron.core.transformer.transformer_block"
    if hasattr(import_module(module), "checkpointed_forward"):
        return module, "checkpointed_forward"
    return f"{module}:TransformerBlock", "_checkpointed_forward"
