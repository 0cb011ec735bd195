"""What a contract is pointed at: one implementation, on one device."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from conformance.run.settings import OURS, Settings
from conformance.run.unsupported import guarded


@dataclass(frozen=True)
class Subject:
    """Travels to the ranks, so it holds names and not modules."""

    settings: Settings
    # Differs between contracts, and follows from the run's seed.
    seed: int = 0
    portable: bool = False

    @property
    def impl(self) -> ModuleType:
        module = import_module(self.settings.impl)
        return module if self.is_ours else guarded(module)

    @property
    def is_ours(self) -> bool:
        return self.settings.impl == OURS

    @property
    def depth(self) -> str:
        return self.settings.depth

    @property
    def emulated(self) -> bool:
        return self.settings.device.emulated

    @property
    def device(self) -> torch.device:
        """This process's own card, or the CPU."""
        kind = self.settings.device.kind
        return torch.device("cpu") if kind == "cpu" else torch.device(kind, getattr(torch, kind).current_device())

    def place(self, tensor: Tensor) -> Tensor:
        """A private copy on the device, with the same strides, offset and surrounding memory."""
        return copy_with_layout(tensor, self.device)

    def kernels(self) -> AbstractContextManager[None]:
        """Selects the kernels under test."""
        if not self.portable:
            return nullcontext()
        from mindspeed_npu.backends import portable_only

        return portable_only()


def whole_storage(tensor: Tensor) -> Tensor:
    """A flat view of all the memory behind a tensor, the gaps between its elements included."""
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def copy_with_layout(tensor: Tensor, device: torch.device | str) -> Tensor:
    memory = whole_storage(tensor).to(device, copy=True)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()
