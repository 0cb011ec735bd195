"""Builds Megatron's MoE layer with our experts, and with the dispatcher and process groups that the flags ask for."""

import copy
from dataclasses import replace
from typing import Any

from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.spec_utils import ModuleSpec

from mindspeed_npu.megatron import active
from mindspeed_npu.megatron.experts.checks import check_model, check_probs_on_input, check_stock_spec
from mindspeed_npu.megatron.experts.fixed_capacity import ExchangingExperts, LocalDispatcher
from mindspeed_npu.megatron.experts.grouped import GroupedExperts
from mindspeed_npu.megatron.experts.overlap import OverlappedAllGather, OverlappedAllToAll
from mindspeed_npu.megatron.experts.permutation import fuse_permutation
from mindspeed_npu.megatron.experts.sequential import SequentialExperts
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.flags.experts import ExpertFlags
from mindspeed_npu.megatron.patching import Patch, wrap
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.config import Config
from mindspeed_npu.megatron.protocols.moe import ExpertGroups, MoELayer
from mindspeed_npu.megatron.protocols.specs import MoESubmodules
from mindspeed_npu.megatron.versions import moe, specs

__all__ = ["GroupedExperts", "SequentialExperts", "build_moe_layer", "patches"]


def patches() -> list[Patch]:
    reason = "puts in our experts, whatever the spec, with their dispatcher and process groups"
    return [wrap("megatron.core.transformer.moe.moe_layer:MoELayer", "__init__", building_moe_layer, reason)]


def building_moe_layer(init: Function) -> Function:
    def build(layer: MoELayer, config: Config, *args: Any, **kwargs: Any) -> None:
        options = active.options()
        ExpertFlags.configure(options, config)  # The config may be older than `enable()`.
        if options.moe_grouped_gemm or options.moe_permutation_async_comm or options.prof_file:
            build_moe_layer(init, options, layer, config, *args, **kwargs)
        else:
            check_stock_spec(args[0] if args else kwargs["submodules"])
            init(layer, config, *args, **kwargs)
        if options.moe_permute_fusion:
            fuse_permutation(layer, config)

    return build


def build_moe_layer(
    stock_init: Function,
    options: Options,
    layer: MoELayer,
    config: Config,
    submodules: MoESubmodules,
    layer_number: int | None = None,
    pg_collection: ExpertGroups | None = None,
    **kwargs: object,
) -> None:
    """Runs `MoELayer.__init__` on changed copies of its arguments. No global state is touched."""
    groups = pg_collection or moe.default_groups()
    if options.moe_tp_extend_ep:
        groups = _with_whole_experts(groups)
    experts = submodules.experts
    if options.moe_grouped_gemm:
        check_model(config, options, groups)
        module = ExchangingExperts if options.moe_bmm_mc2 else GroupedExperts
        experts = ModuleSpec(module=module, params={"options": options})
    # Where TransformerEngine quantizes, SequentialMLP pads its rows, which ours does not.
    elif specs.class_of(experts) is SequentialMLP and not (config.fp8 or getattr(config, "fp4", None)):
        check_probs_on_input(config)
        experts = specs.with_class(experts, SequentialExperts)
    else:
        check_stock_spec(submodules)
    moe.init_layer(stock_init, layer, config, replace(submodules, experts=experts), layer_number, groups, **kwargs)

    arguments = layer.num_local_experts, layer.local_expert_indices, config, groups
    if options.moe_bmm_mc2:
        layer.token_dispatcher = LocalDispatcher(*arguments)
    elif options.moe_alltoall_overlap_comm or options.moe_allgather_overlap_comm:
        assert isinstance(layer.experts, GroupedExperts)
        overlapped = OverlappedAllToAll if options.moe_alltoall_overlap_comm else OverlappedAllGather
        layer.token_dispatcher = overlapped(layer.experts, *arguments)
    else:
        return
    if layer.use_shared_expert and layer.shared_expert_overlap:
        layer.token_dispatcher.set_shared_experts(layer.shared_experts)


def _with_whole_experts(groups: ExpertGroups) -> ExpertGroups:
    """Expert TP 1 with a wider EP. Ranks that were replicas of each other still are, so expert DP stays."""
    widened = copy.copy(groups)
    # To Megatron, no group is a group of one.
    widened.ep, widened.expt_tp = groups.tp_ep, None
    return widened
