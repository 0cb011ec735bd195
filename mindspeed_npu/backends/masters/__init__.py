"""Kernels on fp32 masters that are stored as a bf16 weight, a low half and a carry bit."""

from torch import Tensor

from mindspeed_npu.backends.dispatch import Kernel
from mindspeed_npu.backends.masters import many, portable
from mindspeed_npu.backends.masters.many import Run, Update
from mindspeed_npu.backends.masters.portable import CARRIES_PER_WORD, AdamWStep, guarded_adamw
from mindspeed_npu.observers import announce, conclude, is_observed, observed

split = observed("split_master", portable.split)(Kernel(portable.split))
merge = observed("merge_master", portable.merge)(Kernel(portable.merge))
adamw = observed("adamw", portable.adamw)(many.adamw)
_adamw_many = Kernel(many.adamw_many)


def adamw_many(update: Update) -> None:
    """Observers see a call of `adamw` for each run, so while there are any, an update must scale nothing."""
    runs = update.runs if is_observed() else ()
    calls = [announce("adamw", {**run._asdict(), "step": update.step}) for run in runs]
    _adamw_many(update)
    for call in calls:
        conclude(call, None)


def updates_in_place(weight: Tensor) -> bool:
    """Whether `adamw_many` takes runs on this device where they lie, with no temporaries."""
    return _adamw_many.backend_for(weight) != "portable"


__all__ = [
    "CARRIES_PER_WORD",
    "AdamWStep",
    "Run",
    "Update",
    "adamw",
    "adamw_many",
    "guarded_adamw",
    "merge",
    "split",
    "updates_in_place",
]
