"""The experts' kernels on the vendor's operators. None of them waits for the device."""

from typing import Any

import torch
import torch.distributed as dist
import torch_npu
from torch import Tensor

from mindspeed_npu.backends.ascend_operators import objection
from mindspeed_npu.backends.dispatch import unless
from mindspeed_npu.backends.experts.groups import Groups
from mindspeed_npu.backends.experts.portable_exchange import Exchange

_CUT_ROWS, _CUT_CONTRACTION = 0, 2
_ONE_OUTPUT = 3


def _grouped_matmul(left: Tensor, right: Tensor, groups: Groups, group_type: int) -> Tensor:
    # Running totals, not counts: the operator refuses a single count, and A2 and A3 misread counts when accumulating.
    (product,) = torch_npu.npu_grouped_matmul(
        [left], [right], group_list=groups.ends(left.device), split_item=_ONE_OUTPUT, group_type=group_type
    )
    return product  # type: ignore[no-any-return]


def _plainly_strided(tensor: Tensor) -> Tensor:
    """The operators read transposition from strides, and torch leaves the stride of an axis of size 1 arbitrary."""
    if tensor.is_contiguous():
        return tensor.view(-1).view(tensor.shape)
    return _plainly_strided(tensor.mT).mT


def _against_matmul(x: Tensor, other: Tensor, groups: Groups) -> str | None:
    return objection("npu_grouped_matmul", x, other, groups=groups.experts)


@unless(_against_matmul)
def matmul(x: Tensor, weight: Tensor, groups: Groups) -> Tensor:
    return _grouped_matmul(_plainly_strided(x), _plainly_strided(weight), groups, _CUT_ROWS)


def _against_wgrad(x: Tensor, grad: Tensor, groups: Groups) -> str | None:
    if x.numel() == 1:
        return "npu_grouped_matmul needs a transposed view, which a single element cannot be"
    return _against_matmul(x, grad, groups)


@unless(_against_wgrad)
def wgrad(x: Tensor, grad: Tensor, groups: Groups) -> Tensor:
    return _grouped_matmul(_plainly_strided(x).t(), _plainly_strided(grad), groups, _CUT_CONTRACTION)


def _against_accumulating(x: Tensor, grad: Tensor, groups: Groups, main_grad: Tensor) -> str | None:
    if main_grad.dtype != torch.float32 or not main_grad.is_contiguous():
        return "npu_grouped_matmul_add_ needs a contiguous fp32 sum"
    return objection("npu_grouped_matmul_add_", x, grad, groups=groups.experts)


@unless(_against_accumulating)
def accumulate_wgrad(x: Tensor, grad: Tensor, groups: Groups, main_grad: Tensor) -> None:
    total = main_grad.flatten(0, 1)
    torch_npu.npu_grouped_matmul_add_(total, _plainly_strided(x), _plainly_strided(grad), groups.ends(x.device))


def _against_activation(hidden: Tensor, probs: Tensor | None, activation: str) -> str | None:
    if activation != "swiglu":
        return "only SwiGLU has a fused operator"
    return objection("npu_swiglu", hidden) or objection("npu_swiglu_backward", hidden)


@unless(_against_activation)
def activate(hidden: Tensor, probs: Tensor | None, activation: str) -> Tensor:
    inner: Tensor = torch_npu.npu_swiglu(hidden.contiguous())
    return inner if probs is None else inner.mul_(probs[:, None])


@unless(lambda grad, *rest: _against_activation(*rest))
def activate_backward(
    grad: Tensor, hidden: Tensor, probs: Tensor | None, activation: str
) -> tuple[Tensor, Tensor | None]:
    hidden, grad_probs = hidden.contiguous(), None
    if probs is not None:
        grad_probs = torch_npu.npu_swiglu(hidden).float().mul_(grad).sum(1)
        grad = torch.mul(grad, probs[:, None]).to(hidden.dtype)
    return torch_npu.npu_swiglu_backward(grad.contiguous(), hidden), grad_probs


def _against_exchange(name: str, x: Tensor, weight: Tensor, exchange: Exchange) -> str | None:
    if exchange.tp_group.size() > 1:
        return f"{name} has no collective over expert TP"
    return objection(name, x, weight, ranks=exchange.ep_group.size(), groups=len(weight), top_k=exchange.top_k)


def _fused_with_all_to_all(operator: Any, x: Tensor, weight: Tensor, exchange: Exchange, **options: bool) -> Any:
    group, transposed = exchange.ep_group, not weight.is_contiguous()
    backend: Any = group._get_backend(x.device)
    # At a fixed capacity, every expert of every rank sends and receives the same number of rows.
    all_experts = group.size() * len(weight)
    counts = [len(x) // all_experts] * all_experts
    return operator(
        x.contiguous(),
        weight.mT.contiguous() if transposed else weight,
        backend.get_hccl_comm_name(dist.get_rank()),
        group.size(),
        counts,
        counts,
        trans_gmm_weight=transposed,
        **options,
    )


@unless(lambda *arguments: _against_exchange("npu_alltoallv_gmm", *arguments))
def exchange_matmul(x: Tensor, weight: Tensor, exchange: Exchange) -> tuple[Tensor, Tensor]:
    product, _, arrived = _fused_with_all_to_all(
        torch_npu.npu_alltoallv_gmm, x, weight, exchange, permute_out_flag=True
    )
    return product, arrived


def _against_returning(x: Tensor, weight: Tensor, exchange: Exchange) -> str | None:
    # The limit on bytes moved is about the product here, which does not exist yet.
    moved = x[:, :1].expand(-1, weight.shape[2])
    return _against_exchange("npu_gmm_alltoallv", moved, weight, exchange)


@unless(_against_returning)
def matmul_exchange(x: Tensor, weight: Tensor, exchange: Exchange) -> Tensor:
    product: Tensor = _fused_with_all_to_all(torch_npu.npu_gmm_alltoallv, x, weight, exchange)[0]
    return product
