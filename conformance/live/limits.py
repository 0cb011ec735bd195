"""Refuses a case before it can exhaust this machine. A small file may describe a call of any size."""

from conformance.live.case import Case, CaseError
from conformance.system.memory import available_bytes

# Judging multiplies a sample's short axes with each other and with its long one.
_SHORT = 64
_POSITIONS = ("experts", "rows", "sampled_counts", "windows")
_LEAST_SIZES = {"shape": 1, "w1_shape": 1, "w2_shape": 1, "count": 1, "outputs": 1, "counts": 0, "lengths": 0}
# The inputs, the implementation's copies, a record of those, the gradients, and what a comparison needs.
_COPIES = 5


def require_a_sample(case: Case) -> None:
    """Raises ValueError for sizes that a watch never saves."""
    for name, tensor in case.tensors.items():
        short = [size for axis, size in enumerate(tensor.shape) if axis != _long_axis(name, tensor.dim())]
        if tensor.dim() > 3 or not tensor.numel() or max(short, default=0) > _SHORT:
            raise ValueError(f"{name} is larger than a sample, or empty")
    for name, value in case.settings.items():
        if (name in _POSITIONS or name.endswith("_columns")) and len(value) > _SHORT:
            raise ValueError(f"{name} is larger than a sample")
        sizes = value if isinstance(value, list) else [value]
        if name in _LEAST_SIZES and not all(type(size) is int and size >= _LEAST_SIZES[name] for size in sizes):
            raise ValueError(f"{name} must hold whole numbers, from {_LEAST_SIZES[name]} on")
    sampled = sum(abs(stop - start) for start, stop in case.settings.get("windows", ()))
    if sampled > sum(tensor.numel() for tensor in case.tensors.values()):
        raise ValueError("windows are larger than a sample")


def _long_axis(name: str, axes: int) -> int | None:
    if name.endswith(".columns"):
        return None
    if ".wgrad." in name or name.startswith("norm."):
        return 0 if axes == 2 else None
    return 1 if name == "w1" or name.endswith(".right") else axes - 1


def require_memory(input_bytes: int) -> None:
    needed, available = _COPIES * input_bytes, available_bytes()
    if needed > available:
        raise CaseError(
            f"to run its call again takes about {needed / 2**30:.3g} GiB of memory, "
            f"and this machine has {available / 2**30:.3g} GiB available"
        )
