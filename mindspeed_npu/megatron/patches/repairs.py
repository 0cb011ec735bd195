"""Repairs of what Megatron gets wrong without TransformerEngine and apex, on any device."""

import copy
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_npu.megatron import versions
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.config import Config
from mindspeed_npu.megatron.protocols.layers import Linear
from mindspeed_npu.megatron.protocols.moe import MoELayer
from mindspeed_npu.megatron.protocols.optimizers import DDP, DistOptimizer


class ZeroCenteredLayerNorm(torch.nn.LayerNorm):
    """Scales by one plus the weight, in fp32: in 16 bits that sum would lose the weight's small values."""

    def reset_parameters(self) -> None:
        torch.nn.init.zeros_(self.weight)
        torch.nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        gamma, beta = 1 + self.weight.float(), self.bias.float()
        return F.layer_norm(input.float(), self.normalized_shape, gamma, beta, self.eps).to(input.dtype)


class ZeroCenteredRMSNorm(torch.nn.RMSNorm):
    """Scales by one plus the weight, in fp32."""

    def reset_parameters(self) -> None:
        torch.nn.init.zeros_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.normalized_shape, 1 + self.weight.float(), self.eps).to(x.dtype)


def building_norm(new: Function) -> Function:
    def build(cls: type, config: Config, *args: object, **kwargs: object) -> object:
        plain = copy.copy(config)
        plain.sequence_parallel = plain.layernorm_zero_centered_gamma = False
        # These two only choose among apex's kernels.
        plain.persist_layer_norm = plain.memory_efficient_layer_norm = False
        norm = new(cls, plain, *args, **kwargs)
        if config.layernorm_zero_centered_gamma:
            centered = ZeroCenteredRMSNorm if isinstance(norm, torch.nn.RMSNorm) else ZeroCenteredLayerNorm
            norm = centered(norm.normalized_shape, eps=norm.eps)
        for param in norm.parameters():
            # The mark by which Megatron finds the gradients to sum over TP.
            param.sequence_parallel = config.sequence_parallel
        return norm

    return build


def _uses_torch_adam(optimizer: DistOptimizer) -> bool:
    return isinstance(optimizer.optimizer, torch.optim.Adam) and not versions.uses_fsdp(optimizer)


def _start_state(adam: torch.optim.Optimizer, param: Tensor) -> None:
    if not adam.state[param]:
        zeros = {moment: torch.zeros_like(param) for moment in ("exp_avg", "exp_avg_sq")}
        adam.state[param].update(step=torch.tensor(0.0, device="cpu"), **zeros)


def _main_param(optimizer: DistOptimizer, model_param: Tensor) -> Tensor:
    group, position = optimizer.model_param_group_index_map[model_param]
    main: Tensor = optimizer.optimizer.param_groups[group]["params"][position]
    return main


def indexing_shards(init: Function) -> Function:
    def build(optimizer: DistOptimizer, *args: object, **kwargs: object) -> None:
        init(optimizer, *args, **kwargs)
        if getattr(optimizer, "is_stub_optimizer", False):
            # A chain asks each member's group who writes the file.
            vars(optimizer).setdefault("data_parallel_group", torch.distributed.group.WORLD)
        for group, fp32_params in enumerate(getattr(optimizer, "model_fp32_groups", ())):
            # The order in which the inner optimizer was given their shards.
            for position, param in enumerate(fp32_params + optimizer.model_float16_groups[group]):
                optimizer.model_param_group_index_map[param] = (group, position)

    return build


def counting_steps(step: Function) -> Function:
    def count(optimizer: DistOptimizer) -> object:
        taken = step(optimizer)
        if _uses_torch_adam(optimizer) and not optimizer.get_parameters():
            # Adam counts only for parameters. This is where a load puts the count too.
            for group in optimizer.param_groups:
                group["step"] = group.get("step", 0) + 1
        return taken

    return count


def saving_optimizer(state_dict: Function) -> Function:
    def save(optimizer: Any) -> object:
        if not _uses_torch_adam(optimizer):
            return state_dict(optimizer)
        adam = optimizer.optimizer
        for param in optimizer.get_parameters():
            _start_state(adam, param)
        if adam.state:
            return state_dict(optimizer)
        # This rank has no parameter. Megatron still wants a step count, and may keep this one for all ranks.
        adam.state["no parameter"] = {"step": torch.tensor(float(adam.param_groups[0].get("step", 0)), device="cpu")}
        try:
            return state_dict(optimizer)
        finally:
            adam.state.clear()

    return save


def loading_optimizer(load_state_dict: Function) -> Function:
    def load(optimizer: DistOptimizer, state_dict: object) -> None:
        load_state_dict(optimizer, state_dict)
        if _uses_torch_adam(optimizer):
            for state in optimizer.optimizer.state.values():
                state["step"] = state["step"].clone()

    return load


def reading_param_state(get_state: Function) -> Function:
    def read(optimizer: DistOptimizer, model_param: Tensor) -> object:
        if not _uses_torch_adam(optimizer):
            return get_state(optimizer, model_param)
        main_param = _main_param(optimizer, model_param)
        _start_state(optimizer.optimizer, main_param)
        # Megatron may pass over what is no tensor, as a compressed moment is not.
        state = {**get_state(optimizer, model_param), **optimizer.optimizer.state[main_param]}
        return {key: value for key, value in state.items() if key != "step"}

    return read


def writing_param_state(set_state: Function) -> Function:
    def write(optimizer: DistOptimizer, model_param: Tensor, tensors: dict[str, Tensor]) -> None:
        if _uses_torch_adam(optimizer):
            main_param = _main_param(optimizer, model_param)
            _start_state(optimizer.optimizer, main_param)
            tensors = {**tensors, "step": optimizer.optimizer.state[main_param]["step"]}
        # The shard of an fp32 parameter is a view of it, and requires a gradient.
        with torch.no_grad():
            set_state(optimizer, model_param, tensors)

    return write


def sharding_unpadded(shard_state: Function) -> Function:
    def shard(optimizer: DistOptimizer, *args: object, **kwargs: object) -> object:
        padded = [(buffer, buffer.param_index_map) for buffer in optimizer.buffers]
        try:
            for buffer, places in padded:
                starts = accumulate((bucket.numel_unpadded for bucket in buffer.buckets), initial=0)
                padding = [bucket.offset - start for bucket, start in zip(buffer.buckets, starts, strict=False)]
                buffer.param_index_map = {
                    param: (start - padding[bucket], end - padding[bucket], bucket)
                    for param, (start, end, bucket) in places.items()
                }
            return shard_state(optimizer, *args, **kwargs)
        finally:
            for buffer, places in padded:
                buffer.param_index_map = places

    return shard


def reducing_tied_embeddings(all_reduce: Function) -> Function:
    def call(model: list[DDP], *args: object, **kwargs: object) -> None:
        from megatron.core import parallel_state

        if not hasattr(model[0], "tied_copies"):
            copies = [p for chunk in model for p in chunk.parameters() if getattr(p, "shared_embedding", False)]
            if parallel_state.is_rank_in_embedding_group(ignore_virtual=True):
                _require_frozen_alike(copies, parallel_state.get_embedding_group())
            model[0].tied_copies = copies
        if not model[0].tied_copies or any(param.requires_grad for param in model[0].tied_copies):
            all_reduce(model, *args, **kwargs)

    return call


def _require_frozen_alike(copies: Sequence[Tensor], group: ProcessGroup) -> None:
    found = [[param.requires_grad for param in copies]] * group.size()
    if group.size() > 1:
        torch.distributed.all_gather_object(found, found[0], group=group)
    if len({is_trained for stage in found for is_trained in stage}) > 1:
        raise ValueError(
            "a tied embedding is frozen on one pipeline stage and trained on another: freeze both copies or neither, "
            "or give --untie-embeddings-and-output-weights"
        )


def returning_own_output(forward: Function) -> Function:
    def call(linear: Linear, *args: object, **kwargs: object) -> object:
        output, bias = forward(linear, *args, **kwargs)
        is_view = linear.is_expert and bias is not None and not linear.explicit_expert_comm
        return output.clone() if is_view else output, bias

    return call


def building_checkpoint(init: Function) -> Function:
    return lambda checkpoint, fp8=False: init(checkpoint, fp8 or None)


def returning_no_parameter(forward: Function) -> Function:
    def call(*args: object) -> object:
        outputs = forward(*args)
        if not isinstance(outputs, tuple):
            return outputs
        return tuple(output.detach() if isinstance(output, torch.nn.Parameter) else output for output in outputs)

    return call


def marking_experts(init: Function) -> Function:
    def build(layer: MoELayer, *args: object, **kwargs: object) -> None:
        init(layer, *args, **kwargs)
        if layer.config.expert_tensor_parallel_size != layer.config.tensor_model_parallel_size:
            for param in layer.experts.parameters():
                vars(param).update(allreduce=False)
                # Otherwise a bias counts in the gradient norm on TP rank 0 alone, as if the others held copies.
                vars(param).update(tensor_model_parallel=True)

    return build
