"""The one table of what `enable()` changes in transformers and accelerate."""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

import transformers
from packaging.version import Version

from mindspeed_npu.compression.activations import ActivationStats
from mindspeed_npu.megatron.patching import Patch, wrap
from mindspeed_npu.megatron.protocols import Function

# Earlier releases refuse any experts_implementation but their own.
OLDEST = "5.7"


def table(
    stats: MutableMapping[object, ActivationStats], optimizer: bool, compress_optimizer: bool, compress_activation: bool
) -> Iterator[Patch]:
    if Version(transformers.__version__) < Version(OLDEST):
        raise ImportError(f"mindspeed_npu needs transformers {OLDEST} or later, not {transformers.__version__}")
    from transformers.integrations.moe import ExpertsInterface

    from mindspeed_npu.transformers.experts import experts_forward

    yield Patch(
        "ALL_EXPERTS_FUNCTIONS: mindspeed",
        "it is where experts_implementation is looked up",
        partial(_registered, ExpertsInterface._global_mapping, "mindspeed", lambda _: experts_forward),
    )
    # There is no Trainer without it.
    if not find_spec("accelerate"):
        return
    from transformers.trainer_optimizer import _OPTIMIZER_HANDLERS
    from transformers.training_args import OptimizerNames

    from mindspeed_npu.transformers import checkpoints, trainer

    for name in (OptimizerNames.ADAMW_TORCH, OptimizerNames.ADAMW_TORCH_FUSED) if optimizer else ():
        yield Patch(
            f"Trainer's optimizers: {name.value}",
            "one of the two is the default, and `optim` takes no new names",
            partial(_registered, _OPTIMIZER_HANDLERS, name, partial(trainer.choosing, compress_optimizer)),
        )
    yield wrap(
        "accelerate.optimizer:AcceleratedOptimizer",
        "__init__",
        trainer.without_round_trip,
        "it moves the state by a save and a load: 12 bytes a parameter, and under FSDP2 of the unsharded model",
    )
    yield wrap(
        "transformers.trainer:Trainer",
        "_save_optimizer_and_scheduler _load_optimizer_and_scheduler",
        checkpoints.through_the_host,
        "our state dict is a copy of the state, and a full card has no room for both",
    )
    renamed = "it saves most experts under other names than it loads, and goes on without them"
    yield wrap("transformers.trainer:Trainer", "_load_from_checkpoint", checkpoints.resuming, renamed)
    yield wrap("transformers.trainer:Trainer", "_load_best_model", checkpoints.loading_the_best, renamed)
    if compress_activation:
        yield wrap(
            "transformers.trainer:Trainer",
            "compute_loss_context_manager",
            partial(trainer.compressing, stats),
            "no callback runs around the forward pass",
        )


@contextmanager
def _registered(registry: dict[str, Function], key: str, make: Callable[[Any], Function]) -> Iterator[None]:
    """`make` is given the entry that it replaces, or None."""
    before = registry.get(key)
    registry[key] = make(before)
    try:
        yield
    finally:
        del registry[key]
        if before:
            registry[key] = before
