"""The balance losses of DeepSeek-V2 and V3. Shapes: B sequences, E experts, G groups of experts."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.flags.router import GREEDY, PAI, acting, balancing_type
from mindspeed_npu.megatron.protocols.config import Config

# As they are logged.
EXPERTS, DEVICES, MESSAGES = "load_balancing_loss", "load_balancing_device_level_loss", "load_balancing_comm_level_loss"


def coefficients(options: Options, config: Config) -> dict[str, float]:
    """Of the losses that Megatron's router does not add."""
    read = acting(options, config)
    is_ours = balancing_type(config) in (PAI, GREEDY) or "seq_aux" in read
    coefficient = config.moe_aux_loss_coeff if is_ours else 0.0
    found = {
        # Later releases take a list, with one for each balancing type.
        EXPERTS: coefficient[0] if isinstance(coefficient, list) else coefficient,
        DEVICES: read.get("moe_device_level_aux_loss_coeff"),
        MESSAGES: read.get("moe_comm_aux_loss_coeff"),
    }
    return {name: value for name, value in found.items() if value}


class Loads:
    """Where the tokens of whole sequences went, and this rank's share of their mean scores.

    Every loss is linear in the scores, so the shares of the `peers`, which hold the other tokens, sum to it.
    """

    def __init__(
        self, scores: Tensor, chosen: Tensor, is_real: Tensor | None, sequences: int, groups: int, peers: ProcessGroup
    ) -> None:
        experts = chosen.shape[-1]
        scores, sent = scores.reshape(-1, experts), chosen.float()
        reached = sent.unflatten(-1, (groups, -1)).amax(-1)
        marks = torch.cat([sent, reached, torch.ones_like(sent[:, :1])], -1)
        if is_real is not None:
            scores, marks = scores * is_real, marks * is_real
        totals = marks.unflatten(0, (-1, sequences)).sum(0)
        if peers.size() > 1:
            dist.all_reduce(totals, group=peers)
        tokens = totals[:, -1:].clamp(min=1)
        self._sent, self._reached = (totals[:, :-1] / tokens).split([experts, groups], -1)
        self._scores = scores.unflatten(0, (-1, sequences)).sum(0) / tokens

    def loss(self, name: str, config: Config) -> Tensor:
        """This rank's share, before its coefficient. The whole is 1 under an even load."""
        scores: Tensor = self._scores
        sequences, groups = map(int, self._reached.shape)
        if name != EXPERTS:
            scores = scores.unflatten(-1, (groups, -1)).sum(-1)
        if name == MESSAGES:
            load = self._reached / config.moe_router_group_topk
        else:
            load = self._sent.reshape(*scores.shape, -1).sum(-1) / config.moe_router_topk
        return torch.sum(load * scores) * (scores.shape[-1] / sequences)
