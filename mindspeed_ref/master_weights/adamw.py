"""AdamW on a separate fp32 copy of each parameter."""

import copy
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from torch.utils.weak import WeakIdKeyDictionary

from mindspeed_ref.master_weights import checks, states

# Options that a stored group may lack.
_OFF = {"amsgrad": False, "maximize": False, "foreach": None, "capturable": False, "differentiable": False}


def _marked(group: dict[str, Any]) -> dict[str, Any]:
    for name in checks.INT_FLAGS:
        group[name] = int(group[name])
    return group


class MasterAdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW` with an fp32 master for each 16-bit parameter. Wider parameters are their own masters.

    `compress_state`, `foreach` and `capturable` change no value, so they do nothing here.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        compress_state: bool = False,
    ) -> None:
        defaults: dict[str, Any] = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        checks.check_settings(defaults, lowest=0)
        defaults.update(betas=tuple(betas), amsgrad=amsgrad, maximize=maximize, foreach=foreach, capturable=capturable)
        super().__init__(params, dict(defaults, differentiable=differentiable, fused=fused, decoupled_weight_decay=1))
        self._forget_snapshots()

    def _forget_snapshots(self) -> None:
        """For each master handed out since the last step or load, this holds its count of writes and its groups."""
        self._handed_out = WeakIdKeyDictionary()

    def _formula(self, state: dict[str, Any], grad: Tensor, step: int, group: dict[str, Any]) -> dict[str, Tensor]:
        """The master and the moments after step number `step`."""
        lr, (beta1, beta2), master = group["lr"], group["betas"], state["master"]
        grad = -grad if group["maximize"] else grad
        if group["decoupled_weight_decay"]:
            master = master * (1 - lr * group["weight_decay"])
        else:
            grad = grad + group["weight_decay"] * master
        new = {"exp_avg": beta1 * state["exp_avg"] + (1 - beta1) * grad}
        second = new["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + (1 - beta2) * grad * grad
        if group["amsgrad"]:
            second = new["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], second)
        denominator = second.sqrt() / (1 - beta2**step) ** 0.5 + group["eps"]
        return {**new, "master": master - lr / (1 - beta1**step) * (new["exp_avg"] / denominator)}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        checks.check_step(self.param_groups)
        # Traced, an update may be replayed on another parameter's state.
        update = cast(Any, torch.compiler).disable(self._update)
        # GradScaler sets `found_inf` and `grad_scale`.
        for group in () if getattr(self, "found_inf", False) else self.param_groups:
            for param in group["params"]:
                if (grad := checks.gradient_of(param)) is not None:
                    with torch.set_grad_enabled(self.defaults["differentiable"]):
                        update(param, grad, group, getattr(self, "grad_scale", None))
        return loss

    @torch.no_grad()
    def master(self, param: Tensor) -> Tensor:
        """A copy of the master of `param`."""
        checks.check_member(param, self._params())
        return states.master_of(param, self.state.get(param, {}))

    @torch.no_grad()
    def reload_weights(self) -> None:
        """Makes each master equal to its parameter. Moments and step counts stay."""
        for param in self._params():
            if self.state.get(param):
                self.state[param]["master"] = states.master_of(param, {})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        checks.check_group(group)
        self.param_groups.append(_marked(group))

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of plain masters and moments. Parameters that are frozen and never stepped are left out."""

        @torch.no_grad()
        def snapshot(_: object, packed: dict[str, Any]) -> dict[str, Any]:
            state = {key: value for key, value in packed["state"].items() if value != {}}
            for group, saved in zip(self.param_groups, packed["param_groups"], strict=True):
                _marked(saved)
                for param, index in zip(group["params"], saved["params"], strict=True):
                    if (param.requires_grad and not torch.nn.parameter.is_lazy(param)) or index in state:
                        state[index] = self._state_of(param, group["amsgrad"])
            made = copy.deepcopy({**packed, "state": state, "version": checks.STATE_VERSION})
            for index in {index for group in made["param_groups"] for index in group["params"]} & state.keys():
                master = made["state"][index]["master"]
                self._handed_out[master] = states.writes_to(master), made["param_groups"]
            return made

        with self.register_state_dict_post_hook(snapshot, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the state exactly, and sets each parameter to its rounded master if that has been stepped."""
        loaded: dict[Any, Any] = {}

        @torch.no_grad()
        def read(_: object, given: dict[str, Any]) -> dict[str, Any]:
            # A loader hands back new lists, and a rollback the very same.
            unfilled = {
                id(master)
                for master, (writes, groups) in self._handed_out.items()
                if groups is not given.get("param_groups") and writes == states.writes_to(master)
            }
            loaded.update(states.loaded(checks.checked_states(given, self.param_groups), unfilled))
            return {"state": {}, "param_groups": given["param_groups"]}

        @torch.no_grad()
        def write(_: object) -> None:
            self.state.update(loaded)
            for param in self._params():
                if "master" in loaded.get(param, ()):
                    self._store(param, loaded[param])

        with self.register_load_state_dict_pre_hook(read), self.register_load_state_dict_post_hook(write, True):
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget_snapshots()
        for group in [self.defaults, *self.param_groups]:
            group.update({**_OFF, "fused": None, **group}, decoupled_weight_decay=1)
        self.param_groups = [*map(_marked, self.param_groups)]

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return bool(self.defaults["fused"]) or torch.float16 in {param.dtype for param in self._params()}

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _update(self, param: Tensor, grad: Tensor, group: dict[str, Any], scale: Tensor | None) -> None:
        self._forget_snapshots()
        state, wide = self._state_of(param, group["amsgrad"]), states.like(param, grad)
        if scale is not None:
            wide = wide / scale.item()
            grad.div_(scale.item())
        if not group["differentiable"]:
            numbers = {name: float(group[name]) for name in ("lr", "eps", "weight_decay")}
            group = {**group, **numbers, "betas": tuple(map(float, group["betas"]))}
        # A complex number is two real ones.
        real, back = (torch.view_as_real, torch.view_as_complex) if param.is_complex() else (Tensor.clone,) * 2
        tensors = {name: real(state[name]) for name in checks.STATE_TENSORS if name in state}
        new = self._formula(tensors, real(wide), int(state["step"]) + 1, group)
        self._store(param, {**state, "step": state["step"] + 1, **{name: back(new[name]) for name in new}})

    def _state_of(self, param: Tensor, amsgrad: bool = False) -> dict[str, Any]:
        return states.completed(param, self.state.get(param, {}), amsgrad)

    def _store(self, param: Tensor, state: dict[str, Any]) -> None:
        self.state[param].update(state)
        param.copy_(states.rounded(state["master"], param))
