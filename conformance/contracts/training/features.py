"""The options that switch each feature on, and the evidence that it then ran."""

from conformance.compare import Mismatch
from conformance.training import compare_with_stock
from mindspeed_npu.backends import kernel_usage

OPTIONS = {
    "compression": {"compress_activation": "0", "compress_optimizer": True},
    "master-weights": {"reuse_fp32_param": True},
    "experts": {"moe_grouped_gemm": True},
    "norm-linear": {"fused_norm_linear": True},
    "param-sync": {"split_param_sync": True},
}
ALL = {name: value for options in OPTIONS.values() for name, value in options.items()}

_KERNELS = {
    "compress_activation": "codec",
    "compress_optimizer": "codec",
    "reuse_fp32_param": "masters",
    "moe_grouped_gemm": "experts",
    "fused_norm_linear": "norm",
}


def train_against_stock(subject, run):
    """Equal results cannot show a feature that stayed off, so its kernels must have run too."""
    before = kernel_usage()
    compare_with_stock(subject, run)
    ran = {use.kernel.partition(".")[0] for use in kernel_usage() - before}
    for option, family in _KERNELS.items():
        if run.options.get(option) and family not in ran and (run.model.experts or family != "experts"):
            raise Mismatch(f"{option} is on, but no {family} kernel ran")
