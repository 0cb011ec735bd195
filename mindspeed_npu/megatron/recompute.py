"""`--recompute-activation-function` and `--recompute-norm`: which layers do it, and how stock modules are made to."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from megatron.core.tensor_parallel.random import get_cuda_rng_tracker
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP
from torch import Tensor

from mindspeed_npu.megatron import versions
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.patching import Patch
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.layers import Layer
from mindspeed_npu.recompute import CheckpointWithoutOutput, rewinding


def patches() -> list[Patch]:
    reason = "a rerun must draw the same numbers from the model-parallel generators"
    return [Patch("mindspeed_npu.recompute", reason, rewinding_rng_tracker)]


def rewinding_rng_tracker() -> AbstractContextManager[None]:
    """While this is open, a rerun draws from Megatron's model-parallel generators what the first run drew."""

    def get_states() -> object:
        tracker = get_cuda_rng_tracker()
        return tracker.get_states() if tracker.is_initialized() else None

    def set_states(states: Any) -> None:
        if states is not None:
            get_cuda_rng_tracker().set_states(dict(states))

    return rewinding(get_states, set_states)


def is_selected(index: int, count: int | None, fully_recomputed: int, chunk: int = 0, chunks: int = 1) -> bool:
    """Whether layer `index` of a pipeline chunk is one of the `count` that come after the fully recomputed ones.

    Where a rank's `chunks` are counted together, each one's first layer comes before any one's second.
    """
    priority = index * chunks + chunk - fully_recomputed
    return priority >= 0 and (count is None or priority < count)


def adapt_layer(layer: Layer, options: Options) -> None:
    """Where recompute selects the layer, gives its stock MLPs a subclass, and its norms another `forward`."""
    if not (options.recompute_activation_function or options.recompute_norm):
        return
    chunk, chunks, index = _place_of(layer)
    if not options.enable_recompute_layers_per_pp_rank:
        chunk, chunks = 0, 1

    def selects(count: int | None) -> bool:
        return is_selected(index, count, layer.config.recompute_num_layers or 0, chunk, chunks)

    if options.recompute_activation_function and selects(options.recompute_activation_function_num_layers):
        _recompute_activations(layer)
    if options.recompute_norm and selects(options.recompute_norm_num_layers):
        _recompute_norms(layer)


def _place_of(layer: Layer) -> tuple[int, int, int]:
    """The layer's chunk, this rank's count of chunks, and the layer's index in its chunk, however uneven they are."""
    starts = versions.layers_before_chunks(layer)
    chunk = max((stage for stage, start in enumerate(starts) if start < layer.layer_number), default=0)
    return chunk, len(starts), layer.layer_number - 1 - starts[chunk]


def _recompute_activations(layer: Layer) -> None:
    for module in layer.mlp.modules():
        if hasattr(module, "recompute_activation"):
            vars(module).update(recompute_activation=True)
        elif isinstance(module, MLP):
            module.__class__ = _recomputing(module.__class__)


def _recompute_norms(layer: Layer) -> None:
    for module in layer.modules():
        if enable := getattr(module, "enable_recompute_norm", None):
            enable()
    for name, consumer in (("input_layernorm", layer.self_attention), ("pre_mlp_layernorm", layer.mlp)):
        norm = getattr(layer, name)
        # Megatron's own selective recompute may have taken the norm already.
        if not isinstance(norm, IdentityOp) and not getattr(layer, f"recompute_{name}", False):
            norm.forward = checkpointed = _CheckpointedForward(norm.forward)
            consumer.register_forward_hook(checkpointed.discard_after)


class _CheckpointedForward:
    """A norm's `forward`, whose output is freed when the block that reads it returns."""

    def __init__(self, forward: Function) -> None:
        self._forward = forward
        self._pending: CheckpointWithoutOutput | None = None

    def __call__(self, x: Tensor) -> object:
        self._pending = CheckpointWithoutOutput()
        return self._pending.checkpoint(self._forward, x)

    def discard_after(
        self, block: torch.nn.Module, args: object, output_and_bias: tuple[Tensor, Tensor | None]
    ) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.discard_output_and_register_recompute(output_and_bias[0])


class _RecomputingMLP(MLP):  # type: ignore[misc]
    def forward(
        self, hidden_states: Tensor, per_token_scale: Tensor | None = None, **_: object
    ) -> tuple[Tensor, Tensor | None]:
        checkpoint = CheckpointWithoutOutput()
        activated = checkpoint.checkpoint(self._activate, *self.linear_fc1(hidden_states), per_token_scale)
        output, bias = self.linear_fc2(activated)
        if per_token_scale is not None and bias is not None:
            # An expert's bias is weighted too, so it cannot be left to the layer.
            output, bias = (output + bias * per_token_scale.unsqueeze(-1)).to(output.dtype), None
        checkpoint.discard_output_and_register_recompute(output)
        return output, bias

    def _activate(self, projected: Tensor, bias: Tensor | None, per_token_scale: Tensor | None) -> object:
        return MLP.forward(_WithoutLinears(self, bias), projected, per_token_scale)[0]


@cache
def _recomputing(stock: type) -> type:
    """Puts `_RecomputingMLP` just above `MLP` in a class's ancestry, so that its own `forward` still runs."""
    if issubclass(stock, _RecomputingMLP):
        return stock
    return type(stock.__name__, (_RecomputingMLP,) if stock is MLP else (stock, _RecomputingMLP), {})


class _WithoutLinears:
    """An MLP whose linears do nothing: Megatron has its many activations inline in `forward`, and nowhere else."""

    def __init__(self, mlp: torch.nn.Module, bias: Tensor | None) -> None:
        self._mlp = mlp
        self.linear_fc1, self.linear_fc2 = _PassThrough(bias), _PassThrough(None)

    def __getattr__(self, name: str) -> object:
        return getattr(self._mlp, name)


class _PassThrough(torch.nn.Module):
    def __init__(self, bias: Tensor | None) -> None:
        super().__init__()
        self._bias = bias

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        return x, self._bias
