"""`experts_implementation="mindspeed"`: reads a module of transformers' experts interface, and runs our block."""

from collections.abc import Callable
from types import ModuleType
from typing import Protocol

from torch import Tensor, nn
from transformers import activations
from transformers.integrations import moe

from mindspeed_npu.autograd.eager import eager
from mindspeed_npu.experts import moe_block
from mindspeed_npu.experts.general import Experts, general_block
from mindspeed_npu.layernorm_linear.plan import is_autocast

# By exact class and whether it gates. Any other activation is called.
_FUSED = {
    (nn.SiLU, True): "swiglu",
    (activations.SiLUActivation, True): "swiglu",
    (activations.GELUActivation, True): "geglu",
    (activations.GELUActivation, False): "gelu",
    (activations.ReLUSquaredActivation, False): "squared_relu",
}
# The interface has no flag for this.
_MULTIPLY_IN_FP32 = {"OpenAIPrivacyFilterExperts"}


class ExpertsModule(Protocol):
    """What `use_experts_implementation` promises, beside the parameters."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool
    act_fn: Callable[[Tensor], Tensor]

    def _apply_gate(self, gate_up: Tensor, /) -> Tensor: ...

    def _apply_post_expert_norm(self, rows: Tensor, expert_ids: Tensor, /) -> Tensor: ...


@eager
def experts_forward(module: ExpertsModule, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """An index past the last expert, which expert parallelism gives to another rank's, means no expert."""
    try:
        experts = _read(module)
        # As in transformers' grouped_mm, the weights' dtype wins, unless autocast chooses one.
        tokens = hidden_states if is_autocast(hidden_states) else hidden_states.to(experts.w1.dtype)
        if activation := _fused_activation(module, experts):
            output = moe_block(tokens, experts.w1, experts.w2, top_k_index, top_k_weights, activation=activation)
        else:
            output = general_block(tokens, experts, top_k_index, top_k_weights)
    except ValueError as error:
        raise ValueError(f'experts_implementation="mindspeed" cannot run {type(module).__name__}: {error}') from error
    return output.to(hidden_states.dtype)


def _read(module: ExpertsModule) -> Experts:
    is_gated = module.has_gate
    names = "gate_up_proj" if is_gated else "up_proj", "down_proj"
    w1, w2 = (_plain(module, name, axes=3) for name in names)
    b1, b2 = (_plain(module, f"{name}_bias", axes=2) if module.has_bias else None for name in names)
    if w1.itemsize < 4 and any(kind.__name__ in _MULTIPLY_IN_FP32 for kind in type(module).__mro__):
        raise ValueError(f"it multiplies its {w1.dtype} weights in fp32; load it in fp32, or keep it eager")
    if not module.is_transposed:
        w1, w2 = w1.mT, w2.mT
    activation = module._apply_gate if is_gated else module.act_fn
    # Earlier releases lack these two attributes.
    if is_gated and not getattr(module, "is_concatenated", True) and _is_default_gate(activation):
        raise ValueError("is_concatenated=False needs an _apply_gate of its own, since the default takes two halves")
    norm = module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None
    return Experts(w1, w2, b1, b2, activation, is_gated, norm)


def _plain(module: ExpertsModule, name: str, axes: int) -> Tensor:
    value = getattr(module, name, None)
    if not isinstance(value, Tensor) or type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise ValueError(f"{name} must be a plain tensor, not a {type(value).__name__}")
    if not value.is_floating_point() or value.itemsize < 2 or value.dim() != axes:
        raise ValueError(f"{name} must have {axes} axes and not be quantized; got {value.dtype} {list(value.shape)}")
    return value


def _fused_activation(module: ExpertsModule, experts: Experts) -> str | None:
    """Its name for `moe_block`, if the very code that would run is stock, and no hook could change it."""
    if experts.b1 is not None or experts.norm or (experts.is_gated and not _is_default_gate(experts.activation)):
        return None
    function = module.act_fn
    if not isinstance(function, nn.Module) or not _is_from(function.forward, activations, nn.modules.activation):
        return None
    if getattr(function, "act", nn.functional.gelu) is not nn.functional.gelu:
        return None
    hooks = function._forward_hooks, function._forward_pre_hooks, function._backward_hooks, function._backward_pre_hooks
    # A tool that looks for a fault must not change the run's bits.
    is_hooked = not all(getattr(hook, "only_observes", False) for kind in hooks for hook in kind.values())
    return None if is_hooked or "forward" in vars(function) else _FUSED.get((type(function), experts.is_gated))


def _is_default_gate(gate: object) -> bool:
    return getattr(gate, "__func__", None) is moe._default_apply_gate and _is_from(gate, moe)


def _is_from(method: object, *modules: ModuleType) -> bool:
    """Whether it was written in one of these. A patch can copy a function's names, but not its globals."""
    return any(getattr(method, "__globals__", None) is vars(module) for module in modules)
