"""Ends the steps of a loop with no optimizer. Between microbatches, gradients stay and weights do not change."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from mindspeed_npu.autograd.eager import eager

_WITNESSES, _SAMPLE = 4, 256
# On the weights of Megatron and of DeepSpeed's ZeRO, which take `grad` away after each microbatch.
_GRADIENT_IS_KEPT_ELSEWHERE = {"main_grad", "_hp_mapping", "ds_id"}


class _Witness(NamedTuple):
    weight: Tensor
    version: int
    shape: torch.Size
    # A write through `.data` leaves the version as it is.
    sample: Tensor | None

    def step_is_over(self) -> bool:
        # FSDP2 frees a gathered weight after each microbatch.
        if not _local(self.weight).untyped_storage().nbytes():
            return False
        if self.weight._version != self.version:
            return True
        if self.weight.grad is None and _GRADIENT_IS_KEPT_ELSEWHERE.isdisjoint(vars(self.weight)):
            return True
        # Sharding swaps a weight's values for a part of them.
        now = _sample(self.weight) if self.weight.shape == self.shape else None
        return now is not None and self.sample is not None and not torch.equal(now, self.sample)


class UpdatesByHand:
    """The first few weights that get a gradient speak for all."""

    def __init__(self, models: Sequence[Module]) -> None:
        self._models = models
        self._hooks: list[RemovableHandle] = []
        self._witnesses: list[_Witness] = []

    def model_runs(self) -> None:
        self._witnesses.clear()
        if not self._hooks and torch.is_grad_enabled():
            weights = (each for model in self._models for each in model.parameters() if not is_lazy(each))
            trained = (each for each in weights if each.requires_grad and each.is_leaf)
            self._hooks = [each.register_post_accumulate_grad_hook(self._note) for each in trained]

    def was_made(self) -> bool:
        return any(witness.step_is_over() for witness in self._witnesses)

    def close(self) -> None:
        self._models, self._witnesses = (), []
        while self._hooks:
            self._hooks.pop().remove()

    @eager
    def _note(self, weight: Tensor) -> None:
        if len(self._witnesses) < _WITNESSES and weight.layout == torch.strided:
            self._witnesses.append(_Witness(weight, weight._version, weight.shape, _sample(weight)))


def _local(weight: Tensor) -> Tensor:
    return getattr(weight, "_local_tensor", weight)


def _sample(weight: Tensor) -> Tensor | None:
    """None where comparing it would wait for a device."""
    with torch._C.DisableTorchFunction():
        values = _local(weight).detach()
        is_plain = type(values) is Tensor and values.is_cpu
        return values.flatten()[:_SAMPLE].clone() if is_plain and values.untyped_storage().nbytes() else None
