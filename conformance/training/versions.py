"""What a script must write differently for each release of megatron-core, and what a release cannot do.

Where a contract needs what is lacking, `SkipTest` reports it as not run, with the reason.
"""

import inspect
import queue
from collections.abc import Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any
from unittest import SkipTest, mock

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.moe import experts, moe_utils
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper
from megatron.core.transformer.spec_utils import build_module
from torch import Tensor

from mindspeed_npu.megatron.protocols.layers import MegatronModule
from mindspeed_npu.megatron.versions import installed, is_0_12

HAS_MOE_BIASES = HAS_GROUP_COLLECTIONS = HAS_SINGLETON_SHARDS = SAVES_BY_BUCKET = not is_0_12()
# The loss function of 0.12's pretrain_gpt.py counts the tokens of all context-parallel ranks, and later ones its own.
COUNTS_WHOLE_SEQUENCES = is_0_12()
# 0.12 takes a balance loss over whole sequences, and then averages its gradients over the context-parallel ranks.
DIVIDES_AUX_LOSS_BY_CP = is_0_12()
HAS_GLOBAL_AUX_LOSS = not is_0_12()
# Megatron's balance losses count the experts that were chosen, and later those that would be without bias and groups.
COUNTS_REAL_CHOICES = is_0_12()
HAS_PADDING_MASKS = not is_0_12()
RELOADS_FROM_STATE_DICT = not is_0_12()
HAS_GROUPED_MLP = hasattr(experts, "GroupedMLP")
# 0.19 reads without a collective, so only the ranks that meet a damaged file raise.
SHARES_READ_ERRORS = "no_dist=True" not in inspect.getsource(TorchDistLoadShardedStrategy)
# 0.12 passes the checkpoint writer of torch fewer arguments than it takes from 2.8 on.
SAVES_SHARDED = not is_0_12() or torch.__version__ < "2.8"


def require(is_there: bool, what: str) -> None:
    if not is_there:
        raise SkipTest(f"megatron-core {installed()} has no {what}")


def _squared_relu() -> object:
    if not is_0_12():
        return import_module("megatron.core.activations").squared_relu

    # 0.12 has it outside megatron.core.
    def squared_relu(x: Tensor) -> Tensor:
        return x.relu().pow(2)

    return squared_relu


squared_relu = _squared_relu()


def transformer_config(**keywords: object) -> Any:
    has_moe_biases = keywords.get("num_moe_experts") and keywords["add_bias_linear"]
    require(HAS_MOE_BIASES or not has_moe_biases, "MoE models with biases")
    for name in ("activation_func_clamp_value", "glu_linear_offset"):
        require(not (is_0_12() and name in keywords), name)
    if not keywords.get("multi_latent_attention"):
        return TransformerConfig(**keywords)
    # The length that Megatron's own YaRN stretches. 0.12's script fills it with --max-position-embeddings.
    if not is_0_12():
        keywords.pop("max_position_embeddings", None)
    elif "original_max_position_embeddings" in keywords:
        keywords["max_position_embeddings"] = keywords.pop("original_max_position_embeddings")
    return MLATransformerConfig(**keywords)


def optimizer_config(**keywords: object) -> Any:
    if is_0_12():
        require("decoupled_weight_decay" not in keywords, "decoupled_weight_decay")
        # It is read from the data-parallel wrapper's config alone.
        del keywords["overlap_param_gather"]
    return OptimizerConfig(**keywords)


def enter_chunk(stage: int | None) -> dict[str, int | None]:
    """Returns the keywords that tell Megatron's builders the chunk. 0.12 reads it from global state."""
    if is_0_12() and stage is not None:
        parallel_state.set_virtual_pipeline_model_parallel_rank(stage)
    return {} if is_0_12() else {"vp_stage": stage}


def forget_auxiliary_losses() -> None:
    MTPLossLoggingHelper.tracker.clear()
    if is_0_12():
        parallel_state.get_moe_layer_wise_logging_tracker().clear()
    elif hasattr(moe_utils, "get_moe_metrics_tracker"):
        moe_utils.get_moe_metrics_tracker().metrics.clear()
    else:
        moe_utils.get_moe_layer_wise_logging_tracker().clear()


def report_auxiliary_losses(**keywords: object) -> None:
    if hasattr(moe_utils, "get_moe_metrics_tracker"):
        moe_utils.get_moe_metrics_tracker().report(**keywords)
    else:
        moe_utils.track_moe_metrics(**keywords)


def moe_spec(count: int, *, grouped: bool = False) -> Any:
    """With `grouped`, for Megatron's GroupedMLP."""
    require(HAS_GROUPED_MLP or not grouped, "GroupedMLP")
    return get_moe_module_spec(False, count, True, True) if grouped else get_moe_module_spec(False, count)


def build(spec: Any, **keywords: object) -> Any:
    return build_module(spec, **keywords) if is_0_12() else spec(**keywords)


def expert_tp_group(module: object) -> Any:
    """Of an MoE layer's experts, under the current layout."""
    return getattr(module, "tp_group", parallel_state.get_expert_tensor_parallel_group())


def grouped_gemm_library() -> Any:
    """The module through which GroupedMLP reaches its CUDA library."""
    require(HAS_GROUPED_MLP, "GroupedMLP")
    return experts.gg


def sharded_state(models: Sequence[MegatronModule], optimizer: Any, form: str, *, loading: bool) -> dict[str, Any]:
    """What Megatron's loop hands to `dist_checkpointing`. `form` is the optimizer's sharding type, as 0.16 names it."""
    require(SAVES_SHARDED, f"distributed checkpoints under torch {torch.__version__}")
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    metadata = {"distrib_optim_sharding_type": form, "dp_cp_group": group, "chained_optim_avoid_prefix": True}
    state = {f"model{index}": model.sharded_state_dict(metadata=metadata) for index, model in enumerate(models)}
    keywords: dict[str, object] = {"metadata": metadata}
    if is_0_12():
        is_distributed = optimizer.config.use_distributed_optimizer
        require(form != "dp_reshardable" or not is_distributed, "working checkpoints by bucket")
        keywords = (
            {"sharding_type": form.replace("fully_reshardable", "fully_sharded_model_space")} if is_distributed else {}
        )
    return {**state, "optimizer": optimizer.sharded_state_dict(state, is_loading=loading, **keywords)}


def saving_in_process() -> AbstractContextManager[object]:
    """Megatron would start a process for each rank, which imports torch, only to hold a queue for background saves."""
    require(SAVES_SHARDED, f"distributed checkpoints under torch {torch.__version__}")
    if is_0_12():
        # It forks instead. It also compares the ranks' counts of saves, which differ where ranks are reused.
        base = import_module("megatron.core.dist_checkpointing.strategies.base")
        return mock.patch.object(base, "async_calls", base.AsyncCallsQueue())
    name = "get_write_results_queue"
    return mock.patch.object(filesystem_async, name if hasattr(filesystem_async, name) else f"_{name}", _queue)


def _queue(*_: object) -> queue.Queue[object]:
    return queue.Queue()
