"""0.12 saves optimizer state as runs of a flattened parameter, so the state of grouped experts cannot be transposed.

It is stored as that release's GroupedMLP stores it: [experts, in, out], with each half of a gated weight sliced over
TP on its own.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedTensor
from torch import Tensor

from mindspeed_npu.megatron.protocols.checkpoints import ReplicaId


class _Run(NamedTuple):
    """What a range holds of one half of one expert: these elements of it, in these rows of the range."""

    expert: int
    half: int
    elements: slice
    rows: slice


def pieces(linear: Any, placement: Any, key: str, values: Tensor, replica_id: ReplicaId, span: slice) -> dict[str, Any]:
    """The sharded form of `values`, the `span` of a flattened weight. `join` takes it back, once loaded."""
    (_, inputs, outputs), offsets = linear.stacked_shape, placement.offsets
    width, tp_axis = outputs // linear.halves, 2 - linear.tp_axis
    whole = [1, inputs, outputs]
    whole[tp_axis] *= placement.tp_size
    # Elsewhere the shapes keep SequentialMLP, whose state is [out, in], from loading it.
    if whole[1] == whole[2] and not linear.gated:
        key += "_transposed"
    rows = _in_rows(linear, values, span)
    sharded = [
        ShardedTensor.from_rank_offsets_flat(
            key,
            rows[run.rows, run.half].flatten()[_within_rows(linear, run)].clone(),
            (1, inputs, width),
            *offsets,
            (len(offsets), placement.local_experts[run.expert], placement.all_experts),
            (
                len(offsets) + tp_axis,
                run.half * placement.tp_size + placement.tp_rank,
                linear.halves * placement.tp_size,
            ),
            replica_id=replica_id,
            prepend_axis_num=len(offsets),
            flattened_range=run.elements,
        )
        for run in _runs(linear, span)
    ]
    return {"runs": sharded, "span": LocalNonpersistentObject((span.start, span.stop))}


def join(linear: Any, loaded: dict[str, Any]) -> Tensor:
    span = slice(*loaded["span"])
    rows = _in_rows(linear, loaded["runs"][0].new_zeros(span.stop - span.start), span)
    for run, values in zip(_runs(linear, span), loaded["runs"], strict=True):
        target = rows[run.rows, run.half]
        flat = torch.zeros_like(target).flatten()
        flat[_within_rows(linear, run)] = values
        target.copy_(flat.view(target.shape))
    return rows.flatten()[span.start % linear.stacked_shape[2] :][: span.stop - span.start]


def _in_rows(linear: Any, values: Tensor, span: slice) -> Tensor:
    """[rows, halves, width], with zeros where the span starts or ends inside a row."""
    outputs = linear.stacked_shape[2]
    padded = F.pad(values.detach(), (span.start % outputs, -span.stop % outputs))
    return padded.view(-1, linear.halves, outputs // linear.halves)


def _runs(linear: Any, span: slice) -> Iterator[_Run]:
    experts, inputs, outputs = linear.stacked_shape
    width, first_row = outputs // linear.halves, span.start // outputs

    def count_before(position: int, expert: int, half: int) -> int:
        row, column = divmod(min(max(position - expert * inputs * outputs, 0), inputs * outputs), outputs)
        return int(row * width + min(max(column - half * width, 0), width))

    for expert in range(experts):
        for half in range(linear.halves):
            start, stop = (count_before(position, expert, half) for position in (span.start, span.stop))
            if start < stop:
                base = expert * inputs - first_row
                yield _Run(expert, half, slice(start, stop), slice(base + start // width, base - (-stop // width)))


def _within_rows(linear: Any, run: _Run) -> slice:
    lead = run.elements.start % (linear.stacked_shape[2] // linear.halves)
    return slice(lead, lead + run.elements.stop - run.elements.start)
