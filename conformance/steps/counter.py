"""Counts steps from 1. A step is all that runs up to and including the optimizers' `step()`, made or skipped.

Any number of optimizers may follow each other, so a step is known to be over only when the model runs again, or an
optimizer steps for the second time. Until an optimizer has stepped, the script may also update the weights itself.
"""

import sys
import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from conformance.steps import skipping
from conformance.steps.by_hand import UpdatesByHand
from mindspeed_npu.autograd.eager import eager

_HOOKED_STEP = Optimizer.profile_hook_step(id).__code__


@dataclass
class Update:
    """One `step()` of an optimizer that runs inside no other."""

    # None for an update by hand, which is told of only afterwards.
    optimizer: object
    # Whether a loss scaler decides on it.
    scaled: bool
    # Known afterwards. A fused optimizer decides on the device, and then this is a tensor there: not 0 for a skip.
    skipped: bool | Tensor = False
    # Of its step.
    is_first: bool = True
    # Of the gradients, if Megatron brought it to the host. Known afterwards.
    norm: float | None = None


class Listener:
    def before_update(self, update: Update) -> None:
        """The gradients are there, unless a closure is to make them. They may still be scaled."""

    def after_update(self, update: Update) -> None:
        """Another optimizer may follow in the same step."""

    def step_ends(self) -> None:
        """`Steps.step` is still the number of that step."""


class Steps:
    """Given the `models`, it passes over optimizers that have nothing to do with them."""

    def __init__(self, listener: Listener, models: Sequence[Module] = ()) -> None:
        self.step = 1
        # Until there are gradients or an optimizer, each call of the models is a step. Training starts at 1 again.
        self.inference = bool(models)
        self.scaler: GradScaler | None = None
        self._listener, self._models = listener, models
        self._stepped: set[int] = set()
        self._has_run = False
        self._update: Update | None = None
        self._depth = 0
        self._by_hand = UpdatesByHand(models)
        self._hooks = ExitStack()
        self._hooks.callback(self._by_hand.close)
        self._hooks.enter_context(register_optimizer_step_pre_hook(self._before_torch_step))
        self._hooks.enter_context(register_optimizer_step_post_hook(self._after_torch_step))
        self._hooks.callback(self._end_step)
        self._hooks.callback(self._notice_update_by_hand)
        self._hooks.callback(skipping.unfollow, self)
        skipping.follow(self)

    @property
    def finished(self) -> int:
        """The steps whose update has been made or skipped."""
        return 0 if self.inference else self.step - (not (self._stepped or self._by_hand.was_made()))

    def model_runs(self) -> None:
        """To be called when the model is. Recomputation and an optimizer's closure begin no step."""
        if torch._C._current_graph_task_id() != -1 or (self._update is not None and _running_torch_steps()):
            return
        self._notice_update_by_hand()
        self._by_hand.model_runs()
        if self._has_run and not (self._stepped or self.inference):
            return
        # An optimizer that raised has never reported its end.
        self._depth, self._update = 0, None
        if self.inference and is_training():
            self._begin_training()
        elif self._stepped or self._has_run:
            self._end_step()
        self._has_run = True
        skipping.wrap_new_classes()

    def enter(self, optimizer: object, scaled: bool) -> None:
        """A loss scaler's or Megatron's `step()` begins."""
        if not self._depth and not _running_torch_steps():
            self._begin(Update(optimizer, scaled, skipped=scaled and isinstance(optimizer, Optimizer)))
        self._depth += 1

    def leave(self, result: object) -> None:
        self._depth = max(self._depth - 1, 0)
        if not self._depth and self._update is not None and not _running_torch_steps():
            # Megatron's first result says whether the update was made.
            if isinstance(result, tuple) and not isinstance(self._update.optimizer, Optimizer):
                self._update.skipped = not result[0]
                self._update.norm = next((each for each in result[1:2] if isinstance(each, float)), None)
            self._finish()

    def close(self) -> None:
        self._hooks.close()
        self._models = ()

    def __enter__(self) -> "Steps":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @eager
    def _before_torch_step(self, optimizer: Optimizer, *_: object) -> None:
        if not self._depth and _running_torch_steps() <= 1:
            self._begin(Update(optimizer, scaled=False))
        elif self._update is not None and self._update.scaled:
            self._update.skipped = getattr(optimizer, "found_inf", False)

    @eager
    def _after_torch_step(self, *_: object) -> None:
        if not self._depth and _running_torch_steps() <= 1:
            self._finish()

    def _begin(self, update: Update) -> None:
        self._update = None
        has_gradients = self._has_run and not self.inference and id(update.optimizer) not in self._stepped
        if not has_gradients and self._is_foreign(update.optimizer):
            return
        if self.inference:
            self._begin_training()
        elif id(update.optimizer) in self._stepped:
            self._end_step()
        self._by_hand.close()
        update.is_first = not self._stepped
        self._stepped.add(id(update.optimizer))
        self._update = update
        self._listener.before_update(update)

    def _finish(self) -> None:
        update, self._update = self._update, None
        if update is not None:
            self._listener.after_update(update)

    def _notice_update_by_hand(self) -> None:
        if self._has_run and self._by_hand.was_made():
            self._stepped.add(id(None))
            self._listener.after_update(Update(None, scaled=False))

    def _is_foreign(self, optimizer: object) -> bool:
        """One that holds copies of the weights looks foreign too, so this counts only while the models are idle."""
        if not self._models or not isinstance(optimizer, Optimizer):
            return False
        held = {id(param) for group in optimizer.param_groups for param in group["params"]}
        return not any(id(param) in held for model in self._models for param in model.parameters())

    def _begin_training(self) -> None:
        self._end_step()
        self.step, self.inference = 1, False

    def _end_step(self) -> None:
        if self._has_run or self._stepped:
            self._listener.step_ends()
        if self._stepped or (self.inference and self._has_run):
            self.step += 1
        self._stepped.clear()
        self._has_run = False


def is_training() -> bool:
    """Whether backward can follow. A reentrant checkpoint turns gradients off, and forward-mode ones with them."""
    return torch.is_grad_enabled() or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _running_torch_steps() -> int:
    """Read from the stack, since no hook tells of a `step()` that raises. By name, as the compiler copies code."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return sum(code.co_name == _HOOKED_STEP.co_name and code.co_filename == _HOOKED_STEP.co_filename for code in codes)
