"""What the operators' samplers share: whose turn it is, and what becomes of a sample."""

import logging
import os
import shlex
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from conformance.emulator.chips import active_chip
from conformance.live.archive import Archive
from conformance.live.case import Case
from conformance.live.counts import ROWS, Count
from conformance.live.names import Name
from conformance.live.schedule import Schedule
from conformance.live.verdict import JudgingThread, Verdict

Judge = Callable[[Case, Verdict], object]
logger = logging.getLogger("conformance.watch")


@dataclass
class Sample:
    """A case while it is being taken. Its gradients arrive later than its output, and join it in its file."""

    case: Case
    module: Name
    files: dict[str, Path] = field(default_factory=dict)


class Inspector:
    def __init__(self, schedule: Schedule, archive: Archive, record: bool) -> None:
        self.schedule, self._archive, self._record = schedule, archive, record
        self.counts = {row: Count() for row in ROWS}
        # Backward and the codec call from threads of their own.
        self.lock = threading.RLock()
        self.active = True
        launcher_rank = os.environ.get("RANK", "")
        self.rank = int(launcher_rank) if launcher_rank.isdecimal() else 0
        self.find_rank()
        # Its own generator, so that no random state of the run moves.
        self.random = Random(self.rank)
        self._warned: set[str] = set()

    def find_rank(self) -> None:
        """Watching may begin before the process group does, and outlast it."""
        if dist.is_initialized():
            self.rank = dist.get_rank()

    def wants(self, row: str, device: torch.device) -> bool:
        """Counts a call, and says whether to sample it. Whoever then does tells the schedule."""
        self.counts[row].calls += 1
        return self.schedule.wants(row, self.rank) and can_read(device)

    def sample(self, operator: str, settings: dict[str, Any], device: torch.device, module: Name) -> Sample:
        self.find_rank()
        label = f"{device.type} (emulated)" if device.type == "npu" and active_chip() else device.type
        origin = {"rank": self.rank, "step": self.schedule.step, "device": label, "torch": str(torch.__version__)}
        return Sample(Case(operator, settings, {}, origin), module)

    def pass_over(self, row: str, reason: str) -> None:
        self.counts[row].passed_over[reason] += 1

    def guarded(self, row: str, work: Callable[..., object]) -> Callable[..., None]:
        """`work` as the run may call it: outside autograd, autocast and any dispatch mode, and never raising."""

        def run(*arguments: Any) -> None:
            with self.lock:
                if not self.active:
                    return
                try:
                    with torch.no_grad(), torch._C._DisableAutocast(), _disable_current_modes():
                        work(*arguments)
                except Exception as error:  # noqa: BLE001 - a failed check must not end an expensive run
                    self.pass_over(row, f"the check itself failed with {type(error).__name__}")
                    self.warn_once(row, f"the check of {row} itself failed, and training goes on", traceback=True)

        return run

    def submit(self, row: str, sample: Sample, judge: Judge) -> None:
        verdict, count = JudgingThread(partial(judge, sample.case)).verdict(), self.counts[row]
        count.passed_over.update(verdict.passed_over)
        if not verdict.compared:
            return
        count.checks += 1
        if verdict.worst_share_of_bound is not None:
            count.worst_share_of_bound = max(count.worst_share_of_bound or 0.0, verdict.worst_share_of_bound)
        if verdict.mismatches:
            count.mismatches += 1
            origin, saved = self._named(sample), self._save(sample, "mismatch")
            place = f"rank {origin['rank']}, step {origin['step']}, {origin['module']}, on {origin['device']}"
            logger.error("conformance.watch: MISMATCH in %s at %s: %s\n  %s", row, place, verdict.mismatches[0], saved)
        elif "mismatch" in sample.files:
            self._save(sample, "mismatch")
        elif self._record:
            self._save(sample, "pass")

    def _named(self, sample: Sample) -> dict[str, Any]:
        if "module" not in sample.case.origin:
            sample.case.origin["module"] = sample.module()
        return sample.case.origin

    def _save(self, sample: Sample, verdict: str) -> str:
        """Returns what the log is to say of it."""
        case, archive = sample.case, self._archive
        try:
            if verdict in sample.files:
                archive.rewrite(case, sample.files[verdict])
            elif archive.has_room(case.operator, verdict):
                self._named(sample)
                sample.files[verdict] = archive.save(case, verdict)
            else:
                return "not saved: this rank has saved as many of these as `keep` allows"
        except OSError as error:
            self.warn_once("saving", f"cases cannot be saved in {archive.folder}, and training goes on: {error}")
            return f"not saved: {error}"
        return shlex.join(["mindspeed-verify", "replay", str(sample.files[verdict])])

    def warn_once(self, topic: str, message: str, traceback: bool = False) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logger.warning("conformance.watch, rank %d: %s", self.rank, message, exc_info=traceback)


def can_read(device: torch.device) -> bool:
    """Meta tensors hold nothing, and a graph that is being captured must not wait for the device."""
    if device.type in ("cpu", "meta"):
        return device.type == "cpu"
    return not torch.get_device_module(device).is_current_stream_capturing()
