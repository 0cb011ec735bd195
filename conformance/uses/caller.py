"""The caller's side of a session: the tensors that it reuses, the results that it holds, and its process's state."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from unittest import SkipTest

import torch
from torch import Tensor

from conformance.compare import Mismatch, assert_identical
from conformance.run.subject import copy_with_layout, whole_storage
from conformance.uses.sessions import WRITES


class Tensors:
    """One tensor for each argument, shape and layout, as a module has its weights and a loop its buffers."""

    def __init__(self) -> None:
        self._kept: dict[tuple[object, ...], Tensor] = {}

    def find(self, name: str, values: Tensor) -> Tensor | None:
        return self._kept.get(_key(name, values))

    def renewed(self, name: str, values: Tensor, device: torch.device, renewal: str, parameter: bool = False) -> Tensor:
        """Through `.data`, as Megatron's optimizer writes weights, a tensor's version stays the same."""
        tensor = self.find(name, values)
        if tensor is None or tensor.device != device or renewal not in WRITES:
            # The new tensor may then get the old one's address and id.
            del tensor
            self._kept.pop(_key(name, values), None)
            tensor = copy_with_layout(values, device)
            if parameter:
                tensor = torch.nn.Parameter(tensor)
                # As in Megatron. The public operators leave it to the caller, and give autograd the gradient.
                vars(tensor)["main_grad"] = torch.zeros(tensor.shape, device=device)
            self._kept[_key(name, values)] = tensor
        elif renewal == "data =":
            tensor.data = copy_with_layout(values, device)
        else:
            whole_storage(tensor.detach() if renewal == "copy_" else tensor.data).copy_(whole_storage(values))
        return tensor

    def forget(self, tensor: Tensor) -> None:
        self._kept = {key: kept for key, kept in self._kept.items() if kept is not tensor}


def _key(name: str, values: Tensor) -> tuple[object, ...]:
    return name, values.shape, values.dtype, values.stride(), values.storage_offset(), values.untyped_storage().nbytes()


class Results:
    """A result is the caller's: no later call changes it, and changing it harms nothing."""

    def __init__(self) -> None:
        self._held: dict[int, tuple[str, Tensor, Tensor]] = {}

    def take(self, label: str, tensor: Tensor) -> Tensor:
        """Returns a copy on the host."""
        copy = tensor.detach().to("cpu", copy=True)
        self._held[id(tensor)] = label, tensor, copy
        return copy

    def release(self, tensor: Tensor | None) -> None:
        if held := self._held.pop(id(tensor), None):
            assert_identical(f"{held[0]}, which the caller has kept since", *held[1:])

    def overwrite(self, tensor: Tensor) -> None:
        label = self._held[id(tensor)][0]
        self.release(tensor)
        with torch.inference_mode(tensor.is_inference()):
            tensor.detach().fill_(3)
        self.take(f"{label}, overwritten", tensor)

    def release_all(self) -> None:
        for _, tensor, _ in list(self._held.values()):
            self.release(tensor)


def share_memory(one: Tensor, other: Tensor) -> bool:
    return (
        bool(one.numel() and other.numel()) and one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
    )


@contextmanager
def undisturbed(tensors: Mapping[str, Tensor], device: torch.device, *, random: bool = False) -> Iterator[None]:
    """Fails if the block changes `tensors` in any way, or a setting of the process. `random` lets it draw numbers."""

    def facts() -> dict[str, object]:
        return {
            **{f"(layout, address, requires_grad, version) of {name}": _facts(each) for name, each in tensors.items()},
            "the grad mode": torch.is_grad_enabled(),
            "autocast": (torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)),
            "the default dtype": torch.get_default_dtype(),
            "the precision of fp32 matmuls": torch.get_float32_matmul_precision(),
            "the deterministic mode": torch.are_deterministic_algorithms_enabled(),
        }

    memory = {name: whole_storage(tensor).to("cpu", copy=True) for name, tensor in tensors.items()}
    before, generators = facts(), _generators(device)
    yield
    for name, value in facts().items():
        if value != before[name]:
            raise Mismatch(f"{name} changed from {before[name]} to {value}")
    for name, tensor in tensors.items():
        assert_identical(f"the memory of {name}, which must stay as it was", whole_storage(tensor), memory[name])
    if not random and not all(map(torch.equal, generators, _generators(device))):
        raise Mismatch("the random generator moved, which shifts every later dropout mask")


def _facts(tensor: Tensor) -> tuple[object, ...]:
    layout = tensor.dtype, tuple(tensor.shape), tensor.stride()
    return layout, tensor.data_ptr(), tensor.requires_grad, None if tensor.is_inference() else tensor._version


def _generators(device: torch.device) -> list[Tensor]:
    return [torch.get_rng_state(), *([] if device.type == "cpu" else [getattr(torch, device.type).get_rng_state()])]


@contextmanager
def during(what: str) -> Iterator[None]:
    """Says in any failure which part of the session it belongs to."""
    try:
        yield
    except SkipTest:
        raise
    except Exception as failure:
        if isinstance(failure, Mismatch):
            failure.args = (f"{what}: {failure}",)
            raise
        raise Mismatch(f"{what} raised {failure!r}") from failure
