"""The one table of features, which the adaptor and `mindspeed-verify job` both ask. It imports no torch."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from importlib import import_module
from typing import Any, NamedTuple

from mindspeed_npu.megatron.flags import Effect, Flag, FlagGroup, dashed, spell
from mindspeed_npu.megatron.flags.attention import AttentionFlags
from mindspeed_npu.megatron.flags.compression import CompressionFlags
from mindspeed_npu.megatron.flags.context_parallel import ContextParallelFlags
from mindspeed_npu.megatron.flags.data import DataFlags
from mindspeed_npu.megatron.flags.experts import ExpertFlags
from mindspeed_npu.megatron.flags.fp8 import Fp8Flags
from mindspeed_npu.megatron.flags.models import ModelFlags
from mindspeed_npu.megatron.flags.norm_linear import NormLinearFlags
from mindspeed_npu.megatron.flags.optimizer import OptimizerFlags, ParamSyncFlags
from mindspeed_npu.megatron.flags.pipeline import PipelineFlags
from mindspeed_npu.megatron.flags.process import ProcessFlags
from mindspeed_npu.megatron.flags.recompute import RecomputeFlags
from mindspeed_npu.megatron.flags.router import RouterFlags
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.config import Args, Config


class Feature(NamedTuple):
    """`module`, in this package, may have any of these. They are called whether or not a flag is on.

    - `patches()`: its rows of the table of patches.
    - `loop_patches()`: those for `megatron.training`, applied once the script has imported that.
    - `adapt_submodules(submodules, config, options)`: the spec that a `TransformerLayer` is to be built from.
    - `adapt_layer(layer, options)`: changes to the built layer.

    The docstrings of the last two are printed with the patches.
    """

    name: str
    flags: type[FlagGroup]
    module: str

    def option_names(self) -> list[str]:
        """Without those that its group only inherits."""
        return [name for name in vars(self.flags) if name in FLAGS]


# Each is applied on top of those before it.
FEATURES = (
    Feature("data", DataFlags, "data"),
    Feature("router", RouterFlags, "router"),
    Feature("attention", AttentionFlags, "attention"),
    Feature("architecture", ModelFlags, "models"),
    Feature("context parallelism", ContextParallelFlags, "context_parallel"),
    Feature("experts", ExpertFlags, "experts"),
    Feature("FP8", Fp8Flags, "fp8"),
    Feature("norm + linear", NormLinearFlags, "layernorm_linear"),
    Feature("recompute", RecomputeFlags, "recompute"),
    Feature("compression", CompressionFlags, "compression"),
    Feature("pipeline", PipelineFlags, "pipeline"),
    Feature("optimizer", OptimizerFlags, "optimizer"),
    Feature("parameter sync", ParamSyncFlags, "param_sync"),
    Feature("determinism", ProcessFlags, "patches.determinism"),
)


def hooks(name: str) -> list[Function]:
    """Each feature's function of that name. This imports Megatron."""
    modules = [import_module(f"{__package__}.{feature.module}") for feature in FEATURES]
    return [getattr(module, name) for module in modules if hasattr(module, name)]


# The last base's fields come first.
@dataclass(frozen=True, kw_only=True)
class Options(
    ProcessFlags,
    Fp8Flags,
    RecomputeFlags,
    ContextParallelFlags,
    AttentionFlags,
    NormLinearFlags,
    ExpertFlags,
    ParamSyncFlags,
    OptimizerFlags,
    CompressionFlags,
    PipelineFlags,
    RouterFlags,
    ModelFlags,
    DataFlags,
):
    """MindSpeed's flags, with underscores. An instance is always valid, and has its implied flags set."""

    def __post_init__(self) -> None:
        for name in FLAGS:
            _check_value(name, getattr(self, name))
        pending = list(self.given())
        for name in pending:
            for implied in FLAGS[name].implies:
                object.__setattr__(self, implied, True)
                pending.append(implied)
        given = self.given()
        for name in given:
            for needed in FLAGS[name].needs:
                if needed not in given:
                    raise ValueError(f"{spell(name)} needs {spell(needed)}")
            for other, reason in FLAGS[name].excludes.items():
                if other in given:
                    raise ValueError(f"{spell(name)} cannot be combined with {spell(other)}: {reason}")
        for feature in FEATURES:
            feature.flags.check(self)

    @classmethod
    def from_names(cls, values: Mapping[str, Any]) -> "Options":
        """As the constructor, but an unknown name gets a suggestion, and None stands for any option's default."""
        for name in values:
            if name not in FLAGS:
                close = get_close_matches(name.lstrip("-").replace("-", "_"), FLAGS, n=1)
                hint = f"did you mean {close[0]}?" if close else f"the options are {', '.join(FLAGS)}"
                raise ValueError(f"unknown option {name}; {hint}")
        return cls(**{name: value for name, value in values.items() if value is not None})

    def baseline(self) -> "Options":
        """The same model on the same data, with no feature on."""
        return Options(**self.given(Effect.MODEL, Effect.DATA))

    def apply_to(self, config: Config) -> None:
        for feature in FEATURES:
            feature.flags.configure(self, config)

    def problems_with_model(self, config: Config) -> Iterator[str]:
        for feature in FEATURES:
            yield from feature.flags.model_problems(self, config)

    def problems_with_run(self, args: Args) -> Iterator[str]:
        for feature in FEATURES:
            yield from feature.flags.run_problems(self, args)


FLAGS: dict[str, Flag] = {option.name: option.metadata["flag"] for option in fields(Options)}
DEFAULTS: dict[str, Any] = {option.name: option.default for option in fields(Options)}


def written(name: str) -> str:
    """An option on the command line."""
    return dashed(f"no_{name}" if DEFAULTS[name] is True else name)


def _check_value(name: str, value: Any) -> None:
    flag = FLAGS[name]
    if value is None and DEFAULTS[name] is None:
        return
    if flag.choices:
        valid, wanted = value in flag.choices, f"one of {', '.join(flag.choices)}"
    elif flag.type in (int, float):
        valid = type(value) in (int, flag.type) and flag.least <= value < math.inf
        wanted = f"{'an integer' if flag.type is int else 'a number'} of at least {flag.least}"
    else:
        valid, wanted = isinstance(value, flag.type), "True or False" if flag.type is bool else "a string"
    if not valid:
        raise ValueError(f"{spell(name)} must be {wanted}, not {value!r}")
