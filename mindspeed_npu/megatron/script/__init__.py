"""The patches that an existing launch script needs, each with its reason. `disable()` undoes them all."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any

from mindspeed_npu.megatron.features import hooks
from mindspeed_npu.megatron.patching import LOOP, Patch, add, wrap, wrap_in_loop
from mindspeed_npu.megatron.script import defaults, loop, mindspeed
from mindspeed_npu.megatron.script.imports import around_imports

Enable = Callable[[dict[str, Any]], None]

_SPECS = "megatron.core.models.gpt.gpt_layer_specs"

_DEFAULTS = [
    wrap(
        "megatron.core.transformer.transformer_config:TransformerConfig",
        "__post_init__",
        defaults.building_config,
        "the command line's defaults ask for kernels of TransformerEngine and apex",
    ),
]


def patches_for(device: str, enable: Enable) -> Iterator[Patch]:
    """`enable` replaces the options. It is called if Megatron's parser meets flags of ours that are not on yet."""
    yield Patch("mindspeed_npu: imports", "MindSpeed's adaptor must not patch a second time", mindspeed.refusing_import)
    yield from _DEFAULTS
    if not defaults.has_transformer_engine():
        yield wrap(
            _SPECS,
            "get_gpt_layer_with_transformer_engine_spec",
            defaults.making_local_spec,
            "scripts ask for this spec, which MindSpeed serves without TransformerEngine",
        )
        yield add(_SPECS, {"TENorm": import_module(_SPECS).LNImpl}, "and for its last norm")
    yield Patch(
        LOOP,
        "it is patched only once the script imports it: the import is slow, and configures logging",
        partial(_once_imported, partial(_loop_patches, device, enable)),
    )


def _loop_patches(device: str, enable: Enable) -> Iterator[Patch]:
    yield from wrap_in_loop(
        "arguments", "parse_args", partial(loop.parsing_our_flags, enable=enable), "the parser must know our flags"
    )
    yield from wrap_in_loop(
        "arguments",
        "validate_args",
        lambda validate_args: loop.following_arguments(loop.validating(validate_args, device), enable),
        "the defaults ask for TransformerEngine and apex, the checks for a CUDA card, and our flags may be set by now",
    )
    yield from wrap_in_loop(
        "initialize",
        "_compile_dependencies",
        loop.compiling_dataset_helpers,
        "it runs make where a wheel has no Makefile, and in older versions asks for nvcc",
    )
    for rows in hooks("loop_patches"):
        yield from rows()
    if device != "cuda":
        yield from wrap_in_loop("initialize", "initialize_megatron", loop.allowing_no_cuda, "it insists on CUDA")
        yield from wrap_in_loop("utils", "get_device_arch_version", loop.naming_architecture, "it asks a CUDA card")
    if device == "cpu":
        yield from wrap_in_loop(
            "training",
            "build_pretraining_data_loader",
            loop.seeding_apart,
            "starting a loader draws from the host's generator, here also dropout's: a resumed run would differ",
        )
    if device == "npu":
        yield from wrap_in_loop(
            "dist_signal_handler", "get_device", loop.naming_npu, "--exit-signal-handler knows no hccl"
        )
        yield wrap("torch.distributed", "all_reduce", loop.reducing_doubles, "A2 and A3 cannot reduce float64")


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

        if LOOP in sys.modules:
            apply()
        else:
            applied.enter_context(around_imports(LOOP.__eq__, then_apply))
        yield
