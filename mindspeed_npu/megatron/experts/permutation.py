"""`--moe-permute-fusion`: dispatchers that sort tokens with our kernels, where every token has `top_k` experts."""

from types import SimpleNamespace
from typing import Any

from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.token_dispatcher import MoEAllGatherTokenDispatcher, MoEAlltoAllTokenDispatcher
from torch import Tensor

from mindspeed_npu.backends.permutation import Permutation, Routing
from mindspeed_npu.experts.permutation import Origin, permute, unpermute
from mindspeed_npu.megatron.experts.grouped import GroupedExperts
from mindspeed_npu.megatron.experts.overlap import OverlappedAllToAll
from mindspeed_npu.megatron.flags.experts import keeps_stock_permutation
from mindspeed_npu.megatron.protocols.config import Config
from mindspeed_npu.megatron.protocols.moe import Experts, MoELayer
from mindspeed_npu.megatron.versions.moe import AllGather, AllToAll, OwnPermutation, as_permuted, size_of


def fuse_permutation(layer: MoELayer, config: Config) -> None:
    """Replaces a built layer's dispatcher, unless it or the router is one that we know nothing about."""
    old: Any = layer.token_dispatcher
    exchanges = type(old) in (MoEAlltoAllTokenDispatcher, AllToAll, OverlappedAllToAll) and OwnPermutation.is_possible()
    if not (exchanges or type(old) in (MoEAllGatherTokenDispatcher, AllGather)):
        return
    is_alone = size_of(old.tp_ep_group) == 1
    if keeps_stock_permutation(config, is_alone) or not isinstance(layer.router, TopKRouter):
        return
    groups = SimpleNamespace(ep=old.ep_group, expt_tp=old.tp_group, tp_ep=old.tp_ep_group)
    arguments = layer.num_local_experts, layer.local_expert_indices, config, groups
    if isinstance(old, OverlappedAllToAll):
        assert isinstance(layer.experts, GroupedExperts)
        layer.token_dispatcher = OverlappedPermutingAllToAll(layer.experts, *arguments)
    elif is_alone and old.shared_experts is None:
        layer.token_dispatcher = PermutingAlone(layer.experts, *arguments)
    else:
        layer.token_dispatcher = PermutingAllToAll(*arguments)
    if old.shared_experts is not None:
        layer.token_dispatcher.set_shared_experts(old.shared_experts)


class PermutingAllToAll(OwnPermutation):
    """Megatron still brings the counts to the host, since the all-to-all takes its sizes from there."""

    def permute(self, tokens: Tensor, routing_map: Tensor, probs: Tensor, **_: object) -> tuple[object, ...]:
        return as_permuted(*permute(tokens, probs, _full(routing_map, self.config.moe_router_topk)))

    def unpermute(self, rows: Tensor, permutation: Permutation, **_: object) -> Tensor:
        return unpermute(rows, permutation)


class OverlappedPermutingAllToAll(OverlappedAllToAll, PermutingAllToAll):
    """With `--moe-alltoall-overlap-comm`."""


class PermutingAlone(AllGather):  # type: ignore[misc]
    """For a rank that has all experts whole. Grouped experts get their counts on the device, and keep no rows."""

    routing_map: Tensor | None

    def __init__(self, experts: Experts, *stock_arguments: object) -> None:
        super().__init__(*stock_arguments)
        self._experts = experts

    def dispatch_postprocess(self, tokens: Tensor, probs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        routing_map, self.routing_map = self.routing_map, None
        assert routing_map is not None
        rows, row_probs, self._permutation = permute(tokens, probs, _full(routing_map, self.config.moe_router_topk))
        if not isinstance(self._experts, GroupedExperts):
            return rows, self._permutation.counts.cpu(), row_probs
        self._experts.origin = Origin(tokens, self._permutation)
        return rows, self._permutation.counts, row_probs

    def combine_preprocess(self, rows: Tensor) -> Tensor:
        return unpermute(rows, self.__dict__.pop("_permutation"))

    def token_unpermutation(self, rows: Tensor, bias: None = None) -> tuple[Tensor, None]:
        """What 0.12 calls instead."""
        return self.combine_preprocess(rows).view(self.hidden_shape), bias


def _full(routing_map: Tensor, top_k: int) -> Routing:
    return Routing(routing_map.bool(), routing_map.shape[1], top_k, full=True)
