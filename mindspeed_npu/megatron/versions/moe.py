"""0.16's MoE layer and dispatchers, on any release: given their process groups, and with each collective in a stage."""

import copy
import inspect
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from megatron.core import parallel_state
from megatron.core.transformer.moe import moe_utils, token_dispatcher
from megatron.core.transformer.moe.token_dispatcher import MoEAllGatherTokenDispatcher, MoEAlltoAllTokenDispatcher
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_npu.megatron.flags import spell
from mindspeed_npu.megatron.patching import instead, with_globals
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.config import Config
from mindspeed_npu.megatron.protocols.moe import ExpertGroups, MoELayer
from mindspeed_npu.megatron.versions import installed, is_0_12


def size_of(group: ProcessGroup | None) -> int:
    """To Megatron, no group is a group of one."""
    return 1 if group is None else int(group.size())


def rank_in(group: ProcessGroup | None) -> int:
    return 0 if group is None else int(group.rank())


def default_groups() -> Any:
    if not is_0_12():
        return moe_utils.get_default_pg_collection()
    return SimpleNamespace(
        ep=parallel_state.get_expert_model_parallel_group(),
        expt_tp=parallel_state.get_expert_tensor_parallel_group(),
        tp_ep=parallel_state.get_expert_tensor_and_model_parallel_group(),
        expt_dp=parallel_state.get_expert_data_parallel_group(),
    )


def init_layer(
    init: Function,
    layer: MoELayer,
    config: Config,
    submodules: Any,
    number: int | None,
    groups: ExpertGroups,
    **kwargs: object,
) -> None:
    """Runs `MoELayer.__init__` over `groups`. Experts whose spec has the parameter `options` are passed them too."""
    if not is_0_12():
        init(layer, config, submodules, number, groups, **kwargs)
        return
    dispatcher = {"alltoall": AllToAll, "allgather": AllGather}.get(config.moe_token_dispatcher_type)
    is_widened = size_of(groups.ep) != config.expert_model_parallel_size
    if is_widened and dispatcher is None:
        raise ValueError(
            f"on megatron-core {installed()}, {spell('moe_tp_extend_ep')} needs "
            f"{spell('moe_token_dispatcher_type')} alltoall or allgather"
        )
    experts = submodules.experts
    if "options" in getattr(experts, "params", ()):
        submodules = replace(submodules, experts=replace(experts, params={**experts.params, "pg_collection": groups}))
    with instead(
        parallel_state,
        _MPU_EXPERT_MODEL_PARALLEL_WORLD_SIZE=size_of(groups.ep),
        _MPU_EXPERT_MODEL_PARALLEL_RANK=rank_in(groups.ep),
    ):
        init(layer, config, submodules, number, **kwargs)
    layer.experts.ep_group, layer.experts.tp_group = groups.ep, groups.expt_tp
    if is_widened and dispatcher is not None:
        shared_experts = layer.token_dispatcher.shared_experts
        layer.token_dispatcher = dispatcher(layer.num_local_experts, layer.local_expert_indices, config, groups)
        if shared_experts is not None:
            layer.token_dispatcher.set_shared_experts(shared_experts)


def dispatch_by(all_to_all: Function, permute: Function | None = None) -> Function:
    """`AllToAll.token_dispatch`, with another collective. In 0.12 it also calls an `OwnPermutation`'s `permute`."""
    stock = MoEAlltoAllTokenDispatcher
    if not is_0_12():
        return with_globals(stock.token_dispatch, all_to_all=all_to_all)
    return with_globals(stock.token_permutation, all_to_all=all_to_all, permute=permute or token_dispatcher.permute)


def combine_by(all_to_all: Function) -> Function:
    """`AllToAll.token_combine`, with another collective."""
    stock = MoEAlltoAllTokenDispatcher
    return with_globals(stock.token_unpermutation if is_0_12() else stock.token_combine, all_to_all=all_to_all)


class _GivenGroups:
    # In 0.12 these are properties that read global state.
    ep_group = tp_group = tp_ep_group = tp_rank = None

    def __init__(
        self, num_local_experts: int, local_expert_indices: list[int], config: Config, groups: ExpertGroups
    ) -> None:
        sized = copy.copy(config)
        sized.expert_model_parallel_size = size_of(groups.ep)
        sized.expert_tensor_parallel_size = size_of(groups.expt_tp)
        super().__init__(num_local_experts, local_expert_indices, sized)  # type: ignore[call-arg]
        vars(self).update(config=config, ep_group=groups.ep, tp_ep_group=groups.tp_ep)
        vars(self).update(tp_group=groups.expt_tp, tp_rank=rank_in(groups.expt_tp))


class _AllToAllInStages(_GivenGroups, MoEAlltoAllTokenDispatcher):  # type: ignore[misc]
    """`token_dispatch` and `token_combine` hold the all-to-alls, as later. Here they hold all the rest too."""

    def token_permutation(self, *args: object) -> object:
        return self.token_dispatch(*args)

    def token_unpermutation(self, *args: object) -> object:
        return self.token_combine(*args)

    def token_dispatch(self, *args: object) -> object:
        return super().token_permutation(*args)

    def token_combine(self, *args: object) -> object:
        return super().token_unpermutation(*args)


class _AllGatherInStages(_GivenGroups, MoEAllGatherTokenDispatcher):  # type: ignore[misc]
    def token_permutation(self, hidden_states: Tensor, probs: Tensor, routing_map: Tensor) -> object:
        self.routing_map = routing_map
        result = self.dispatch_postprocess(*self.token_dispatch(hidden_states.flatten(0, -2), probs))
        self.hidden_shape = hidden_states.shape
        return result

    def token_dispatch(self, tokens: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        gather, group = token_dispatcher.gather_from_sequence_parallel_region, self.tp_ep_group
        self.routing_map = gather(self.routing_map, group=group)
        return gather(tokens, group=group, use_global_buffer=True), gather(probs, group=group)

    def dispatch_postprocess(self, tokens: Tensor, probs: Tensor) -> object:
        stock = MoEAllGatherTokenDispatcher.token_permutation
        permute = with_globals(stock, gather_from_sequence_parallel_region=lambda gathered, **_: gathered)
        return permute(self, tokens, probs, self.__dict__.pop("routing_map"))


AllToAll: Any = _AllToAllInStages if is_0_12() else MoEAlltoAllTokenDispatcher
AllGather: Any = _AllGatherInStages if is_0_12() else MoEAllGatherTokenDispatcher

# 0.19's `permute` has two more results, which are about padding.
_PADDING = (None, None) if "tokens_per_expert" in inspect.signature(moe_utils.permute).parameters else ()


def as_permuted(rows: Tensor, probs: Tensor, mapping: object) -> tuple[object, ...]:
    """What Megatron's `permute` returns. The dispatcher only hands `mapping` on to `unpermute`."""
    return rows, probs, mapping, *_PADDING


class OwnPermutation(AllToAll):  # type: ignore[misc]
    """Calls a subclass's methods `permute` and `unpermute` in place of Megatron's functions."""

    @staticmethod
    def is_possible() -> bool:
        """Not if another library has wrapped the methods that call them."""
        stages = (
            ("token_permutation", "token_unpermutation")
            if is_0_12()
            else ("dispatch_preprocess", "combine_postprocess")
        )
        first, last = (getattr(MoEAlltoAllTokenDispatcher, stage).__code__.co_names for stage in stages)
        return "permute" in first and "unpermute" in last

    if is_0_12():

        def token_dispatch(self, *args: object) -> object:
            return with_globals(MoEAlltoAllTokenDispatcher.token_permutation, permute=self.permute)(self, *args)

        def token_combine(self, *args: object) -> object:
            return with_globals(MoEAlltoAllTokenDispatcher.token_unpermutation, unpermute=self.unpermute)(self, *args)

    else:

        def dispatch_preprocess(self, *args: object) -> object:
            return with_globals(AllToAll.dispatch_preprocess, permute=self.permute)(self, *args)

        def combine_postprocess(self, *args: object) -> object:
            return with_globals(AllToAll.combine_postprocess, unpermute=self.unpermute)(self, *args)
