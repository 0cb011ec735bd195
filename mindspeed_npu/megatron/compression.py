"""`--compress-activation` on Megatron's transformer layers."""

import weakref
from typing import Any, ClassVar

import torch
from torch import Tensor

from mindspeed_npu.compression.activations import ActivationStats, compressing
from mindspeed_npu.compression.call_sites import Region
from mindspeed_npu.compression.passes import in_backward
from mindspeed_npu.compression.saved import Tally
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.patching import Patch, wrap
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.layers import Block, Layer


def patches() -> list[Patch]:
    linear = "megatron.core.tensor_parallel.layers:LinearWithGradAccumulationAndAsyncCommunication"
    reason = "saved-tensor hooks strip the attributes of a weight, which fused accumulation reads"
    return [
        wrap(linear, "forward", remembering_weight, reason),
        wrap(linear, "backward", restoring_weight, "so backward is given the parameter itself"),
    ]


def adapt_layer(layer: Layer, options: Options) -> None:
    """Replaces the `forward` of a layer that `--compress-activation` selects."""
    if options.compresses_layer(layer.layer_number):
        layer.forward = vars(layer)["activation_compressor"] = _LayerCompressor(layer)


def activation_stats(model: torch.nn.Module) -> ActivationStats:
    """What the model's compressed layers saved, and kept, for the last microbatch that they trained on."""
    compressors = (getattr(module, "activation_compressor", None) for module in model.modules())
    return ActivationStats(compressor.tally for compressor in compressors if compressor)


def compressing_checkpoints(checkpointed_forward: Function) -> Function:
    """Full recompute saves only a layer's input, and does so outside the layer. This brings it under the hooks."""

    def forward(block: Block, *args: object, **kwargs: object) -> object:
        compressors = [layer.activation_compressor for layer in block.layers if hasattr(layer, "activation_compressor")]
        if not compressors or not torch.is_grad_enabled() or _under_torch_checkpoint():
            return checkpointed_forward(block, *args, **kwargs)

        def is_layer_input(tensor: Tensor) -> bool:
            return any(id(tensor) == compressor.last_input_id for compressor in compressors)

        # Recomputed layers come first in a block and save nothing of their own, so the first one keeps the accounts.
        first = compressors[0]
        with compressing(first.checkpoints, first.begin_microbatch(first.checkpoints), is_layer_input):
            return checkpointed_forward(block, *args, **kwargs)

    return forward


def remembering_weight(forward: Function) -> Function:
    """For the forward of Megatron's linear function; see `restoring_weight`."""

    def remember(ctx: Any, x: Tensor, weight: Tensor, *args: object) -> object:
        ctx.parameter = weight if isinstance(weight, torch.nn.Parameter) else None
        return forward(ctx, x, weight, *args)

    return remember


def restoring_weight(backward: Function) -> Function:
    """Under any saved-tensor hooks, backward gets a new tensor for the weight, without the parameter's attributes.

    Megatron's linear function then returns no gradient for a fused accumulation, which overlapped reduction refuses.
    """

    def restore(ctx: Any, *grads: Tensor) -> object:
        return backward(ctx if getattr(ctx, "parameter", None) is None else _WithParameter(ctx), *grads)

    return restore


class _WithParameter:
    def __init__(self, ctx: Any) -> None:
        self._ctx = ctx
        x, _ = ctx.saved_tensors
        self.saved_tensors = x, ctx.parameter

    def __getattr__(self, name: str) -> object:
        return getattr(self._ctx, name)


class _LayerCompressor:
    """Stands in for one layer's `forward`."""

    _latest: ClassVar["weakref.ref[_LayerCompressor] | None"] = None

    def __init__(self, layer: Layer) -> None:
        self._layer, self._forward = layer, layer.forward
        self._region, self.checkpoints = Region(), Region()
        self.tally = Tally()
        self.last_input_id: int | None = None
        self._is_followed = False

    def __call__(self, hidden_states: Tensor, *args: object, **kwargs: object) -> object:
        if not torch.is_grad_enabled() or _under_torch_checkpoint():
            self.last_input_id = id(hidden_states)
            return self._forward(hidden_states, *args, **kwargs)
        if in_backward():
            # What a recompute saves is read at once. The hooks go on all the same, so that any outer hooks see as
            # few tensors as they saw in the first run.
            hooks = compressing(self._region, Tally(), lambda _: False)
        else:
            hooks = compressing(self._region, self.begin_microbatch(self._region), more_follows=self._is_followed)
            self._note_order()
        with hooks:
            return self._forward(hidden_states, *args, **kwargs)

    def _note_order(self) -> None:
        """A layer does not know whether it ends its stage, but it can see the next one run."""
        previous = None if self._latest is None else self._latest()
        if previous is not None and previous._layer.layer_number + 1 == self._layer.layer_number:
            previous._is_followed = True
        _LayerCompressor._latest = weakref.ref(self)

    def begin_microbatch(self, region: Region) -> Tally:
        # Megatron's schedules number the microbatches. Without one, every forward is a step.
        if getattr(self._layer, "current_microbatch", 0) == 0:
            region.begin_step()
        self.tally = Tally()
        return self.tally


def _under_torch_checkpoint() -> bool:
    """Only the innermost hooks apply, and those of torch.utils.checkpoint keep less than ours would: nothing.

    torch 2.7 cannot tell which hooks are on. There ours win, which is as exact but saves less.
    """
    innermost_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    hooks = innermost_hooks(True) if innermost_hooks else None
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"
