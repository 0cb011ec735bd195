"""All that differs between releases of megatron-core. The rest of the adaptor is written for 0.16, and asks here.

Importing this file imports no Megatron.
"""

import re
import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from mindspeed_npu.megatron.patching import instead
from mindspeed_npu.megatron.protocols.layers import Layer, Linear
from mindspeed_npu.megatron.protocols.optimizers import Optimizer

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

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


@cache
def is_0_12() -> bool:
    """The last release whose layers take their process groups from global state."""
    return tuple(map(int, re.findall(r"\d+", installed())[:2])) <= (0, 12)


def uses_fsdp(optimizer: Optimizer) -> bool:
    ddp_config = getattr(optimizer, "ddp_config", None)
    return ddp_config is not None and bool(getattr(ddp_config, fsdp_flag()))


def may_have_stub_stages() -> bool:
    """0.12 gives a frozen pipeline stage a stub for an optimizer. Later releases give it empty groups."""
    return is_0_12() and _parallel_state().get_pipeline_model_parallel_world_size() > 1


def fsdp_flag() -> str:
    return "use_custom_fsdp" if is_0_12() else "use_megatron_fsdp"


def form_by_bucket() -> str:
    """The distributed optimizer's sharding type that stores each rank's shards by position."""
    return "fully_sharded_bucket_space" if is_0_12() else "dp_reshardable"


def gated_stride() -> int:
    """The runs that a TP rank takes from a gated weight that is drawn whole."""
    return 1 if is_0_12() else 2


def linear_keywords(tp_group: "ProcessGroup | None") -> dict[str, object]:
    """What makes a stock linear layer use this group."""
    if not is_0_12():
        return {"tp_group": tp_group}
    if tp_group is not None and tp_group is not _parallel_state().get_tensor_model_parallel_group():
        raise ValueError(f"tp_group must be Megatron's global one: the layers of {installed()} can use no other")
    return {}


def tp_group_of(linear: Linear) -> Any:
    """Of a stock linear layer that is no expert's."""
    return _parallel_state().get_tensor_model_parallel_group() if is_0_12() else linear.tp_group


def layers_before_chunks(layer: Layer) -> list[int]:
    """For each chunk of the pipeline rank that is building `layer`, how many layers of the model come before it."""
    offset = import_module("megatron.core.transformer.transformer_layer").get_transformer_layer_offset
    config, state = layer.config, _parallel_state()
    stages = range(chunks) if (chunks := config.virtual_pipeline_model_parallel_size) else [None]
    if not is_0_12():
        return [offset(config, stage, layer.pg_collection.pp.rank()) for stage in stages]
    offsets = []
    for stage in stages:
        with instead(state, _VIRTUAL_PIPELINE_MODEL_PARALLEL_RANK=stage):
            offsets.append(offset(config))
    return offsets


def _parallel_state() -> ModuleType:
    return import_module("megatron.core.parallel_state")
