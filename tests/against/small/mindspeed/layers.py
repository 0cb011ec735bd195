"""Our fused layer, with the faults that PLANTED names."""

import os

from torch.utils import cpp_extension

from mindspeed_npu.megatron.layernorm_linear import LayerNormColumnParallelLinear

PLANTED = os.environ.get("PLANTED", "").split()


class FusedLayer(LayerNormColumnParallelLinear):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        if "shifted" in PLANTED and self.layer_norm_bias is not None:
            self.layer_norm_bias.data.fill_(1)

    def forward(self, x):
        if "compiled" in PLANTED and self.config.fp16:
            return cpp_extension.load(name="unheard_of", sources=[]).forward(x)
        if "frozen" in PLANTED and self.config.gradient_accumulation_fusion and not self.weight.requires_grad:
            self.weight.main_grad.zero_()
        output, bias = super().forward(x)
        return output + bias if "twice" in PLANTED and bias is not None else output, bias
