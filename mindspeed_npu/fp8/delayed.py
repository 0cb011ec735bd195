"""Delayed scaling: an operand's scale comes from the largest magnitudes (amax) that earlier calls saw."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_npu.backends.fp8.tables import LARGEST
from mindspeed_npu.fp8.recipe import Recipe, Role

# A count of calls travels as two digits, each exact in fp32.
_DIGIT = 2**24


class AmaxHistory:
    """The history of one operand of one layer, the same on every rank of `group`. It never makes the host wait."""

    def __init__(self, recipe: Recipe, role: Role, group: dist.ProcessGroup | None) -> None:
        self._recipe = recipe
        self._target = LARGEST[recipe.scheme(role, -1).format] / 2**recipe.margin
        self._group = group if group is not None and group.size() > 1 else None
        self._calls = 0
        # Newest first, and zero where nothing is recorded yet. Not a buffer: `Module.bfloat16()` would round it.
        self._amaxes = torch.zeros(recipe.amax_history_len, dtype=torch.float32, device="cpu")
        self._arriving: tuple[Tensor, dist.Work | None] | None = None
        # The data-parallel replicas, if each has a history of its own, and all of those as last shared or loaded.
        self.replicas: dist.ProcessGroup | None = None
        self._shared: Tensor | None = None

    def scale_for(self, x: Tensor, record: bool) -> Tensor:
        """Returns the scale for `x`. All ranks of the group must `record` together.

        `x` gives its own scale while there is no history. It also does if it holds a NaN or an infinity, which
        thus reaches the optimizer's overflow check even through a cast that saturates.
        """
        self._receive()
        own = _amax(x)
        self._amaxes = self._amaxes.to(x.device)
        earlier = self._amaxes.amax() if self._recipe.amax_compute_algo == "max" else self._amaxes[0]
        finite = own.isfinite()
        amax = torch.where(finite & (earlier > 0), earlier, own)
        if record:
            if self._calls % self._recipe.interval == 0:
                self._send(own.masked_fill(~finite, 0).reshape(1))
            self._calls += 1
        return amax / torch.full_like(amax, self._target)

    def state(self) -> dict[str, Any]:
        """Plain numbers. This is no collective: any one rank may ask."""
        self._receive()
        state = {"calls": self._calls, "amaxes": self._amaxes.tolist()}
        if self.replicas is None or self._shared is None:
            return state
        everyones = [
            {"calls": int(high) * _DIGIT + int(low), "amaxes": rest} for high, low, *rest in self._shared.tolist()
        ]
        everyones[self.replicas.rank()] = state
        return {**everyones[0], "replicas": everyones}

    def load(self, state: dict[str, Any]) -> None:
        """Takes a state that `is_state` accepts. A history of another length keeps its newest entries."""
        self._receive()
        self._shared = None
        if self.replicas is not None and len(everyones := state.get("replicas", ())) == self.replicas.size():
            rows = [[*divmod(each["calls"], _DIGIT), *self._fitted(each["amaxes"])] for each in everyones]
            self._shared, state = torch.tensor(rows, dtype=torch.float32, device="cpu"), everyones[self.replicas.rank()]
        self._calls = state["calls"]
        self._amaxes = self._amaxes.new_tensor(self._fitted(state["amaxes"]))

    @staticmethod
    def share(histories: list["AmaxHistory"], device: torch.device) -> None:
        """One collective over their `replicas`, after which any rank's `state()` holds every replica's history."""
        group = histories[0].replicas
        assert group is not None
        for history in histories:
            history._receive()
        calls = torch.tensor(
            [divmod(history._calls, _DIGIT) for history in histories], dtype=torch.float32, device=device
        )
        own = torch.cat([calls, torch.stack([history._amaxes.to(device) for history in histories])], dim=1)
        everyones = own.new_empty(group.size() * len(own), own.shape[1])
        dist.all_gather_into_tensor(everyones, own, group=group)
        for index, history in enumerate(histories):
            history._shared = everyones[index :: len(histories)]

    def _fitted(self, amaxes: list[float]) -> list[float]:
        return (amaxes + [0.0] * self._recipe.amax_history_len)[: self._recipe.amax_history_len]

    @staticmethod
    def is_state(state: object) -> bool:
        if not isinstance(state, dict):
            return False
        calls, amaxes, replicas = state.get("calls"), state.get("amaxes"), state.get("replicas", [])
        return (
            isinstance(calls, int)
            and isinstance(amaxes, list)
            and all(isinstance(amax, float) and 0 <= amax < math.inf for amax in amaxes)
            and isinstance(replicas, list)
            and all(AmaxHistory.is_state(each) for each in replicas)
        )

    def _send(self, amax: Tensor) -> None:
        # Nothing needs the result before the layer's next call, so ranks do not wait for each other here.
        work = dist.all_reduce(amax, dist.ReduceOp.MAX, self._group, async_op=True) if self._group else None
        self._arriving = amax, work

    def _receive(self) -> None:
        if self._arriving is None:
            return
        (amax, work), self._arriving = self._arriving, None
        if work is not None:
            work.wait()
        # An operand that was empty, all zero or not finite on every rank says nothing about the next one.
        self._amaxes = torch.where(amax > 0, torch.cat([amax, self._amaxes[:-1]]), self._amaxes)


def _amax(x: Tensor) -> Tensor:
    if x.numel() == 0:
        return x.new_zeros((), dtype=torch.float32)
    least, greatest = torch.aminmax(x)
    return torch.maximum(least.abs(), greatest.abs()).float()
