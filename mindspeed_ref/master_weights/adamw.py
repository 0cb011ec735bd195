"""AdamW on a separate fp32 copy of each parameter."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from mindspeed_ref.master_weights import checks
from mindspeed_ref.master_weights.split import following, split_master


class MasterAdamW(torch.optim.Optimizer):
    """AdamW for bf16 parameters with fp32 masters. As an oracle it also takes fp64 parameters, their own masters.

    `compress_state` changes no value, so it does nothing here.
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
        checks.check_settings(defaults)
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        checks.check_step(self.param_groups)
        for group in self.param_groups:
            lr, (beta1, beta2) = float(group["lr"]), map(float, group["betas"])
            for param in group["params"]:
                if (grad := checks.gradient_of(param)) is None:
                    continue
                state = self._state_of(param)
                step, master, grad = state["step"] + 1, state["master"], grad.to(state["master"].dtype)
                exp_avg = beta1 * state["exp_avg"] + (1 - beta1) * grad
                exp_avg_sq = beta2 * state["exp_avg_sq"] + (1 - beta2) * grad * grad
                denominator = exp_avg_sq.sqrt() / (1 - beta2**step) ** 0.5 + group["eps"]
                master = master * (1 - lr * group["weight_decay"]) - lr / (1 - beta1**step) * (exp_avg / denominator)
                self._store(param, {"step": step, "master": master, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq})
        return loss

    def master(self, param: Tensor) -> Tensor:
        """A copy of the master of `param`."""
        checks.check_member(param, self._params())
        master: Tensor = self._state_of(param)["master"]
        return master

    def reload_weights(self) -> None:
        """Makes each master equal to its parameter. Moments and step counts stay."""
        for param in self._params():
            if self.state.get(param):
                self.state[param]["master"] = _widened(param)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        checks.check_group(group)
        self.param_groups.append(group)

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of plain masters and moments. Parameters that are frozen and never stepped are left out."""
        params = enumerate(self._params())
        state = {index: self._state_of(p) for index, p in params if p.requires_grad or self.state.get(p)}
        return {**super().state_dict(), "version": checks.STATE_VERSION, "state": state}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores masters and moments exactly, and sets each parameter to its rounded master."""
        saved = checks.checked_states(state_dict, self.param_groups)
        super().load_state_dict({"state": {}, "param_groups": state_dict["param_groups"]})
        for param, state in saved.items():
            tensors = {name: state[name].to(param.device, copy=True) for name in checks.STATE_TENSORS}
            self._store(param, {"step": int(state["step"]), **tensors})

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _state_of(self, param: Tensor) -> dict[str, Any]:
        state, master = self.state.get(param), _widened(param)
        if not state:
            zeros = torch.zeros_like(master)
            return {"step": 0, "master": master, "exp_avg": zeros, "exp_avg_sq": zeros.clone()}
        if param.dtype == torch.bfloat16:
            master = following(param.detach(), state["master"])
        moments = {name: state[name].clone() for name in ("exp_avg", "exp_avg_sq")}
        return {"step": state["step"], "master": master, **moments}

    def _store(self, param: Tensor, state: dict[str, Any]) -> None:
        self.state[param] = state
        param.copy_(split_master(state["master"])[0] if param.dtype == torch.bfloat16 else state["master"])


def _widened(param: Tensor) -> Tensor:
    return param.detach().to(checks.master_dtype(param), copy=True)
