"""Lets Megatron's own training loop, `megatron.training`, take our flags and run without CUDA."""

import argparse
import inspect
import sys
from collections.abc import Callable
from importlib import import_module, invalidate_caches
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils.data import DataLoader

from mindspeed_npu.megatron import active
from mindspeed_npu.megatron.command_line import add_arguments, flags_in, options_on_command_line
from mindspeed_npu.megatron.data.nodes import on_each_node
from mindspeed_npu.megatron.features import DEFAULTS, Options
from mindspeed_npu.megatron.flags import refuse
from mindspeed_npu.megatron.flags.idle import announce_idle
from mindspeed_npu.megatron.flags.refused import refuse_unsupported
from mindspeed_npu.megatron.patches.determinism import with_variables
from mindspeed_npu.megatron.patching import instead
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.config import Args
from mindspeed_npu.megatron.script import defaults, mindspeed

# Megatron asks only whether a card is too old for grouped matmuls, or so new that it needs no ordered launches.
_AMPERE = (8, 0)
_REDUCTIONS: dict[object, Function] = {
    dist.ReduceOp.SUM: torch.sum,
    dist.ReduceOp.MIN: torch.amin,
    dist.ReduceOp.MAX: torch.amax,
}


def parsing_our_flags(parse_args: Function, enable: Callable[[dict[str, Any]], None]) -> Function:
    def parse(extra_args_provider: Function | None = None, *args: object, **kwargs: object) -> object:
        def with_ours(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
            parser = extra_args_provider(parser) if extra_args_provider else parser
            refuse_unsupported(flags_in(sys.argv[1:]), known=parser._option_string_actions)
            return add_arguments(parser)

        mindspeed.refuse_loaded()
        parsed = parse_args(with_ours, *args, **kwargs)
        # A flag that is accepted must act, also if the script called `enable()` itself or changed `sys.argv` since.
        _add_options(options_on_command_line(sys.argv[1:]), enable)
        announce_idle(flags_in(sys.argv[1:]))
        return parsed

    return parse


def following_arguments(validate_args: Function, enable: Callable[[dict[str, Any]], None]) -> Function:
    """Arguments also come from the script's defaults, and from a checkpoint under `--use-checkpoint-args`."""

    def follow(args: Args) -> None:
        # The 8-bit settings have Megatron's own defaults here, and reach us through the config.
        _add_options({name: getattr(args, name, None) for name in DEFAULTS if not name.startswith("fp8_")}, enable)
        active.options().apply_to(args)

    def validate(args: Args, *rest: object, **kwargs: object) -> object:
        follow(args)
        validated = validate_args(args, *rest, **kwargs)
        follow(args)
        refuse(active.options().problems_with_run(args))
        return validated

    return validate


def _add_options(asked: dict[str, Any], enable: Callable[[dict[str, Any]], None]) -> None:
    wanted = {**active.options().given(), **{k: v for k, v in asked.items() if v not in (None, DEFAULTS[k])}}
    if Options.from_names(wanted) != active.options():
        enable(wanted)


def validating(validate_args: Function, device: str) -> Function:
    def validate(args: Args, *rest: object, **kwargs: object) -> object:
        defaults.adapt_arguments(args)
        if device == "cuda":
            return validate_args(args, *rest, **kwargs)
        with (
            instead(torch.cuda, get_device_capability=lambda device=None: _AMPERE),
            with_variables({"CUDA_DEVICE_MAX_CONNECTIONS": "1"}),
        ):
            return validate_args(args, *rest, **kwargs)

    return validate


def naming_architecture(get_device_arch_version: Function) -> Function:
    return lambda: _AMPERE[0]


def allowing_no_cuda(initialize_megatron: Function) -> Function:
    def initialize(*args: object, **kwargs: object) -> object:
        call = inspect.signature(initialize_megatron).bind(*args, **kwargs)
        call.arguments["allow_no_cuda"] = True
        return initialize_megatron(*call.args, **call.kwargs)

    return initialize


def compiling_dataset_helpers(compile_dependencies: Function) -> Function:
    """A source checkout has a Makefile for them, and a wheel has them built."""

    def compile_helpers() -> None:
        utils = import_module("megatron.core.datasets.utils")
        if Path(inspect.getfile(utils)).with_name("Makefile").exists():
            on_each_node(utils.compile_helpers, "compile the datasets' helpers, which needs make, g++ and pybind11")
            invalidate_caches()

    return compile_helpers


def seeding_apart(build_loader: Function) -> Function:
    def build(*args: object, **kwargs: object) -> object:
        loader = build_loader(*args, **kwargs)
        if isinstance(loader, DataLoader) and loader.generator is None:
            loader.generator = torch.Generator().manual_seed(torch.initial_seed())
        return loader

    return build


def naming_npu(get_device: Function) -> Function:
    def device(*args: object, **kwargs: object) -> object:
        return torch.device("npu") if dist.get_backend() == "hccl" else get_device(*args, **kwargs)

    return device


def reducing_doubles(all_reduce: Function) -> Function:
    """HCCL on A2 and A3 carries float64, but cannot reduce it. The loop does so for clock times and counts."""

    def call(
        tensor: Tensor, op: object = dist.ReduceOp.SUM, group: ProcessGroup | None = None, async_op: bool = False
    ) -> object:
        if tensor.dtype != torch.float64 or tensor.is_cpu or async_op or op not in _REDUCTIONS:
            return all_reduce(tensor, op, group, async_op)
        # As bytes: on an NPU, most operators turn float64 into float32.
        own = tensor.cpu().reshape(-1).view(torch.uint8).to(tensor.device)
        gathered = own.new_empty(dist.get_world_size(group) * len(own))
        dist.all_gather_into_tensor(gathered, own, group)
        tensor.copy_(_REDUCTIONS[op](gathered.cpu().view(torch.float64).view(-1, *tensor.shape), 0))
        return None

    return call
