"""Dispatchers whose backward computes the experts' weight gradients while the tokens' gradients travel.

The experts' backward computes only input gradients, and leaves the rest to the node that sent the tokens. That node
starts its collective, computes the weight gradients, and only then waits. No value changes.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import all_to_all, gather_from_sequence_parallel_region
from torch import Tensor

from mindspeed_npu.autograd.first_order import first_order
from mindspeed_npu.experts.linear import PostponedGrad
from mindspeed_npu.megatron.experts.grouped import GroupedExperts
from mindspeed_npu.megatron.protocols.moe import Counts
from mindspeed_npu.megatron.versions.moe import AllGather, AllToAll, dispatch_by


class OverlappedAllToAll(AllToAll):  # type: ignore[misc]
    """`--moe-alltoall-overlap-comm`."""

    def __init__(self, experts: GroupedExperts, *stock_arguments: object) -> None:
        super().__init__(*stock_arguments)
        self._experts = experts

    def token_dispatch(self, *args: object) -> object:
        return dispatch_by(self._send, getattr(self, "permute", None))(self, *args)

    def _send(
        self, group: dist.ProcessGroup, rows: Tensor, received: Counts | None, sent: Counts | None, **stream: object
    ) -> object:
        are_probs, experts = rows.ndim == 1, self._experts
        if are_probs:
            return all_to_all(group, rows, received, sent, **stream)
        experts.postponed = PostponedGrad(), PostponedGrad()
        route = _Route(group, _as_list(sent), _as_list(received))
        return _Send.apply(rows, experts.weight1, experts.weight2, route, *experts.postponed)  # type: ignore[no-untyped-call]


def _as_list(splits: Counts | None) -> list[int] | None:
    return None if splits is None else list(splits.tolist())


@dataclass(frozen=True)
class _Route:
    """The rows sent to each rank and received from each; None at fixed capacity, where all are equal."""

    group: dist.ProcessGroup
    sent: list[int] | None
    received: list[int] | None

    def start(self, rows: Tensor) -> tuple[Tensor, dist.Work]:
        arriving = rows.new_empty(len(rows) if self.received is None else sum(self.received), rows.shape[1])
        return arriving, dist.all_to_all_single(arriving, rows, self.received, self.sent, self.group, async_op=True)

    def reversed(self) -> "_Route":
        return _Route(self.group, self.received, self.sent)


@first_order("--moe-alltoall-overlap-comm")
class _Send(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, w1: Tensor, w2: Tensor, route: _Route, late1: PostponedGrad, late2: PostponedGrad
    ) -> Tensor:
        ctx.route, ctx.late1, ctx.late2 = route, late1, late2
        tokens = tokens.contiguous()
        received, work = route.start(tokens)
        work.wait()
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.contiguous()
        grad_tokens, work = ctx.route.reversed().start(grad)
        grad_w2, grad_w1 = ctx.late2.compute(), ctx.late1.compute()
        work.wait()
        return grad_tokens, grad_w1, grad_w2, None, None, None


class OverlappedAllGather(AllGather):  # type: ignore[misc]
    """`--moe-allgather-overlap-comm`. It also keeps this rank's tokens in place of the experts' input."""

    def __init__(self, experts: GroupedExperts, *stock_arguments: object) -> None:
        super().__init__(*stock_arguments)
        self._experts = experts
        self._call: _GatherCall | None = None

    def token_dispatch(self, tokens: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        experts, group = self._experts, self.tp_ep_group
        with torch.no_grad():
            self.routing_map: Tensor = gather_from_sequence_parallel_region(self.routing_map, group=group)
        # With the probabilities multiplied in, the experts' input is more than a choice of gathered rows.
        experts.postponed = PostponedGrad(keeps_input=self.config.moe_apply_probs_on_input), PostponedGrad()
        self._call = _GatherCall(group, *experts.postponed)
        gathered = _Gather.apply(tokens, experts.weight1, experts.weight2, self._call)  # type: ignore[no-untyped-call]
        return gathered, gather_from_sequence_parallel_region(probs, group=group)

    def dispatch_postprocess(self, tokens: Tensor, probs: Tensor) -> object:
        result = super().dispatch_postprocess(tokens, probs)
        assert self._call is not None
        self._call.chosen_rows, self._call = self.reversed_local_input_permutation_mapping, None
        return result


@dataclass
class _GatherCall:
    group: dist.ProcessGroup
    late1: PostponedGrad
    late2: PostponedGrad
    chosen_rows: Tensor | None = None

    def start_gather(self, tokens: Tensor) -> tuple[Tensor, dist.Work]:
        gathered = tokens.new_empty(self.group.size() * len(tokens), tokens.shape[1])
        return gathered, dist.all_gather_into_tensor(gathered, tokens, self.group, async_op=True)


@first_order("--moe-allgather-overlap-comm")
class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, w1: Tensor, w2: Tensor, call: _GatherCall) -> Tensor:
        tokens = tokens.contiguous()
        ctx.call = call
        ctx.save_for_backward(tokens if ctx.needs_input_grad[1] and not call.late1.keeps_input else None)
        gathered, work = call.start_gather(tokens)
        work.wait()
        return gathered

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        call: _GatherCall = ctx.call
        (tokens,) = ctx.saved_tensors
        regather = None if tokens is None else call.start_gather(tokens)
        grad = grad.contiguous()
        grad_tokens = grad.new_empty(len(grad) // call.group.size(), grad.shape[1])
        scatter = dist.reduce_scatter_tensor(grad_tokens, grad, group=call.group, async_op=True)
        # The second projection's gradient hides the gather, and the first one's hides the scatter.
        grad_w2 = call.late2.compute()
        expert_input = None
        if regather is not None:
            gathered, work = regather
            work.wait()
            assert call.chosen_rows is not None
            expert_input = gathered.index_select(0, call.chosen_rows)
        grad_w1 = call.late1.compute(expert_input)
        scatter.wait()
        return grad_tokens, grad_w1, grad_w2, None
