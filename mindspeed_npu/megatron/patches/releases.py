"""The rows of the table of patches that not every release has. They come first, so the other rows wrap them."""

from importlib import import_module
from types import SimpleNamespace

import numpy
import torch

from mindspeed_npu.megatron import active, compression
from mindspeed_npu.megatron.patches import repairs
from mindspeed_npu.megatron.patching import Patch, add, assign, require, wrap
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.optimizers import DistOptimizer
from mindspeed_npu.megatron.versions import is_0_12

_DISTRIBUTED_OPTIMIZER = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"
_DISPATCHERS = "megatron.core.transformer.moe.token_dispatcher"
_ROUTER_PARTS = "megatron.core.transformer.moe.moe_utils"
_BLOCKS = "megatron.core.transformer.transformer_block"
_NO_GLOO = "asks for no gloo group under --disable-gloo-group"


def patches() -> list[Patch]:
    # 0.19 has moved it out of the class.
    is_function = hasattr(import_module(_BLOCKS), "checkpointed_forward")
    recompute = wrap(
        _BLOCKS if is_function else f"{_BLOCKS}:TransformerBlock",
        "checkpointed_forward" if is_function else "_checkpointed_forward",
        compression.compressing_checkpoints,
        "compresses the layer inputs that full recompute saves outside the layers",
    )
    return [recompute, *(_for_0_12() if is_0_12() else _for_later())]


def _for_0_12() -> list[Patch]:
    with_product = SimpleNamespace(**{**vars(numpy), "product": numpy.prod})
    return [
        *(
            assign(f"megatron.core.dist_checkpointing.{name}", {"np": with_product}, "numpy 2 has no `product`")
            for name in ("mapping", "validation", "exchange_utils")
        ),
        *(
            require(f"{_DISPATCHERS}:{name}", "token_permutation token_unpermutation", "our dispatchers extend these")
            for name in ("MoEAlltoAllTokenDispatcher", "MoEAllGatherTokenDispatcher")
        ),
        wrap(
            "megatron.core.parallel_state",
            "get_data_parallel_group_gloo get_expert_data_parallel_group_gloo",
            _without_gloo,
            _NO_GLOO,
        ),
        wrap(
            "megatron.core.optimizer.distrib_optimizer",
            "quantize_param_shard",
            _unless_empty,
            "every step asks TransformerEngine to quantize the 8-bit parameters, even if there are none",
        ),
        wrap(
            _DISTRIBUTED_OPTIMIZER,
            "get_parameter_state_dp_zero",
            _gathering_nothing,
            "adds the keywords of later releases that ask for an empty state, which ours fills without gloo",
        ),
    ]


def _for_later() -> list[Patch]:
    rows = [
        *(
            require(f"{_DISPATCHERS}:{name}", stages, "our dispatchers extend these")
            for name, stages in (
                ("MoEAlltoAllTokenDispatcher", "dispatch_preprocess token_dispatch token_combine combine_postprocess"),
                ("MoEAllGatherTokenDispatcher", "token_dispatch dispatch_postprocess combine_preprocess"),
            )
        ),
        wrap(
            "megatron.core.process_groups_config:ProcessGroupCollection",
            "setup_process_groups_for_optimizer",
            _choosing_optimizer_groups,
            _NO_GLOO,
        ),
        wrap(
            _DISTRIBUTED_OPTIMIZER,
            "sharded_param_state_fully_reshardable",
            repairs.sharding_unpadded,
            "it cuts the gathered state, which has no padding, at padded offsets: checkpoints are silently wrong",
        ),
        wrap(
            "megatron.core.tensor_parallel.random:CheckpointWithoutOutput",
            "__init__",
            repairs.building_checkpoint,
            "selective recompute takes fp8=False for true, and calls TransformerEngine",
        ),
    ]
    if not hasattr(import_module(_ROUTER_PARTS), "te_general_gemm"):
        reason = "the MoE router reads this name, which only TransformerEngine defines"
        rows.append(add(_ROUTER_PARTS, {"te_general_gemm": None}, reason))
    return rows


def _unless_empty(quantize: Function) -> Function:
    return lambda params, *args: quantize(params, *args) if params else None


def _without_gloo(get_group: Function) -> Function:
    return lambda *args, **kwargs: None if active.options().disable_gloo_group else get_group(*args, **kwargs)


def _choosing_optimizer_groups(setup: Function) -> Function:
    def choose(pg_collection: object, model_chunks: object, use_gloo_process_groups: bool = True) -> object:
        return setup(pg_collection, model_chunks, use_gloo_process_groups and not active.options().disable_gloo_group)

    return choose


def _gathering_nothing(gather: Function) -> Function:
    def call(
        optimizer: DistOptimizer,
        use_gloo_comm: bool = True,
        empty_data: bool = False,
        return_on_all_ranks: bool = False,
    ) -> object:
        if not empty_data:
            return gather(optimizer)
        state: dict[int | str, object] = {"buckets_coalesced": True}
        for index, buffer in enumerate(optimizer.buffers):
            entry: dict[str, object] = {}
            if return_on_all_ranks or optimizer.data_parallel_group.rank() == 0:
                for key in ("param", "exp_avg", "exp_avg_sq"):
                    entry[key] = torch.zeros(buffer.numel_unpadded, dtype=torch.float32, device="cpu")
                entry["numel_unpadded"] = buffer.numel_unpadded
            state[index] = {(buffer.param_dtype, buffer.grad_dtype): entry}
        return state if return_on_all_ranks or optimizer.data_parallel_group.rank() == 0 else None

    return call
