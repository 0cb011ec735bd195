"""Launches the Triton kernels. A device must first show that they agree with the portable ones."""

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from mindspeed_npu.backends.dispatch import unless
from mindspeed_npu.backends.masters import portable, triton_kernels
from mindspeed_npu.backends.masters.many import Run, Update
from mindspeed_npu.backends.masters.portable import AdamWStep
from mindspeed_npu.backends.masters.trial import first_disagreement, first_of_many
from mindspeed_npu.backends.triton_runtime import launch, tried
from mindspeed_npu.backends.triton_runtime.launching import Jitted

# The largest power of two whose AdamW fits the on-chip buffer of A2 and A3.
TILE = 2048
WARPS = 8
# What a program updates for one look into the table of runs.
CHUNK = 8 * TILE
# Elements: 16 bytes of halves.
_ALIGNMENT = 8

Numbers = NDArray[np.int64]


def _launch(kernel: Jitted, master: Tensor, weight: Tensor, low: Tensor, carries: Tensor) -> None:
    parts = (weight.view(torch.int16), low, carries, portable.bit_values(weight.device))
    launch(kernel, triton.cdiv(len(weight), TILE), master, *parts, len(weight), TILE=TILE, num_warps=WARPS)


def _split(master: Tensor, weight: Tensor, low: Tensor, carries: Tensor) -> None:
    _launch(triton_kernels.split, master.view(torch.int32), weight=weight, low=low, carries=carries)


def _merge(weight: Tensor, low: Tensor, carries: Tensor, master: Tensor) -> None:
    _launch(triton_kernels.merge, master.view(torch.int32), weight=weight, low=low, carries=carries)


def _adamw_many(update: Update) -> None:
    """At most two launches. On CUDA only runs that are known to be aligned get vector loads, so those go together."""
    runs = update.runs
    rows = np.array([[*map(Tensor.data_ptr, run), run.weight.numel()] for run in runs], np.int64)
    sizes = np.array([*(tensor.itemsize for tensor in runs[0]), 1])
    is_aligned = ~(rows % (sizes * _units(_ALIGNMENT))).any(1)
    for unit, chosen in ((_ALIGNMENT, is_aligned), (1, ~is_aligned)):
        if len(indices := np.flatnonzero(chosen)):
            lowest = indices[rows[indices, :-1].argmin(0)]
            bases = [runs[index][column] for column, index in enumerate(lowest)]
            offsets = rows[indices] - [*map(Tensor.data_ptr, bases), 0]
            _launch_adamw(update, bases, offsets // (sizes * _units(unit)), unit)


def _units(unit: int) -> Numbers:
    """In which a row counts elements: those of each operand's offset, and of the length. Carries are never aligned."""
    return np.array([unit, unit, 1, unit, unit, unit, unit])


def _launch_adamw(update: Update, bases: list[Tensor], rows: Numbers, unit: int) -> None:
    """The table says for each chunk where its run's row starts. A row ends with the number of its first chunk."""
    step, device, counts = update.step, update.device, -(-rows[:, -1] * unit // CHUNK)
    rows = np.column_stack([rows, counts.cumsum() - counts])
    chunks = int(counts.sum())
    table = torch.from_numpy(np.append(np.repeat(chunks + rows.shape[1] * np.arange(len(rows)), counts), rows))
    if not (bases[0].is_cpu or bases[0].is_meta):
        table = table.pin_memory()
    tensors = table.to(device, non_blocking=True), bases[0].view(torch.int16), *bases[1:], portable.bit_values(device)
    settings: tuple[float, ...] = step.beta1, 1 - step.beta1, step.beta2, 1 - step.beta2, step.eps, step.decay
    settings += (step.size, step.root_scale, float(update.scale)) if update.factors is None else (0.0, 0.0, 0.0)
    constants = {"TILE": TILE, "CHUNK": CHUNK, "UNIT": unit, "num_warps": WARPS}
    launch(triton_kernels.adamw, chunks, *tensors, update.factors, chunks, *settings, matmul=False, **constants)


def _adamw(
    weight: Tensor, low: Tensor, carries: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: AdamWStep
) -> None:
    _adamw_many(Update([Run(weight, low, carries, grad, exp_avg, exp_avg_sq)], step))


def _first_disagreement(device: torch.device) -> str | None:
    return first_disagreement(_split, _merge, _adamw, device, TILE) or first_of_many(_adamw_many, device, CHUNK)


_device_objection = tried("master", _first_disagreement)


def _objection(first: Tensor | Update, *_others: object) -> str | None:
    return _device_objection(first.device)


split, merge = unless(_objection)(_split), unless(_objection)(_merge)
adamw, adamw_many = unless(_objection)(_adamw), unless(_objection)(_adamw_many)
