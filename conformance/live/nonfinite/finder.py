"""Finds the first NaN or Inf of a model, and tells of it once."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch.nn import Module

from conformance.live.inspector import Inspector, logger
from conformance.live.nonfinite.board import Board
from conformance.live.nonfinite.ledger import Ledger
from conformance.live.nonfinite.lookout import Lookout
from conformance.live.nonfinite.readings import Readings
from conformance.live.nonfinite.suspects import Nonfinite, Standing, Suspect, When, origin
from conformance.live.verdict import JudgingThread
from conformance.steps import Listener, Steps, Update

# For ranks that have yet to judge a step. Those that wait for this one in a collective never will.
PATIENCE_SECONDS = 5.0
_WAITS_IN_VAIN = 3
_POLL_SECONDS, _IDLE_SECONDS = 0.005, 0.25


class Finder(Listener):
    def __init__(self, chunks: list[Module], steps: Steps, inspector: Inspector) -> None:
        self._steps, self._inspector, self._board = steps, inspector, Board()
        self._passed_over: Counter[str] = Counter()
        self._readings = Readings(lambda reason: self._passed_over.update([reason]))
        self._ledger = Ledger(self._post)
        self._lookout = Lookout(chunks, steps, inspector, self._readings, self._ledger, self._guarded, self._pause)
        self._before_update = self._guarded(self._lookout.before_update)
        self._after_update = self._guarded(self._update_ends)
        self._logged: Suspect | None = None
        self._is_final = False
        # The last step that every rank can be expected to have reached.
        self._reached = When(False, 0)
        # Of this rank's newest suspect: its step, and how long the other ranks have to tell of theirs.
        self._unsettled: tuple[When, float] | None = None
        self._waits_in_vain: list[tuple[When, When]] = []
        self._stopped = threading.Event()
        self._board.join()
        threading.Thread(target=self._while_the_run_is_busy, name="conformance-watch", daemon=True).start()

    def first(self) -> Nonfinite | None:
        """Waits for this rank's device, and a limited time for the other ranks to judge the same step."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self._is_final:
            with self._inspector.lock:
                self._readings.send()
                self._readings.deliver(wait=True)
                found = self._origin()
                asked = (self._reached if found is None else found.when, self._reached)
                is_complete = self._board.others_have_judged(asked[0])
                was_in_vain = asked in self._waits_in_vain or len(self._waits_in_vain) >= _WAITS_IN_VAIN
                if is_complete or was_in_vain or time.monotonic() > deadline:
                    self._waits_in_vain = [] if is_complete else list({*self._waits_in_vain[:_WAITS_IN_VAIN], asked})
                    found = self._settle(asked[0], is_complete)
                    return None if found is None else found.found
            time.sleep(_POLL_SECONDS)
        return None if self._logged is None else self._logged.found

    def stop(self) -> None:
        self._stopped.set()
        self._lookout.close()
        self.first()
        with self._inspector.lock:
            self._board.end()

    def before_update(self, update: Update) -> None:
        self._before_update(update)

    def after_update(self, update: Update) -> None:
        self._after_update(update)

    def step_ends(self) -> None:
        with self._inspector.lock:
            self._lookout.step_ends()
            self._readings.then(self._ledger.step_ends)

    @property
    def all_clear(self) -> str:
        return "no NaN or Inf" if self._lookout.calls else "THE MODEL WAS NEVER SEEN RUNNING"

    def describe(self) -> list[str]:
        """What was taken for harmless, and what was not looked at."""
        ledger, lines = self._ledger, []
        if not self._lookout.calls:
            lines.append("only weights and gradients were looked at: of a compiled model, pass what torch.compile gave")
        if compiled := self._lookout.compiled:
            lines.append(f"seen from outside only, as it is compiled: {compiled[0] or 'the model'}")
        if ledger.skips or ledger.last_overflow:
            last = f"; the last overflow was {ledger.last_overflow}" if ledger.last_overflow else ""
            lines.append(f"steps that the loss scaler skipped: {ledger.skips}{last}")
        if ledger.masks:
            module, tensor = next(iter(ledger.masks))
            lines.append(
                f"-Inf taken for a mask: {len(ledger.masks)} tensors, first {tensor or 'weights'} in {module!r}"
            )
        if self._board.has_failed:
            lines.append("the other ranks could not be asked")
        return lines + [f"not looked at ({times}): {reason}" for reason, times in self._passed_over.items()]

    def _guarded(self, work: Callable[..., None]) -> Callable[..., None]:
        """`work` as the run may call it: outside any mode and the compiler, and never raising."""

        def run(*arguments: object) -> None:
            # An operator's check differentiates its formula in a thread of its own, while its caller holds the lock.
            if self._stopped.is_set() or self._is_final or isinstance(threading.current_thread(), JudgingThread):
                return
            try:
                with (
                    self._inspector.lock,
                    torch._C.DisableTorchFunction(),
                    torch._C._DisableTorchDispatch(),
                ):
                    work(*arguments)
            except Exception as error:  # noqa: BLE001 - a failed check must not end an expensive run
                self._passed_over[f"the look itself failed with {type(error).__name__}"] += 1
                self._inspector.warn_once("nonfinite", "a look for NaN itself failed, and training goes on", True)

        compiler: Any = torch.compiler  # annotated in some releases of torch only
        return cast(Callable[..., None], compiler.disable(run))

    def _update_ends(self, update: Update) -> None:
        try:
            self._lookout.after_update(update)
        finally:
            self._reach()

    def _pause(self) -> None:
        if self._steps.inference:
            self._reach()
        else:
            self._board.join()
            self._readings.send()
            self._poll()

    def _reach(self) -> None:
        self._board.join()
        self._reached = self._lookout.when
        self._readings.then(partial(self._board.has_judged, self._reached))
        self._readings.send()
        self._poll()

    def _while_the_run_is_busy(self) -> None:
        """The origin has to tell of itself even if it then waits for a rank that has died of its NaN."""
        poll = self._guarded(self._poll)
        while not (self._stopped.wait(_IDLE_SECONDS) or self._is_final):
            poll(_IDLE_SECONDS)

    def _poll(self, older_than: float = 0.0) -> None:
        self._readings.deliver(older_than=older_than)
        if self._unsettled is not None and not self._is_final:
            when, deadline = self._unsettled
            if (is_complete := self._board.others_have_judged(when)) or time.monotonic() > deadline:
                self._settle(when, is_complete)

    def _post(self, suspect: Suspect) -> None:
        self._board.join()
        self._board.post(suspect)
        if suspect.standing == Standing.ALARM:
            self._board.has_judged(suspect.when)
        if suspect.standing != Standing.SENT and self._unsettled is None:
            self._unsettled = suspect.when, time.monotonic() + PATIENCE_SECONDS

    def _origin(self) -> Suspect | None:
        """A rank that is ahead is not heard yet, so that all which ask after a step get the same answer."""
        now = self._lookout.when
        return origin(each for each in self._board.suspects() if each.when <= now or each in self._board.own)

    def _settle(self, asked: When, is_complete: bool) -> Suspect | None:
        """`is_complete` says whether the other ranks have judged the step that was `asked` about."""
        found = self._origin()
        if found is None or found.standing == Standing.ALARM:
            self._unsettled = None
        if found is not None and found.standing == Standing.ALARM and found.when <= asked:
            if self._logged is None or self._logged.found != found.found:
                logger.error("conformance.watch: FIRST %s", found.found)
            self._logged, self._is_final = found, is_complete
            if is_complete:
                self._board.has_judged(found.when)
        return found
