"""Lets state that is no tensor be moved as if it were one, which is how RL trainers park an optimizer."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor


class Movable(ABC):
    """Values that are held in pieces. As for a tensor, a move returns the moved values and leaves these as they are."""

    shape: torch.Size
    device: torch.device
    spans: list[slice]

    @abstractmethod
    def read(self, span: slice) -> Tensor: ...

    @abstractmethod
    def write(self, span: slice, values: Tensor) -> None: ...

    @abstractmethod
    def _blank(self, device: torch.device) -> "Movable":
        """Zeros in the same form."""

    def _resting_place(self, wanted: torch.device) -> torch.device:
        return wanted

    def to(self, *args: Any, copy: bool = False, **kwargs: Any) -> "Movable":
        # torch knows all the ways to name a device.
        wanted = self._probe().to(*args, **kwargs)
        if wanted.dtype != torch.float32:
            raise ValueError(f"the optimizer's state can be moved, but its dtype stays fp32, not {wanted.dtype}")
        device = self._resting_place(wanted.device)
        if device == self.device and not copy:
            return self
        moved = self._blank(device)
        for span in self.spans:
            moved.write(span, self.read(span).to(device))
        return moved

    def cpu(self) -> "Movable":
        return self.to("cpu")

    def cuda(self, *args: Any, **kwargs: Any) -> "Movable":
        return self.to(self._probe().cuda(*args, **kwargs).device)

    def npu(self, *args: Any, **kwargs: Any) -> "Movable":
        return self.to(self._probe().npu(*args, **kwargs).device)

    def _probe(self) -> Any:
        return torch.empty(0, dtype=torch.float32, device=self.device)


class Parkable(dict[str, Any]):
    """A parameter's state. A loop that moves its tensors passes over what is no tensor, so that follows "master"."""

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, *args: Any, **kwargs: Any) -> None:
        given = dict(*args, **kwargs)
        super().update(given)
        if isinstance(master := given.get("master"), Tensor):
            super().update({name: each.to(master.device) for name, each in self.items() if isinstance(each, Movable)})
