"""The options as command-line flags."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from mindspeed_npu.megatron.features import DEFAULTS, FEATURES, FLAGS, written
from mindspeed_npu.megatron.flags import dashed
from mindspeed_npu.megatron.flags.idle import IDLE
from mindspeed_npu.megatron.flags.models import implied_by_script


def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds our flags to `parser` and returns it, as Megatron's `extra_args_provider` does.

    A flag that the parser has already, such as Megatron's own `--moe-grouped-gemm`, keeps its definition, and
    gains the choices that only we offer.
    """
    group, existing = parser.add_argument_group("mindspeed_npu"), parser._option_string_actions
    for name, flag in FLAGS.items():
        if written(name) not in existing:
            kind: dict[str, Any] = {"type": flag.type, "choices": flag.choices}
            if flag.type is bool:
                kind = {"action": "store_false" if DEFAULTS[name] else "store_true"}
            # The script may have called `set_defaults` already.
            default = parser._defaults.get(name, DEFAULTS[name])
            group.add_argument(written(name), dest=name, default=default, help=flag.help, **kind)
    for spelled, row in IDLE.items():
        if spelled not in existing and not row.is_megatrons:
            kind = {"action": "store_true"} if row.is_switch(spelled) else {"nargs": "+"}
            group.add_argument(spelled, default=argparse.SUPPRESS, help=f"no effect here ({row.what})", **kind)
    own = {written(name): flag.choices for name, flag in FLAGS.items() if flag.choices}
    for offered in (own, *(feature.flags.CHOICES for feature in FEATURES)):
        for spelled, choices in offered.items():
            if (action := existing.get(spelled)) and action.choices:
                action.choices = list(dict.fromkeys([*action.choices, *choices]))
    return parser


def flags_in(arguments: Sequence[str]) -> dict[str, list[str]]:
    """The long flags of a command line, each with its last values."""
    flags: dict[str, list[str]] = {}
    values: list[str] = []
    for argument in arguments:
        if argument.startswith("--"):
            flag, equals, value = argument.partition("=")
            flags[flag] = values = [value] if equals else []
        else:
            values.append(argument)
    return flags


def as_flags(options: Mapping[str, Any]) -> dict[str, list[str]]:
    """The same for keywords of `enable()`."""
    given = {name: value for name, value in options.items() if value is not None and value is not False}
    return {dashed(name): [] if value is True else [str(value)] for name, value in given.items()}


def options_on_command_line(arguments: Sequence[str]) -> dict[str, Any]:
    """Picks our flags out of a whole command line, as keywords for `enable()`. The rest belongs to the script."""
    parser = add_arguments(argparse.ArgumentParser(add_help=False, allow_abbrev=False))
    found = {name: value for name, value in vars(parser.parse_known_args(arguments)[0]).items() if name in FLAGS}
    return found | implied_by_script(flags_in(arguments))
