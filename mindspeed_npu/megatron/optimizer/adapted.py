"""What the adapted optimizers have in common."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.optimizer import ChainedOptimizer, MegatronOptimizer
from torch import Tensor

from mindspeed_npu.master_weights.moments import InPieces, plain_moment, stored_moment
from mindspeed_npu.master_weights.movable import Movable
from mindspeed_npu.master_weights.pieces import elements_of
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.optimizer import clipping, parking
from mindspeed_npu.megatron.optimizer.loading import Load, all_or_nothing
from mindspeed_npu.megatron.optimizer.masters import Masters, stand_in
from mindspeed_npu.megatron.optimizer.swapped import SwappedState
from mindspeed_npu.megatron.optimizer.ties import Ties
from mindspeed_npu.megatron.optimizer.update import is_plain_adam, is_unobserved, step_in_pieces

# Checkpoints are assembled here, so that saving and loading cost the device no more than a piece.
HOST = torch.device("cpu")


class _WithStep:
    """An inner optimizer with another `step`."""

    def __init__(self, inner: torch.optim.Optimizer, step: Callable[[], None]) -> None:
        self._inner, self.step = inner, step

    def __getattr__(self, name: str) -> object:
        return getattr(self._inner, name)


class Adapted(MegatronOptimizer):  # type: ignore[misc]
    """Megatron's step, with the inner optimizer's part wrapped.

    Masters are merged for that part alone. Clipping, the overflow check and the parameter gather all see weights.
    """

    optimizer: Any
    # The ranks that load a checkpoint together, unless all do.
    loaders: dist.ProcessGroup | None = None
    pending_clip = 1.0

    def adapt(self, options: Options) -> None:
        """Takes the place of a constructor."""
        self._options = options
        self._masters = SwappedState(self.optimizer, options) if options.swap_optimizer else Masters()
        # Else they stay in Megatron's main parameters.
        self._takes_masters = options.reuse_fp32_param or options.swap_optimizer
        self._ties = Ties(self._masters)
        if self._takes_masters:
            self._take_masters()
        if self._takes_masters or options.compress_optimizer:
            for main in self.get_parameters():
                # A model's own fp32 parameter stays what it is.
                if type(main) is Tensor:
                    parking.watch(main, self._follow)

    def _take_masters(self) -> None:
        """An fp32 model has none."""

    def _follow(self, main: Tensor, value: Tensor) -> Tensor:
        """What a trainer cannot see goes wherever it moves the main parameter. Returns that parameter's new data."""
        state = self.optimizer.state.get(main, {})
        state.update({name: each.to(value.device) for name, each in state.items() if isinstance(each, Movable)})
        if main not in self._masters:
            return value
        self._masters.move(main, value.device)
        return stand_in(main.shape, value.device)

    @cached_property
    def _elements(self) -> int:
        return elements_of(self.optimizer)

    def step(self) -> object:
        with clipping.stepping([self]):
            return super().step()

    def may_round_update(self) -> bool:
        return self._options.fused_adamw

    def clips_in_update(self, grads: Sequence[Tensor]) -> bool:
        """Whether these are its gradients, and nothing can read them before the update has clipped them."""
        if not self._options.fused_adamw or self._options.swap_optimizer or self.config.log_num_zeros_in_grad:
            return False
        own = [main.grad for main in self.get_parameters() if main.grad is not None]
        is_same = [grad.data_ptr() for grad in own] == [grad.data_ptr() for grad in grads]
        is_same = is_same and all(grad.is_contiguous() for grad in own)
        return is_same and clipping.is_stock(self) and is_unobserved(self.optimizer)

    def step_with_ready_grads(self) -> bool:
        inner = self.optimizer

        def step() -> None:
            self.optimizer = inner
            self._step_inner()

        self.optimizer = _WithStep(inner, step)
        try:
            return bool(super().step_with_ready_grads())
        finally:
            self.optimizer = inner

    def _step_inner(self) -> None:
        compressed, fused = self._options.compress_optimizer, self._options.fused_adamw
        self._ties.settle()
        inner, apart = self.optimizer, self._masters.apart
        in_pieces = compressed or fused or (bool(apart) and is_plain_adam(inner) and is_unobserved(inner))
        with self._masters.stepping(merge_all=not in_pieces):
            if isinstance(self._masters, SwappedState):
                self._masters.step(inner)
            elif in_pieces:
                step_in_pieces(inner, compressed, apart, fused, self.pending_clip)
            else:
                self.optimizer.step()

    def _plain(self, value: Any) -> Any:
        """A master or an entry of the state, as checkpoints hold it.

        Always a copy: a distributed checkpoint is read into it, and a failed read must not reach the optimizer.
        """
        if isinstance(value, Tensor) and value in self._masters:
            return self._ties.read(value)
        return plain_moment(value, HOST) if isinstance(value, Tensor | InPieces) else value

    def _stored_moment(self, main: Tensor, values: Tensor) -> Tensor | InPieces:
        if isinstance(self._masters, SwappedState):
            return self._masters.moment(main, values)
        return stored_moment(values, main.device, self._options.compress_optimizer, self._elements)

    def _reset_masters(self) -> None:
        self._ties.forget()
        self._masters.reset()

    def _write_master(self, main: Tensor, master: Tensor) -> None:
        if main in self._masters:
            self._ties.write(main, master)
        else:
            main.data.copy_(master)

    @contextmanager
    def _loading(self) -> Iterator[Load]:
        """Loading settings replaces references and no tensor's contents, so shallow copies are enough to undo it."""
        inner, scaler = self.optimizer, getattr(self, "grad_scaler", None)
        groups, state = inner.param_groups, inner.state
        entries = {main: dict(entry) for main, entry in state.items()}
        scaler_state = dict(vars(scaler)) if scaler else {}

        def undo() -> None:
            inner.param_groups, inner.state = groups, state
            state.clear()
            state.update(entries)
            if scaler:
                vars(scaler).update(scaler_state)

        with all_or_nothing(self.loaders) as load:
            load.undo.append(undo)
            yield load


class AdaptedChain(ChainedOptimizer):  # type: ignore[misc]
    """Loads all members or none."""

    loaders: dist.ProcessGroup | None = None

    def step(self) -> object:
        members = [each for each in self.chained_optimizers if isinstance(each, Adapted)]
        with clipping.stepping(members if clipping.is_stock(self) else []):
            return super().step()

    def load_state_dict(self, state_dict: object) -> None:
        with all_or_nothing(self.loaders):
            super().load_state_dict(state_dict)

    def load_parameter_state(self, filename: str, *, update_legacy_format: bool = False) -> None:
        with all_or_nothing(self.loaders):
            super().load_parameter_state(filename, update_legacy_format=update_legacy_format)
