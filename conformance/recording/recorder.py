"""`conformance.record`: takes a fingerprint at each tap, and of the parameters around each update."""

import atexit
import logging
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import wraps
from os import PathLike
from pathlib import Path
from typing import Concatenate, NamedTuple, ParamSpec

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy

from conformance import emulator
from conformance.locate import Layout, Model, Phase, Piece, Placement, Tap, Taps, modules, parameters
from conformance.locate.names import chunks, is_a, joined
from conformance.recording import conditions
from conformance.recording.by_hand import ByHand
from conformance.recording.draft import EMPTY, Draft, Parcel
from conformance.recording.fingerprint import Fingerprinter
from conformance.recording.frames import EVALUATION, INFERENCE, TRAINING, UNSEEN, UPDATED, Entry, Frame, Place
from conformance.recording.writer import Header, Writer
from conformance.steps import Listener, Steps, Update

P = ParamSpec("P")

_log = logging.getLogger("conformance.record")
# Of one module in one microbatch. A recurrent cell may run thousands of times.
_MOST_CALLS = 64


def _guarded(method: Callable[Concatenate["Recorder", P], None]) -> Callable[Concatenate["Recorder", P], None]:
    @wraps(method)
    def run(self: "Recorder", /, *args: P.args, **kwargs: P.kwargs) -> None:
        try:
            if not self.failed:
                method(self, *args, **kwargs)
        except Exception:  # noqa: BLE001 - that must not end an expensive run
            self.failed = True
            _log.exception("recording to %s stops here, and training goes on", self.path)

    return run


class _Taken(NamedTuple):
    # The entry goes with the tensor, whose id may then be used again.
    tensor: "weakref.ref[Tensor]"
    state: tuple[int, int, int]
    print: Tensor


class Recorder(Listener):
    """A running recording. `path` is this rank's file, and `failed` says whether it had to stop early."""

    def __init__(self, model: Model, folder: str | PathLike[str]) -> None:
        named, owned = modules(model), parameters(model)
        self._layout, self._fingerprinter, self._draws = Layout(model), Fingerprinter(), conditions.Draws()
        known = [each for each in owned if not is_lazy(each.parameter)]
        self._device = next((each.parameter.device for each in owned), torch.device("cpu"))
        self._has_convolutions = any(is_a(each.module, "_ConvNd", "RNNBase") for each in named)
        header = Header(
            self._device.type + " (emulated)" * bool(self._device.type == "npu" and emulator.active_chip()),
            str(torch.__version__),
            {
                each.name: [type(each.module).__name__, *dict(each.module.named_parameters(recurse=False))]
                for each in named
            },
            [joined(each.owner.name, each.name) for each in owned if not each.parameter.requires_grad],
        )
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self._writer = Writer(Path(folder), rank, ranks, header, sum(each.parameter.numel() for each in known))
        self.path, self.failed = self._writer.path, False

        self._training, self._evaluation, self._parcels = Draft(), Draft(), deque[Parcel]()
        self._taken: dict[int, _Taken] = {}
        self._arithmetic: set[str] = set()
        self._scaled = self._has_weights = self._has_gradients = self._ran_backward = self._was_interrupted = False
        # The name of the last one that stepped. Until one has, the script may be updating the weights itself.
        self._optimizer = ""
        self._by_hand = ByHand([each.parameter for each in owned], self._after_backward)
        self._hooks = ExitStack()
        self._hooks.callback(self._finish)
        self._taps = self._hooks.enter_context(Taps(model, self._on_tap, on_call=self._on_call))
        self._steps = self._hooks.enter_context(Steps(self, chunks(model)))
        self._hooks.callback(atexit.unregister, atexit.register(self.stop))

    def stop(self) -> None:
        """Writes the last step. The end of the `with` block, or of the process, does the same."""
        self._hooks.close()

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._was_interrupted = kind not in (None, SystemExit)
        self.stop()

    @_guarded
    def before_update(self, update: Update) -> None:
        self._scaled |= update.scaled
        if not self._optimizer:
            self._has_weights = self._has_gradients = False
        self._optimizer = type(update.optimizer).__name__
        if update.is_first:
            self._take_weights()
            # Otherwise a closure is yet to make them.
            if self._ran_backward:
                self._take_gradients()

    @_guarded
    def after_update(self, update: Update) -> None:
        if self._steps.step == 1 and not self._training.microbatches and not self._evaluation:
            _log.warning("%s gets no module's output of step 1: %s", self.path, UNSEEN)
        self._take_gradients()
        self._take(self._training, Phase.UPDATE, (_updated(piece) for piece in self._layout.weights()))

    @_guarded
    def step_ends(self) -> None:
        step, is_inference = self._steps.step, self._steps.inference
        # Half a step would pass for one that lost its gradients.
        if self._was_interrupted and self._steps.finished < step:
            self._training = Draft()
        if is_inference and step == 1:
            self._take(self._evaluation, Phase.WEIGHTS, self._layout.weights())
        if self._training:
            self._take_weights()
            self._take_gradients()
        ran = [point for _, points in self._layout.sequences(self._taps.sequences()) for point in points]
        for draft, kind in ((self._evaluation, INFERENCE if is_inference else EVALUATION), (self._training, TRAINING)):
            if draft:
                frame = Frame(
                    step, kind, self._layout.key, 0, sorted(self._arithmetic), self._scaled, self._optimizer, [], EMPTY
                )
                self._parcels.append(draft.send(ran, frame))
        self._training, self._evaluation = Draft(), Draft()
        self._has_weights = self._has_gradients = self._ran_backward = False
        self._taken.clear()
        self._taps.next_step()
        self._write()

    @_guarded
    def _on_call(self) -> None:
        self._steps.model_runs()
        self._draws.next_microbatch()
        self._arithmetic |= conditions.arithmetic(self._device, self._has_convolutions)
        self._write()

    @_guarded
    def _on_tap(self, tap: Tap, tensor: Tensor) -> None:
        if tap.point.call >= _MOST_CALLS or tensor.is_nested or tensor.is_meta:
            return
        if (piece := self._layout.of_tap(tap, tensor)) is None:
            return
        point, values, placement = piece
        draft = self._evaluation if tap.evaluating else self._training
        draft.microbatches = max(draft.microbatches, tap.microbatch + 1)
        if point.phase == Phase.BACKWARD:
            self._ran_backward = True
            if not self._optimizer:
                self._by_hand.backward_runs()
        random = self._draws.since_last(values.device) if point.phase <= Phase.FORWARD else 0
        print_ = self._of_activation(tensor, values, placement, tap.microbatch) if values.numel() else None
        draft.add(_entry(piece, tap.owner.stage, tensor.requires_grad, random), print_)

    @_guarded
    def _after_backward(self) -> None:
        self._has_gradients = False
        self._take_weights()
        self._take_gradients()

    def _of_activation(self, tensor: Tensor, values: Tensor, placement: Placement | None, microbatch: int) -> Tensor:
        """One module's output is the next one's input, and is read once."""
        if tensor.is_inference():
            return self._fingerprinter.of_activation(values, placement, microbatch)
        key, state = id(tensor), (tensor._version, microbatch, id(placement))
        taken = self._taken.get(key)
        if taken is None or taken.state != state:
            print_ = self._fingerprinter.of_activation(values, placement, microbatch)
            taken = self._taken[key] = _Taken(weakref.ref(tensor, lambda _: self._taken.pop(key, None)), state, print_)
        return taken.print

    def _take_weights(self) -> None:
        if not self._has_weights:
            self._has_weights = True
            self._take(self._training, Phase.WEIGHTS, self._layout.weights())

    def _take_gradients(self) -> None:
        if not self._has_gradients:
            self._has_gradients = True
            self._take(self._training, Phase.GRADIENTS, self._layout.gradients())

    def _take(self, draft: Draft, phase: Phase, pieces: Iterator[Piece]) -> None:
        draft.forget(phase)
        with torch.no_grad(), torch._C._DisableAutocast():
            for piece in pieces:
                if piece.placement is not None and not piece.values.is_meta:
                    draft.add(_entry(piece), self._fingerprinter.of_parameter(piece.values, piece.placement))

    def _write(self) -> None:
        while self._parcels and self._parcels[0].has_arrived():
            self._writer.write(self._parcels.popleft().open())

    @_guarded
    def _write_the_rest(self) -> None:
        while self._parcels:
            self._writer.write(self._parcels.popleft().open())
        if not self._was_interrupted:
            self._writer.finish()

    def _finish(self) -> None:
        self._write_the_rest()
        # Everything was flushed, or its loss has been logged.
        with suppress(OSError):
            self._writer.close()


def _updated(piece: Piece) -> Piece:
    return piece._replace(point=piece.point._replace(phase=Phase.UPDATE, tensor=UPDATED + piece.point.tensor))


def _entry(piece: Piece, stage: int = 0, tracked: bool = False, random: int = 0) -> Entry:
    point, values, placement = piece
    dtype, columns = conditions.name_of(values.dtype), values.shape[-1] if values.dim() > 1 else 1
    if placement is None:
        return Entry(Place(point, stage, dtype, tracked, columns, None, "", False, 1.0), 0, values.numel(), 0, random)
    shape, _, axis, name, partial, scale = placement
    place = Place(point, stage, dtype, tracked, columns, shape, name, partial, float(scale))
    return Entry(place, 0, values.numel(), 1 if axis is None else values.shape[axis], random)
