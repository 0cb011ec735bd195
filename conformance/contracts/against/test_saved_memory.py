"""Compression and recomputation, which may change no bit."""

import torch

from conformance.contracts.against.optimizers import model_and_optimizer, step
from conformance.probes.probe import probe

DENSE = "--bf16 --use-flash-attn --swiglu --disable-bias-linear"
MOE = f"{DENSE} --num-experts 4 --moe-grouped-gemm"
MOMENTS, NORMS = "--compress-optimizer", "--recompute-norm"
CODECS = ("--compress-activation 0", "--compress-dense level0", "--compress-dense level1")
COMPRESSED = [f"{DENSE} {codec}" for codec in CODECS]
SAME = {"same_without": " ".join(CODECS)}


def two_layers(config):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
    from megatron.core.transformer.transformer_block import TransformerBlock

    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)
    block = TransformerBlock(config, get_gpt_decoder_block_spec(config, use_transformer_engine=True))
    return block.to(torch.cuda.current_device(), config.params_dtype)


def train(block, steps):
    from megatron.training import get_args

    for parameter in block.parameters():
        parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)
    x = torch.randn(128, 1, 256).to(parameter).requires_grad_()
    for get_args().curr_iteration in range(steps):  # as Megatron's loop counts them
        get_args().iteration = 0
        output = block(x * 1, attention_mask=None)
        output.float().sin().sum().backward()
    grads = {f"{name}.grad": p.main_grad + (0 if p.grad is None else p.grad) for name, p in block.named_parameters()}
    return {"output": output, "x.grad": x.grad} | grads


@probe("compression", "Compressing activations changes training", *COMPRESSED, **SAME)
def test_training_with_compression(config):
    return train(two_layers(config), steps=3)


@probe("compression", "Compression changes evaluation", *COMPRESSED, rests_on=[test_training_with_compression], **SAME)
def test_evaluation_with_compression(config):
    block = two_layers(config)
    x = train(block, steps=2)["output"].detach()
    with torch.no_grad():
        output = block.eval()(x, attention_mask=None)
    return {"output": output}


@probe("compression", "Compressed moments change the updates", f"--bf16 {MOMENTS}", same_without=MOMENTS)
def test_steps_with_compressed_moments(config):
    model, optimizer = model_and_optimizer(config, size=2**16)  # smaller tensors are not compressed
    torch.manual_seed(0)
    return {"weights": [step(model, optimizer, torch.randn(2**16)) for _ in range(5)][-1]}


@probe(
    "norm-linear", "Recomputing the norms changes training", f"{DENSE} {NORMS}", f"{MOE} {NORMS}", same_without=NORMS
)
def test_training_with_recomputed_norms(config):
    return train(two_layers(config), steps=1)
