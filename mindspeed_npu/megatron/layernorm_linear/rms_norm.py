"""`--use-fused-rmsnorm`, for the norms that no linear layer absorbs."""

import torch
from torch import Tensor

from mindspeed_npu.layernorm_linear.norm import NormKind
from mindspeed_npu.layernorm_linear.observed import normalize
from mindspeed_npu.megatron.protocols.config import Config


class FusedRMSNorm(torch.nn.Module):
    """Megatron's RMSNorm in one kernel. Like torch's, it is built in the default dtype and on the default device."""

    def __init__(self, config: Config, hidden_size: int, eps: float = 1e-5, **apex_choices: object) -> None:
        super().__init__()
        self.eps = eps
        self.zero_centered_gamma: bool = config.layernorm_zero_centered_gamma
        self.weight = torch.nn.Parameter(torch.full((hidden_size,), 0.0 if self.zero_centered_gamma else 1.0))
        vars(self.weight).update(sequence_parallel=config.sequence_parallel)

    def forward(self, x: Tensor) -> Tensor:
        """Returns x's dtype, whichever the weight has."""
        if x.shape[-1:] != self.weight.shape or x.device != self.weight.device or not x.is_floating_point():
            raise ValueError(
                f"x must be floats [..., {len(self.weight)}] on {self.weight.device}, "
                f"not {x.dtype} {list(x.shape)} on {x.device}"
            )
        common = torch.promote_types(x.dtype, self.weight.dtype)
        kind = NormKind(False, self.eps, self.zero_centered_gamma)
        return normalize(x.to(common), self.weight.to(common), None, kind).to(x.dtype)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"
