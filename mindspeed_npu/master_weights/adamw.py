"""AdamW that updates split masters where they lie."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from mindspeed_npu.backends import masters as kernels
from mindspeed_npu.eager import eager
from mindspeed_npu.master_weights import checks
from mindspeed_npu.master_weights.moments import MOMENTS, moment_pieces, plain_moment, stored_moment, zero_moment
from mindspeed_npu.master_weights.pieces import elements_of
from mindspeed_npu.master_weights.split import SplitMaster, flat, merge_master, split_master, zero_residual


def fused_update(master: SplitMaster, grad: Tensor, state: dict[str, Any], group: dict[str, Any], among: int) -> None:
    """Takes one AdamW step on `master` and on the moments and step count in `state`."""
    _require_moments(state, master.weight)
    settings = (group["lr"], *group["betas"], group["eps"], group["weight_decay"])
    step = kernels.AdamWStep(int(state["step"]) + 1, *map(float, settings))
    grad = flat(grad)
    dtype = torch.bfloat16 if grad.dtype == torch.bfloat16 else torch.float32
    for span, exp_avg, exp_avg_sq in moment_pieces(state, among):
        kernels.adamw(*master.part(span), grad[span].to(dtype), exp_avg, exp_avg_sq, step)
    state["step"] = state["step"] + 1


def _require_moments(state: dict[str, Any], weight: Tensor) -> None:
    for name in MOMENTS:
        checks.require_moment(name, state[name], weight)


class MasterAdamW(torch.optim.Optimizer):
    """AdamW for bf16 parameters, computed on fp32 masters that cost 2.125 bytes a parameter instead of 4.

    A step reads `param.main_grad` if there is one, else `param.grad`, and skips parameters with neither.
    `compress_state` keeps both moments losslessly compressed between steps, and changes no value.

    The parameter is the upper part of its master, so a write to it takes effect: the master then rounds to the written
    value. `reload_weights()` makes it exactly that value.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        compress_state: bool = False,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        checks.require_settings(defaults)
        self._compress_state = compress_state
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_compress_state": self._compress_state}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # Only torch knows the forms that a group may take, so it is checked after being added.
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        checks.require_group(group)
        self.param_groups.append(group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, and returns what `closure` returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            checks.require_group(group)
        work = [(group, p, checks.checked_gradient(p)) for group in self.param_groups for p in group["params"]]
        for _, param, grad in work:
            if grad is not None and self.state.get(param):
                _require_moments(self.state[param], param)
        among = elements_of(self)
        for group, param, grad in work:
            if grad is not None:
                self._update(param, grad, group, among)
        return loss

    def master(self, param: Tensor) -> Tensor:
        """A copy of the fp32 master of `param`."""
        if not self.state.get(param) and not any(param is own for own in self._params()):
            raise ValueError("param does not belong to this optimizer")
        return self._master(param)

    def reload_weights(self) -> None:
        """Makes each master equal to its parameter. Moments and step counts stay."""
        for state in self.state.values():
            if state:
                state["residual"].zero_()

    def state_dict(self) -> dict[str, Any]:
        """A snapshot with each parameter's step count and plain fp32 master and moments, on its device.

        Parameters that are frozen and have never been stepped are left out.
        """
        params = enumerate(self._params())
        state = {index: self._snapshot(p) for index, p in params if p.requires_grad or self.state.get(p)}
        return {**super().state_dict(), "version": checks.STATE_VERSION, "state": state}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores masters and moments exactly, and so sets each parameter to its rounded master.

        A `state_dict` that does not fit raises ValueError and changes nothing.
        """
        saved_states = checks.checked_states(state_dict, self.param_groups)
        # torch would cast the tensors to bf16, so it is given the groups alone.
        super().load_state_dict({"state": {}, "param_groups": state_dict["param_groups"]})
        among = elements_of(self)
        for param, saved in saved_states.items():
            weight, residual = split_master(saved["master"].to(param.device))
            moments = {name: stored_moment(saved[name], param.device, self._compress_state, among) for name in MOMENTS}
            self.state[param] = {"step": int(saved["step"]), "residual": residual, **moments}
            param.copy_(weight)

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _master(self, param: Tensor) -> Tensor:
        state = self.state.get(param)
        return merge_master(param, state["residual"]) if state else param.detach().float()

    def _snapshot(self, param: Tensor) -> dict[str, Any]:
        state = self.state.get(param) or {"step": 0, **{name: zero_moment(param, True) for name in MOMENTS}}
        moments = {name: plain_moment(state[name], param.device) for name in MOMENTS}
        return {"step": state["step"], "master": self._master(param), **moments}

    @eager
    def _update(self, param: Tensor, grad: Tensor, group: dict[str, Any], among: int) -> None:
        if not self.state[param]:
            moments = {name: zero_moment(param, self._compress_state, among) for name in MOMENTS}
            self.state[param] = {"step": 0, "residual": zero_residual(param), **moments}
        state, weight = self.state[param], flat(param)
        fused_update(SplitMaster.over(weight, state["residual"]), grad, state, group, among)
        if not param.is_contiguous():
            param.copy_(weight.view(param.shape))
        # Compiled kernels write behind autograd's back, which would let a stale graph run on the new weights.
        torch.autograd.graph.increment_version(param)
