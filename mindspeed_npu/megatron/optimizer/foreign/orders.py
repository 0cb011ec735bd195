"""The orders in which other implementations of a layer hold its parameters."""

from collections.abc import Iterable, Iterator
from itertools import groupby, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mindspeed_npu.megatron.protocols.layers import TorchModule

_NORM = ("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
_BEFORE_QKV = ("self_attention.core_attention.", "self_attention.linear_proj.")


class Piece(NamedTuple):
    """What the writer held as one parameter: one of ours, or one expert's [out, in] matrix of it."""

    param: Any
    expert: int | None = None

    def of(self, values: Tensor) -> Tensor:
        """Its view of a tensor that is laid out as our parameter."""
        if self.expert is None:
            return values.view(self.param.shape)
        return values.view(self.param.stacked_shape)[self.expert].T

    @property
    def weight(self) -> Tensor:
        weights = self.param.detach()
        # A parked model has none to go by.
        if not weights.untyped_storage().nbytes():
            weights = torch.full_like(weights, torch.nan, device="cpu")
        return self.of(weights)

    @property
    def size(self) -> int:
        return int(self.param.numel() // (1 if self.expert is None else self.param.stacked_shape[0]))

    def fits(self, master: Tensor) -> bool:
        """Whether this is its master, by both ends."""
        weight = torch.atleast_2d(self.weight)
        ends = slice(None, None, max(len(weight) - 1, 1))
        return master.numel() == self.size and rounds_to(master.reshape(weight.shape)[ends], weight[ends])


def rounds_to(master: Tensor, weight: Tensor) -> bool:
    """To either neighbour, since MindSpeed rounds ties its own way."""
    if master.numel() != weight.numel():
        return False
    limits = torch.finfo(weight.dtype)
    master, weight = (tensor.detach().cpu().float().flatten() for tensor in (master, weight))
    return torch.allclose(weight, master, rtol=limits.eps, atol=limits.tiny, equal_nan=True)


def name_parameters(layer: TorchModule) -> None:
    """An optimizer has only the parameters, so each must know its place."""
    for name, param in layer.named_parameters():
        vars(param)["place_in_layer"] = id(layer), name


def orders(groups: list[list[Tensor]]) -> Iterator[list[list[Piece]]]:
    """Each distinct way to order these lists of parameters, which are in the model's order. That comes first."""
    seen = set()
    for norm, experts in product(("ours", "fused", "apart"), ("ours", "by projection", "by expert")):
        ordered = [list(_ordered(params, norm, experts)) for params in groups]
        if (key := tuple((id(param), expert) for pieces in ordered for param, expert in pieces)) not in seen:
            seen.add(key)
            yield ordered


def _place(param: Tensor) -> tuple[int | None, str]:
    return getattr(param, "place_in_layer", (None, ""))


def _ordered(params: Iterable[Tensor], norm: str, experts: str) -> Iterator[Piece]:
    def position(param: Tensor) -> int:
        """TransformerEngine has the attention's norm behind `linear_proj`, and stock before it."""
        name = "" if norm == "ours" else _place(param)[1]
        return (2 if norm == "fused" else 0) if name.startswith(_NORM) else 1 if name.startswith(_BEFORE_QKV) else 3

    for _, layer in groupby(params, lambda param: _place(param)[0]):
        in_order: list[Any] = sorted(layer, key=position)
        for is_stacked, run in groupby(in_order, lambda param: experts != "ours" and hasattr(param, "stacked_shape")):
            if not is_stacked:
                yield from map(Piece, run)
                continue
            pieces = [Piece(param, expert) for param in run for expert in range(param.stacked_shape[0])]
            yield from sorted(pieces, key=lambda piece: piece.expert or 0) if experts == "by expert" else pieces
