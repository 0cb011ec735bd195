"""Every change that `enable()` makes to Megatron and to torch, each with its reason. `disable()` undoes them all."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.jit._builtins import _get_builtin_table
from torch.utils._device import _device_constructors

from mindspeed_npu.megatron.features import hooks
from mindspeed_npu.megatron.patches import construction, observed, repairs
from mindspeed_npu.megatron.patches import device as stand_in
from mindspeed_npu.megatron.patches.releases import patches as by_release
from mindspeed_npu.megatron.patching import Patch, add, assign, wrap

_TORCH_NORM = "megatron.core.transformer.torch_norm:WrappedTorchNorm"
_MOE_LAYER = "megatron.core.transformer.moe.moe_layer:MoELayer"
_CHECKPOINT_FUNCTION = "megatron.core.tensor_parallel.random:CheckpointFunction"
_DISTRIBUTED_OPTIMIZER = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"

_REPAIRS = [
    wrap(
        _TORCH_NORM,
        "__new__",
        repairs.building_norm,
        "the torch norm refuses sequence parallelism and zero-centred gamma",
    ),
    wrap(
        _DISTRIBUTED_OPTIMIZER,
        "__init__",
        repairs.indexing_shards,
        "with fp32 and 16-bit parameters in one group, checkpoints pair parameters with each other's state",
    ),
    wrap(
        _MOE_LAYER,
        "__init__",
        repairs.marking_experts,
        "at EP 1 experts are reduced over the dense group even where expert TP differs from TP: replicas diverge",
    ),
    wrap(
        _DISTRIBUTED_OPTIMIZER,
        "step_with_ready_grads",
        repairs.counting_steps,
        "a checkpoint may take the step count from a rank that has no parameter, such as a stage without experts",
    ),
    wrap(_DISTRIBUTED_OPTIMIZER, "state_dict", repairs.saving_optimizer, "saving fails until torch's Adam has stepped"),
    wrap(
        _DISTRIBUTED_OPTIMIZER,
        "load_state_dict",
        repairs.loading_optimizer,
        "all parameters get one step tensor, which then advances once per parameter: resume is silently wrong",
    ),
    wrap(
        _DISTRIBUTED_OPTIMIZER,
        "_get_main_param_and_optimizer_states",
        repairs.reading_param_state,
        "checkpoints take Adam's step count for one more per-element tensor",
    ),
    wrap(
        _DISTRIBUTED_OPTIMIZER,
        "_set_main_param_and_optimizer_states",
        repairs.writing_param_state,
        "loading looks for a step count among the per-element tensors, and changes fp32 parameters under autograd",
    ),
    wrap(
        "megatron.core.distributed.finalize_model_grads",
        "_allreduce_word_embedding_grads",
        repairs.reducing_tied_embeddings,
        "a stage whose copy of a tied embedding is frozen fails, or leaves the other waiting for ever",
    ),
    wrap(
        "megatron.core.tensor_parallel.layers:RowParallelLinear",
        "forward",
        repairs.returning_own_output,
        "an expert adds its bias in place to a view, which autograd refuses",
    ),
    wrap(
        _CHECKPOINT_FUNCTION,
        "forward",
        repairs.returning_no_parameter,
        "a recomputed MLP returns its bias, which then depends on itself: backward never ends",
    ),
]


def patches_for(device: str) -> list[Patch]:
    """The table for one device. A later row wraps an earlier one, and torch changes after Megatron is imported."""
    of_features = [patch for rows in hooks("patches") for patch in rows()]
    patches = [*by_release(), *_REPAIRS, *of_features, *construction.patches(), *observed.patches(), *_without_apex()]
    if device != "cuda":
        patches += [*(_for_cpu() if device == "cpu" else _for_npu()), *_without_cuda(device)]
    return patches


def _without_apex() -> Iterator[Patch]:
    from megatron.core.tensor_parallel import layers

    from mindspeed_npu.megatron.layernorm_linear import deferred_wgrad, wgrad_accumulation

    if not layers._grad_accum_fusion_available:
        yield add(
            layers.__name__,
            {"_grad_accum_fusion_available": True, "fused_weight_gradient_mlp_cuda": wgrad_accumulation},
            "gradient accumulation fusion needs an extension of apex",
        )
        yield assign(
            "megatron.core.pipeline_parallel.schedules",
            {"drain_embedding_wgrad_compute": deferred_wgrad.drain},
            "so do deferred embedding gradients, which also fail on a single microbatch",
        )
    yield wrap(
        f"{layers.__name__}:ColumnParallelLinear",
        "__init__",
        deferred_wgrad.building_column,
        "under deferred embedding gradients, every layer appends to a buffer that only the output layer has",
    )


def _for_cpu() -> list[Patch]:
    scatter = wrap(
        "torch.distributed",
        "reduce_scatter",
        stand_in.scattering_unevenly,
        "before torch 2.8 gloo cannot reduce-scatter unequal sizes, which expert TP needs",
    )
    return [
        *([scatter] if torch.__version__ < "2.8" else []),
        wrap(
            "megatron.core.tensor_parallel.mappings",
            "_gather_along_first_dim",
            stand_in.gathering_unevenly,
            "gloo cannot all-gather unequal sizes, which expert TP needs",
        ),
        Patch(
            "the logger of megatron.core.tensor_parallel.random",
            "it warns whenever the host's generator is used, and here that is the device's generator",
            stand_in.no_host_generator_warning,
        ),
    ]


def _for_npu() -> list[Patch]:
    npu = torch.get_device_module("npu")
    return [
        assign(
            "megatron.core.transformer.module",
            {
                "_FLOAT_TYPES": (torch.FloatTensor, npu.FloatTensor),
                "_HALF_TYPES": (torch.HalfTensor, npu.HalfTensor),
                "_BF16_TYPES": (torch.BFloat16Tensor, npu.BFloat16Tensor),
            },
            "Float16Module would pass over NPU tensors when it converts inputs and outputs",
        ),
        wrap(
            "megatron.core.tensor_parallel.cross_entropy:VocabParallelCrossEntropy",
            "calculate_predicted_logits",
            stand_in.narrowing_labels,
            "A2 and A3 would mask int64 labels on their AI CPU",
        ),
    ]


def _without_cuda(device: str) -> list[Patch]:
    # `with torch.device(...)` remembers the factories when first used, and has to remember the real ones.
    _device_constructors()
    # So does TorchScript.
    _get_builtin_table()
    cuda = stand_in.cuda_namespace(device)
    return [
        assign(
            "megatron.core.transformer.moe.token_dispatcher",
            {"maybe_move_tensor_to_cpu": stand_in.move_to_host},
            "the dispatcher brings its token counts to the host only from CUDA",
        ),
        assign(
            "megatron.core.tensor_parallel.random",
            {"_lazy_call": lambda callback: callback()},
            "setting the random state would wait for CUDA to start",
        ),
        assign("torch.cuda", cuda, "Megatron asks torch.cuda for the device, streams and random state"),
        assign("torch.cuda.random", {"get_rng_state": cuda["get_rng_state"]}, "and reads the random state here too"),
        wrap(
            "torch",
            " ".join(stand_in.FACTORIES),
            partial(stand_in.translating_keyword, device=device),
            "Megatron and its scripts write device='cuda'",
        ),
        Patch(
            "TorchScript's table of operators",
            "it could not compile a call of those factories, and torch.distributed.optim would not import",
            stand_in.scriptable_factories,
        ),
        wrap("torch:Tensor", "to", partial(stand_in.translating_arguments, device=device), "and .to('cuda')"),
        assign("torch:Tensor", {"cuda": stand_in.moving_to(device)}, "and .cuda(), on tensors and on modules"),
        wrap(
            "torch:Tensor",
            "type",
            partial(stand_in.naming_type, device=device),
            "the optimizers recognize dtypes by names such as torch.cuda.BFloat16Tensor",
        ),
        *(
            wrap(
                "torch.distributed",
                name,
                partial(stand_in.choosing_backend, device=device, position=position),
                "nccl becomes hccl on the NPU and gloo on the CPU",
            )
            for name, position in (("init_process_group", 0), ("new_group", 2))
        ),
        Patch(
            "the stance of torch.compile",
            "Megatron compiles its small fusions, which needs a compiler for the device and changes their rounding",
            partial(torch.compiler.set_stance, "force_eager"),
        ),
    ]
