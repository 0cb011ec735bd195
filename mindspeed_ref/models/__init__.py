"""Parts of architectures. `mindspeed_npu` has no twins of these: it builds them from Megatron's modules."""
