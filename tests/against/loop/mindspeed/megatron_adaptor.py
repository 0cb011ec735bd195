"""A sound MindSpeed in small: on import it reads sys.argv, and patches Megatron for the features that are named."""

import sys
from contextlib import ExitStack

import torch
from megatron.core.optimizer.optimizer import Float16OptimizerWithFloat16Params as Optimizer
from megatron.core.transformer.mlp import MLP
from megatron.training import arguments

from mindspeed_npu.megatron.patches.table import patches_for


def parse_args():
    parser = arguments.make_parser()
    for flag in ("--use-fused-rmsnorm", "--reuse-fp32-param", "--lean-mlp"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--compress-activation")
    return parser.parse_args()


def rms_norm(norm, x):
    scale = x.float().square().mean(-1, keepdim=True).add(norm.eps).rsqrt()
    return (x.float() * scale).to(x.dtype) * norm.weight


def lean_mlp(mlp, x, *args, **kwargs):
    hidden, _ = mlp.linear_fc1(x)
    return mlp.linear_fc2(mlp.activation_func(hidden))


def copy_masters(optimizer):
    """Rounds ties away from zero, where torch rounds them to even."""
    for weight, master in zip(*optimizer._get_model_and_main_params_data_float16(), strict=True):
        weight.copy_(((master.view(torch.int32) + 0x8000) & ~0xFFFF).view(torch.float32))


def prepare_grads(optimizer, inner=Optimizer.prepare_grads):
    overflows = inner(optimizer)
    return overflows  # noqa: RET504 - a test plants a fault here


def load_state_dict(optimizer, state, inner=Optimizer.load_state_dict):
    inner(optimizer, state)


# With no option on, these only let Megatron run on the CPU.
on_cpu = ExitStack()
for patch in patches_for("cpu"):
    on_cpu.enter_context(patch.change())
arguments.parse_args = parse_args
if "--use-fused-rmsnorm" in sys.argv:
    torch.nn.RMSNorm.forward = rms_norm
if "--lean-mlp" in sys.argv:
    MLP.forward = lean_mlp
if "--reuse-fp32-param" in sys.argv:
    Optimizer._copy_main_params_to_model_params = copy_masters
    Optimizer.prepare_grads, Optimizer.load_state_dict = prepare_grads, load_state_dict
