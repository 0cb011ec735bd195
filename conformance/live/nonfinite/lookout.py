"""Picks the tensors of a step that are looked at, and notes when."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.variable import Variable
from torch.distributed import ProcessGroup
from torch.nn import Module

from conformance.live.inspector import Inspector
from conformance.live.nonfinite.deferral import Deferral
from conformance.live.nonfinite.intercepts import Guard, intercept
from conformance.live.nonfinite.ledger import Ledger
from conformance.live.nonfinite.readings import Extremes, Reading, Readings
from conformance.live.nonfinite.sights import Callers, Stamp, is_altered, is_compiled, sight
from conformance.live.nonfinite.suspects import When
from conformance.live.nonfinite.weights import Part, Weights
from conformance.locate import (
    INPUT_GRADIENT,
    OUTPUT,
    OUTPUT_GRADIENT,
    Glance,
    Glances,
    Named,
    NamedParameter,
    Phase,
    graph,
    modules,
)
from conformance.locate.names import is_a
from conformance.steps import Steps, Update


class Lookout:
    """`on_pause` runs after each forward and each backward pass."""

    def __init__(
        self,
        chunks: list[Module],
        steps: Steps,
        inspector: Inspector,
        readings: Readings,
        ledger: Ledger,
        guarded: Guard,
        on_pause: Callable[[], None],
    ) -> None:
        self._steps, self._inspector, self._readings, self._ledger = steps, inspector, readings, ledger
        named = modules(chunks)
        self._callers, self._last = Callers(chunks), named[0]
        self._is_megatron = any(is_a(each.module, "TransformerBlock") for each in named)
        self._scales_loss = self._is_megatron and any(_is_fp16(each.module) for each in named if not each.name)
        self.compiled = [each.local for each in named if is_compiled(each)]
        self.calls = 0
        self._calls_before_step = self._collectives = self._moment = self._stage = 0
        self._event: tuple[int, str | None] = 0, None
        self._in_forward = self._awaits_backward = False
        self._was_clipped = self._has_gradients = self._tells_norm = False
        self._deferral = Deferral((each.module for each in named), self._look_at_tap)
        self._parts: list[Part] = []
        self._loss: Tensor | None = None
        self._on_pause, self._after_backward = on_pause, guarded(self._backward_ends)
        self._begin_call = guarded(self._call_begins)
        self._weights = Weights(named, guarded, self._on_gradient)
        with ExitStack() as hooks:
            self._taps = Glances(chunks, guarded(self._on_tap), self._on_call, guarded(self._call_ends))
            hooks.enter_context(self._taps)
            hooks.enter_context(intercept(self, guarded))
            hooks.callback(self._weights.release)
            self._hooks = hooks.pop_all()

    @property
    def when(self) -> When:
        return When(not self._steps.inference, self._steps.step)

    def close(self) -> None:
        """Lets go of the model too, since a watch is kept for its results."""
        self._hooks.close()
        del self._callers, self._last, self._parts, self._deferral

    def step_ends(self) -> None:
        self._calls_before_step, self._collectives, self._moment = self.calls, 0, 0
        self._was_clipped = False
        self._taps.next_step()

    def before_update(self, update: Update) -> None:
        if update.is_first and not self._has_run():
            self._weights.refresh()
        self._scales_loss |= update.scaled
        self._readings.forget()
        self._parts = self._weights.updated_by(update.optimizer)
        if not (self._was_clipped or self._tells_norm):
            self._look_at_gradients(self._parts, only_changed=True)

    def after_update(self, update: Update) -> None:
        self._readings.forget()
        if update.optimizer is None:
            self._parts = self._weights.updated_by(None)
        # By a norm on the host, Megatron's clipping spreads no NaN, so the look could wait for that norm.
        if self._tells_norm and not (update.norm and math.isfinite(update.norm)):
            self._look_at_gradients(self._parts, only_changed=True)
        self._tells_norm = bool(update.norm)
        if update.scaled and update.skipped is not False:
            flag = torch.tensor(1, device="cpu") if update.skipped is True else update.skipped
            if reading := self._readings.take(torch.where(flag != 0, math.inf, 0.0)):
                self._readings.then(self._ledger.update_was_skipped, reading)
        for part in self._parts if update.skipped is not True else ():
            self._look(part.cut(part.of.parameter), Phase.UPDATE, part.of.owner, part.of.name)
        self._readings.then(self._ledger.update_ends)

    def on_loss(self, loss: Tensor | None) -> None:
        """It is looked at once backward reaches the model, since it may be another model's."""
        if not graph.in_backward():
            self._loss = loss.detach() if loss is not None and loss.numel() == 1 else None

    def on_clip(self, norm: Tensor) -> None:
        """Clipping spreads a NaN over all gradients, and makes none from finite ones."""
        self._readings.forget()
        self._was_clipped = self._has_run()
        if self._was_clipped and not self._has_gradients and (not norm.is_cpu or self._readings.take(norm)):
            self._has_gradients = True
            self._look_at_gradients(self._weights.updated_by(None), only_changed=False)

    def on_collective(self, inputs: list[Tensor]) -> None:
        self._deferral.catch_up()
        if self._in_forward or (graph.in_backward() and self._has_run()):
            phase = Phase.BACKWARD if graph.in_backward() else Phase.FORWARD
            for tensor in inputs:
                if reading := self._readings.take(tensor):
                    sent = sight(self._stamp(tensor), phase, self._last, "")
                    self._readings.then(partial(self._ledger.see_sent, sent), reading)
            self._collectives += 1
        self._readings.forget()

    def on_point_to_point(self, group: ProcessGroup) -> None:
        """Outside Megatron, this is the only sign of a pipeline. Its stages are taken to follow its ranks."""
        if not (self._is_megatron or self._in_forward or graph.in_backward()):
            self._stage = group.rank()
        self._readings.forget()

    def _on_call(self) -> None:
        # Unguarded, since steps are counted on after a finding.
        self._steps.model_runs()
        self._begin_call()

    def _call_begins(self) -> None:
        self._readings.forget()
        self._inspector.find_rank()
        if not self.calls or not (self._has_run() or self._steps.inference):
            self._weights.refresh()
        # Megatron may still be gathering its weights.
        for each in () if self.calls or self._is_megatron else self._weights.all.values():
            self._look(each.parameter, Phase.WEIGHTS, each.owner, f"{each.name}, from the start")
        self.calls += 1
        self._was_clipped = self._has_gradients = False
        self._in_forward, self._awaits_backward, self._loss = True, False, None

    def _call_ends(self) -> None:
        self._in_forward = False
        self._deferral.end_turn()
        self._on_pause()

    def _on_tap(self, tap: Glance, tensor: Tensor) -> None:
        module, kind, self._last = tap.owner.module, tap.kind, tap.owner
        self._callers.have_run.add(id(module))
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return
        is_result = kind in (OUTPUT, INPUT_GRADIENT)
        self._deferral.precedes(tap, is_result)
        if tap.phase == Phase.BACKWARD:
            self._await_backward()
        if self._event != (id(module), kind):
            self._moment, self._event = self._moment + 1, (id(module), kind)
        if is_result or not self._deferral.holds(tap, tensor, self._moment):
            self._look_at_tap(tap, tensor, self._moment)

    def _look_at_tap(self, tap: Glance, tensor: Tensor, moment: int) -> None:
        module, kind = tap.owner.module, tap.kind
        altered = is_altered(module) if kind == OUTPUT else kind == OUTPUT_GRADIENT and bool(module._backward_pre_hooks)
        if altered:
            self._readings.forget()
        if reading := self._take(tensor):
            seen = partial(self._callers.sight, self._stamp(tensor, altered)._replace(moment=moment), tap)
            self._readings.then(lambda extremes: self._ledger.see(seen(), extremes), reading)

    def _on_gradient(self, each: NamedParameter, grad: Tensor) -> None:
        if self._has_run() and graph.in_backward():
            self._await_backward()
            self._moment += 1
            if reading := self._take(grad):
                stamp = self._stamp(grad, bool(each.parameter._backward_hooks))
                seen = partial(self._callers.sight_of_gradient, stamp, each)
                self._readings.then(lambda extremes: self._ledger.see(seen(), extremes), reading)

    def _await_backward(self) -> None:
        if not self._awaits_backward:
            self._awaits_backward = True
            engine: Any = Variable._execution_engine
            engine.queue_callback(self._after_backward)
        if self._loss is not None:
            loss, self._loss, self._moment = self._loss, None, self._moment + 1
            if reading := self._readings.take(loss):
                self._readings.then(partial(self._see_loss, self._stamp(loss), self._callers.root(self._last)), reading)

    def _backward_ends(self) -> None:
        self._awaits_backward = False
        self._deferral.end_turn()
        self._on_pause()

    def _take(self, tensor: Tensor) -> Reading | None:
        if reading := self._readings.take(tensor):
            self._deferral.catch_up()
        return reading

    def _look_at_gradients(self, parts: list[Part], only_changed: bool) -> None:
        for each, grad in self._weights.gradients(parts, only_changed):
            self._look(grad, Phase.GRADIENTS, each.owner, f"gradient of {each.name}")

    def _look(self, tensor: Tensor, phase: Phase, owner: Named, name: str) -> None:
        self._moment += 1
        if reading := self._readings.take(tensor):
            stamp = self._stamp(tensor)
            self._readings.then(lambda extremes: self._ledger.see(sight(stamp, phase, owner, name), extremes), reading)

    def _see_loss(self, stamp: Stamp, root: Named, extremes: Extremes) -> None:
        """Scaling can make a finite loss infinite, but not NaN."""
        phase = Phase.BACKWARD if stamp.has_scaler and not math.isnan(extremes[0]) else Phase.FORWARD
        self._ledger.see(sight(stamp, phase, root, "the loss")._replace(is_mask=False), extremes)

    def _stamp(self, tensor: Tensor, altered: bool = False) -> Stamp:
        place = self.when, self._inspector.rank, self.calls, self._stage, self._collectives, self._moment
        return Stamp(*place, self._scales_loss or self._steps.scaler is not None, tensor.dtype, altered)

    def _has_run(self) -> bool:
        return self.calls > self._calls_before_step


def _is_fp16(module: Module) -> bool:
    return bool(getattr(getattr(module, "config", None), "fp16", False))
