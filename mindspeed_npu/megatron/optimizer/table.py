"""The patches of Megatron's optimizers, their groups and their checkpoints."""

import inspect
from collections.abc import Iterator

from mindspeed_npu.megatron import active
from mindspeed_npu.megatron.optimizer import clipping, failed_reads, guards, parking
from mindspeed_npu.megatron.optimizer.subclasses import adapt_optimizer
from mindspeed_npu.megatron.patching import Patch, add, require, wrap
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.optimizers import Optimizer

_OPTIMIZERS = "megatron.core.optimizer.optimizer"
_CLIPPING = "megatron.core.optimizer.clip_grads"
_DISTRIBUTED_OPTIMIZER = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"
_FLAGS = (
    "reuse_fp32_param",
    "compress_optimizer",
    "swap_optimizer",
    "disable_gloo_group",
    "import_mindspeed_checkpoint",
)

_NEEDED = [
    require(
        _DISTRIBUTED_OPTIMIZER,
        "_copy_main_params_to_model_params _copy_model_params_to_main_params load_parameter_state",
        "aliased masters replace these",
    ),
    require(
        f"{_OPTIMIZERS}:Float16OptimizerWithFloat16Params",
        "_get_model_and_main_params_data_float16 _copy_model_params_to_main_params step_with_ready_grads",
        "and these",
    ),
]

_REPLICATED_OPTIMIZERS = (f"{_OPTIMIZERS}:Float16OptimizerWithFloat16Params", f"{_OPTIMIZERS}:FP32Optimizer")
_ALL_OPTIMIZERS, _CHAIN = (_DISTRIBUTED_OPTIMIZER, *_REPLICATED_OPTIMIZERS), f"{_OPTIMIZERS}:ChainedOptimizer"
_GUARDS = [
    wrap(optimizer, method, wrapper, "Megatron loads state by position, whatever order and form it was saved in")
    for optimizers, method, wrapper in (
        (_ALL_OPTIMIZERS, "state_dict", guards.saving),
        (_ALL_OPTIMIZERS, "sharded_state_dict", guards.sharding),
        (_ALL_OPTIMIZERS, "load_state_dict", guards.loading),
        ((_DISTRIBUTED_OPTIMIZER,), "get_parameter_state_dp_zero", guards.saving_gathered),
        ((_DISTRIBUTED_OPTIMIZER,), "load_parameter_state_from_dp_zero", guards.loading_gathered),
        ((_CHAIN,), "load_state_dict", guards.loading_chain),
        ((_CHAIN,), "load_parameter_state", guards.loading_chain_file),
    )
    for optimizer in optimizers
]


def patches() -> Iterator[Patch]:
    yield from _NEEDED
    for optimizer in (*_ALL_OPTIMIZERS, _CHAIN):
        yield wrap(optimizer, "__init__", building_optimizer, "aliases, compresses and swaps its state")
    yield wrap(
        "megatron.core.dist_checkpointing.strategies.torch:TorchDistLoadShardedStrategy",
        "load",
        failed_reads.restoring_weights,
        "a read that fails must not leave its weights in the masters that share their storage",
    )
    yield wrap(
        "megatron.core.parallel_state",
        "initialize_model_parallel",
        building_groups,
        "creates no gloo group under --disable-gloo-group",
    )
    yield add(
        f"{_OPTIMIZERS}:MegatronOptimizer",
        {"offload_to_cpu": parking.offload_to_cpu, "restore_from_cpu": parking.restore_from_cpu},
        "Megatron's move only CUDA tensors, and 0.12 has none",
    )
    yield wrap(_CLIPPING, "l2_norm_impl", clipping.norming, "the fallback waits for the device once a gradient")
    yield wrap(_CLIPPING, "multi_tensor_scale_impl", clipping.scaling, "the fused update clips in its own pass")
    yield from _GUARDS


def building_optimizer(init: Function) -> Function:
    def build(optimizer: Optimizer, *args: object, **kwargs: object) -> None:
        init(optimizer, *args, **kwargs)
        if any(getattr(active.options(), flag) for flag in _FLAGS):
            adapt_optimizer(optimizer, active.options())

    return build


def building_groups(initialize_model_parallel: Function) -> Function:
    def build(*args: object, **kwargs: object) -> None:
        call = inspect.signature(initialize_model_parallel).bind(*args, **kwargs)
        if active.options().disable_gloo_group:
            call.arguments["create_gloo_process_groups"] = False
        initialize_model_parallel(*call.args, **call.kwargs)

    return build
