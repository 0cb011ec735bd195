"""The runs of the training program that take a job through what real runs meet. Nothing here imports torch."""

from dataclasses import dataclass
from pathlib import Path

from conformance.job.spec import Spec

START, TRAINING, SAVE, EVALUATION = "start", "training", "save", "evaluation"
RELOAD, SKIP = "reload of weights", "skipped step"
# A power of two, so that it changes no bit and must still be undone.
_LOSS_SCALE = 8


@dataclass(frozen=True)
class Launch:
    name: str
    last_step: int
    # Pairs of SAVE, EVALUATION, RELOAD or SKIP and a step. A skip is that step, and the others follow it.
    events: tuple[tuple[str, int], ...] = ()
    # The launch whose checkpoint it loads.
    source: "Launch | None" = None
    weights_only: bool = False
    # Whether it runs without the features that store the optimizer's state their own way.
    is_plain: bool = False

    def step_of(self, event: str) -> int:
        """0 if the launch has no such event."""
        return dict(self.events).get(event, 0)

    @property
    def first_step(self) -> int:
        return self.source.step_of(SAVE) + 1 if self.source and not self.weights_only else 1

    def loss_scale(self, job: Spec) -> int:
        """Megatron skips steps only under a scale, and a dynamic one starts so high that it skips them all."""
        return _LOSS_SCALE if self.step_of(SKIP) or job.dtype == "float16" else 1

    def words(self, job: Spec, save: Path, load: Path | None) -> list[str]:
        evaluated, saved, scale = self.step_of(EVALUATION), self.step_of(SAVE), self.loss_scale(job)
        words = ["--eval-iters", "1", "--eval-interval", str(evaluated)] if evaluated else []
        words += ["--save", str(save), "--save-interval", str(saved)] if saved else []
        words += ["--load", str(load)] if load else []
        words += ["--finetune"] if self.weights_only else []
        return words + (["--loss-scale", str(scale)] if scale > 1 else [])


# Two steps in a row come first, since a save or an evaluation completes what would overlap the next step.
FIRST = Launch(TRAINING, 5, ((SAVE, 2), (EVALUATION, 3), (RELOAD, 4)))
# Many ranks make each step dear, and a layout of few has been through FIRST.
BRIEF = Launch(TRAINING, 3, ((EVALUATION, 2), (SAVE, 2)))
# These two end with their save.
SAVING = Launch(TRAINING, 2, ((SAVE, 2),))
PLAIN = Launch("training without the features", 1, ((SAVE, 1),), is_plain=True)
SKIPPING = Launch(SKIP, 3, ((SKIP, 2),))
LOADING = (
    Launch("resume", 3, source=SAVING),
    Launch("start from weights alone", 1, source=SAVING, weights_only=True),
    Launch("resume from a checkpoint written without the features", 2, source=PLAIN),
    Launch("start from weights written without the features", 1, source=PLAIN, weights_only=True),
)


@dataclass(frozen=True)
class Task:
    """One launch, as its ranks get it."""

    launch: Launch
    job: Spec
    seed: int
    # The small job's flags, which decide what MindSpeed patches.
    flags: tuple[str, ...]
    folder: Path
    load: Path | None

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint"

    @property
    def words(self) -> list[str]:
        return [*self.flags, *self.launch.words(self.job, self.checkpoint, self.load)]


def learning_rate(job: Spec) -> float:
    """High, so that every update shows. Not so high that a router soon leaves a rank without tokens."""
    return 1e-3 if job.experts else 1e-2


def microbatches(job: Spec) -> int:
    """Enough to fill any pipeline schedule: one that runs both ways has two chunks on a rank."""
    return max(job.pp * (2 if "schedules_method" in job.other_arguments else 1), 2)


def global_batch_size(job: Spec) -> int:
    return microbatches(job) * job.microbatch_size * job.dp // job.cp
