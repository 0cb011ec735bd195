"""Trains a small mixture-of-experts GPT on the bytes of a text, with all five features on.

    python examples/pretrain.py [--data FILE]
    torchrun --standalone --nproc-per-node 4 examples/pretrain.py

Apart from `mindspeed_npu.enable`, this is an ordinary megatron-core script, written for CUDA.
"""

# ruff: noqa: E402
import argparse
import gc
import os
import warnings
from pathlib import Path
from pydoc_data.topics import topics

# Megatron warns about each NVIDIA library that it does not find.
warnings.filterwarnings("ignore", module="megatron|torch")

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

import mindspeed_npu
from conformance.emulator import active_chip
from conformance.meters import Collectives, NewStorages, collect_garbage
from mindspeed_npu.megatron.compression import activation_stats

FEATURES = {
    "compression": {"compress_activation": "0", "compress_optimizer": True},
    "master-weights": {"reuse_fp32_param": True},
    "experts": {"moe_grouped_gemm": True},
    "norm-linear": {"fused_norm_linear": True},
    "param-sync": {"split_param_sync": True},
}
SEQUENCE, GLOBAL_BATCH, EXPERTS = 64, 16, 4


def build(options):
    """A model and its optimizer. They keep the options that are enabled now."""
    mindspeed_npu.enable(**options)
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=64,
        num_attention_heads=4,
        ffn_hidden_size=128,
        normalization="RMSNorm",
        activation_func=torch.nn.functional.silu,
        gated_linear_unit=True,
        add_bias_linear=False,
        init_method_std=0.08,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        num_moe_experts=EXPERTS,
        moe_token_dispatcher_type="alltoall",
        moe_aux_loss_coeff=0.01,
        expert_model_parallel_size=parallel_state.get_expert_model_parallel_world_size(),
        bf16=True,
        params_dtype=torch.bfloat16,
    )
    spec = get_gpt_layer_local_spec(num_experts=EXPERTS, normalization="RMSNorm")
    gpt = GPTModel(config, spec, vocab_size=256, max_sequence_length=SEQUENCE, position_embedding_type="rope").cuda()
    ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
    model = DistributedDataParallel(config, ddp_config, Float16Module(config, gpt))
    model.broadcast_params()
    optimizer_config = OptimizerConfig(lr=5e-3, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=True)
    return model, get_megatron_optimizer(optimizer_config, [model])


def forward(model, text, step):
    """The loss on this rank's share of a batch of random passages."""
    starts = torch.randint(len(text) - SEQUENCE, (GLOBAL_BATCH, 1), generator=torch.Generator().manual_seed(step))
    tokens = text[starts[dist.get_rank() :: dist.get_world_size()] + torch.arange(SEQUENCE + 1)].long().cuda()
    future = torch.ones(1, 1, SEQUENCE, SEQUENCE, dtype=torch.bool).triu(1).cuda()
    return model(tokens[:, :-1], None, future, labels=tokens[:, 1:].contiguous()).mean()


def update(model, optimizer, loss):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    loss.backward()
    finalize_model_grads([model])
    optimizer.step()


def footprint(options, text):
    """The bytes that this rank holds when backward begins, and the bytes of parameters that it gathers in a step."""
    collect_garbage()
    memory, allocated = NewStorages(), torch.cuda.memory_allocated()
    model, optimizer = build(options)
    update(model, optimizer, forward(model, text, 0))
    with Collectives() as traffic:
        optimizer.step()
    with memory:
        loss = forward(model, text, 1)
    _ = activation_stats(model).stored_bytes  # Waits for the encoder, which runs on the side.
    held = memory.live_bytes() if loss.is_cpu else torch.cuda.memory_allocated() - allocated
    return held, sum(call.nbytes for call in traffic.calls if "allgather" in call.name and len(call.ranks) > 1)


def say(message):
    if dist.get_rank() == 0:
        print(message, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, metavar="FILE", help="any text (default: Python's language reference)")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    try:
        data = arguments.data.read_bytes() if arguments.data else "\n".join(topics.values()).encode()
    except OSError as error:
        parser.error(f"--data: {error}")
    if len(data) <= SEQUENCE:
        parser.error(f"--data: {arguments.data} has {len(data)} bytes, and a passage takes {SEQUENCE + 1}")
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if GLOBAL_BATCH % ranks:
        parser.error(f"{ranks} ranks cannot share a batch of {GLOBAL_BATCH} equally")
    text = torch.frombuffer(bytearray(data), dtype=torch.uint8)

    # With no option, this only sends what follows to the device that is there: an NPU, a GPU or the CPU.
    mindspeed_npu.enable()
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("nccl", **alone)
    parallel_state.initialize_model_parallel(expert_model_parallel_size=min(ranks, 2))

    model, optimizer = build({name: value for options in FEATURES.values() for name, value in options.items()})
    device = next(model.parameters()).device.type + (" (emulated)" if active_chip() else "")
    say(f"Training on {len(text):,} bytes of text; ranks: {ranks}; device: {device}")
    for step in range(1, arguments.steps + 1):
        loss = forward(model, text, step)
        update(model, optimizer, loss)
        if step in (1, arguments.steps) or step % 5 == 0:
            mean = loss.detach() / ranks
            dist.all_reduce(mean)
            say(f"step {step:3}  loss {mean.item():.3f}")

    gc.freeze()  # The meter then searches only what is made from here on.
    stock_held, stock_gathered = footprint({}, text)
    savings = {feature: footprint(options, text) for feature, options in FEATURES.items()}
    say(f"Stock Megatron holds {stock_held:,} bytes on rank 0 and gathers {stock_gathered:,} a step. Each alone saves:")
    for feature, (held, gathered) in savings.items():
        say(f"{feature:15} {stock_held - held:10,} bytes held {stock_gathered - gathered:10,} bytes gathered")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
