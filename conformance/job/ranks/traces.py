"""Records what passes between a job's modules in one batch, so that a mismatch can be traced to its source."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from megatron.core.transformer.identity_op import IdentityOp
from torch import Tensor

from conformance.training import Job
from conformance.training.job import global_name

OUTPUT, INPUT_GRADIENT = "output", "gradient of the input"

_TRACED = re.compile(
    r"embedding|output_layer|decoder\.final_layernorm|decoder\.layers\.\d+(\.(input_layernorm|pre_mlp_layernorm"
    r"|self_attention(\.(linear_qkv|core_attention|linear_proj))?"
    r"|mlp(\.(linear_fc1|linear_fc2|experts|shared_experts))?))?"
)
_LINEAR_AFTER = {"input_layernorm": "self_attention.linear_qkv", "pre_mlp_layernorm": "mlp.linear_fc1"}


class Point(NamedTuple):
    module: str
    tensor: str


class Trace:
    def __init__(self) -> None:
        # In the order in which each first appeared, with one tensor for each microbatch.
        self.tensors: dict[Point, list[Tensor]] = {}
        # Stock's name for each norm that is fused into a linear here, with that linear's.
        self.fused: dict[str, str] = {}
        self.losses = torch.empty(0)

    @contextmanager
    def following(self, job: Job) -> Iterator[None]:
        with ExitStack() as stack:
            for model in job.models:
                for local_name, module in model.named_modules():
                    if _TRACED.fullmatch(local_name):
                        self._attach(global_name(model, local_name), module, job, stack)
            stack.enter_context(mock.patch.object(job, "forward_backward", partial(self._run, job.forward_backward)))
            yield

    def _attach(self, name: str, module: torch.nn.Module, job: Job, stack: ExitStack) -> None:
        layer, _, last = name.rpartition(".")
        if isinstance(module, IdentityOp) and last in _LINEAR_AFTER:
            self.fused[name] = f"{layer}.{_LINEAR_AFTER[last]}"
        # Under these options the experts see other tokens, or other slices of them, than stock's.
        if last != "experts" or job.run.options.keys().isdisjoint(("moe_tp_extend_ep", "moe_bmm_mc2")):
            stack.enter_context(module.register_forward_hook(partial(self._note_call, name), with_kwargs=True))

    def _run(self, forward_backward: Callable[[int], Tensor], batch: int) -> Tensor:
        self.losses = forward_backward(batch)
        return self.losses

    def _note_call(self, name: str, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        is_rerun = torch._C._current_graph_task_id() != -1
        if not is_rerun and name not in self.fused:
            self._note(Point(name, OUTPUT), result[0] if isinstance(result, tuple) else result)
        # The input of a fused linear, and of its block, is not stock's. That of the norm's placeholder is.
        is_normed_in_stock = any(name in (linear, linear.rpartition(".")[0]) for linear in self.fused.values())
        source = args[0] if args else kwargs.get("hidden_states")
        if isinstance(source, Tensor) and source.requires_grad and not is_normed_in_stock:
            source.register_hook(partial(self._note, Point(name, INPUT_GRADIENT)))

    def _note(self, point: Point, tensor: Tensor | None) -> None:
        # It stays on the device: a copy to the host would wait for its streams, and so hide a race.
        if tensor is not None:
            self.tensors.setdefault(point, []).append(tensor.detach().clone())
