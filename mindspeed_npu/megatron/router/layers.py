"""What MindSpeed-LLM's flags change around the router: the shared experts' gate, and which layers are dense."""

import inspect
from dataclasses import replace

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_mlp_module_spec
from megatron.core.transformer.moe.moe_layer import BaseMoELayer

from mindspeed_npu.megatron import active
from mindspeed_npu.megatron.flags.router import RouterFlags, has_experts
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.layers import Block
from mindspeed_npu.megatron.protocols.moe import SharedExperts
from mindspeed_npu.megatron.protocols.specs import Spec
from mindspeed_npu.megatron.versions import placement, specs


def building_shared_experts(init: Function) -> Function:
    def build(experts: SharedExperts, *args: object, **kwargs: object) -> None:
        options = active.options()
        call = inspect.signature(init).bind(experts, *args, **kwargs)
        if options.shared_expert_gate:
            call.arguments["gate"] = True
        init(*call.args, **call.kwargs)
        if options.shared_expert_gate and (rows := options.shared_expert_gate_output_dimension) != 1:
            config, gate = experts.config, experts.gate_weight
            weight = torch.empty(rows, config.hidden_size, device=gate.device)
            if config.perform_initialization:
                config.init_method(weight)
            gate.data = weight.to(gate.dtype)

    return build


def building_dense_layers(build_layers: Function) -> Function:
    def build(block: Block) -> None:
        options, config = active.options(), block.config
        if options.first_k_dense_replace and config.num_moe_experts:
            RouterFlags.configure(options, config)  # The config may be older than `enable()`.
            pattern = has_experts(config)
            numbered = enumerate(block.submodules.layer_specs, placement.layers_before(block))
            layer_specs = [spec if pattern[index] else _dense(spec) for index, spec in numbered]
            block.submodules = replace(block.submodules, layer_specs=layer_specs)
        build_layers(block)

    return build


def _dense(layer_spec: Spec) -> Spec:
    mlp = specs.class_of(getattr(specs.submodules_of(layer_spec), "mlp", None))
    if isinstance(mlp, type) and issubclass(mlp, BaseMoELayer):
        # An MoE layer's norm is never inside its MLP, as TransformerEngine's dense MLP would have it.
        return specs.with_submodules(layer_spec, mlp=get_mlp_module_spec(use_te=False))
    return layer_spec
