"""What a layer holds to run in 8 bits: a factory of quantized calls, with the state that outlives them."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_npu.fp8.delayed import AmaxHistory
from mindspeed_npu.fp8.matmuls import Matmuls, QuantizedDense, QuantizedGrouped, Scales
from mindspeed_npu.fp8.recipe import Recipe, Role
from mindspeed_npu.matmuls import remembered

_STATE_KEY = "mindspeed_npu.fp8"
_STATE_VERSION = 1


class Fp8Factory(torch.nn.Module):
    """A module so that it follows `train()` and `eval()`: evaluation uses the history and adds nothing to it.

    Under delayed scaling, all ranks of `amax_group` must make the same training calls. Given `start_wgrad`, the weight
    gradient is left to that factory's matmuls.
    """

    _DELAYED_ROLES: ClassVar[tuple[Role, ...]]

    def __init__(
        self,
        recipe: Recipe,
        amax_group: dist.ProcessGroup | None = None,
        start_wgrad: Callable[..., Matmuls] | None = None,
    ) -> None:
        super().__init__()
        self.recipe = recipe
        self._start_wgrad = start_wgrad
        roles = self._DELAYED_ROLES if recipe.recipe == "delayed" else ()
        self._histories = {role: AmaxHistory(recipe, role, amax_group) for role in roles}

    def extra_repr(self) -> str:
        return repr(self.recipe)

    def histories(self) -> list[AmaxHistory]:
        return list(self._histories.values())

    def scaling_state(self) -> dict[str, Any] | None:
        """What a checkpoint must keep, as plain numbers; None unless scaling is delayed."""
        if not self._histories:
            return None
        return {_STATE_KEY: _STATE_VERSION} | {role: history.state() for role, history in self._histories.items()}

    def load_scaling_state(self, state: object) -> None:
        """Restores `scaling_state()`. Anything else, such as None or TransformerEngine's, starts the history anew."""
        if not self._histories:
            return
        if not isinstance(state, dict) or _STATE_KEY not in state:
            state = {role: {"calls": 0, "amaxes": []} for role in self._histories}
        elif state[_STATE_KEY] != _STATE_VERSION:
            raise ValueError(f"the 8-bit scaling state has version {state[_STATE_KEY]!r}; {_STATE_VERSION} is readable")
        for role in self._histories:
            if not AmaxHistory.is_state(state.get(role)):
                raise ValueError(f"the 8-bit scaling state has no valid amax history for the {role}")
        for role, history in self._histories.items():
            history.load(state[role])

    def _scales_of_call(self) -> Scales | None:
        """Fixes each operand's scale when a call first meets it, so that backward and reruns get the same one."""
        if not self._histories:
            return None
        fixed: dict[Role, Tensor] = remembered(self._new_call)
        record = self.training

        def scale_for(role: Role, x: Tensor) -> Tensor | None:
            if role in self._histories and role not in fixed:
                fixed[role] = self._histories[role].scale_for(x, record)
            return fixed.get(role)

        return scale_for

    def _new_call(self) -> dict[Role, Tensor]:
        # A forward inside a backward pass is a rerun. Fresh scales would give it other values than its first run had.
        if self.training and torch._C._current_graph_task_id() != -1:
            raise RuntimeError(
                "a layer with delayed 8-bit scaling is being recomputed without its first run's scales: "
                "wrap the checkpointed function in mindspeed_npu.matmuls.replayable"
            )
        return {}


class Fp8DenseFactory(Fp8Factory):
    _DELAYED_ROLES = ("input", "weight", "grad")

    def forward(self) -> QuantizedDense:
        return QuantizedDense(self.recipe, self._scales_of_call(), self._start_wgrad() if self._start_wgrad else None)


class Fp8GroupedFactory(Fp8Factory):
    """Each expert's weight is scaled by its current amax, so no state belongs to an expert, and checkpoints reshard."""

    _DELAYED_ROLES = ("input", "grad")

    def forward(self, tokens_per_expert: Tensor) -> QuantizedGrouped:
        wgrad = self._start_wgrad(tokens_per_expert) if self._start_wgrad else None
        return QuantizedGrouped(self.recipe, tokens_per_expert, self._scales_of_call(), wgrad)
