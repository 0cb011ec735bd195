"""Goes through the records of one launch. Each step is judged from MindSpeed's state, so no difference carries over."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from conformance.job.against import records, tokens
from conformance.job.against.launches import EVALUATION, RELOAD, SAVE, SKIP, START, TRAINING, Task
from conformance.job.against.passes import Batch
from conformance.job.against.processes import Crash
from conformance.job.against.records import Model, Record, Replayed, Seen
from conformance.job.against.symptom import Symptom
from conformance.job.against.updates import MASTER, State, Updates

# Stock's `replay`, on all of its ranks.
Replay = Callable[[Mapping[str, Tensor], Mapping[str, Tensor], Tensor, Sequence[Seen], bool], list[list[Replayed]]]
# No weight of the small model comes near this in a few steps. Stock could make nothing of such a model.
_ABSURD_WEIGHT = 16


@dataclass(frozen=True)
class Saved:
    checkpoint: Path
    weights: Tensor
    state: State | None


@dataclass
class Outcome:
    symptoms: list[Symptom] = field(default_factory=list)
    # The crash or the corruption after which nothing could be judged. It is the last symptom.
    stop: Symptom | None = None
    saved: Saved | None = None
    # Of MindSpeed and of stock, by step.
    losses: list[tuple[float, float]] = field(default_factory=list)
    worst_share: float = 0.0
    last_bits: int = 0
    updated_weights: int = 0
    # Whether an evaluation had no tensor that both sides hand on alike.
    is_blind: bool = False


class _Stop(Exception):
    pass


class Judge:
    """Without `replay`, it judges only weights and crashes."""

    def __init__(self, task: Task, stock: Model, fresh: Tensor, replay: Replay | None) -> None:
        self._task, self._stock, self._fresh, self._replay = task, stock, fresh, replay
        self._outcome, self._event, self._step = Outcome(), START, 0

    def judge(self, source: Saved | None, crash: Crash | None) -> Outcome:
        self._crash = crash
        try:
            self._start(source)
            for step in range(self._task.launch.first_step, self._task.launch.last_step + 1):
                self._step = step
                self._train()
                self._interrupt()
        except _Stop:
            self._outcome.stop = self._outcome.symptoms[-1]
        return self._outcome

    def _start(self, source: Saved | None) -> None:
        setups = self._read(records.SETUP)
        self._model = Model(self._task.job, setups)
        if odd := sorted(self._model.shapes.items() ^ self._stock.shapes.items()):
            lack = f"its model has other parameters than stock's, such as {odd[0][0]} {list(odd[0][1])}"
            self._crashed(Crash(lack, our_lack=lack))
        self._updates, flats = Updates(self._task.job, self._model), _flats(setups, "weights")
        self._weights = source.weights if source else self._model.whole(flats)
        self._note(self._updates.unequal(flats, self._weights, "the weights that were saved"), stops=True)
        self._state = source.state if source and not self._task.launch.weights_only else State({MASTER: self._weights})
        if not source:
            self._note(self._misinitialized(_flats(setups, "fresh")))
        self._event = TRAINING

    def _misinitialized(self, flats: Sequence[Tensor]) -> Symptom | None:
        """Random weights are not comparable, and the steps run on weights of ours."""
        expected = self._model.whole(flats)
        for theirs, stock in zip(*(self._model.by_key(each).values() for each in (expected, self._fresh)), strict=True):
            if stock.numel() > 1 and stock.min() == stock.max():
                theirs.copy_(stock)
        found = self._updates.unequal(flats, expected, "the constants that stock starts norms and biases at")
        return found and replace(found, cause="first weights", title="a new model starts from other weights")

    def _train(self) -> None:
        updates, step = self._updates, self._read(f"step {self._step}")
        self._note(updates.unequal(_flats(step, "weights"), self._weights, "the weights that it last had"), stops=True)
        gradients = self._model.whole(_flats(step, "gradients"))
        self._note(updates.unequal(_flats(step, "gradients"), gradients, "equal replicas", "gradient of "))
        self._pass(step, gradients)
        if not gradients.isfinite().all():
            self._note(
                updates.unequal(_flats(step, "gradients"), gradients.nan_to_num(), "finite", "gradient of "), True
            )
        is_skipped = self._step == self._task.launch.step_of(SKIP)
        self._event = SKIP if is_skipped else self._event
        update = self._read(f"update {self._step}")
        flats = _flats(update, "weights")
        if all(record.facts["taken"] for record in update) == is_skipped:
            texts = ("a step with an infinite gradient is skipped", "it was taken")
            texts = texts if is_skipped else ("a step with finite gradients is taken", "it was skipped")
            self._note(Symptom("taken", "the optimizer misjudges an overflow", *texts), stops=True)
        if is_skipped:
            self._note(updates.unequal(flats, self._weights, "no weight changes"), stops=True)
            return
        self._note(updates.gradient_norm(gradients, update))
        found: list[Symptom] = []
        if self._state:
            self._state, found = updates.judge(self._state, gradients, update)
            self._outcome.last_bits = updates.last_bits
            self._outcome.updated_weights += self._model.size
        self._weights = self._model.whole(flats)
        odd = updates.unequal(
            flats, self._weights.nan_to_num().clamp(-_ABSURD_WEIGHT, _ABSURD_WEIGHT), "equal replicas"
        )
        for symptom in found or filter(None, [odd]):
            self._note(symptom, stops=bool(odd))
        self._event = TRAINING

    def _interrupt(self) -> None:
        """What then goes wrong in the next step is held against the interruption."""
        for event in [event for event, step in self._task.launch.events if step == self._step and event != SKIP]:
            self._event = event
            found = self._read(event)
            if self._event == SAVE:
                self._outcome.saved = Saved(self._task.checkpoint, self._weights, self._state)
            elif self._event == EVALUATION:
                unchanged = self._updates.unequal(_flats(found, "weights"), self._weights, "the last step's weights")
                self._note(unchanged, stops=True)
                self._pass(found, None)
            elif self._event == RELOAD:
                self._weights = self._model.whole(_flats(found, "weights"))
                self._state = self._state and self._state.with_masters(self._weights)

    def _pass(self, found: Sequence[Record], gradients: Tensor | None) -> None:
        if not (replay := self._replay):
            return
        job, trains = self._task.job, gradients is not None
        rows = tokens.batch(job, self._task.seed, self._step) if trains else tokens.batch(job, self._task.seed + 1, 1)
        weights = {key: values.clone() for key, values in self._model.by_key(self._weights).items()}
        batch = Batch(
            self._model, self._stock, torch.float16 if job.dtype == "float16" else torch.bfloat16, found, gradients
        )
        for symptom in batch.judge(lambda biases, leaders: replay(weights, biases, rows, leaders, trains)):
            self._note(symptom)
        self._outcome.is_blind |= not batch.compared
        self._outcome.losses += [batch.losses] if trains else []
        if math.isfinite(batch.worst_share):
            self._outcome.worst_share = max(self._outcome.worst_share, batch.worst_share)

    def _read(self, name: str) -> list[Record]:
        if not (found := records.read(self._task.folder, name, self._task.job.world_size)):
            lack = f"the program left no record of its {name}"
            self._crashed(self._crash or Crash(lack, our_lack=lack))
        return found

    def _crashed(self, crash: Crash) -> None:
        cause = f"{crash.error.partition(':')[0]} at {crash.line}"
        self._note(
            Symptom(cause, "it stops", "it runs, as stock Megatron does", crash.error, crash.rank, crash=crash), True
        )

    def _note(self, symptom: Symptom | None, stops: bool = False) -> None:
        if symptom:
            self._outcome.symptoms.append(replace(symptom, event=self._event, step=self._step))
            if stops:
                raise _Stop


def _flats(found: Sequence[Record], name: str) -> list[Tensor]:
    return [record.tensors[name] for record in found]
