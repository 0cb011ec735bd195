"""What latent attention and multi-token prediction need in some releases only."""

import inspect
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from mindspeed_npu.megatron.patching import Patch, assign, wrap, wrap_in_loop
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.config import Args
from mindspeed_npu.megatron.protocols.optimizers import Buffer
from mindspeed_npu.megatron.versions import is_0_12

_MTP = "megatron.core.transformer.multi_token_prediction"
_MLA = "megatron.core.transformer.multi_latent_attention"
_GPT = "megatron.core.models.gpt.gpt_model"
_NORMS_AND_THEIR_LINEARS = ("linear_q_proj", "linear_q_up_proj", "linear_kv_up_proj", "q_layernorm", "kv_layernorm")


def patches(rolling: Callable[[Function], Function]) -> Iterator[Patch]:
    for module in (_MTP, _GPT):
        if hasattr(import_module(module), "roll_tensor"):
            yield wrap(module, "roll_tensor", rolling, "under CP, the MTP loss must be that of whole sequences")
    if is_0_12():
        gather = import_module("megatron.core.tensor_parallel").gather_from_tensor_model_parallel_region
        yield assign(
            _MTP,
            {"all_gather_last_dim_from_tensor_parallel_region": gather},
            "its backward sums a gradient that every TP rank has whole: MTP's gradients are TP times too large",
        )
        yield wrap(
            "megatron.core.distributed.param_and_grad_buffer:_ParamAndGradBuffer",
            "__init__",
            _aligning_shared_embedding,
            "an embedding that two stages hold, as under MTP, may start before its bucket: the optimizer then fails",
        )
    latent = import_module(_MLA)
    if getattr(latent, "HAVE_TE", False) and not isinstance(latent.TELinear, type):
        yield assign(_MLA, {"HAVE_TE": False}, "0.16 takes its own mocks for TransformerEngine")
    if hasattr(latent.MLASelfAttention, "_resolve_qk_norm_config"):
        reason = "it asks TransformerEngine for the layers of a local spec"
        yield wrap(f"{_MLA}:MLASelfAttention", "_resolve_qk_norm_config", _following_local_spec, reason)


def loop_patches() -> Iterator[Patch]:
    if is_0_12():
        yield from wrap_in_loop("arguments", "validate_args", _allowing_mtp_with_cp, "it refuses MTP under CP")


def rescales_mtp_by_rank() -> bool:
    """Under a per-token loss, 0.19 scales the MTP loss by a ratio of token counts."""
    return hasattr(import_module(_MTP), "process_mtp_loss")


def _following_local_spec(resolve: Function) -> Function:
    def call(attention: object, submodules: Any) -> object:
        stock = import_module("megatron.core.transformer.dot_product_attention").DotProductAttention
        if submodules.core_attention is not stock:
            return resolve(attention, submodules)
        return {name: getattr(submodules, name) for name in _NORMS_AND_THEIR_LINEARS}

    return call


class _BucketSize:
    """Megatron compares each parameter's bucket with its size once. This one also ends those before an embedding."""

    def __init__(self, size: int | None, params: list[object]) -> None:
        self._size = size
        self._ends = (getattr(following, "shared_embedding", False) for following in reversed([None, *params[:-1]]))

    def __le__(self, filled: int) -> bool:
        return next(self._ends) or (self._size is not None and filled >= self._size)


def _aligning_shared_embedding(init: Function) -> Function:
    """Only where stock's layout is broken, since checkpoints depend on the others."""

    def build(buffer: Buffer, *args: object, **kwargs: object) -> None:
        init(buffer, *args, **kwargs)
        if any(start < buffer.buckets[bucket].offset for start, _, bucket in buffer.param_index_map.values()):
            given = inspect.signature(init).bind(buffer, *args, **kwargs).arguments
            init(**{**given, "bucket_size": _BucketSize(given["bucket_size"], given["params"])})

    return build


def _allowing_mtp_with_cp(validate_args: Function) -> Function:
    def validate(args: Args, *rest: object, **kwargs: object) -> object:
        layers = args.mtp_num_layers
        # Then none of its other checks of MTP applies.
        is_rotary = args.use_rotary_position_embeddings or args.position_embedding_type == "rope"
        if args.context_parallel_size > 1 and is_rotary and not args.use_legacy_models:
            args.mtp_num_layers = None
        try:
            return validate_args(args, *rest, **kwargs)
        finally:
            args.mtp_num_layers = layers

    return validate
