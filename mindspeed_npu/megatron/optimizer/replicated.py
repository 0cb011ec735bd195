"""Megatron's optimizers that keep the whole state on every data-parallel rank."""

from functools import partial
from typing import Any

import torch
from megatron.core.optimizer import Float16OptimizerWithFloat16Params, FP32Optimizer
from torch import Tensor

from mindspeed_npu.master_weights.checks import require_saved
from mindspeed_npu.master_weights.moments import MOMENTS
from mindspeed_npu.megatron.optimizer import intake
from mindspeed_npu.megatron.optimizer.adapted import Adapted
from mindspeed_npu.megatron.optimizer.foreign.groups import MASTERS
from mindspeed_npu.megatron.optimizer.masters import take_replicated


def _checked(
    saved: dict[str, Any], inner: torch.optim.Optimizer
) -> tuple[dict[str, Any], dict[Tensor, dict[str, Any]]]:
    """A copy of the inner optimizer's saved state, since loading edits it, and that copy's entry for each main."""
    sizes = [len(group["params"]) for group in inner.param_groups]
    if (saved_sizes := [len(group["params"]) for group in saved["param_groups"]]) != sizes:
        raise ValueError(f"the checkpoint has groups of {saved_sizes} parameters, and this optimizer has {sizes}")
    for name in ("wd_mult", "lr_mult"):
        # Megatron reads an older name too.
        is_unsupported = any(group.keys().isdisjoint((name, f"pre_{name}")) for group in saved["param_groups"])
        if is_unsupported and name in inner.param_groups[0]:
            raise ValueError(f"a parameter group of the checkpoint has no {name}")
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    mains = [main for group in inner.param_groups for main in group["params"]]
    state, entries = dict(saved["state"]), {}
    for index, main in zip(indices, mains, strict=True):
        if state.get(index):
            entry = entries[main] = state[index] = dict(state[index])
            for name in MOMENTS if isinstance(inner, torch.optim.Adam) else entry.keys() & {"momentum_buffer"}:
                require_saved(f"{name} of parameter {index}", entry.get(name), main.shape)
    return {**saved, "state": state, "param_groups": [dict(group) for group in saved["param_groups"]]}, entries


class _Replicated(Adapted):
    def _snapshot(self, inner_state_dict: dict[str, Any]) -> dict[str, Any]:
        entries = inner_state_dict["state"].items()
        state = {index: {name: self._plain(value) for name, value in entry.items()} for index, entry in entries}
        return {**inner_state_dict, "state": state}

    def _store(self, entries: dict[Tensor, dict[str, Any]]) -> None:
        """Replaces the checkpoint's tensors by the optimizer's own. torch would keep and later change them."""
        for main, entry in entries.items():
            for name, value in entry.items():
                if name in (*MOMENTS, "momentum_buffer"):
                    entry[name] = self._stored_moment(main, value)
                elif isinstance(value, Tensor):
                    entry[name] = value.clone()


class AdaptedFP32(_Replicated, FP32Optimizer):  # type: ignore[misc]
    def state_dict(self) -> dict[str, Any]:
        return self._snapshot(super().state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self._loading():
            inner, entries = _checked(intake.own_state_dict(self, state_dict), self.optimizer)
            self._store(entries)
            super().load_state_dict(inner)


class AdaptedFloat16(_Replicated, Float16OptimizerWithFloat16Params):  # type: ignore[misc]
    def _take_masters(self) -> None:
        take_replicated(self, self._masters)

    def _get_model_and_main_params_data_float16(self) -> tuple[list[Tensor], list[Tensor]]:
        """Both copies between weights and masters take their work from here. Those that we hold need neither."""
        pairs = [(param, main) for param, main in self._pairs() if main not in self._masters]
        return [param.data for param, _ in pairs], [main.data for _, main in pairs]

    def _copy_model_params_to_main_params(self, *args: object, **kwargs: object) -> None:
        super()._copy_model_params_to_main_params(*args, **kwargs)
        self._reset_masters()

    def state_dict(self, *args: object, **kwargs: object) -> dict[str, Any]:
        state_dict = super().state_dict(*args, **kwargs)
        masters = [[self._plain(main) for main in group] for group in state_dict[MASTERS]]
        return {**state_dict, "optimizer": self._snapshot(state_dict["optimizer"]), MASTERS: masters}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self._loading() as load:
            state_dict = intake.own_state_dict(self, state_dict)
            masters = self._checked_masters(state_dict[MASTERS])
            inner, entries = _checked(state_dict["optimizer"], self.optimizer)
            self._store(entries)
            super().load_state_dict({**state_dict, "optimizer": inner, MASTERS: []})
            load.commit += [partial(self._write_master, main, master) for main, master in masters.items()]

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        groups = zip(self.float16_groups, self.fp32_from_float16_groups, strict=True)
        return [pair for params, mains in groups for pair in zip(params, mains, strict=True)]

    def _checked_masters(self, saved_groups: list[list[Tensor]]) -> dict[Tensor, Tensor]:
        sizes = [len(group) for group in self.float16_groups]
        if (saved_sizes := [len(group) for group in saved_groups]) != sizes:
            raise ValueError(f"{MASTERS} has groups of {saved_sizes} masters, and this optimizer has {sizes}")
        masters, params = [master for group in saved_groups for master in group], [param for param, _ in self._pairs()]
        for index, (param, master) in enumerate(zip(params, masters, strict=True)):
            require_saved(f"master {index} of {MASTERS}", master, param.shape)
        return {main: master for (_, main), master in zip(self._pairs(), masters, strict=True)}
