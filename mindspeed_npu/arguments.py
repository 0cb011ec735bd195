"""What the operators share in checking their arguments."""

from torch import Tensor


def check_axes(name: str, value: object, *axes: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(value).__name__}")
    if value.ndim != len(axes):
        raise ValueError(f"{name} must be [{', '.join(axes)}]; got {list(value.shape)}")


def describe(tensor: Tensor) -> str:
    return f"{list(tensor.shape)} {tensor.dtype} on {tensor.device}"
