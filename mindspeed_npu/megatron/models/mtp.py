"""Multi-token prediction: Megatron's block under context parallelism, and MindSpeed-LLM's variant of it."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.flags import spell
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.config import Config
from mindspeed_npu.megatron.protocols.layers import GPT, MTPLayer
from mindspeed_npu.megatron.versions import models as by_release


def check_model(config: Config, options: Options) -> None:
    if not config.mtp_num_layers:
        return
    if config.context_parallel_size > 1 and config.calculate_per_token_loss and by_release.rescales_mtp_by_rank():
        raise ValueError(
            f"this release of Megatron weighs the MTP loss by each rank's own tokens: {spell('mtp_num_layers')} with "
            f"{spell('calculate_per_token_loss')} needs {spell('context_parallel_size')} 1"
        )
    if options.predicts_as_mindspeed_llm():
        for name in ("pipeline_model_parallel_layout", "mtp_use_repeated_layer", "mtp_detach_heads"):
            if getattr(config, name, None):
                raise ValueError(f"MindSpeed-LLM's MTP has no {spell(name)}: give --mtp-variant megatron")


def adapt(model: GPT, options: Options) -> None:
    # This stage's copy must get the first stage's learning rate, or the two drift apart.
    vars(model.embedding.word_embeddings.weight).update(is_embedding_or_output_parameter=True)
    if model.share_embeddings_and_output_weights and model.post_process and model.output_layer.weight is not None:
        # Beyond the first stage Megatron allocates it and never uses it. Its distributed checkpoints then fail.
        model.output_layer.register_parameter("weight", None)
        model.output_layer.register_load_state_dict_pre_hook(_drop_weight)
    for layer in model.mtp.layers:
        if layer.config.recompute_method == "uniform" and layer.config.recompute_num_layers != 1:
            # Megatron recomputes these one by one, and would refuse the decoder's count.
            layer.config = copy.copy(layer.config)
            layer.config.recompute_num_layers = 1
    if options.predicts_as_mindspeed_llm():
        _Unnormed(model.decoder.final_layernorm, model.mtp.layers)


def _drop_weight(linear: torch.nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    state.pop(f"{prefix}weight", None)


class _Unnormed:
    """Gives each depth the hidden states before the last norm, not after it, and moves documents with the tokens."""

    def __init__(self, final_norm: torch.nn.Module, layers: Sequence[MTPLayer]) -> None:
        self._hidden: Tensor | None = None
        final_norm.register_forward_pre_hook(self._keep)
        for depth, layer in enumerate(layers, 1):
            layer.register_forward_pre_hook(partial(self._feed, depth), with_kwargs=True)
        # Only its outputs leave a recomputed layer with a gradient, so its norm has to act outside.
        for layer in layers[:-1]:
            layer.final_layernorm.register_forward_hook(_undo)
            layer.register_forward_hook(self._keep_and_norm)

    def _keep(self, norm: torch.nn.Module, args: tuple[Tensor]) -> None:
        (self._hidden,) = args

    def _feed(self, depth: int, layer: torch.nn.Module, args: object, kwargs: dict[str, Any]) -> object:
        hidden, self._hidden = self._hidden, None
        return args, {**kwargs, "hidden_states": hidden, "attention_mask": _moved(kwargs["attention_mask"], depth)}

    def _keep_and_norm(self, layer: MTPLayer, args: object, outputs: Any) -> object:
        self._hidden = outputs[0] if isinstance(outputs, tuple) else outputs
        normed = layer.final_layernorm.forward(self._hidden)
        return (normed, *outputs[1:]) if isinstance(outputs, tuple) else normed


def _undo(norm: torch.nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
    return args[0]


def _moved(mask: Tensor | None, depth: int) -> Tensor | None:
    """Each place joins the document of the token `depth` places later. `mask` is document numbers, or hides pairs."""
    if mask is None:
        return None
    places = torch.arange(mask.shape[-1], device=mask.device)
    later = (places + depth).clamp(max=len(places) - 1)
    if mask.dtype != torch.bool:
        return mask.index_select(-1, later)
    # The last places share one token, and must still not see ahead.
    return mask.index_select(-1, later).index_select(-2, later) | (places[:, None] < places)


def rolling(roll: Function) -> Function:
    """Megatron divides each rank's loss by the count that this returns, and then takes the mean over the ranks."""

    def call(tensor: Tensor, shifts: int = -1, dims: int = -1, **kwargs: Any) -> object:
        group = kwargs.get("cp_group") or parallel_state.get_context_parallel_group(check_initialized=False)
        if group is None or group.size() == 1 or kwargs.get("packed_seq_params") is not None:
            return roll(tensor, shifts, dims, **kwargs)
        parts = [torch.empty_like(tensor, memory_format=torch.contiguous_format) for _ in range(group.size())]
        dist.all_gather(parts, tensor.contiguous(), group=group)
        early, late = zip(*(part.chunk(2, dims) for part in parts), strict=True)
        whole, total = roll(torch.cat([*early, *reversed(late)], dims), shifts, dims)
        chunks = whole.chunk(2 * group.size(), dims)
        return torch.cat([chunks[group.rank()], chunks[-1 - group.rank()]], dims), total / group.size()

    return call
