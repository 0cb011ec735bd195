"""The operators of torch for which its CPU kernel is missing, or differs from the NPU's, and their vendor helpers.

Every other operator of torch takes its values from the CPU kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from conformance.emulator.device.memory import poison
from conformance.emulator.dispatch.registry import built_in, models
from conformance.emulator.models.limits import HALVES, Limits

Fill = Callable[[Tensor], object]
aten = torch.ops.aten


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALVES else value


def _in_fp32(operator: Callable[..., Any]) -> Callable[..., Any]:
    def model(*args: Any, **kwargs: Any) -> Any:
        return operator(*map(_widened, args), **kwargs)

    return model


# The NPU keeps the statistics of a norm in fp32, whatever the dtype of its input.
for _name in (
    "native_layer_norm",
    "native_layer_norm_backward",
    "native_group_norm",
    "native_group_norm_backward",
    "native_batch_norm_backward",
):
    built_in[_name] = _in_fp32(getattr(aten, _name).default)


def _product(name: str, function: Callable[..., Tensor], operands: int) -> Callable[..., Tensor]:
    """A matmul that sums in fp32. Its last tensors are the factors; a dtype after them only says what is allocated."""
    limits = Limits(name)

    def model(*args: Any, out: Tensor | None = None, **factors: Any) -> Tensor:
        *addend, left, right = args[:operands]
        limits.dtype("the second factor", right, (left.dtype,))
        if addend and addend[0].dtype != left.dtype and len(args) == operands:
            # MindSpeed adds a 16-bit product to fp32 on the 950. Nothing says that the earlier chips can.
            Limits(f"{name} with mixed dtypes").chips("950")
        return function(*map(_widened, args[:operands]), **factors)

    return model


for _name, _operands in {"mm": 2, "bmm": 2, "matmul": 2, "addmm": 3, "addmm_": 3, "baddbmm": 3, "baddbmm_": 3}.items():
    built_in[_name] = _product(_name, getattr(torch, _name.removesuffix("_")), _operands)


@models("histc")
def histc(values: Tensor, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
    """The NPU counts integers too."""
    return torch.histc(values if values.dtype == torch.float32 else values.double(), *args, **kwargs).to(values.dtype)


@models("matmul_backward")
def matmul_backward(grad: Tensor, left: Tensor, right: Tensor, mask: Sequence[bool]) -> tuple[Fill, Fill]:
    """torch_npu leaves some broadcast axes for autograd to sum, so each gradient follows the shape that it is given."""
    grad, left, right = map(_widened, (grad, left, right))
    if right.dim() == 1:
        right, grad = right.unsqueeze(-1), grad.unsqueeze(-1)
    if left.dim() == 1:
        left, grad = left.unsqueeze(0), grad.unsqueeze(-2)

    def fill(target: Tensor, gradient: Tensor, operand: Tensor) -> None:
        if target.numel() != gradient.numel():
            gradient = gradient.sum_to_size(operand.shape)
        target.copy_(gradient.reshape(target.shape))

    def fill_right(target: Tensor) -> None:
        if right.dim() == 2 and target.numel() == right.numel():
            fill(target, left.flatten(0, -2).mT @ grad.flatten(0, -2), right)
        else:
            fill(target, left.mT @ grad, right)

    return lambda target: fill(target, grad @ right.mT, left), fill_right


@models(
    *("npu_dtype_cast", "_npu_dtype_cast", "npu_dtype_cast_backward", "_npu_dtype_cast_backward"),
    *("npu_format_cast", "_npu_format_cast"),
)
def same_values(x: Tensor, *_: Any, **__: Any) -> Tensor:
    """The cast happens when the result is stored. Private formats are laid out like any other tensor."""
    return x


@models("npu_dtype_cast_")
def cast_into(target: Tensor, source: Tensor) -> Tensor:
    return source


@models("npu_format_cast_")
def format_cast_into(target: Tensor, source: Tensor | int, **_: Any) -> Tensor:
    return source if isinstance(source, Tensor) else target


@models("_copy_from_and_resize")
def copy_from(source: Tensor, target: Tensor) -> Tensor:
    return source


@models("one_")
def one_(x: Tensor) -> Tensor:
    return x.fill_(1)


def _shift(function: Callable[[Tensor, Any], Tensor]) -> Callable[..., Tensor]:
    """The CPU cannot shift the wider unsigned integers."""

    def widened(value: Any) -> Any:
        return value.long() if isinstance(value, Tensor) and value.dtype in (torch.uint16, torch.uint32) else value

    return lambda x, bits: function(widened(x), widened(bits))


built_in.update(dict.fromkeys(("__lshift__", "__ilshift__"), _shift(torch.bitwise_left_shift)))
built_in.update(dict.fromkeys(("__rshift__", "__irshift__"), _shift(torch.bitwise_right_shift)))


@models("npu_gather_backward")
def gather_backward(grad: Tensor, shape: Sequence[int], dim: int, index: Tensor, sparse_grad: bool) -> Tensor:
    grad = grad.float() if grad.dtype in HALVES else grad
    return grad.new_zeros(shape).scatter_add_(dim, index.long(), grad)


@models("repeat_interleave_backward_int", "repeat_interleave_backward_tensor")
def repeat_interleave_backward(grad: Tensor, x: Tensor, repeats: Tensor | int, dim: int | None = None) -> Tensor:
    total = torch.zeros(x.numel() if dim is None else x.shape, dtype=torch.float32)
    sources = torch.arange(total.shape[dim or 0]).repeat_interleave(repeats)
    return total.index_add_(dim or 0, sources, grad.float()).view(x.shape)


def _mean_or_sum(grad: Tensor, x: Tensor, reduction: int) -> Tensor:
    return grad.float() / (x.numel() if reduction == 1 else 1)


@models("l1_loss_backward")
def l1_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    difference = x - target
    return _mean_or_sum(grad, difference, reduction) * difference.sign()


@models("kl_div_backward")
def kl_div_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int = 1, *, log_target: bool = False) -> Tensor:
    return -_mean_or_sum(grad, x, reduction) * (target.float().exp() if log_target else target)


@models("kl_div_target_backward")
def kl_div_target_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int = 1, log_target: bool = False
) -> Tensor:
    target = target.float()
    slope = target.exp() * (target + 1 - x) if log_target else (target.log() + 1 - x).where(target > 0, 0)
    return _mean_or_sum(grad, x, reduction) * slope


@models("npu_binary_cross_entropy_with_logits_backward")
def logistic_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, positive_weight: Tensor | None, reduction: int
) -> Tensor:
    positives = target.float() * (1 if positive_weight is None else positive_weight)
    slope = (positives + 1 - target) * x.float().sigmoid() - positives
    return _mean_or_sum(grad, x, reduction) * slope * (1 if weight is None else weight)


@models("log_sigmoid_forward")
def log_sigmoid(x: Tensor, **_: Tensor) -> tuple[Tensor, None]:
    return torch.nn.functional.logsigmoid(x.float()), None


@models("log_sigmoid_backward")
def log_sigmoid_backward(grad: Tensor, x: Tensor, buffer: Tensor, **_: Tensor) -> Tensor:
    return grad * (-x.float()).sigmoid()


@models("native_batch_norm")
def batch_norm(x: Tensor, *args: Any, **_: Tensor) -> tuple[Tensor | None, ...]:
    """Outside training there are no statistics of the batch, although the NPU allocates them."""
    widened = [*map(_widened, args)]
    results = aten.native_batch_norm(_widened(x), *widened)
    for running, updated in zip(args[2:4], widened[2:4], strict=True):
        if running is not updated:
            running.copy_(updated)
    return tuple(each if each.numel() else None for each in results)


@models("_prelu_kernel_backward")
def prelu_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    grad_x, grad_weight = aten._prelu_kernel_backward(*map(_widened, (grad, x, weight)))
    return grad_x, grad_weight.sum_to_size(weight.shape)


@models("max_pool2d_with_indices")
def max_pool2d(*args: Any, **_: Tensor) -> tuple[Tensor, Fill]:
    """Before the 950 the second result is a mask in a private layout, so the backward model finds the maxima again."""
    maxima, indices = aten.max_pool2d_with_indices(*args)
    return maxima, lambda target: target.copy_(indices) if target.shape == indices.shape else poison(target)


@models("max_pool2d_with_indices_backward")
def max_pool2d_backward(grad: Tensor, *args: Any, **_: Tensor) -> Tensor:
    indices = aten.max_pool2d_with_indices(*args[:-1])[1]
    return torch.as_tensor(aten.max_pool2d_with_indices_backward(grad, *args[:-1], indices))


@models("_fused_adamw_")
def fused_adamw(*lists: Sequence[Tensor], **options: Any) -> None:
    """The CPU kernel walks memory, and so needs contiguous tensors. torch_npu ignores GradScaler's two arguments."""
    options = {name: value for name, value in options.items() if name not in ("grad_scale", "found_inf")}
    dense = [[tensor.contiguous() for tensor in tensors] for tensors in lists]
    torch._fused_adamw_(*dense, **options)
    for tensors, copies in zip(lists, dense, strict=True):
        for tensor, copy in zip(tensors, copies, strict=True):
            if copy is not tensor:
                tensor.copy_(copy)
