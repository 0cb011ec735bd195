"""The gate: contracts that hold an implementation to `mindspeed_ref`, and the machinery that runs them.

Importing this package loads nothing else, because the emulated NPU has to be in place before torch is imported.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from os import PathLike

    from conformance.live.watcher import Watch
    from conformance.locate import Model
    from conformance.recording.recorder import Recorder

__all__ = ["record", "watch"]


def watch(
    every: int = 100,
    *,
    folder: str | PathLike[str] = "watch-cases",
    record: bool = False,
    keep: int = 2,
    model: Model | None = None,
) -> Watch:
    """Checks a sample of one live call of each optimized operator, and that replicas agree, every `every` steps.

    Given the `model`, or a list of its chunks, it also looks in every step for the `first_nonfinite` value there.

    A mismatch is logged and its case saved in `folder`, for `mindspeed-verify replay`; training goes on. `record` also
    saves cases that pass. A rank saves at most `keep` cases of each operator and verdict. Watching ends with the
    result's `stop()` or `with` block, with the next `watch()`, or with the process. See docs/verifying/watch.md.
    """
    from conformance.live.watcher import Watch

    return Watch(every, folder, record, keep, model)


def record(model: Model, folder: str | PathLike[str]) -> Recorder:
    """Keeps a fingerprint of each module's inputs, outputs and gradients, and of each weight, at every step.

    `mindspeed-verify compare` takes two such folders. Every rank calls this, with the same folder; one that holds a
    recording raises FileExistsError. `model` is any module, or a list of Megatron's chunks. Recording changes no
    result, and ends with the result's `stop()` or `with` block, or with the process. See docs/verifying/compare.md.
    """
    from conformance.recording.recorder import Recorder

    return Recorder(model, folder)
