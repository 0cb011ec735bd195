"""The routing of MindSpeed-LLM's flags. What Megatron's router computes alike is left to it.

Shapes: S tokens of a sequence on this rank, B sequences, T = S * B, E experts. Every choice is a `torch.topk`.
"""

import torch
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.flags.router import GREEDY, OWN_TYPES, SOFTMAX_TOPK, acting, balancing_type
from mindspeed_npu.megatron.protocols.config import Config
from mindspeed_npu.megatron.router import balance
from mindspeed_npu.megatron.versions import router as by_release


def differs_from_stock(options: Options, config: Config) -> bool:
    return bool(
        balancing_type(config) in OWN_TYPES
        or options.fix_router
        or balance.coefficients(options, config)
        or _renormalizes(options, config)
        or _widens(options, config)
    )


class Router(TopKRouter):  # type: ignore[misc]
    """A built `TopKRouter` becomes one, so it has the release's parameters, buffers and groups."""

    def follow(self, options: Options) -> None:
        config, read = self.config, acting(options, self.config)
        self._kind = balancing_type(config)
        self._normalizes, self._per_sequence = "norm_topk_prob" in read, "seq_aux" in read
        self._widens, self._is_fixed = _widens(options, config), options.fix_router
        self._coefficients = balance.coefficients(options, config)

    def routing(self, logits: Tensor, padding_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """From logits [S, B, E]: the weights [T, E], and where they were chosen."""
        # Older releases take no mask.
        padding = {} if padding_mask is None else {"padding_mask": padding_mask.reshape(-1)}
        is_real = None if padding_mask is None else ~padding_mask.reshape(-1, 1)
        if self._kind in OWN_TYPES:
            weights, chosen = self._own_routing(self.apply_z_loss(logits.flatten(0, -2), **padding))
            # As in Megatron: a pass without gradients is an evaluation, or will be recomputed.
            if self.enable_expert_bias and torch.is_grad_enabled():
                self.local_tokens_per_expert += (chosen if is_real is None else chosen & is_real).sum(0)
        else:
            weights, chosen = self._stock_routing(logits, padding)
        if self.training and torch.is_grad_enabled():
            weights = self._with_losses(weights, chosen, logits, is_real)
        if self._is_fixed:
            chosen = self._dealt(logits)
            weights = weights * chosen
        return weights, chosen

    def _stock_routing(self, logits: Tensor, padding: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        weights, chosen = super().routing(logits.float() if self._widens else logits, **padding)
        if self._normalizes:
            weights = _normalized(weights)
        return weights.to(logits.dtype) if self._kind == "aux_loss" else weights, chosen

    def _own_routing(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        scores = logits.softmax(-1, dtype=torch.float32)
        if not self._widens:
            scores = scores.to(logits.dtype)
        chosen = _top(self._ranks(scores.detach()), self.topk)
        weights, scale = scores * chosen, self.config.moe_router_topk_scaling_factor or 1.0
        if self._kind == SOFTMAX_TOPK:
            weights = (_normalized(weights) if self._normalizes else weights) * scale
        elif self._kind == GREEDY:
            weights = _normalized(weights) if self._normalizes and self.topk > 1 else weights * scale
        return weights, chosen

    def _ranks(self, scores: Tensor) -> Tensor:
        if self._kind == SOFTMAX_TOPK and self.expert_bias is not None:
            return scores + self.expert_bias  # type: ignore[no-any-return]
        if self._kind != GREEDY:
            return scores
        grouped: Tensor = scores.unflatten(-1, (self.config.moe_router_num_groups, -1))
        is_kept = _top(grouped.amax(-1), self.config.moe_router_group_topk)
        # Below a score that has underflowed to 0.
        return grouped.masked_fill(~is_kept.unsqueeze(-1), -1.0).flatten(-2)

    def _dealt(self, logits: Tensor) -> Tensor:
        """Each token gets the next `topk` experts. Tokens are numbered over whole sequences, so no layout matters."""
        (length, sequences, experts), (tp, cp) = logits.shape, by_release.sequence_groups(self)
        pieces = tp.size() if self.config.sequence_parallel else 1
        numbers = torch.arange(length * pieces * cp.size() * sequences, device=logits.device)
        if cp.size() > 1:
            chunks = numbers.chunk(2 * cp.size())
            numbers = torch.cat([chunks[cp.rank()], chunks[-1 - cp.rank()]])
        first = numbers.chunk(pieces)[tp.rank() % pieces].unsqueeze(1) * self.topk
        return (torch.arange(experts, device=logits.device) - first) % experts < self.topk  # type: ignore[no-any-return]

    def _with_losses(self, weights: Tensor, chosen: Tensor, logits: Tensor, is_real: Tensor | None) -> Tensor:
        if not self._coefficients:
            return weights
        if self._kind in OWN_TYPES or self.score_function == "softmax":
            scores = logits.softmax(-1, dtype=torch.float32)
        else:
            scores = logits.float().sigmoid()
            scores = _normalized(scores if self.expert_bias is None else scores + self.expert_bias)
        sequences = logits.shape[1] if self._per_sequence else 1
        groups = self.config.moe_router_num_groups if self._kind == GREEDY else 1
        loads = balance.Loads(scores, chosen, is_real, sequences, groups, by_release.sequence_group(self))
        tokens = len(weights) if is_real is None else is_real.sum()
        for name, coefficient in self._coefficients.items():
            weights = by_release.attach_loss(self, weights, name, loads.loss(name, self.config), coefficient, tokens)
        return weights


def _top(ranks: Tensor, count: int) -> Tensor:
    places = torch.topk(ranks, count, dim=-1)[1]
    return torch.zeros_like(ranks, dtype=torch.int32).scatter(-1, places, 1).bool()


def _normalized(weights: Tensor) -> Tensor:
    total = weights.sum(-1, keepdim=True)
    # At capacity, a token may have lost all its experts.
    return weights / total.masked_fill(total == 0, 1.0)


def _renormalizes(options: Options, config: Config) -> bool:
    """Unless Megatron's weights sum to 1 already."""
    if not (options.norm_topk_prob and balancing_type(config) == "aux_loss"):
        return False
    is_softmax = config.moe_router_score_function == "softmax"
    is_raw = config.moe_router_pre_softmax if is_softmax else config.moe_router_topk == 1
    return bool(is_raw or config.moe_router_topk_scaling_factor or config.moe_expert_capacity_factor is not None)


def _widens(options: Options, config: Config) -> bool:
    """Whether the scores stay in float32 while experts are chosen."""
    read = acting(options, config)
    is_pre_softmax = config.moe_router_score_function == "softmax" and config.moe_router_pre_softmax
    return "moe_revert_type_after_topk" in read or (
        "topk_softmax_in_fp32" in read and (is_pre_softmax or balancing_type(config) in OWN_TYPES)
    )
