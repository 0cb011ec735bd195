"""Holds a job's routers to `mindspeed_ref.router`. Stock shares them, so comparing with stock would show nothing.

Shapes: S tokens of a whole sequence, B sequences, E experts.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from megatron.core import parallel_state
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from conformance import tolerances
from conformance.compare import Mismatch, assert_identical, assert_share
from conformance.training import versions
from conformance.training.groups import from_every_rank
from conformance.training.job import Job
from mindspeed_npu.megatron.features import Options
from mindspeed_ref import router as reference

_MEGATRONS = ("aux_loss", "seq_aux_loss", "none")
_PAI, _GREEDY, _SOFTMAX_TOPK = _MINDSPEEDS = ("pai_megatron_aux_loss", "group_limited_greedy", "softmax_topk")
# No power of 2, so that a fixed router does not start a new round at the first token of every rank.
_TOKENS_OF_A_RANK, _SEQUENCES = 6, 3
# Megatron's own, and outside the formula.
_LEFT_OUT = {"moe_expert_capacity_factor": None, "moe_router_fusion": False, "calculate_per_token_loss": False}


@dataclass(frozen=True)
class Formula:
    """What a config and the options mean, written out a second time."""

    config: Any
    options: Options
    bias: Tensor

    @property
    def kind(self) -> str:
        kind = self.config.moe_router_load_balancing_type
        return kind if isinstance(kind, str) else " ".join(kind)

    @property
    def function(self) -> str:
        return "softmax" if self.kind in _MINDSPEEDS else str(self.config.moe_router_score_function)

    @property
    def is_known(self) -> bool:
        """With fewer experts than groups to keep, Megatron ranks all groups alike."""
        ties = self.kind in _MEGATRONS and self.config.moe_router_topk < (self.config.moe_router_group_topk or 0)
        return self.kind in _MEGATRONS + _MINDSPEEDS and self.function in ("softmax", "sigmoid") and not ties

    def choose(self, logits: Tensor) -> Tensor:
        config, ranks = self.config, reference.scores_of(logits, self.function)
        topk, kept = config.moe_router_topk, config.moe_router_group_topk
        if self.function == "sigmoid" or self.kind == _SOFTMAX_TOPK:
            ranks = ranks + self.bias
        elif self.kind in _MEGATRONS and not config.moe_router_pre_softmax:
            ranks = logits
        if not kept or self.kind in (_PAI, _SOFTMAX_TOPK):
            return reference.choose(ranks, topk)
        per_group = 1 if self.kind == _GREEDY else topk // kept
        return reference.choose(ranks, topk, groups=config.moe_router_num_groups, kept_groups=kept, per_group=per_group)

    def send(self, logits: Tensor) -> Tensor:
        """A fixed router still chooses: for its weights, which are 0 elsewhere, its losses and its counts."""
        if not self.options.fix_router:
            return self.choose(logits)
        return reference.deal(logits[..., 0].numel(), len(self.bias), self.config.moe_router_topk).view(logits.shape)

    def weights(self, logits: Tensor) -> Tensor:
        config, asked = self.config, self.options.norm_topk_prob
        scale, several = config.moe_router_topk_scaling_factor or 1.0, config.moe_router_topk > 1
        if self.kind == _PAI:
            normalize, scale = False, 1.0
        elif asked and (self.kind == "aux_loss" or (self.kind == _GREEDY and several)):
            normalize, scale = True, 1.0
        elif self.kind in _MINDSPEEDS:
            normalize = asked and self.kind == _SOFTMAX_TOPK
        else:
            normalize = several if self.function == "sigmoid" else not config.moe_router_pre_softmax
        scores = reference.scores_of(logits, self.function)
        return reference.weigh(scores, self.choose(logits), normalize=normalize, scale=scale) * self.send(logits)

    def losses(self, logits: Tensor) -> dict[str, tuple[float, Tensor]]:
        """For logits [S, B, E], each loss that is on with its coefficient, by its name in the logs."""
        config, options, kind = self.config, self.options, self.kind
        scores, chosen = reference.scores_of(logits, self.function), self.choose(logits)
        if kind == "none" and self.function == "sigmoid":
            scores = scores + self.bias
        if kind not in ("aux_loss", "seq_aux_loss"):
            scores = reference.normalized(scores)
        elif not versions.COUNTS_REAL_CHOICES:
            scores, chosen = reference.normalized(scores), reference.choose(logits, config.moe_router_topk)
        elif config.moe_router_topk > 1:
            scores = reference.normalized(scores)
        by_sequence = kind == "seq_aux_loss" or (options.seq_aux and kind in ("none", _GREEDY))
        parts = [each.unbind(1) if by_sequence else [each.flatten(0, 1)] for each in (scores, chosen)]

        def mean(loss: Callable[..., Tensor], *sizes: int) -> Tensor:
            return torch.stack([loss(*part, *sizes) for part in zip(*parts, strict=True)]).mean()

        found = {"z_loss": (config.moe_z_loss_coeff, reference.z_loss(logits))}
        if by_sequence or kind in ("aux_loss", _PAI, _GREEDY):
            coefficient = config.moe_aux_loss_coeff
            coefficient = coefficient[0] if isinstance(coefficient, list) else coefficient
            found["load_balancing_loss"] = (coefficient, mean(reference.expert_loss))
        if kind == _GREEDY:
            groups, kept = config.moe_router_num_groups, config.moe_router_group_topk
            device, messages = mean(reference.device_loss, groups), mean(reference.communication_loss, groups, kept)
            found["load_balancing_device_level_loss"] = (options.moe_device_level_aux_loss_coeff, device)
            found["load_balancing_comm_level_loss"] = (options.moe_comm_aux_loss_coeff, messages)
        return {name: term for name, term in found.items() if term[0]}

    def draw(self, tokens: int, sequences: int, generator: torch.Generator) -> Tensor:
        """Logits [tokens, sequences, E], exact in fp32, that are near no tie. Each sequence has its own favourites."""
        shape = (tokens, sequences, len(self.bias))
        favour = torch.randn(shape[1:], generator=generator)
        logits, is_near = torch.zeros(shape, dtype=torch.float64), torch.ones(*shape[:2], 1, dtype=torch.bool)
        while is_near.any():
            logits = torch.where(is_near, (torch.randn(shape, generator=generator) + favour).double(), logits)
            nudges = tolerances.ROUTER_TIE_DISTANCE * torch.randn(3, *shape, generator=generator)
            moved = logits + torch.cat([nudges, -nudges])
            choices = [self.choose(moved), reference.choose(moved, self.config.moe_router_topk)]
            is_near = torch.stack([(each != each[0]).any(0).any(-1, keepdim=True) for each in choices]).any(0)
        return logits


def check(job: Job) -> None:
    """Collective. Raises Mismatch on every rank if a router's choices, weights, counts or gradients are wrong.

    It runs copies of the routers, in fp32 and without a capacity. Sinkhorn and Megatron's newer types are not judged.
    """
    job.activate()
    options = Options.from_names(job.run.options)
    routers = [module for model in job.models for module in model.modules() if isinstance(module, TopKRouter)]
    message = None
    for router in routers:
        for judge, what, *values in _results(router, options, job):
            # Only after the collectives, and on to the next router's all the same.
            try:
                judge(f"router of layer {router.layer_number}: {what}", *values)
            except Mismatch as mismatch:
                message = message or str(mismatch)
    if first := next(filter(None, from_every_rank(message)), None):
        raise Mismatch(first)


def assert_close(what: str, actual: Tensor, expected: Tensor, size: float = 0.0) -> None:
    """`size` is that of the terms of `expected`, which may cancel."""
    error = (actual.detach().cpu().double() - expected).abs().max().item()
    bound = tolerances.ROUTER_ROUNDINGS * tolerances.WORKING_ROUNDOFF * max(size, expected.abs().max().item())
    assert_share(f"{what}: worst error", error, bound, rule="router")


def unscaled_losses(device: torch.device) -> AbstractContextManager[object]:
    """For a backward pass outside Megatron's schedule, which otherwise sets this scale."""
    return mock.patch.object(MoEAuxLossAutoScaler, "main_loss_backward_scale", torch.ones((), device=device))


def _results(built: Any, options: Options, job: Job) -> Iterator[tuple[Any, ...]]:
    generator, device, layout = torch.Generator().manual_seed(job.run.seed), job.device, job.run.layout
    bias = 0.2 * torch.rand(built.num_experts, generator=generator) * built.config.moe_router_enable_expert_bias
    formula = Formula(built.config, options, bias.double())
    if not formula.is_known:
        return
    whole = formula.draw(_TOKENS_OF_A_RANK * layout.tp * layout.cp, _SEQUENCES, generator).requires_grad_()
    upstream = torch.randn(whole.shape, generator=generator)

    def own(tensor: Tensor) -> Tensor:
        return job.share(tensor.detach(), 0).chunk(layout.tp)[int(parallel_state.get_tensor_model_parallel_rank())]

    router, logits = _copy_of(built, bias.to(device)), own(whole).float().to(device).requires_grad_()
    with torch.enable_grad(), unscaled_losses(device):
        weights, chosen = type(router).routing(router, logits)
        # Apart, since the losses' gradient is far the smaller.
        of_losses, of_all = (
            torch.autograd.grad(weights, logits, given.flatten(0, 1).to(device), retain_graph=True)[0]
            for given in (torch.zeros_like(own(upstream)), own(upstream))
        )
        terms, expected = formula.losses(whole).values(), formula.weights(whole)
        total = sum((coefficient * loss for coefficient, loss in terms), 0 * whole.sum())
        exact_of_losses = torch.autograd.grad(total, whole)[0]
        exact_of_weights = torch.autograd.grad(expected, whole, upstream.double())[0]
    yield assert_identical, "choices", chosen, own(formula.send(whole)).flatten(0, 1)
    yield assert_close, "weights", weights, own(expected).flatten(0, 1)
    size = sum(coefficient for coefficient, _ in terms) / whole.shape[0] / _SEQUENCES
    yield assert_close, "gradient of the auxiliary losses", of_losses, own(exact_of_losses), size
    yield assert_close, "gradient", of_all, own(exact_of_losses + exact_of_weights), max(1.0, expected.max().item())
    if router.expert_bias is not None:
        counts = own(formula.choose(whole)).sum((0, 1))
        yield assert_identical, "token counts", router.local_tokens_per_expert, counts.float()


def _copy_of(built: Any, bias: Tensor) -> Any:
    """With buffers and a config of its own, and no layer to log for."""
    router = copy.copy(built)
    router._buffers = {name: torch.zeros_like(buffer) for name, buffer in built.named_buffers()}
    router.config = copy.copy(built.config)
    vars(router.config).update(_LEFT_OUT)
    vars(router).update(training=True, layer_number=None, is_mtp_layer=False, calculate_per_token_loss=False)
    if router.expert_bias is not None:
        router.expert_bias = bias
    return router
