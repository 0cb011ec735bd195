"""Rewrites a layer's spec so that each norm moves into the linear layer after it."""

import logging
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from megatron.core.fusions.fused_layer_norm import FusedLayerNorm
from megatron.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from megatron.core.transformer.torch_norm import WrappedTorchNorm

from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.flags import spell
from mindspeed_npu.megatron.layernorm_linear.column import LayerNormColumnParallelLinear
from mindspeed_npu.megatron.layernorm_linear.rms_norm import FusedRMSNorm
from mindspeed_npu.megatron.layernorm_linear.row import OverlappedRowParallelLinear
from mindspeed_npu.megatron.protocols.config import Config
from mindspeed_npu.megatron.protocols.layers import Layer, TorchModule
from mindspeed_npu.megatron.protocols.specs import LayerSubmodules
from mindspeed_npu.megatron.versions import specs

T = TypeVar("T")


class _Site(NamedTuple):
    """The names of a norm, of the block that alone reads its output, and of that block's linears after it and last."""

    norm: str
    block: str
    block_class: type
    column: str
    row: str
    # The norm is the block's own, and not the layer's.
    is_inner: bool = False

    def holder(self, layer: T, block: T) -> T:
        return block if self.is_inner else layer


# An MoE block keeps the norm before it, since the router reads that too. Latent attention has two readers as well.
_SITES = (
    _Site("input_layernorm", "self_attention", SelfAttention, "linear_qkv", "linear_proj"),
    _Site("q_layernorm", "self_attention", MLASelfAttention, "linear_q_up_proj", "linear_proj", is_inner=True),
    _Site("kv_layernorm", "self_attention", MLASelfAttention, "linear_kv_up_proj", "linear_proj", is_inner=True),
    _Site("pre_mlp_layernorm", "mlp", MLP, "linear_fc1", "linear_fc2"),
)
_NORMS = (WrappedTorchNorm, FusedLayerNorm, FusedRMSNorm)


def adapt_submodules(submodules: LayerSubmodules, config: Config, options: Options) -> LayerSubmodules:
    """Returns a copy of `TransformerLayerSubmodules` with our layers in it. Custom modules stay as they are."""
    if not options.fused_norm_linear:
        return submodules
    for site in _SITES:
        block = getattr(submodules, site.block)
        if specs.class_of(block) is not site.block_class or (parts := specs.submodules_of(block)) is None:
            continue
        if not _computes_our_formula(getattr(site.holder(submodules, parts), site.norm), getattr(parts, site.column)):
            continue
        in_block: dict[str, type] = {site.column: LayerNormColumnParallelLinear}
        in_layer: dict[str, Any] = {}
        site.holder(in_layer, in_block)[site.norm] = IdentityOp
        if options.use_ascend_mc2 and getattr(parts, site.row) is RowParallelLinear:
            in_block[site.row] = OverlappedRowParallelLinear
        submodules = replace(submodules, **in_layer, **{site.block: specs.with_submodules(block, **in_block)})
    return submodules


def _computes_our_formula(norm: object, linear: object) -> bool:
    if norm is IdentityOp:
        # By name, since that class exists only where TransformerEngine does.
        by_name = getattr(linear, "__name__", None) == "TELayerNormColumnParallelLinear"
        return by_name or linear is LayerNormColumnParallelLinear
    return norm in _NORMS and linear is ColumnParallelLinear


def adapt_layer(layer: Layer, options: Options) -> None:
    """Lets a built layer load a `state_dict()` that was saved with its norms apart, or fused."""
    for site in _SITES if options.fused_norm_linear else ():
        block = getattr(layer, site.block)
        is_stock = type(block) is site.block_class and type(getattr(block, site.column, None)) is ColumnParallelLinear
        if is_stock and not site.is_inner and getattr(layer.submodules_config, site.norm) in _NORMS:
            raise ValueError(
                f"{spell('fused_norm_linear')} cannot read the spec of {site.block}, which builds a stock "
                f"{site.block_class.__name__}: give it as Megatron's own specs do"
            )
    layer.register_load_state_dict_pre_hook(_rename_fused_keys)
    if _fused_sites(layer):
        layer.register_load_state_dict_pre_hook(_rename_stock_keys)
    elif options.fused_norm_linear:
        _warn_unfused(type(layer.self_attention).__name__, type(layer.mlp).__name__)


def _fused_sites(layer: TorchModule) -> list[_Site]:
    return [
        site
        for site in _SITES
        if isinstance(getattr(getattr(layer, site.block), site.column, None), LayerNormColumnParallelLinear)
        and isinstance(getattr(site.holder(layer, getattr(layer, site.block)), site.norm), IdentityOp)
    ]


def _rename_stock_keys(layer: torch.nn.Module, state_dict: dict[str, Any], prefix: str, *_: object) -> None:
    for site in _fused_sites(layer):
        for name in ("weight", "bias"):
            block = f"{prefix}{site.block}."
            stock, ours = f"{site.holder(prefix, block)}{site.norm}.{name}", f"{block}{site.column}.layer_norm_{name}"
            if stock in state_dict and ours not in state_dict:
                state_dict[ours] = state_dict.pop(stock)


def _rename_fused_keys(layer: torch.nn.Module, state_dict: dict[str, Any], prefix: str, *_: object) -> None:
    """MindSpeed's default layers are fused."""
    for site in _SITES:
        block = getattr(layer, site.block)
        norm = getattr(site.holder(layer, block), site.norm, None)
        for name, param in norm.named_parameters() if isinstance(norm, torch.nn.Module) else ():
            stem = f"{prefix}{site.block}."
            own, fused = f"{site.holder(prefix, stem)}{site.norm}.{name}", f"{stem}{site.column}.layer_norm_{name}"
            # An fp32 optimizer has no masters by which to tell the order of its state.
            vars(param)["was_fused"] = fused in state_dict and own not in state_dict
            if vars(param)["was_fused"]:
                state_dict[own] = state_dict.pop(fused)


@cache
def _warn_unfused(attention: str, mlp: str) -> None:
    logging.getLogger("mindspeed_npu").warning(
        "%s finds no stock norm and linear to fuse in a layer of %s and %s", spell("fused_norm_linear"), attention, mlp
    )
