"""`conformance.watch`: connects the samplers to the observer hook, and them and the search for NaN to the steps."""

import atexit
import copy
import sys
from collections.abc import Callable
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import ClassVar

import torch

import mindspeed_npu
from conformance.live import counts
from conformance.live.archive import Archive
from conformance.live.inspector import Inspector
from conformance.live.nonfinite import Finder, Nonfinite
from conformance.live.operators import codec, experts, masters, norm_linear
from conformance.live.operators.replicas import Replicas
from conformance.live.schedule import Schedule
from conformance.locate.names import Model, chunks
from conformance.steps import Listener, Steps, Update, skipping
from mindspeed_npu.observers import Call

# These run only in a model's forward pass, so after an optimizer they begin the next step.
_OF_THE_MODEL = ("grouped_mlp", "norm_linear", "norm", "save_activation")


class Watch(Listener):
    """A running watch, and afterwards its results. All of them are this rank's; `print` shows them as a table."""

    _running: ClassVar["Watch | None"] = None
    _finder: Finder | None = None

    def __init__(self, every: int, folder: str | PathLike[str], record: bool, keep: int, model: Model | None) -> None:
        _require_count("every", every, least=1)
        _require_count("keep", keep, least=0)
        if not isinstance(folder, str | PathLike):
            raise TypeError(f"folder must be a path, not {type(folder).__name__}")
        if not isinstance(record, bool):
            raise TypeError(f"record must be True or False, not {record!r}")
        models = [] if model is None else chunks(model)
        if Watch._running is not None:
            Watch._running.stop()
        self._steps, self._archive = Steps(self, models), Archive(Path(folder).absolute(), keep)
        inspector = self._inspector = Inspector(Schedule(every, self._steps), self._archive, record)
        self._replicas = Replicas(inspector)
        self._samplers: dict[str, Callable[[Call], object]] = {
            **codec.RoundTrips(inspector).samplers(),
            **masters.samplers(inspector),
            **experts.samplers(inspector),
            **norm_linear.samplers(inspector),
            **self._replicas.samplers(),
            "optimizer_step": self._on_megatron_step,
        }
        with ExitStack() as hooks:
            hooks.enter_context(self._steps)
            self._finder = Finder(models, self._steps, inspector) if models else None
            hooks.enter_context(mindspeed_npu.observe(self._on_call))
            hooks.callback(atexit.unregister, atexit.register(self.stop))
            self._hooks = hooks.pop_all()
        Watch._running = self

    @property
    def steps(self) -> int:
        """The steps that have ended since watching began."""
        return self._steps.finished

    @property
    def first_nonfinite(self) -> Nonfinite | None:
        """Where a NaN or Inf first appeared in `model`, on any rank, up to now. Reading it waits for the device."""
        return self._finder.first() if self._finder else None

    @property
    def counts(self) -> dict[str, counts.Count]:
        """A snapshot of each operator's `calls`, `checks`, `mismatches`, `worst_share_of_bound` and `passed_over`."""
        with self._inspector.lock:
            self._replicas.compare()
            return copy.deepcopy(self._inspector.counts)

    @property
    def mismatches(self) -> int:
        return sum(count.mismatches for count in self.counts.values())

    @property
    def files(self) -> list[Path]:
        """The saved cases, oldest first."""
        return list(self._archive.files)

    def stop(self) -> None:
        """Ends the watch, if it still runs. Rank 0, and any rank that knows of a fault, prints its table."""
        if Watch._running is not self:
            return
        Watch._running = None
        self._hooks.close()
        if self._finder:
            self._finder.stop()
        with self._inspector.lock:
            self._replicas.finish()
            self._inspector.active = False
        if self._inspector.rank == 0 or self.mismatches or self.first_nonfinite:
            print(self, file=sys.stderr)

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __str__(self) -> str:
        now = self.counts
        checks, mismatches = (sum(getattr(count, name) for count in now.values()) for name in ("checks", "mismatches"))
        checked = f"checks {checks}, mismatches {mismatches}"
        if self._finder is None:
            found = [checked if checks else "NOTHING WAS CHECKED", "NaN AND Inf WERE NOT LOOKED FOR: pass model="]
        elif first := self.first_nonfinite:
            found = [f"FIRST {first}", *([checked] if mismatches else [])]
        else:
            found = [self._finder.all_clear, *([checked] if checks else [])]
        head = f"conformance.watch, rank {self._inspector.rank}: steps {self.steps}, {'; '.join(found)}"
        return "\n  ".join([head, *(self._finder.describe() if self._finder else []), *counts.describe(now)])

    def _on_call(self, call: Call) -> None:
        if sampler := self._samplers.get(call.operator):
            with self._inspector.lock:
                if call.operator in _OF_THE_MODEL and self._finder is None:
                    self._steps.model_runs()
                try:
                    sampler(call)
                except Exception:  # noqa: BLE001 - a failed check must not end an expensive run
                    message = f"a call of {call.operator} cannot be watched, and training goes on"
                    self._inspector.warn_once(call.operator, message, traceback=True)

    def _on_megatron_step(self, call: Call) -> None:
        """Megatron may have been imported after the watch began."""
        self._steps.enter(call.arguments["optimizer"], skipping.has_loss_scaler(call.arguments["optimizer"]))
        call.after(self._steps.leave)

    def before_update(self, update: Update) -> None:
        with self._inspector.lock:
            self._inspector.find_rank()
            if update.is_first and isinstance(update.optimizer, torch.optim.Optimizer):
                self._replicas.on_torch_step()
        if self._finder:
            self._finder.before_update(update)

    def after_update(self, update: Update) -> None:
        with self._inspector.lock:
            self._replicas.compare()
        if self._finder:
            self._finder.after_update(update)

    def step_ends(self) -> None:
        if self._finder:
            self._finder.step_ends()


def _require_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
