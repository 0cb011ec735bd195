"""Tells one launch where many runs lie.

A table is int64. For each chunk it says where its run's row starts, and then come the rows: each operand's offset from
that operand's base, the run's length, and the number of its first chunk. All but the carries' offset and that number
count `unit` elements, by which the compiler knows their alignment.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mindspeed_npu.backends.masters.many import Run, Update

# Elements: 16 bytes of halves.
_ALIGNMENT = 8


class Table(NamedTuple):
    entries: Tensor
    bases: Run
    chunks: int
    unit: int


def is_aligned(run: Run) -> bool:
    """On CUDA only such runs get vector loads."""
    weight, low, _, *others = run
    starts_off = any(each.data_ptr() % (_ALIGNMENT * each.itemsize) for each in (weight, low, *others))
    return not (starts_off or weight.numel() % _ALIGNMENT)


def table_of(runs: Sequence[Run], chunk: int, aligned: bool) -> Table:
    unit = _ALIGNMENT if aligned else 1
    addresses = np.array([[*map(Tensor.data_ptr, run)] for run in runs], np.int64)
    lengths = np.array([run.weight.numel() for run in runs], np.int64)
    bases = Run._make(runs[index][column] for column, index in enumerate(addresses.argmin(0)))
    steps = [base.itemsize * (1 if name == "carries" else unit) for name, base in bases._asdict().items()]
    counts = -(-lengths // chunk)
    rows = np.column_stack([(addresses - addresses.min(0)) // steps, lengths // unit, counts.cumsum() - counts])
    chunks = int(counts.sum())
    entries = torch.from_numpy(np.append(np.repeat(chunks + rows.shape[1] * np.arange(len(rows)), counts), rows))
    if not (bases.weight.is_cpu or bases.weight.is_meta):
        entries = entries.pin_memory()
    entries = entries.to(bases.weight.device, non_blocking=True)
    return Table(entries, bases._replace(weight=bases.weight.view(torch.int16)), chunks, unit)


def settings_of(update: Update) -> tuple[float, ...]:
    """In the kernels' order. `factors` replace the last three."""
    step = update.step
    last = (step.size, step.root_scale, float(update.scale)) if update.factors is None else (0.0, 0.0, 0.0)
    return step.beta1, 1 - step.beta1, step.beta2, 1 - step.beta2, step.eps, step.decay, *last
