"""The patches that an existing launch script needs, each with its reason. `disable()` undoes them all."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any

from mindspeed_npu.megatron import fusions
from mindspeed_npu.megatron.patching import Patch, add, wrap
from mindspeed_npu.megatron.script import defaults, layers, loop, rival
from mindspeed_npu.megatron.script.imports import around_imports

Enable = Callable[[dict[str, Any]], None]

_LOOP = "megatron.training"
_ATTENTION = "megatron.core.transformer.attention"
_MLP = "megatron.core.transformer.mlp:MLP"
_SPECS = "megatron.core.models.gpt.gpt_layer_specs"

_LAYERS = [
    wrap(f"{_ATTENTION}:Attention", "__init__", layers.building_attention, "selects flash attention and fused rotary"),
    wrap(f"{_ATTENTION}:Attention", "forward", fusions.marking_rotary, "the rotary function sees no module"),
    wrap(_ATTENTION, "apply_rotary_pos_emb", fusions.fusing_rotary, "Megatron fuses it only in TransformerEngine"),
    wrap(_MLP, "__init__", layers.building_mlp, "selects the fused SwiGLU"),
    wrap(_MLP, "forward", fusions.fusing_swiglu, "Megatron fuses it only through torch.compile"),
    wrap(
        "megatron.core.transformer.transformer_config:TransformerConfig",
        "__post_init__",
        defaults.building_config,
        "the command line's defaults ask for kernels of TransformerEngine and apex",
    ),
]


def patches_for(device: str, enable: Enable) -> Iterator[Patch]:
    """`enable` replaces the options. It is called if Megatron's parser meets flags of ours that are not on yet."""
    yield Patch("mindspeed_npu: imports", "MindSpeed's adaptor must not patch a second time", rival.refusing_import)
    yield from _LAYERS
    if not defaults.has_transformer_engine():
        yield wrap(
            _SPECS,
            "get_gpt_layer_with_transformer_engine_spec",
            defaults.making_local_spec,
            "scripts ask for this spec, which MindSpeed serves without TransformerEngine",
        )
        yield add(_SPECS, {"TENorm": import_module(_SPECS).LNImpl}, "and for its last norm")
    yield Patch(
        _LOOP,
        "it is patched only once the script imports it: the import is slow, and configures logging",
        partial(_once_imported, partial(_loop_patches, device, enable)),
    )


def _loop_patches(device: str, enable: Enable) -> Iterator[Patch]:
    yield from _wrap_everywhere(
        "arguments", "parse_args", partial(loop.parsing_our_flags, enable=enable), "the parser must know our flags"
    )
    yield from _wrap_everywhere(
        "arguments",
        "validate_args",
        lambda validate_args: loop.following_arguments(loop.validating(validate_args, device), enable),
        "the defaults ask for TransformerEngine and apex, the checks for a CUDA card, and our flags may be set by now",
    )
    yield from _wrap_everywhere(
        "initialize",
        "_compile_dependencies",
        loop.compiling_dataset_helpers,
        "it runs make where a wheel has no Makefile, and in older versions asks for nvcc",
    )
    if device != "cuda":
        yield from _wrap_everywhere("initialize", "initialize_megatron", loop.allowing_no_cuda, "it insists on CUDA")
        yield from _wrap_everywhere("utils", "get_device_arch_version", loop.naming_architecture, "it asks a CUDA card")
    if device == "cpu":
        yield from _wrap_everywhere(
            "training",
            "build_pretraining_data_loader",
            loop.seeding_apart,
            "starting a loader draws from the host's generator, here also dropout's: a resumed run would differ",
        )
    if device == "npu":
        yield from _wrap_everywhere(
            "dist_signal_handler", "get_device", loop.naming_npu, "--exit-signal-handler knows no hccl"
        )
        yield wrap("torch.distributed", "all_reduce", loop.reducing_doubles, "A2 and A3 cannot reduce float64")


def _wrap_everywhere(module: str, name: str, wrapper: Callable[[Any], Any], reason: str) -> Iterator[Patch]:
    """Also where the loop's other modules, or the script, have already imported the function by name."""
    home = import_module(f"{_LOOP}.{module}")
    stock = getattr(home, name, None)
    yield wrap(home.__name__, name, wrapper, reason)
    for owner, other in list(sys.modules.items()):
        if (owner == "__main__" or owner.startswith(_LOOP)) and other is not home and vars(other).get(name) is stock:
            yield wrap(owner, name, wrapper, reason)


@contextmanager
def _once_imported(patches: Callable[[], Iterator[Patch]]) -> Iterator[None]:
    with ExitStack() as applied:

        def apply() -> None:
            for patch in patches():
                applied.enter_context(patch.change())

        @contextmanager
        def then_apply(name: str) -> Iterator[None]:
            yield
            apply()

        if _LOOP in sys.modules:
            apply()
        else:
            applied.enter_context(around_imports(_LOOP.__eq__, then_apply))
        yield
