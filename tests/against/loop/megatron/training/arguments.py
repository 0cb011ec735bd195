import argparse

import torch
from megatron.core.transformer import TransformerConfig

_COUNTS = """
    tensor-model-parallel-size pipeline-model-parallel-size num-layers hidden-size ffn-hidden-size num-attention-heads
    kv-channels seq-length micro-batch-size global-batch-size max-position-embeddings vocab-size train-iters eval-iters
    eval-interval save-interval num-workers make-vocab-size-divisible-by num-experts moe-ffn-hidden-size moe-router-topk
"""
_NUMBERS = "lr weight-decay loss-scale attention-dropout hidden-dropout"
_TEXTS = "save load normalization position-embedding-type tokenizer-type lr-decay-style ckpt-format"
_SWITCHES = "bf16 finetune mock-data disable-bias-linear use-distributed-optimizer"


def make_parser():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for names, kind in ((_COUNTS, int), (_NUMBERS, float), (_TEXTS, str)):
        for name in names.split():
            parser.add_argument(f"--{name}", type=kind)
    for name in _SWITCHES.split():
        parser.add_argument(f"--{name}", action="store_true")
    return parser


def parse_args():
    return make_parser().parse_args()


def config_of(args):
    names = """num_layers hidden_size ffn_hidden_size num_attention_heads kv_channels normalization attention_dropout
        hidden_dropout moe_ffn_hidden_size"""
    return TransformerConfig(
        **{name: getattr(args, name) for name in names.split()},
        num_moe_experts=args.num_experts,
        bf16=True,
        params_dtype=torch.bfloat16,
        add_bias_linear=not args.disable_bias_linear,
    )
