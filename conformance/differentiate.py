"""Runs an operator forward and backward on private copies, so that two sides never share an input or a gradient."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from conformance.compare import Mismatch, assert_identical
from conformance.run.subject import copy_with_layout, whole_storage

Results = dict[str, Tensor | None]


def differentiate(
    operator: Callable[..., Tensor],
    inputs: Mapping[str, Tensor | None],
    upstream: Tensor,
    device: torch.device | str = "cpu",
    *,
    frozen: Collection[str] = (),
) -> Results:
    """Calls `operator(**inputs)`, and returns "output" and each "<input>.grad", on the host.

    Every floating input that is not `frozen` needs a gradient. Changing an input, the memory around it, or the
    upstream gradient is a mismatch.
    """
    copies = {name: copy_with_layout(tensor, device) for name, tensor in inputs.items() if tensor is not None}
    leaves = [name for name, tensor in copies.items() if tensor.is_floating_point() and name not in frozen]
    for name in leaves:
        copies[name].requires_grad_()
    gradient = copy_with_layout(upstream, device)
    with unchanged({**copies, "the upstream gradient": gradient}):
        output = operator(**{**inputs, **copies})
        if (output.shape, output.device) != (gradient.shape, gradient.device):
            raise Mismatch(
                f"the output is {list(output.shape)} on {output.device}, "
                f"but must be {list(gradient.shape)} on {gradient.device}"
            )
        results: Results = {"output": output.detach().to("cpu", copy=True)}
        if leaves and not output.requires_grad:
            raise Mismatch(f"the output has no gradient function, though {leaves[0]} needs a gradient")
        if leaves:
            output.backward(gradient)
    for name in leaves:
        grad = copies[name].grad
        results[f"{name}.grad"] = None if grad is None else grad.cpu()
    return results


def differentiate_exactly(
    operator: Callable[..., Tensor],
    inputs: Mapping[str, Tensor | None],
    upstream: Tensor,
    *,
    frozen: Collection[str] = (),
) -> dict[str, Tensor]:
    """The oracle: the same, in fp64 on the host, from the same rounded inputs."""
    widened = {name: t.double() if t is not None and t.is_floating_point() else t for name, t in inputs.items()}
    results = differentiate(operator, widened, upstream.double(), frozen=frozen)
    missing = [name for name, tensor in results.items() if tensor is None]
    assert not missing, f"the reference gave no {missing}"
    return {name: tensor for name, tensor in results.items() if tensor is not None}


@contextmanager
def unchanged(tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Fails if the block writes to any of `tensors`, or to the memory around it."""
    before = {name: whole_storage(tensor).to("cpu", copy=True) for name, tensor in tensors.items()}
    yield
    for name, tensor in tensors.items():
        assert_identical(f"the memory of {name}, which must stay as it was", whole_storage(tensor), before[name])


@contextmanager
def poisoned_memory() -> Iterator[None]:
    """Fills what `torch.empty` and its kin return with NaN, or the largest integer, so that unwritten parts show."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    # torch.use_deterministic_algorithms would import the whole compiler stack, to set a flag of its own there.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(enabled, warn_only=warn_only)
