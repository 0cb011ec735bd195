"""Launches the Triton kernels. A device must first show that they agree with the portable ones."""

import torch
import triton
from torch import Tensor

from mindspeed_npu.backends.dispatch import unless
from mindspeed_npu.backends.masters import portable, triton_kernels
from mindspeed_npu.backends.masters.many import Run, Update
from mindspeed_npu.backends.masters.portable import AdamWStep
from mindspeed_npu.backends.masters.trial import first_disagreement, first_of_many
from mindspeed_npu.backends.masters.triton_table import is_aligned, settings_of, table_of
from mindspeed_npu.backends.triton_runtime import launch, tried
from mindspeed_npu.backends.triton_runtime.launching import Jitted

# The largest power of two whose AdamW fits the on-chip buffer of A2 and A3.
TILE = 2048
WARPS = 8
# What a program updates for one look into the table of runs.
CHUNK = 8 * TILE


def _launch(kernel: Jitted, master: Tensor, weight: Tensor, low: Tensor, carries: Tensor) -> None:
    parts = (weight.view(torch.int16), low, carries, portable.bit_values(weight.device))
    launch(kernel, triton.cdiv(len(weight), TILE), master, *parts, len(weight), TILE=TILE, num_warps=WARPS)


def _split(master: Tensor, weight: Tensor, low: Tensor, carries: Tensor) -> None:
    _launch(triton_kernels.split, master.view(torch.int32), weight=weight, low=low, carries=carries)


def _merge(weight: Tensor, low: Tensor, carries: Tensor, master: Tensor) -> None:
    _launch(triton_kernels.merge, master.view(torch.int32), weight=weight, low=low, carries=carries)


def _adamw_many(update: Update) -> None:
    """One launch for the aligned runs, and one for the others."""
    kinds: dict[bool, list[Run]] = {}
    for run in update.runs:
        kinds.setdefault(is_aligned(run), []).append(run)
    for aligned, runs in kinds.items():
        entries, bases, chunks, unit = table_of(runs, CHUNK, aligned)
        arguments = entries, *bases, portable.bit_values(update.device), update.factors, chunks, *settings_of(update)
        launch(triton_kernels.adamw, chunks, *arguments, TILE=TILE, CHUNK=CHUNK, UNIT=unit, num_warps=WARPS)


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
