"""As much of `megatron.training` as the probes use. megatron-core's wheel has none."""

import argparse
import functools
from types import SimpleNamespace

import torch

_SWITCHES = (
    "bf16 fp16 sequence-parallel disable-bias-linear apply-layernorm-1p use-fused-rmsnorm reuse-fp32-param "
    "no-gradient-accumulation-fusion use-distributed-optimizer"
)
_SIZES = (
    "num-layers hidden-size ffn-hidden-size num-attention-heads seq-length max-position-embeddings "
    "micro-batch-size vocab-size tensor-model-parallel-size"
)


@functools.cache
def get_args():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in _SWITCHES.split():
        parser.add_argument(f"--{name}", action="store_true")
    for name in _SIZES.split():
        parser.add_argument(f"--{name}", type=int, default=1)
    parser.add_argument("--tokenizer-type")
    parser.add_argument("--normalization", default="LayerNorm")
    parser.add_argument("--loss-scale", type=float)
    return parser.parse_args()


def _initialize():
    from megatron.core import parallel_state, tensor_parallel

    size = get_args().tensor_model_parallel_size
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel(size)
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def _config(args):
    from megatron.core.transformer import TransformerConfig

    same = "num_layers hidden_size num_attention_heads bf16 fp16 normalization sequence_parallel"
    return TransformerConfig(
        **{name: getattr(args, name) for name in [*same.split(), "tensor_model_parallel_size"]},
        params_dtype=torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else torch.float32,
        add_bias_linear=not args.disable_bias_linear,
        layernorm_zero_centered_gamma=args.apply_layernorm_1p,
        gradient_accumulation_fusion=not args.no_gradient_accumulation_fusion,
    )


initialize = SimpleNamespace(initialize_megatron=_initialize)
arguments = SimpleNamespace(core_transformer_config_from_args=_config)
