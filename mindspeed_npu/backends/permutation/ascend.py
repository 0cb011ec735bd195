"""The permutation on the vendor's routing-map operators. None of them waits for the device."""

import torch
import torch_npu
from torch import Tensor

from mindspeed_npu.backends.ascend_operators import objection
from mindspeed_npu.backends.dispatch import unless
from mindspeed_npu.backends.permutation.layout import Permutation, Routing

_PERMUTE, _UNPERMUTE = "npu_moe_token_permute_with_routing_map", "npu_moe_token_unpermute_with_routing_map"
_NEEDS_FULL_MAP = f"{_PERMUTE} needs a map with equally many experts for every token"


def _against(name: str, operand: Tensor, permutation: Permutation) -> str | None:
    return objection(name, operand, tokens=permutation.places.shape[0], top_k=permutation.places.shape[1])


def _against_sorting(probs: Tensor, routing: Routing) -> str | None:
    if not (routing.is_map and routing.full):
        return _NEEDS_FULL_MAP
    return objection(_PERMUTE, probs, tokens=len(probs), top_k=routing.top_k)


@unless(_against_sorting)
def sort(probs: Tensor, routing: Routing) -> tuple[Tensor, Permutation]:
    # The operator wants tokens of the probabilities' dtype, which is often fp32. A column of them stands in.
    _, row_probs, places = torch_npu.npu_moe_token_permute_with_routing_map(
        probs[:, :1], routing.choices, probs=probs, num_out_tokens=len(probs) * routing.top_k
    )
    return row_probs, Permutation(places.view(-1, routing.top_k), routing.choices.sum(0), None)


def _against_unsorting(grad: Tensor, permutation: Permutation, routing_map: Tensor | None) -> str | None:
    if routing_map is None or permutation.routed is not None:
        return _NEEDS_FULL_MAP
    return _against(f"{_PERMUTE}_grad", grad, permutation)


@unless(_against_unsorting)
def unsort(grad: Tensor, permutation: Permutation, routing_map: Tensor) -> Tensor:
    tokens, experts = routing_map.shape
    grads: tuple[Tensor, Tensor] = torch_npu.npu_moe_token_permute_with_routing_map_grad(
        grad[:, None], grad, permutation.places.flatten(), routing_map, experts, tokens, False
    )
    return grads[1]


@unless(lambda *arguments: _against(f"{_UNPERMUTE}_grad", *arguments))
def gather(tokens: Tensor, permutation: Permutation) -> Tensor:
    # The gradient of the sum is this copy, and unlike the permute it does not sort again.
    places = permutation.places.flatten()
    rows, _ = torch_npu.npu_moe_token_unpermute_with_routing_map_grad(
        tokens.contiguous(), places, places, None, None, None, False, tokens.shape
    )
    return permutation.zero_spare_(rows)


@unless(lambda *arguments: _against(_UNPERMUTE, *arguments))
def combine(rows: Tensor, permutation: Permutation) -> Tensor:
    if permutation.routed is not None:
        rows = permutation.zero_spare_(rows.clone(memory_format=torch.contiguous_format))
    shape = len(permutation.places), rows.shape[1]
    total: Tensor = torch_npu.npu_moe_token_unpermute_with_routing_map(rows, permutation.places.flatten(), shape)
    return total
