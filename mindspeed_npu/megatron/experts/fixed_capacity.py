"""`--moe-bmm-mc2`: the dispatcher only sorts and pads, and the experts' matmuls carry the tokens themselves.

Shapes: H hidden width, C capacity, E local experts.
"""

from megatron.core.tensor_parallel import all_to_all, gather_from_sequence_parallel_region
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_npu.backends.experts import Exchange
from mindspeed_npu.experts.exchange import Homebound, Outbound
from mindspeed_npu.experts.linear import PlainMatmuls
from mindspeed_npu.experts.observed import observed_run_mlp
from mindspeed_npu.megatron.experts.grouped import GroupedExperts
from mindspeed_npu.megatron.versions.moe import AllToAll, combine_by, dispatch_by


class LocalDispatcher(AllToAll):  # type: ignore[misc]
    """The all-to-all dispatcher without its collectives."""

    num_local_experts: int
    tp_size: int

    def __init__(self, *stock_arguments: object) -> None:
        super().__init__(*stock_arguments)
        self._counts, self._senders = (self.num_local_experts,), self.tp_size * self.ep_size
        # Stock then neither gathers the rows over TP nor sorts them by local expert.
        self.tp_size = self.num_local_experts = 1

    def preprocess(self, routing_map: Tensor) -> Tensor:
        counts: Tensor = super().preprocess(routing_map)
        return counts.new_full(self._counts, self.capacity * self._senders)

    def token_dispatch(self, *args: object) -> object:
        return dispatch_by(_staying)(self, *args)

    def token_combine(self, *args: object) -> object:
        return combine_by(_staying)(self, *args)


def _staying(group: ProcessGroup, rows: Tensor, *splits: object, **stream: object) -> Tensor:
    return rows


class ExchangingExperts(GroupedExperts):
    """The same parameters and checkpoints as `GroupedExperts`. Its matmuls are never quantized."""

    tp_group: ProcessGroup

    def forward(
        self, permuted_local_hidden_states: Tensor, tokens_per_expert: Tensor, permuted_probs: Tensor | None
    ) -> tuple[Tensor, None]:
        """Takes this rank's rows for every expert, [EP * E * C, H], and returns their finished outputs."""
        tokens, probs = self._weigh_input(permuted_local_hidden_states, permuted_probs)
        exchange = Exchange(self.ep_group, self.tp_group, self.config.moe_router_topk)
        matmuls = PlainMatmuls(tokens_per_expert)
        fc1 = Outbound(self.weight1, matmuls, self.shape1, self.into_main_grad, exchange=exchange)
        fc2 = Homebound(self.weight2, matmuls, self.shape2, self.into_main_grad, exchange=exchange)
        probs = None if probs is None else self._bring_to_experts(probs)
        terms = self.activation, self.recompute_activation, None, self.keeps_fp8
        return observed_run_mlp(tokens, probs, fc1, fc2, *terms), None

    def _bring_to_experts(self, probs: Tensor) -> Tensor:
        arrived: Tensor = gather_from_sequence_parallel_region(all_to_all(self.ep_group, probs), group=self.tp_group)
        senders = self.tp_group.size() * self.ep_group.size()
        return arrived.view(senders, self.num_local_experts, -1).transpose(0, 1).flatten()
