"""Trains a plan's small jobs on a pool of ranks, and fills in the report."""

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import SkipTest

from conformance.job.errors import JobError
from conformance.job.features import SAVERS, estimate
from conformance.job.layouts import name_of
from conformance.job.plan import Plan
from conformance.job.report import JobReport, LayoutResult, Saving
from conformance.job.spec import Spec
from conformance.locate import Difference
from conformance.ranks import RankFailure, RankPool, Ranks
from conformance.report.model import CONFORMS, FAILS
from conformance.run import evidence
from conformance.run.subject import Subject
from mindspeed_npu.megatron.features import Options


class Runner:
    def __init__(self, pool: RankPool, subject: Subject, say: Callable[[str], object] = lambda _: None) -> None:
        self._pool, self._subject, self._say = pool, subject, say

    def compile_kernels(self, plan: Plan) -> None:
        """One rank fills the cache. Otherwise, in a new installation, all eight would compile the same kernels."""
        if self._subject.settings.device.kind == "cpu":
            # Whatever fails here fails in training too, where it is reported.
            with suppress(RankFailure, SkipTest):
                self._run(plan.single_rank, "lockstep.train_alone", None)

    def train(self, plan: Plan, report: JobReport) -> None:
        """Raises JobError if a feature refuses the job."""
        for small, result in zip(plan.small_jobs, report.layouts, strict=True):
            self._say(f"Training {result.name} ...")
            self._train(small, result)
            note = "the installed Megatron and torch cannot save --ckpt-format torch_dist, so the check uses torch"
            if result.checkpoint_format not in (None, small.checkpoint_format) and note not in report.notes:
                report.notes.append(note)

    def measure(self, job: Spec, plan: Plan, report: JobReport) -> None:
        """Savings mean nothing unless the job conforms."""
        if report.features and all(result.verdict == CONFORMS for result in report.layouts):
            self._say("Measuring the savings ...")
            try:
                report.savings = self._savings(job, plan.measured)
            except RankFailure as failure:
                report.notes.append(f"the savings could not be measured: {cause_of(failure)}")

    def _run(self, small: Spec, function: str, *arguments: Any) -> list[Any]:
        return Ranks(self._pool, small.world_size, self._subject).run(
            call_by_name, f"{__package__}.ranks.{function}", small, *arguments
        )

    def _train(self, small: Spec, result: LayoutResult) -> None:
        evidence.take()
        with _checkpoint_folder() as folder:
            try:
                vars(result).update(self._run(small, "lockstep.train", folder)[0])
            except SkipTest as lack:
                result.message = str(lack)
                return
            except RankFailure as failure:
                if refusal := re.search(rf"^[\w.]*{JobError.__name__}: (.*)", str(failure), re.MULTILINE):
                    raise JobError(refusal[1]) from None
                if problem := self._problem_of_stock(small):
                    result.message = problem
                    return
                result.mismatch = _crash(failure, folder)
        gathered = evidence.take()
        result.verdict = FAILS if result.mismatch else CONFORMS
        result.worst_share_of_bound = gathered.worst_share_of_bound or None
        result.routing_flips = gathered.counts.get("routing flips", 0)

    def _problem_of_stock(self, small: Spec) -> str | None:
        """A crash is held against the features only if the job runs without them."""
        with _checkpoint_folder() as folder:
            try:
                self._run(replace(small, options=small.options.baseline(), cp=1), "lockstep.train_alone", folder)
            except (RankFailure, SkipTest) as failure:
                return cause_of(failure)
        return None

    def _savings(self, job: Spec, small: Spec) -> list[Saving]:
        def measure(options: Options) -> dict[str, float]:
            by_rank = self._run(replace(small, options=options), "measure.measure")
            return {quantity: fmean(found[quantity] for found in by_rank) for quantity in by_rank[0]}

        stock, savings = measure(small.options.baseline()), []
        for saver in SAVERS:
            # On the CPU, the host's memory is the device's.
            is_moot = saver.feature == "optimizer swap" and self._subject.settings.device.kind == "cpu"
            if saver.is_on(small) and not is_moot and (before := stock[saver.quantity]):
                after = measure(saver.alone(small.options))[saver.quantity]
                at_full_size = estimate(saver, before - after, small, job)
                savings.append(
                    Saving(saver.feature, saver.quantity, name_of(small), round(before), round(after), at_full_size)
                )
        return savings


def call_by_name(subject: Subject, function: str, *arguments: Any) -> Any:
    """Goes by name, which spares this process the seconds that Megatron takes to import."""
    module, _, name = function.rpartition(".")
    return getattr(import_module(module), name)(subject, *arguments)


@contextmanager
def _checkpoint_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="mindspeed-job-") as name:
        for checkpoint in ("checkpoint", "weights"):
            Path(name, checkpoint).mkdir()
        yield Path(name)


def _crash(failure: RankFailure, folder: Path) -> Difference:
    """The pool lists the first rank to fail first."""
    first = re.match(r"--- rank (\d+)", str(failure))
    progress = folder / f"step-{first[1] if first else 0}"
    step = progress.read_text() if progress.exists() else ""
    return Difference(str(failure), int(step) if step else None, int(first[1]) if first else None)


def cause_of(failure: Exception) -> str:
    first = str(failure).split("\n--- rank ")[0]
    errors = re.findall(r"^[\w.]+(?:Error|Exception)\b.*", first, re.MULTILINE)
    return errors[-1] if errors else first
