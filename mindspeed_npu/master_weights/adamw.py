"""AdamW that updates split masters where they lie."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

from mindspeed_npu.autograd.eager import eager
from mindspeed_npu.backends.addresses import checked_address
from mindspeed_npu.master_weights import checks, entries, saved
from mindspeed_npu.master_weights.batches import Member
from mindspeed_npu.master_weights.movable import Parkable
from mindspeed_npu.master_weights.scaling import Scaling
from mindspeed_npu.master_weights.shards import shard_for, shard_of, spread_like
from mindspeed_npu.master_weights.split import split_master
from mindspeed_npu.master_weights.updates import differentiable_update, is_plain, member_of, update
from mindspeed_npu.observers import is_observed

_OPTIONS = dict.fromkeys(("amsgrad", "maximize", "capturable", "differentiable"), False)
_HINTS = dict.fromkeys(("foreach", "fused"))


class MasterAdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW` on fp32 masters, which cost 2.125 bytes for a bf16 parameter instead of 4.

    An fp16 parameter has a whole master, a wider one is its own, and a DTensor is updated by shard.
    A step reads `param.main_grad` if there is one, else `param.grad`, and skips parameters with neither.
    `compress_state` keeps the moments losslessly compressed between steps, and changes no value.

    A write to a parameter takes effect: the master then rounds to the written value. `reload_weights()` makes it
    exactly that value.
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
        checks.require_settings(defaults, signed=False)
        defaults |= {"betas": tuple(betas), "amsgrad": amsgrad, "maximize": maximize, "foreach": foreach}
        defaults |= {"capturable": capturable, "differentiable": differentiable, "fused": fused, saved.MARK: 1}
        self._compress_state, self._snapshots = compress_state, saved.Snapshots()
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_compress_state": self._compress_state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._snapshots = saved.Snapshots()
        for group in (self.defaults, *self.param_groups):
            group.update({**_OPTIONS, **_HINTS, **group, saved.MARK: 1})
        for group in self.param_groups:
            saved.mark(group)
        # An optimizer that the first release pickled whole has this key.
        for entry in self.state.values():
            if isinstance(entry, dict) and "residual" in entry:
                entry.setdefault("master", entry.pop("residual"))

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Asks GradScaler to leave the unscaling to the step, as fused AdamW does. fp16 gradients need that."""
        return bool(self.defaults["fused"]) or any(param.dtype == torch.float16 for param in self._params())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # Only torch knows the forms that a group may take, so it is checked after being added.
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        checks.require_group(group)
        saved.mark(group)
        self.param_groups.append(group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, and returns what `closure` returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        scaling = self._scaling_on_device()
        if scaling or not getattr(self, "found_inf", False):
            with torch.set_grad_enabled(self.defaults["differentiable"]):
                self._update_all(scaling)
            self._make_parkable()
        return loss

    @torch.no_grad()
    def master(self, param: Tensor) -> Tensor:
        """A copy of the master of `param`, laid out as it is."""
        if not self.state.get(param) and not any(param is own for own in self._params()):
            raise ValueError("param does not belong to this optimizer")
        return spread_like(param, entries.master_of(param, self.state.get(param, {})))

    @torch.no_grad()
    def reload_weights(self) -> None:
        """Makes each master equal to its parameter. Moments and step counts stay."""
        for param in self._params():
            if "master" in self.state.get(param, ()):
                self.state[param]["master"] = entries.kept_of(param, None)

    def state_dict(self) -> dict[str, Any]:
        """A snapshot with each parameter's step count and plain master and moments, on its device.

        Parameters that are frozen and have never been stepped are left out.
        """
        with self.register_state_dict_post_hook(lambda _, packed: self._snapshot(packed), prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the state exactly, and sets each parameter whose saved master has been stepped to its rounding.

        Takes the state of torch's AdamW too. A `state_dict` that does not fit raises ValueError and changes nothing.
        """
        state: dict[Any, Any] = {}
        weights: dict[Tensor, Tensor] = {}

        def stage(_: object, given: dict[str, Any]) -> dict[str, Any]:
            self._stage(saved.read(given, self.param_groups, self._snapshots), state, weights)
            # torch would cast the tensors to their parameter's dtype, so it is given the groups alone.
            return {"state": {}, "param_groups": given["param_groups"]}

        @torch.no_grad()
        def commit(_: object) -> None:
            self.state.update(state)
            self._make_parkable()
            for param, weight in weights.items():
                shard_of(param).copy_(weight)

        # Innermost, so that the user's hooks see the state dict before us and the loaded optimizer after us.
        with self.register_load_state_dict_pre_hook(stage), self.register_load_state_dict_post_hook(commit, True):
            super().load_state_dict(state_dict)

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    @eager
    def _make_parkable(self) -> None:
        for param in self._params() if self._compress_state else ():
            if type(entry := self.state.get(param)) is dict:
                self.state[param] = Parkable(entry)

    def _num_elements(self) -> int:
        return sum(shard_of(param).numel() for param in self._params() if not is_lazy(param))

    @torch.no_grad()
    def _snapshot(self, packed: dict[str, Any]) -> dict[str, Any]:
        state, others = {}, dict(packed["state"])
        for group, packed_group in zip(self.param_groups, packed["param_groups"], strict=True):
            saved.mark(packed_group)
            for param, index in zip(group["params"], packed_group["params"], strict=True):
                if others.pop(index, None) or (param.requires_grad and not is_lazy(param) and index not in state):
                    state[index] = entries.plain(param, self.state.get(param, {}), group["amsgrad"])
        groups = copy.deepcopy(packed["param_groups"])
        self._snapshots.note([entry["master"] for entry in state.values()], groups)
        return {"state": state | copy.deepcopy(others), "param_groups": groups, "version": saved.VERSION}

    @torch.no_grad()
    def _stage(self, given: saved.Saved, state: dict[Any, Any], weights: dict[Tensor, Tensor]) -> None:
        """Does all of a load that can fail, as by running out of memory."""
        among = self._num_elements()
        state.update(copy.deepcopy(given.others))
        for param, entry in given.entries.items():
            master, state[param] = None, copy.deepcopy(entries.others(entry))
            if "master" in entry:
                checked_address(shard_of(param), "a parameter")
                master = shard_for(param, entry["master"]).to(param.device, entries.master_dtype(param))
                weights[param] = split_master(master)[0] if param.dtype == torch.bfloat16 else master
            if "step" in entry:
                state[param] = entries.live(param, entry, master, False, self._compress_state, among) | state[param]

    def _scaling_on_device(self) -> Scaling | None:
        """GradScaler's part of this step, unless the host must read it. Observers need the step's number."""
        found_inf = getattr(self, "found_inf", None)
        if not isinstance(found_inf, Tensor) or found_inf.is_cpu or is_observed():
            return None
        if not all(is_plain(g) and not g["differentiable"] and min(g["betas"]) >= 0 for g in self.param_groups):
            return None
        if any(param.is_cpu or param.itemsize > torch.float32.itemsize for param in self._params()):
            return None
        return Scaling(getattr(self, "grad_scale", None), found_inf)

    @eager
    def _update_all(self, scaling: Scaling | None) -> None:
        work: list[list[tuple[Tensor, Tensor]]] = []
        for group in self.param_groups:
            checks.require_settings(group)
            work.append([])
            for param in group["params"]:
                if (grad := checks.checked_gradient(param, group)) is not None:
                    entries.require_moments(param, self.state.get(param, {}))
                    work[-1].append((param, grad))
        among, self._snapshots = self._num_elements(), saved.Snapshots()
        for group, pairs in zip(self.param_groups, work, strict=True):
            try:
                self._update_group(group, pairs, among, scaling)
            finally:
                # Compiled kernels write behind autograd's back, which would let a stale graph run on the new weights.
                torch.autograd.graph.increment_version([param for param, _ in pairs if not group["differentiable"]])

    def _update_group(
        self, group: dict[str, Any], pairs: list[tuple[Tensor, Tensor]], among: int, scaling: Scaling | None
    ) -> None:
        scale = None if scaling else getattr(self, "grad_scale", None)
        waiting: dict[int, Member] = {}

        def update_waiting() -> None:
            update(waiting.values(), group, among, scaling or 1.0)
            waiting.clear()

        for param, grad in pairs:
            entry, weight, shard = self.state[param], shard_of(param), shard_for(param, grad)
            if scale is not None:
                shard = shard.to(entries.master_dtype(param)) / scale.to(param.device)
                shard_of(grad).div_(scale.to(param.device))
            if group["differentiable"]:
                differentiable_update(param, shard, entry, group)
                continue
            # A parameter that is listed twice takes two steps, one after the other.
            if weight.data_ptr() in waiting or not weight.is_contiguous():
                update_waiting()
            if not entries.is_live(param, entry, group["amsgrad"], self._compress_state, among):
                master = entries.master_of(param, entry) if "master" in entry else None
                entry.update(entries.live(param, entry, master, group["amsgrad"], self._compress_state, among))
            member = waiting[weight.data_ptr()] = member_of(param, shard, entry, group)
            # Copies do not wait, or they would pile up.
            is_grad_copied = member.grad.data_ptr() != shard_of(grad).data_ptr()
            if is_grad_copied or not weight.is_contiguous():
                update([waiting.pop(weight.data_ptr())], group, among, scaling or 1.0)
            if not weight.is_contiguous():
                weight.copy_(member.weight.view(weight.shape))
            if is_grad_copied and scaling:
                shard_of(grad).mul_(scaling.multiplier(grad.device))
        update_waiting()
