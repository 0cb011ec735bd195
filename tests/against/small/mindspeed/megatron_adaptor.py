"""A MindSpeed in small, for the CPU: our own features behind MindSpeed's flags and at its seams."""

import sys

import megatron.training

import mindspeed_npu

# Ours refuses to start beside a module of this name, and would adapt Megatron's whole training loop.
hidden = {name: sys.modules.pop(name) for name in (__name__, megatron.training.__name__)}
mindspeed_npu.enable(reuse_fp32_param="--reuse-fp32-param" in sys.argv)
sys.modules.update(hidden)

from megatron.core.extensions import transformer_engine  # noqa: E402

from mindspeed.layers import FusedLayer  # noqa: E402

transformer_engine.TELayerNormColumnParallelLinear = FusedLayer
