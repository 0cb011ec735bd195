"""Models and layouts that the experts refuse. Every rank sees the same config, so all of them raise."""

from typing import Any

import torch.nn.functional as F

from mindspeed_npu.megatron.options import Options, spell
from mindspeed_npu.megatron.versions import specs
from mindspeed_npu.megatron.versions.moe import size_of

# Config fields that change the experts' formula, with the value at which they do not.
_NEUTRAL = {
    "activation_func_clamp_value": None,
    "glu_linear_offset": 0.0,
    "moe_latent_size": None,
    "moe_mlp_glu_interleave_size": None,
}
_DISPATCHER_OF = {
    "moe_alltoall_overlap_comm": "alltoall",
    "moe_allgather_overlap_comm": "allgather",
    "moe_bmm_mc2": "alltoall",
}


def activation_of(config: Any) -> str:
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


def check_model(config: Any, options: Options, groups: Any) -> None:
    """Raises a ValueError that names our flag and the setting of Megatron's that it cannot work with."""
    _check_experts(config, size_of(groups.expt_tp))
    ep_size = size_of(groups.ep)
    if config.num_moe_experts % ep_size:
        wide = options.moe_tp_extend_ep
        raise ValueError(
            f"num_moe_experts (--num-experts) is {config.num_moe_experts}, not a multiple of the {ep_size} ranks that "
            f"{spell('moe_tp_extend_ep' if wide else 'expert_model_parallel_size')} spreads them over"
        )
    for flag, dispatcher in _DISPATCHER_OF.items():
        if getattr(options, flag) and config.moe_token_dispatcher_type != dispatcher:
            raise ValueError(
                f"{spell(flag)} needs {spell('moe_token_dispatcher_type')} {dispatcher}, "
                f"not {config.moe_token_dispatcher_type}"
            )
    if options.moe_alltoall_overlap_comm and ep_size == 1:
        raise ValueError(f"{spell('moe_alltoall_overlap_comm')} needs {spell('expert_model_parallel_size')} above 1")
    if options.moe_allgather_overlap_comm and config.moe_permute_fusion:
        raise ValueError(f"{spell('moe_allgather_overlap_comm')} cannot be combined with {spell('moe_permute_fusion')}")
    if options.moe_bmm_mc2 and not config.moe_pad_expert_input_to_capacity:
        raise ValueError(
            f"{spell('moe_bmm_mc2')} needs a fixed capacity: "
            f"{spell('moe_pad_expert_input_to_capacity')} with {spell('moe_expert_capacity_factor')}"
        )


def check_probs_on_input(config: Any) -> None:
    """Megatron allows this only where a token meets one expert."""
    if config.moe_apply_probs_on_input and config.moe_router_topk != 1:
        raise ValueError(f"{spell('moe_apply_probs_on_input')} needs {spell('moe_router_topk')} 1")


def check_stock_spec(submodules: Any) -> None:
    """Names our flag where Megatron would ask for a CUDA library to be installed."""
    if specs.lacks_cuda_library(submodules.experts):
        raise ValueError(
            "the spec asks for Megatron's GroupedMLP, which needs the CUDA library grouped_gemm. For grouped experts "
            "without it, call mindspeed_npu.enable(moe_grouped_gemm=True) or pass --moe-grouped-gemm"
        )


def _check_experts(config: Any, tp_size: int) -> None:
    flag = spell("moe_grouped_gemm")
    if config.add_bias_linear:
        raise ValueError(f"{flag} has no biases: it needs add_bias_linear=False (--disable-bias-linear)")
    activation_of(config)
    for name, neutral in _NEUTRAL.items():
        if getattr(config, name, neutral) != neutral:
            raise ValueError(f"{flag} cannot be combined with {spell(name)}")
    check_probs_on_input(config)
    if config.moe_ffn_hidden_size % tp_size:
        raise ValueError(
            f"{spell('moe_ffn_hidden_size')} is {config.moe_ffn_hidden_size}, "
            f"not a multiple of {spell('expert_tensor_parallel_size')}, {tp_size}"
        )
