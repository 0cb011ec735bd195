"""Where layers lie in the pipeline: no-op layers, and stages of any sizes."""

from collections.abc import Iterator
from importlib import import_module

from mindspeed_npu.megatron.patching import Patch, wrap, wrap_in_loop
from mindspeed_npu.megatron.pipeline import noop, stages

_BLOCK = "megatron.core.transformer.transformer_block:TransformerBlock"
# Those that define the two functions below, or import them by name to build a GPT.
_PLACING = (
    "transformer.transformer_layer",
    "transformer.transformer_block",
    "transformer.multi_token_prediction",
    "models.gpt.gpt_layer_specs",
    "models.gpt.heterogeneous.heterogeneous_layer_specs",
)
_PLACES = {"get_num_layers_to_build": stages.counting_layers, "get_transformer_layer_offset": stages.finding_offset}


def patches() -> list[Patch]:
    modules = [import_module(f"megatron.core.{name}") for name in _PLACING]
    return [
        *(
            wrap(module.__name__, name, wrapper, "follows --num-layer-list")
            for module in modules
            for name, wrapper in _PLACES.items()
            if hasattr(module, name)
        ),
        wrap(_BLOCK, "_build_layers", noop.building_layers, "builds nothing in the places of --noop-layers"),
        wrap(_BLOCK, "__init__", stages.building_block, "a chunk of no-op layers alone builds no layer that checks"),
        wrap(
            "megatron.core.pipeline_parallel.p2p_communication",
            "_p2p_ops",
            stages.holding_sent_memory,
            "the interleaved schedule empties an output while it is being sent, and gloo then reads freed memory",
        ),
    ]


def loop_patches() -> Iterator[Patch]:
    yield from wrap_in_loop("arguments", "validate_args", stages.validating, "it wants stages of equal size")
    yield from wrap_in_loop(
        "training", "num_floating_point_operations", noop.counting_operations, "no-op layers compute nothing"
    )
