"""Counts what carries over to hardware: launches, slow calls, host synchronizations and peak device memory."""

from __future__ import annotations

import json
import os
import sys
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from conformance.emulator.cann import runtime
from conformance.emulator.chips import active_chip
from conformance.emulator.errors import EmulatorError

# Names the folder in which each process leaves its totals and its races.
REPORT_VARIABLE = "MINDSPEED_EMULATOR_REPORT"

operators: Counter[str] = Counter()
fallbacks: Counter[str] = Counter()
ai_cpu: Counter[str] = Counter()
waits: Counter[str] = Counter()


@dataclass
class Measurement:
    """What all threads of this process did inside a `measure()` block. It is filled in when the block ends."""

    operators: Counter[str] = field(default_factory=Counter)  # Calls that launched a kernel, by operator name.
    launches: int = 0
    cpu_fallbacks: int = 0
    host_syncs: int = 0
    # By operator and calling line, as in "add (int16) at train.py:7 in step".
    ai_cpu: Counter[str] = field(default_factory=Counter)  # Calls that CANN runs on the AI CPU.
    waits: Counter[str] = field(default_factory=Counter)  # Calls in which the host waited for the device.
    peak_bytes: int = 0  # The allocator's peak, above its level at the start.


@dataclass(eq=False)
class _Peak:
    highest: int = 0


_whole_process = _Peak()
_peaks = [_whole_process]


def _allocated(statistic: str) -> int:
    npu = sys.modules["torch"].npu
    if not npu.is_initialized():
        return 0
    return int(npu.memory_stats_as_nested_dict()["allocated_bytes"]["all"][statistic])


def keep_peak() -> None:
    """Must run before anyone resets the allocator's peak."""
    highest = _allocated("peak")
    for peak in _peaks:
        peak.highest = max(peak.highest, highest)


@contextmanager
def measure() -> Iterator[Measurement]:
    """Measures a block on the emulated NPU. Blocks may nest. Entering one resets `torch.npu.max_memory_allocated`."""
    if active_chip() is None:
        raise EmulatorError("measure() needs the emulated NPU: run under `mindspeed-verify emulate -- COMMAND`.")
    import torch_npu

    if torch_npu.npu.is_initialized():
        torch_npu.npu.reset_peak_memory_stats()
    level, peak, result = _allocated("current"), _Peak(), Measurement()
    operators_before, fallbacks_before = operators.copy(), fallbacks.total()
    ai_cpu_before, waits_before = ai_cpu.copy(), waits.copy()
    launches_before, syncs_before = runtime.counter("launches"), runtime.counter("host_syncs")
    _peaks.append(peak)
    try:
        yield result
    finally:
        keep_peak()
        _peaks.remove(peak)
        result.operators = operators - operators_before
        result.ai_cpu, result.waits = ai_cpu - ai_cpu_before, waits - waits_before
        result.launches = runtime.counter("launches") - launches_before
        result.cpu_fallbacks = fallbacks.total() - fallbacks_before
        result.host_syncs = runtime.counter("host_syncs") - syncs_before
        result.peak_bytes = max(peak.highest - level, 0)


def note_race(message: str) -> None:
    # Written at once, since the process may catch the error, or be killed because of it.
    _leave("race", message)


def leave_totals() -> None:
    keep_peak()
    totals = {
        "launches": runtime.counter("launches"),
        "host_syncs": runtime.counter("host_syncs"),
        "fallbacks": fallbacks,
        "ai_cpu": ai_cpu,
        "waits": waits,
        "peak_bytes": _whole_process.highest,
    }
    _leave("totals", json.dumps(totals))


def _leave(kind: str, text: str) -> None:
    folder = os.environ.get(REPORT_VARIABLE)
    if folder:
        draft = Path(folder, uuid.uuid4().hex)
        with suppress(FileNotFoundError):  # A process can outlive the command that it was part of.
            draft.write_text(text, encoding="utf-8")
            draft.rename(draft.with_suffix(f".{kind}"))
