"""Models and layouts that the experts refuse. Every rank sees the same config, so all of them raise."""

import torch.nn.functional as F

from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.flags import refuse, spell
from mindspeed_npu.megatron.flags.experts import grouped_problems
from mindspeed_npu.megatron.protocols.config import Config
from mindspeed_npu.megatron.protocols.moe import ExpertGroups
from mindspeed_npu.megatron.protocols.specs import MoESubmodules
from mindspeed_npu.megatron.versions import specs
from mindspeed_npu.megatron.versions.moe import size_of


def activation_of(config: Config) -> str:
    """The name that `grouped_mlp` has for the config's activation."""
    function, gated = config.activation_func, config.gated_linear_unit
    if function is F.gelu:
        return "geglu" if gated else "gelu"
    if function is F.silu and gated:
        return "swiglu"
    # By name: Megatron's versions keep this function in different modules, and wrap it for compilation.
    if getattr(function, "__name__", None) == "squared_relu" and not gated:
        return "squared_relu"
    raise ValueError(
        f"{spell('moe_grouped_gemm')} computes SwiGLU, GEGLU, GELU or squared ReLU, "
        f"not activation_func={function!r} with gated_linear_unit={gated}"
    )


def check_model(config: Config, options: Options, groups: ExpertGroups) -> None:
    """Raises a ValueError that names our flag and the setting of Megatron's that it cannot work with."""
    refuse(grouped_problems(options, config, size_of(groups.expt_tp), size_of(groups.ep)))
    activation_of(config)
    check_probs_on_input(config)


def check_probs_on_input(config: Config) -> None:
    """Megatron allows this only where a token meets one expert."""
    if config.moe_apply_probs_on_input and config.moe_router_topk != 1:
        raise ValueError(f"{spell('moe_apply_probs_on_input')} needs {spell('moe_router_topk')} 1")


def check_stock_spec(submodules: MoESubmodules) -> None:
    """Names our flag where Megatron would ask for a CUDA library to be installed."""
    if specs.lacks_cuda_library(submodules.experts):
        raise ValueError(
            "the spec asks for Megatron's GroupedMLP, which needs the CUDA library grouped_gemm. For grouped experts "
            "without it, call mindspeed_npu.enable(moe_grouped_gemm=True) or pass --moe-grouped-gemm"
        )
