"""The fused layer in 8 bits. Results are compared with each other, so that its quantizer's rounding drops out."""

import torch

from conformance.contracts.against.test_norm_linear import TP, fused_layer, randomized
from conformance.probes.operators import FUSED_LAYER
from conformance.probes.probe import probe

FP8 = "--fp8-format e4m3 --fp8-recipe"
TERMS = {"seams": [FUSED_LAYER], "chip": "950"}


def in_fp8(layer, x):
    from megatron.core.fp8_utils import get_fp8_context

    with get_fp8_context(layer.config):
        return layer(x)[0]


@probe(
    "norm-linear",
    "Under FP8 the bias is lost",
    f"{TP} {FP8} tensorwise",
    ranks=2,
    ways_round="--sequence-parallel",
    **TERMS,
)
def test_the_bias_in_fp8(config):
    layer = fused_layer(config)
    exact, x = randomized(layer), torch.randn(32, 2, 256).to(layer.weight)
    output = in_fp8(layer, x)
    layer.bias.data.zero_()
    return {"what the bias adds": (output - in_fp8(layer, x), exact["bias"].expand(output.shape))}


@probe(
    "norm-linear",
    "A large value stays in the history of delayed scaling for ever",
    f"--bf16 {FP8} delayed --fp8-amax-history-len 2 --fp8-amax-compute-algo max",
    **TERMS,
)
def test_the_history_of_delayed_scaling(config):
    outputs = []
    for first in (1, 100):
        layer = fused_layer(config)
        exact, x = randomized(layer), torch.randn(32, 2, 256).to(layer.weight)
        for gain in (first, 1, 1, 1, 1):
            layer.weight.data.copy_(exact["weight"] * gain)
            output = in_fp8(layer, x)
        outputs.append(output)
    return {"the output, four steps after a large weight": (outputs[1], outputs[0])}
