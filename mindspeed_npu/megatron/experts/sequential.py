"""Experts one at a time: for biases, and for activations that the grouped kernels lack.

Shapes: T tokens, H hidden width.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.experts import SequentialMLP
from torch import Tensor
from torch.profiler import record_function

from mindspeed_npu.autograd.first_order import first_order
from mindspeed_npu.megatron.versions.moe import size_of


class SequentialExperts(SequentialMLP):  # type: ignore[misc]
    """Megatron's SequentialMLP, bit for bit, with each expert in a profiler range `expert <global index>`.

    Under expert TP the input may also be this rank's columns, [T, H / TP]. Each expert's rows are then gathered on
    the process group's own stream while the expert before it computes.
    """

    def forward(
        self, permuted_local_hidden_states: Tensor, tokens_per_expert: Tensor, permuted_probs: Tensor
    ) -> tuple[Tensor, None]:
        """Returns [T, H], with biases added and probabilities applied; under expert TP a partial sum."""
        tokens, probs, counts = permuted_local_hidden_states, permuted_probs, tokens_per_expert.tolist()
        self._check(tokens, counts)
        if self.config.moe_apply_probs_on_input:
            tokens, probs = (probs[:, None] * tokens).to(tokens.dtype), torch.ones_like(probs)
        runs = tokens.split(counts)
        inputs = runs if tokens.shape[1] == self._width else _gathered(runs, self.tp_group)
        outputs = []
        work = zip(self.local_experts, inputs, probs.split(counts), strict=True)
        for index, (expert, rows, row_probs) in enumerate(work, start=self.ep_group.rank() * len(counts)):
            with record_function(f"expert {index}"):
                outputs.append(expert(rows, row_probs)[0])
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs), None

    @property
    def _width(self) -> int:
        return int(self.local_experts[0].linear_fc1.weight.shape[1])

    def _check(self, tokens: Tensor, counts: list[int]) -> None:
        if tokens.ndim != 2 or self._width not in (tokens.shape[1], tokens.shape[1] * size_of(self.tp_group)):
            raise ValueError(
                f"tokens must be [T, {self._width}] or a TP rank's columns of it; got {list(tokens.shape)}"
            )
        if len(counts) != self.num_local_experts or min(counts) < 0 or sum(counts) != len(tokens):
            raise ValueError(
                f"tokens_per_expert must be {self.num_local_experts} counts that add up to {len(tokens)}; got {counts}"
            )


def _gathered(runs: Sequence[Tensor], group: dist.ProcessGroup) -> Iterator[Tensor]:
    """Yields each run of rows at full width, with the next one already on its way."""
    coming = _ColumnGather(runs[0], group)
    for index, rows in enumerate(runs):
        current = coming
        if index + 1 < len(runs):
            coming = _ColumnGather(runs[index + 1], group)
        yield _FinishGather.apply(rows, current)  # type: ignore[no-untyped-call]


class _ColumnGather:
    """A gather in flight. All ranks have the same counts, so they agree to skip an expert with no rows."""

    def __init__(self, rows: Tensor, group: dist.ProcessGroup) -> None:
        self.group = group
        self._own = rows.detach().contiguous()
        self._parts = rows.new_empty(group.size(), *rows.shape)
        self._work = None
        if len(rows):
            self._work = dist.all_gather_into_tensor(self._parts.flatten(0, 1), self._own, group, async_op=True)

    def finish(self) -> Tensor:
        if self._work is not None:
            self._work.wait()
        return torch.cat(self._parts.unbind(), dim=1)


@first_order("the experts' overlapped gather")
class _FinishGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, gather: _ColumnGather) -> Tensor:
        ctx.group = gather.group
        return gather.finish()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        size = ctx.group.size()
        own = grad.new_empty(len(grad), grad.shape[1] // size)
        if len(grad):
            dist.reduce_scatter_tensor(own, torch.cat(grad.chunk(size, dim=1)), group=ctx.group)
        return own, None
