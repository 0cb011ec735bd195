"""Megatron's experts slot, on grouped matmuls.

Shapes: T tokens, H hidden width, F this rank's share of the inner width, E local experts.
"""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.tensor_parallel import (
    get_cuda_rng_tracker,
    get_expert_parallel_rng_tracker_name,
    set_tensor_model_parallel_attributes,
)
from megatron.core.transformer.module import MegatronModule
from torch import Tensor
from torch.nn import Parameter

from mindspeed_npu.experts.checks import check_arguments
from mindspeed_npu.experts.linear import PlainMatmuls, PostponedGrad, Projection
from mindspeed_npu.experts.observed import observed_run_mlp
from mindspeed_npu.experts.permutation import Origin
from mindspeed_npu.matmuls import GroupedFactory
from mindspeed_npu.megatron.attention.fusions import keeps_fp8_input
from mindspeed_npu.megatron.experts import checkpoints
from mindspeed_npu.megatron.experts.checks import activation_of
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.fp8 import grouped_factory
from mindspeed_npu.megatron.protocols.checkpoints import Offsets
from mindspeed_npu.megatron.protocols.config import Config
from mindspeed_npu.megatron.protocols.moe import ExpertGroups
from mindspeed_npu.megatron.versions import gated_stride
from mindspeed_npu.megatron.versions.moe import rank_in, size_of


class GroupedExperts(MegatronModule):  # type: ignore[misc]
    """All local experts in two parameters, laid out as in Megatron's GroupedMLP.

    `weight1` [H, E*F], twice as wide when gated, is read as [E, H, F], and `weight2` [E*F, H] as [E, F, H]: an expert
    is a run of memory, not a slice of columns. From the same seed, each starts as SequentialMLP's would. Under expert
    TP the output is a partial sum, which the dispatcher reduces.
    """

    def __init__(
        self,
        num_local_experts: int,
        config: Config,
        pg_collection: ExpertGroups,
        options: Options,
        name: str | None = None,
    ) -> None:
        super().__init__(config=config)
        self.num_local_experts = num_local_experts
        self.ep_group, self.tp_group, self.dp_group = pg_collection.ep, pg_collection.expt_tp, pg_collection.expt_dp
        self.activation = activation_of(config)
        self.keeps_fp8 = keeps_fp8_input(config)
        self.into_main_grad = options.gemm_gradient_accumulation_fusion
        self.recompute_activation = (
            config.recompute_granularity == "selective" and "moe_act" in config.recompute_modules
        )
        self.start_fc1: GroupedFactory = grouped_factory(config, options, PlainMatmuls)
        self.start_fc2: GroupedFactory = grouped_factory(config, options, PlainMatmuls)
        # An overlapping dispatcher sets these before each call.
        self.postponed: tuple[PostponedGrad, PostponedGrad] | None = None
        # And one that gathers the rows on this rank sets this.
        self.origin: Origin | None = None

        tp_size = size_of(self.tp_group)
        hidden, inner = config.hidden_size, config.moe_ffn_hidden_size // tp_size
        self.halves = 2 if config.gated_linear_unit else 1
        self.shape1 = num_local_experts, hidden, self.halves * inner
        self.shape2 = num_local_experts, inner, hidden
        # Experts that are not sliced as the dense layers are have other replicas, even without EP.
        dense_like = size_of(self.ep_group) == 1 and tp_size == config.tensor_model_parallel_size
        self.weight1 = self._parameter(hidden, num_local_experts * self.halves * inner, 1, dense_like)
        self.weight2 = self._parameter(num_local_experts * inner, hidden, 0, dense_like)
        # For optimizer state that was saved with one parameter an expert.
        vars(self.weight1)["stacked_shape"], vars(self.weight2)["stacked_shape"] = self.shape1, self.shape2
        if config.perform_initialization:
            self.reset_parameters()

    def _parameter(self, rows: int, columns: int, tp_axis: int, dense_like: bool) -> Parameter:
        device = None if self.config.use_cpu_initialization else torch.cuda.current_device()
        weight = Parameter(torch.empty(rows, columns, dtype=self.config.params_dtype, device=device))
        set_tensor_model_parallel_attributes(weight, True, tp_axis, 1)
        vars(weight).update(allreduce=dense_like, reordered_by="moe_grouped_gemm")
        return weight

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws the numbers that SequentialMLP draws, in its order."""
        for w1, w2 in zip(self.weight1.view(self.shape1), self.weight2.view(self.shape2), strict=True):
            self._initialize(w1.t(), self.config.init_method, tp_axis=0, halves=min(self.halves, gated_stride()))
            self._initialize(w2.t(), self.config.output_layer_init_method, tp_axis=1, halves=1)

    def _initialize(self, weight: Tensor, method: Callable[[Tensor], object], tp_axis: int, halves: int) -> None:
        if not self.config.use_cpu_initialization:
            values = weight.new_empty(weight.shape)
            with get_cuda_rng_tracker().fork(get_expert_parallel_rng_tracker_name()):
                method(values)
        else:
            tp_size, shape = size_of(self.tp_group), list(weight.shape)
            shape[tp_axis] *= tp_size
            whole = torch.empty(shape, dtype=torch.float32)
            method(whole)
            values = torch.cat(whole.chunk(halves * tp_size, tp_axis)[rank_in(self.tp_group) :: tp_size], tp_axis)
        weight.copy_(values)

    def forward(
        self, permuted_local_hidden_states: Tensor, tokens_per_expert: Tensor, permuted_probs: Tensor | None
    ) -> tuple[Tensor, None]:
        """Returns [T, H], weighted by the routing probabilities, and no bias."""
        tokens, probs = permuted_local_hidden_states, permuted_probs
        (late1, late2), self.postponed = self.postponed or (None, None), None
        # With the probabilities multiplied in, the input is more than a choice of rows.
        origin, self.origin = None if self.config.moe_apply_probs_on_input else self.origin, None
        w1, w2 = self.weight1.view(self.shape1), self.weight2.view(self.shape2)
        check_arguments(tokens, w1, w2, tokens_per_expert, probs, self.activation)
        tokens, probs = self._weigh_input(tokens, probs)
        first = self.start_fc1(tokens_per_expert)
        # Plain matmuls hold nothing but the counts, which are then added up once.
        second = first if self.start_fc2 is self.start_fc1 else self.start_fc2(tokens_per_expert)
        fc1 = Projection(self.weight1, first, self.shape1, self.into_main_grad, late1, origin)
        fc2 = Projection(self.weight2, second, self.shape2, self.into_main_grad, late2)
        terms = self.activation, self.recompute_activation, tokens_per_expert, self.keeps_fp8
        return observed_run_mlp(tokens, probs, fc1, fc2, *terms), None

    def _weigh_input(self, tokens: Tensor, probs: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if probs is None or not self.config.moe_apply_probs_on_input:
            return tokens, probs
        return (probs[:, None] * tokens).to(tokens.dtype), None

    def backward_dw(self) -> None:
        """Megatron calls this for weight gradients that were delayed past backward. Ours never are."""

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Offsets = (), metadata: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """The keys and global shapes of SequentialMLP and GroupedMLP, so each loads the others' at any EP and TP."""
        singleton = bool(metadata and metadata.get("singleton_local_shards"))
        return checkpoints.shard(self, prefix, sharded_offsets, singleton)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(checkpoints.scaling_entries(self, prefix))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: object, **kwargs: object) -> None:
        checkpoints.regroup(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
