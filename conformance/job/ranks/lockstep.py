"""Trains one small job beside stock, replaces it halfway by a copy loaded from its checkpoint, and goes on."""

import math
import re
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from conformance.compare import Mismatch
from conformance.job.errors import JobError
from conformance.job.ranks import checkpoints, suspects
from conformance.job.ranks.runs import run_of
from conformance.job.ranks.suspects import Trace
from conformance.job.spec import Spec
from conformance.locate import Difference, Order, Phase, Suspect
from conformance.run.subject import Subject
from conformance.training import Job, Run
from conformance.training.comparison import Comparison, on_every_rank, without_features
from conformance.training.formulas import fp8, rotary, router
from conformance.training.groups import from_every_rank, host_group
from conformance.training.routing import Routing

STEPS, RESUME_AFTER = 4, 2
# The tokens are random, so only batches that come again can make the loss fall.
_BATCHES = 2
_LABELS = {"param": "master", "exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq", "momentum_buffer": "momentum"}


def train(subject: Subject, job: Spec, folder: Path) -> dict[str, Any]:
    """Returns fields of a `LayoutResult`, the same on every rank. `folder` is empty, and all ranks see it."""
    run = run_of(job, subject.seed)
    baseline = Job(subject, without_features(run))
    try:
        candidate = _with_other_weights(subject, run) if job.starts_from_weights else Job(subject, run)
    except ValueError as refusal:
        raise JobError(str(refusal)) from None
    fp8.round_operands(baseline, candidate)
    found: dict[str, Any] = {"checkpoint_format": checkpoints.format_of(job)}
    try:
        if job.starts_from_weights:
            # A plain checkpoint holds each rank's own experts, and under this option those are not stock's.
            is_own = job.options.moe_tp_extend_ep and found["checkpoint_format"] == "torch"
            checkpoints.start_from_weights(
                candidate, Job(subject, run) if is_own else baseline, job, folder / "weights"
            )
        lockstep = _Lockstep(candidate, baseline, subject)
    except Mismatch as mismatch:
        return {**found, "mismatch": Difference(str(mismatch), step=0)}
    found["losses"] = lockstep.curves
    for step in range(1, STEPS + 1):
        # A crash or a hang returns nothing, so the step that it was in is read from here.
        (folder / f"step-{dist.get_rank()}").write_text(str(step))
        try:
            lockstep.traced_step((step - 1) % _BATCHES)
            if step == RESUME_AFTER:
                lockstep.resume(subject, job, folder / "checkpoint")
                found["resumed_after_step"] = step
            if step == STEPS:
                lockstep.finish()
        except Mismatch as mismatch:
            return {**found, "mismatch": lockstep.locate(step, mismatch)}
    return found


def train_alone(subject: Subject, job: Spec, folder: Path | None) -> None:
    """One step, and with a folder a save and a load, without any comparison."""
    alone = Job(subject, run_of(job, subject.seed))
    alone.train(0)
    if folder:
        checkpoints.save(alone, job, folder / "checkpoint")
        checkpoints.load(alone, job, folder / "checkpoint")


def _with_other_weights(subject: Subject, run: Run) -> Job:
    """For a load: whatever the checkpoint lacks will show."""
    job = Job(subject, replace(run, seed=run.seed + 1))
    job.run = run
    return job


def _of_all_ranks(own: list[Suspect]) -> list[Suspect]:
    return list(chain.from_iterable(from_every_rank([suspect for suspect in own if suspect.distance > 1])))


class _Lockstep(Comparison):
    def __init__(self, candidate: Job, baseline: Job, subject: Subject) -> None:
        super().__init__(candidate, baseline, subject)
        self.curves: dict[str, list[float | None]] = {"job": [], "stock": []}
        self._traces: list[Trace] = []
        self._batch, self._routing = 0, Routing()
        self._masters_before = self._masters
        # What was under test when a mismatch came: "gradients", "matmuls", "update", "checkpoint" or "weights".
        self._phase = "gradients"
        self._saved: dict[str, Tensor] = {}
        self._run, self._matmuls = candidate.run, fp8.Matmuls()
        self._matmuls.follow(candidate)
        # Stock shares these parts with the job, so only the reference can judge them.
        with on_every_rank():
            rotary.check(candidate)
        router.check(candidate)

    def traced_step(self, batch: int) -> None:
        jobs = [self.candidate, self.baseline, *([self._oracle] if self._oracle else [])]
        if self._run.options.get("variable_seq_lengths"):
            for job in jobs:
                job.run = replace(job.run, model=replace(job.run.model, sequence=self._run.model.sequence >> batch))
        self._traces = [Trace(job) for job in jobs]
        self._masters_before, self._phase = self._masters, "gradients"
        self._batch, self._routing = batch, Routing()
        with ExitStack() as stack:
            stack.enter_context(self._routing.following(self.candidate))
            for trace in self._traces:
                stack.enter_context(trace.following())
            self.step(batch)
        self._note_losses()

    def _compare_updates(self, *args: Any) -> None:
        self._phase = "matmuls"
        with on_every_rank():
            self._matmuls.judge()
        self._phase = "update"
        super()._compare_updates(*args)

    def finish(self) -> None:
        self._phase = "weights"
        super().finish()

    def resume(self, subject: Subject, spec: Spec, folder: Path) -> None:
        self.finish()
        self._phase = "checkpoint"
        self._saved = {name: self.candidate.optimizer_state(name) for name in self._state_names()}
        checkpoints.save(self.candidate, spec, folder)
        self.candidate = _with_other_weights(subject, self._run)
        checkpoints.load(self.candidate, spec, folder)
        self._matmuls.follow(self.candidate)
        for name, saved in self._saved.items():
            self._assert_identical(f"after resuming: {_LABELS[name]}", self.candidate.optimizer_state(name), saved)
        self._checked_weights("after resuming: weights")

    def locate(self, step: int, mismatch: Mismatch) -> Difference:
        search = {"gradients": self._in_gradients, "update": self._in_update, "checkpoint": self._in_checkpoint}
        found = _of_all_ranks(search.get(self._phase, self._in_weights)())
        order = Order(chain.from_iterable(from_every_rank(self._traces[0].sequences)))
        if self._phase in ("gradients", "matmuls", "update"):
            self._note_losses()
        message = re.sub(r"^step \d+: ", "", str(mismatch))
        first = order.first(found)
        return order.difference(first, message, step) if first else Difference(message, step)

    def _in_weights(self) -> list[Suspect]:
        job, weights = self.candidate, self._masters.to(self.candidate.run.model.dtype).float()
        return list(suspects.in_parameters(job, "", Phase.WEIGHTS, job.weight_parts(), [weights], suspects.unequal))

    def _in_gradients(self) -> list[Suspect]:
        if _of_all_ranks(weights := self._in_weights()):
            return weights
        self._complete_traces()
        job, others = self.candidate, [self.baseline, *([self._oracle] if self._oracle else [])]
        distance = suspects.inaccurate(job.run.model.dtype) if self._oracle else suspects.unequal
        wholes = [other.gradients() for other in others]
        return [
            *suspects.in_traces(self._traces[0], self._traces[1:], distance),
            *suspects.in_parameters(job, "gradient of ", Phase.GRADIENTS, job.gradient_parts(), wholes, distance),
        ]

    def _complete_traces(self) -> None:
        """The comparison may have stopped before stock ran at all, as when the job's replicas disagree."""
        weights = self._masters.to(self.candidate.run.model.dtype).float()
        for job, trace in zip((self.baseline, self._oracle), self._traces[1:], strict=False):
            if job and not trace.tensors:
                job.finish_gather()
                job.parameter_map.fill(job.weight_parts(), weights)
                with trace.following(), Routing(self._routing).following(job):
                    job.forward_backward(self._batch)

    def _in_update(self) -> list[Suspect]:
        if self._same_updates:
            return self._in_states({name: self.baseline.optimizer_state(name) for name in self._state_names()})
        job, wholes = self.candidate, [self.baseline.optimizer_state(), self._masters_before]
        distance = suspects.misupdated((wholes[0] - wholes[1]).abs().max().item())
        return list(suspects.in_parameters(job, "master of ", Phase.UPDATE, job.state_parts("param"), wholes, distance))

    def _in_checkpoint(self) -> list[Suspect]:
        weights = self._in_weights()
        return weights if _of_all_ranks(weights) else self._in_states(self._saved)

    def _in_states(self, expected: dict[str, Tensor]) -> list[Suspect]:
        """Those of the first state that differs on any rank."""
        job = self.candidate
        for name, whole in expected.items():
            what, parts = f"{_LABELS[name]} of ", job.state_parts(name)
            found = list(suspects.in_parameters(job, what, Phase.UPDATE, parts, [whole], suspects.unequal))
            if _of_all_ranks(found):
                return found
        return []

    def _state_names(self) -> tuple[str, ...]:
        """Moments first, since masters are made from them."""
        return (
            *(("exp_avg", "exp_avg_sq") if self.candidate.run.optimizer == "adam" else ("momentum_buffer",)),
            "param",
        )

    def _note_losses(self) -> None:
        """Only the last pipeline stage has any."""
        totals = torch.tensor([[trace.losses.sum(), len(trace.losses)] for trace in self._traces[:2]])
        dist.all_reduce(totals, group=host_group())
        for curve, loss in zip(self.curves.values(), (totals[:, 0] / totals[:, 1]).tolist(), strict=True):
            curve.append(loss if math.isfinite(loss) else None)
