"""Megatron's defaults ask for TransformerEngine and apex. Where those are missing, its plain layers serve."""

from importlib.util import find_spec

from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.config import Args, Config

# What both of Megatron's GPT layer specs take, in this order for the first five.
_SHARED = ("num_experts", "moe_grouped_gemm", "qk_layernorm", "multi_latent_attention", "fp8")
_SHARED_KEYWORDS = (*_SHARED, "moe_use_legacy_grouped_gemm", "qk_l2_norm")
# These only choose its kernels and schedules. `flags.idle` lists them at start-up.
_WITHOUT_ENGINE = {
    "moe_permute_fusion": False,
    "moe_router_fusion": False,
    "moe_use_legacy_grouped_gemm": False,
    "tp_comm_overlap": False,
    "cross_entropy_fusion_impl": "native",
}


def has_transformer_engine() -> bool:
    from megatron.core.models.gpt import gpt_layer_specs

    return bool(gpt_layer_specs.HAVE_TE)


def drop_missing_kernels(config: Config) -> None:
    """Both are on by default on the command line, and only choose a kernel for the same formula."""
    if not has_transformer_engine():
        config.apply_rope_fusion = False
    if not find_spec("scaled_masked_softmax_cuda"):
        config.masked_softmax_fusion = False


def adapt_arguments(args: Args) -> None:
    """For what Megatron has parsed, before its checks and the script read it."""
    drop_missing_kernels(args)
    if has_transformer_engine():
        return
    # For a dense model the loop passes this only to TransformerEngine's spec, which `making_local_spec` serves.
    needs_that_spec = getattr(args, "qk_l2_norm", False) and not args.num_experts
    if args.transformer_impl == "transformer_engine" and not needs_that_spec:
        args.transformer_impl = "local"
    vars(args).update({name: plain for name, plain in _WITHOUT_ENGINE.items() if hasattr(args, name)})


def building_config(post_init: Function) -> Function:
    def build(config: Config) -> None:
        drop_missing_kernels(config)
        post_init(config)

    return build


def making_local_spec(transformer_engine_spec: Function) -> Function:
    def make(*args: object, **kwargs: object) -> object:
        from megatron.core.models.gpt import gpt_layer_specs

        given = {**dict(zip(_SHARED, args, strict=False)), **kwargs}
        refused = [name for name, value in given.items() if value is True and name not in _SHARED_KEYWORDS]
        if refused or any(args[len(_SHARED) :]):
            raise ValueError(f"without TransformerEngine, a layer spec takes only {', '.join(_SHARED_KEYWORDS)}")
        return gpt_layer_specs.get_gpt_layer_local_spec(**{k: v for k, v in given.items() if k in _SHARED_KEYWORDS})

    return make
