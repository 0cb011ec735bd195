"""Where a tensor's values lie, for kernels that take a bare pointer."""

from torch import Tensor


def checked_address(tensor: Tensor, name: str = "tensor") -> int:
    """Refuses one whose values are not there: a kernel would crash on it, and an older NumPy would invent some."""
    address = tensor.data_ptr()
    # Wrappers such as DTensor, fake tensors and emptied storages describe memory that starts at address 0.
    if address == tensor.storage_offset() * tensor.itemsize and tensor.numel():
        raise ValueError(f"{name} must hold its own data, which this {type(tensor).__name__} does not")
    return address
