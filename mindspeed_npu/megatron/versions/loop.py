"""What differs between the releases' training loops."""

import torch
from megatron.core import parallel_state
from torch import Tensor

from mindspeed_npu.megatron.protocols.config import Args
from mindspeed_npu.megatron.versions import is_0_12


def use_global_tokenizer(args: Args) -> None:
    """Otherwise 0.16's pretrain_gpt.py builds a second one, through another function."""
    if hasattr(args, "legacy_tokenizer"):
        args.legacy_tokenizer = True


def reported_mean(total: Tensor, weight: Tensor) -> Tensor | tuple[Tensor, Tensor]:
    """What makes the loop log all `total`s over all `weight`s, of the microbatches and the DP and CP ranks."""
    pair = torch.stack([total.detach(), weight])
    if not is_0_12():
        return pair
    torch.distributed.all_reduce(pair, group=parallel_state.get_data_parallel_group(with_context_parallel=True))
    return pair[0], pair[1]


def token_count(own: Tensor, whole: int) -> Tensor:
    """What a CP rank's loss function returns. 0.12 does not add the counts over those ranks."""
    return torch.full_like(own, whole, dtype=torch.int32) if is_0_12() else own.int()
