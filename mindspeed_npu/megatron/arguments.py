"""The options as command-line flags."""

import argparse
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from mindspeed_npu.megatron.options import Options


def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds our flags to `parser` and returns it, as Megatron's `extra_args_provider` does.

    A flag that the parser has already, such as Megatron's own `--moe-grouped-gemm`, keeps its definition, and
    gains the choices that only we offer.
    """
    group = parser.add_argument_group("mindspeed_npu")
    for option in fields(Options):
        flag = f"--{'no-' if option.default is True else ''}{option.name.replace('_', '-')}"
        if existing := parser._option_string_actions.get(flag):
            if existing.choices and option.metadata.get("choices"):
                existing.choices = list(dict.fromkeys([*existing.choices, *option.metadata["choices"]]))
            continue
        if option.metadata["type"] is bool:
            kind: dict[str, Any] = {"action": "store_false" if option.default else "store_true"}
        else:
            kind = {"type": option.metadata["type"], "choices": option.metadata.get("choices")}
        # The script may have called `set_defaults` already.
        default = parser._defaults.get(option.name, option.default)
        group.add_argument(flag, dest=option.name, default=default, help=option.metadata["help"], **kind)
    if (dispatcher := parser._option_string_actions.get("--moe-token-dispatcher-type")) and dispatcher.choices:
        dispatcher.choices = list(dict.fromkeys([*dispatcher.choices, "alltoall_seq"]))
    return parser


def flags_in(arguments: Sequence[str]) -> list[str]:
    """The long flags of a command line, without their values."""
    return [argument.partition("=")[0] for argument in arguments if argument.startswith("--")]


def options_on_command_line(arguments: Sequence[str]) -> dict[str, Any]:
    """Picks our flags out of a whole command line, as keywords for `enable()`. The rest belongs to the script."""
    parser = add_arguments(argparse.ArgumentParser(add_help=False, allow_abbrev=False))
    return vars(parser.parse_known_args(arguments)[0])
