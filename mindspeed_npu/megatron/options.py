"""Every flag, and which of them can be combined."""

from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from difflib import get_close_matches
from typing import Any

from mindspeed_npu.megatron.lacking import refuse_lacking
from mindspeed_npu.megatron.layer_ranges import parse_layer_ranges


def _switch(help: str, default: bool = False) -> bool:
    return field(default=default, metadata={"help": help, "type": bool})


def _count(help: str, default: int | None, least: int) -> Any:
    return field(default=default, metadata={"help": help, "type": int, "least": least})


def _text(help: str, default: str | None, choices: tuple[str, ...] | None = None) -> Any:
    return field(default=default, metadata={"help": help, "type": str, "choices": choices})


_IMPLIES = (
    ("fused_adamw", "reuse_fp32_param"),
    ("reuse_fp32_param", "split_param_sync"),
    ("use_ascend_mc2", "fused_norm_linear"),
)
_NEEDS = (
    ("recompute_activation_function_num_layers", "recompute_activation_function"),
    ("recompute_norm_num_layers", "recompute_norm"),
    ("gemm_gradient_accumulation_fusion", "moe_grouped_gemm"),
    ("moe_alltoall_overlap_comm", "moe_grouped_gemm"),
    ("moe_allgather_overlap_comm", "moe_grouped_gemm"),
    ("moe_bmm_mc2", "moe_grouped_gemm"),
    ("moe_tp_extend_ep", "moe_grouped_gemm"),
)
_EXCLUDES = (
    ("moe_alltoall_overlap_comm", "moe_allgather_overlap_comm", "they belong to different token dispatchers"),
    ("moe_bmm_mc2", "moe_allgather_overlap_comm", "they belong to different token dispatchers"),
    ("moe_bmm_mc2", "moe_alltoall_overlap_comm", "each schedules the all-to-all itself"),
    ("moe_bmm_mc2", "moe_tp_extend_ep", "the first slices experts over TP and the second keeps them whole"),
)


@dataclass(frozen=True)
class Options:
    """MindSpeed's flags, with underscores. An instance is always valid, and has its implied flags set."""

    compress_activation: str = _text("compress what these layers save, such as 1-3,5; 0 means all layers", "")
    compress_optimizer: bool = _switch("keep Adam's moments compressed between steps")

    reuse_fp32_param: bool = _switch("keep bf16 weights and their fp32 masters in one storage")
    fused_adamw: bool = _switch("update weights and masters in one pass; implies --reuse-fp32-param")
    disable_gloo_group: bool = _switch("create no gloo groups; checkpoints travel through the device group")
    hccl_slice_size: int = _count("elements of a checkpoint that cross the device group at once", 10 * 2**20, 1)
    import_mindspeed_checkpoint: bool = _switch("the checkpoint is MindSpeed's, with reused masters at DP 1")
    split_param_sync: bool = _switch("let each chained optimizer gather only its own parameters")

    moe_grouped_gemm: bool = _switch("compute all local experts in two grouped matmuls")
    gemm_gradient_accumulation_fusion: bool = _switch("add the experts' weight gradients straight into main_grad")
    moe_tp_extend_ep: bool = _switch("spread whole experts over TP x EP ranks instead of slicing them")
    moe_alltoall_overlap_comm: bool = _switch("compute expert weight gradients during the all-to-all")
    moe_allgather_overlap_comm: bool = _switch("compute expert weight gradients during the reduce-scatter")
    moe_bmm_mc2: bool = _switch("fuse the experts' collectives with batched matmuls, at fixed capacity")
    moe_permutation_async_comm: bool = _switch("accepted for MindSpeed's scripts; changes nothing")
    prof_file: str | None = _text("mark each sequential expert with a profiler range", None)

    fused_norm_linear: bool = _switch("fuse each norm with the column-parallel linear after it")
    use_fused_rmsnorm: bool = _switch("compute RMSNorm in one kernel")
    use_ascend_mc2: bool = _switch("overlap sequence-parallel collectives with matmuls; implies --fused-norm-linear")

    use_flash_attn: bool = _switch("compute attention without keeping its scores")
    use_fused_swiglu: bool = _switch("compute the SwiGLU of Megatron's own MLPs in one kernel")
    use_fused_rotary_pos_emb: bool = _switch("apply rotary positions in one kernel")
    npu_deterministic: bool = _switch("choose only deterministic kernels and collectives")

    recompute_activation_function: bool = _switch("free the activation function's output and recompute it")
    recompute_activation_function_num_layers: int | None = _count("layers that do so (default: all)", None, 0)
    recompute_norm: bool = _switch("free the norms' outputs and recompute them")
    recompute_norm_num_layers: int | None = _count("layers that do so (default: all)", None, 0)
    enable_recompute_layers_per_pp_rank: bool = _switch("count recomputed layers per pipeline rank, not per chunk")

    # Megatron has these flags too, so None leaves the choice to the TransformerConfig.
    fp8_format: str | None = _text("run matmuls on 8-bit floats", None, ("e4m3", "hybrid", "hif8"))
    fp8_recipe: str | None = _text(
        "how scales are chosen", None, ("delayed", "tensorwise", "blockwise", "mxfp8", "mxfp8-32x32")
    )
    fp8_margin: int | None = _count("delayed scaling: powers of two kept as headroom", None, 0)
    fp8_interval: int | None = _count("delayed scaling: calls between recorded maxima", None, 1)
    fp8_amax_history_len: int | None = _count("delayed scaling: maxima remembered", None, 1)
    fp8_amax_compute_algo: str | None = _text("delayed scaling: the maximum used", None, ("most_recent", "max"))
    use_gmm_fp8: bool = _switch("keep the experts out of --fp8-format", default=True)

    def __post_init__(self) -> None:
        for option in fields(self):
            _check_value(option, getattr(self, option.name))
        parse_layer_ranges(self.compress_activation)
        for name, implied in _IMPLIES:
            if getattr(self, name):
                object.__setattr__(self, implied, True)
        given = self.given()
        for name, needed in _NEEDS:
            if name in given and needed not in given:
                raise ValueError(f"{spell(name)} needs {spell(needed)}")
        for name, other, reason in _EXCLUDES:
            if name in given and other in given:
                raise ValueError(f"{spell(name)} cannot be combined with {spell(other)}: {reason}")
        if self.fp8_format == "hif8" and self.fp8_recipe not in (None, "tensorwise"):
            raise ValueError(f"{spell('fp8_format')} hif8 needs {spell('fp8_recipe')} tensorwise")

    @classmethod
    def from_names(cls, values: Mapping[str, Any]) -> "Options":
        """As the constructor, but an unknown name gets a suggestion, and None stands for any option's default."""
        known = [option.name for option in fields(cls)]
        refuse_lacking(f"--{name.replace('_', '-')}" for name in values)
        for name in values:
            if name not in known:
                close = get_close_matches(name.lstrip("-").replace("-", "_"), known, n=1)
                hint = f"did you mean {close[0]}?" if close else f"the options are {', '.join(known)}"
                raise ValueError(f"unknown option {name}; {hint}")
        return cls(**{name: value for name, value in values.items() if value is not None})

    def given(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}

    def compresses_layer(self, layer_number: int) -> bool:
        """Whether `compress_activation` selects this layer. Numbers are global and start at 1."""
        ranges = parse_layer_ranges(self.compress_activation)
        return ranges is None or any(layer_number in layers for layers in ranges)

    def check_layer_count(self, num_layers: int) -> None:
        """Refuses options that name more layers than the model has."""
        last = max((layers[-1] for layers in parse_layer_ranges(self.compress_activation) or ()), default=0)
        for name, layers in (
            ("compress_activation", last),
            ("recompute_activation_function_num_layers", self.recompute_activation_function_num_layers),
            ("recompute_norm_num_layers", self.recompute_norm_num_layers),
        ):
            if layers and layers > num_layers:
                raise ValueError(f"{spell(name)} is {getattr(self, name)!r}, but num_layers is only {num_layers}")


def spell(name: str) -> str:
    """Both spellings of an option, for messages: it may have come from `enable()` or from the command line."""
    return f"{name} (--{name.replace('_', '-')})"


def _check_value(option: Field[Any], value: Any) -> None:
    if value is None and option.default is None:
        return
    kind, choices, least = option.metadata["type"], option.metadata.get("choices"), option.metadata.get("least", 0)
    if choices:
        valid, wanted = value in choices, f"one of {', '.join(choices)}"
    elif kind is int:
        valid, wanted = type(value) is int and value >= least, f"an integer of at least {least}"
    else:
        valid, wanted = isinstance(value, kind), "True or False" if kind is bool else "a string"
    if not valid:
        raise ValueError(f"{spell(option.name)} must be {wanted}, not {value!r}")
