"""The features inside transformers. Nothing is imported from it, and nothing changes, until `enable()`."""

from contextlib import ExitStack
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

if TYPE_CHECKING:
    from mindspeed_npu.compression.activations import ActivationStats

__all__ = ["activation_stats", "disable", "enable"]

_undo = ExitStack()
_stats: "WeakKeyDictionary[object, ActivationStats]" = WeakKeyDictionary()


def enable(*, optimizer: bool = True, compress_optimizer: bool = True, compress_activation: bool = True) -> None:
    """Registers `experts_implementation="mindspeed"`, and gives every `Trainer` our optimizer and compression.

    `optimizer` puts `MasterAdamW` in the place of Trainer's default `optim`, named or not, and of no other.
    `compress_optimizer` compresses its moments. `compress_activation` compresses what a training step saves.
    Each call replaces the earlier options. Without a transformers that fits, ImportError is raised.
    """
    options = {
        "optimizer": optimizer,
        "compress_optimizer": compress_optimizer,
        "compress_activation": compress_activation,
    }
    for name, value in options.items():
        if not isinstance(value, bool):
            raise ValueError(f"{name} must be True or False, got {value!r}")
    from mindspeed_npu.transformers.patches import table

    patches = list(table(_stats, **options))
    disable()
    with ExitStack() as undo:
        for patch in patches:
            undo.enter_context(patch.change())
        _undo.push(undo.pop_all())


def disable() -> None:
    """Undoes `enable()`. Optimizers that are built stay, and a model that asks for our experts no longer runs."""
    _undo.close()


def activation_stats(trainer: object) -> "ActivationStats | None":
    """The figures of the last microbatch that `trainer` compressed, if there was one."""
    return _stats.get(trainer)
