"""Megatron's DistributedOptimizer. Its checkpoints keep Megatron's formats, with plain fp32 masters and moments."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.optimizer import DistributedOptimizer
from torch import Tensor

from mindspeed_npu.master_weights.checks import require_saved
from mindspeed_npu.megatron.optimizer import gathered, intake
from mindspeed_npu.megatron.optimizer.adapted import HOST, Adapted
from mindspeed_npu.megatron.optimizer.loading import Load, all_or_nothing, current_load
from mindspeed_npu.megatron.optimizer.masters import bucket_groups, paired, span_of, take_distributed
from mindspeed_npu.megatron.optimizer.swapped import SwappedState
from mindspeed_npu.megatron.optimizer.update import started_state


class AdaptedDistributed(Adapted, DistributedOptimizer):  # type: ignore[misc]
    def _take_masters(self) -> None:
        self._wait_for_gathers()
        take_distributed(self, self._masters, not (self._options.fused_adamw or self._options.swap_optimizer))

    def _wait_for_gathers(self) -> None:
        """A gather is still in flight if the forward pass never reached its bucket. It would write over masters."""
        for group in bucket_groups(self):
            if group.param_gather_handle is not None:
                group.param_gather_handle.wait()

    def _step_inner(self) -> None:
        if self._takes_masters:
            self._wait_for_gathers()
        super()._step_inner()

    def _copy_main_params_to_model_params(self) -> None:
        # Otherwise the step has written the 16-bit weights.
        if not self._takes_masters:
            super()._copy_main_params_to_model_params()
        for shard, weights in self._parted_fp32_shards():
            weights.copy_(shard)

    def _parted_fp32_shards(self) -> Iterator[tuple[Tensor, Tensor]]:
        """An fp32 parameter is its own master, until a trainer moves the optimizer and so makes that a copy."""
        for param, shard in paired(self.model_fp32_groups, self.shard_fp32_groups).items():
            weights = param.detach().view(-1)[span_of(self._get_model_param_range_map(param)["param"])]
            if self._takes_masters and shard.data_ptr() != weights.data_ptr():
                yield shard.detach(), weights

    def _copy_model_params_to_main_params(self, state_dict: object = None) -> None:
        if not self._takes_masters:
            super()._copy_model_params_to_main_params(*(() if state_dict is None else (state_dict,)))
        elif state_dict is None:
            self._reset_masters()
            for shard, weights in self._parted_fp32_shards():
                shard.copy_(weights)
        else:
            values = self._build_model_param_to_state_dict_param_map(state_dict)
            self._wait_for_gathers()
            for param in self.model_param_gbuf_map:
                span = self._get_model_param_range_map(param)["param"]
                self._write_master(self._main_of(param), values[param].detach().flatten()[span.start : span.end])

    def _main_of(self, model_param: Tensor) -> Tensor:
        group, position = self.model_param_group_index_map[model_param]
        main: Tensor = self.optimizer.param_groups[group]["params"][position]
        return main

    def _start_state(self, model_params: Iterable[Tensor]) -> None:
        """Left to itself, Megatron would allocate the moments whole, and uninitialized."""
        for main in map(self._main_of, model_params):
            if isinstance(self._masters, SwappedState):
                self._masters.started_state(self.optimizer, main)
            elif isinstance(self.optimizer, torch.optim.Adam):
                started_state(self.optimizer, main, self._options.compress_optimizer, self._elements)

    def _get_main_param_and_optimizer_states(self, model_param: Tensor) -> dict[str, Any]:
        self._start_state([model_param])
        tensors = super()._get_main_param_and_optimizer_states(model_param)
        return {name: self._plain(value) for name, value in tensors.items()}

    def _set_main_param_and_optimizer_states(self, model_param: Tensor, tensors: dict[str, Any]) -> None:
        if isinstance(self.optimizer, torch.optim.Adam):
            shape = (self._get_model_param_range_map(model_param)["param"].size,)
            for name in gathered.KEYS:
                require_saved(f"{name} of a parameter of shape {tuple(model_param.shape)}", tensors.get(name), shape)
        if (load := current_load.get()) is not None:
            load.commit.append(partial(self._set_main_param_and_optimizer_states, model_param, tensors))
        elif self._takes_masters or self._options.compress_optimizer:
            self._start_state([model_param])
            main = self._main_of(model_param)
            self._write_master(main, tensors["param"])
            state = self.optimizer.state[main]
            for name in state.keys() - {"step"}:
                state[name] = self._stored_moment(main, tensors[name])
        else:
            with torch.no_grad():
                super()._set_main_param_and_optimizer_states(model_param, tensors)

    def state_dict(self) -> Any:
        self._start_state(self.model_param_gbuf_map)
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self._loading_masters() if "param_state" in state_dict else self._loading():
            self._start_state(self.model_param_gbuf_map)
            super().load_state_dict(state_dict)

    def get_parameter_state_dp_zero(
        self, use_gloo_comm: bool = True, empty_data: bool = False, return_on_all_ranks: bool = False
    ) -> Any:
        if use_gloo_comm and self._has_gloo():
            return super().get_parameter_state_dp_zero(True, empty_data, return_on_all_ranks)
        state = super().get_parameter_state_dp_zero(False, True, return_on_all_ranks)
        if not empty_data:
            gathered.gather(self, state, self._channel(use_gloo=False))
        return state

    def load_parameter_state(self, filename: str, *, update_legacy_format: bool = False) -> None:
        with all_or_nothing(self.loaders):
            state = None
            if self.data_parallel_group.rank() == 0:
                state = torch.load(filename, map_location=HOST, weights_only=True)
            self.load_parameter_state_from_dp_zero(state, update_legacy_format=update_legacy_format)

    def load_parameter_state_from_dp_zero(self, state_dict: Any, *, update_legacy_format: bool = False) -> None:
        with self._loading_masters() as load:
            tensors = None
            if self.data_parallel_group.rank() == 0:
                state_dict = intake.own_gathered(self, state_dict, update_legacy_format)
                tensors = gathered.checked_tensors(state_dict, self.buffers, update_legacy_format)
            load.commit.append(partial(gathered.scatter, self, tensors, self._channel(self._has_gloo())))

    def _has_gloo(self) -> bool:
        return self.data_parallel_group_gloo is not None and not self._options.disable_gloo_group

    def _channel(self, use_gloo: bool) -> gathered.Channel:
        if use_gloo or not self.buffers:
            return gathered.Channel(self.data_parallel_group_gloo, HOST, self._options.hccl_slice_size)
        device = self.buffers[0].grad_data.device
        return gathered.Channel(self.data_parallel_group, device, self._options.hccl_slice_size)

    @contextmanager
    def _loading_masters(self) -> Iterator[Load]:
        with self._loading() as load:
            if self._options.reuse_fp32_param and self._gather_weights not in load.finish:
                self._wait_for_gathers()
                load.finish.append(self._gather_weights)
            yield load

    def _gather_weights(self) -> None:
        """Loading masters sets this rank's share of the weights, which the other replicas must then be given."""
        group = self.data_parallel_group
        for buffer in self.buffers:
            for bucket in buffer.buckets:
                if group.size() > 1 and len(bucket.param_data):
                    own = bucket.param_data.chunk(group.size())[group.rank()]
                    dist.all_gather_into_tensor(bucket.param_data, own, group=group)
