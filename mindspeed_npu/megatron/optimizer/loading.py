"""A checkpoint is loaded on every rank or on none."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch.distributed as dist


@dataclass
class Load:
    """Until the ranks agree, a load may not communicate, and makes only changes that it can undo."""

    undo: list[Callable[[], object]] = field(default_factory=list)
    commit: list[Callable[[], object]] = field(default_factory=list)
    finish: list[Callable[[], object]] = field(default_factory=list)


current_load: ContextVar[Load | None] = ContextVar("current_load", default=None)


@contextmanager
def all_or_nothing(group: dist.ProcessGroup | None = None) -> Iterator[Load]:
    """A collective over `group`. If the body raises anywhere, all undo it and raise ValueError with the cause.

    Otherwise all run `commit` and then `finish`. A nested use joins the outer one, so chained optimizers load together.
    """
    if (outer := current_load.get()) is not None:
        yield outer
        return
    load, error = Load(), None
    token = current_load.set(load)
    try:
        yield load
    except Exception as raised:  # noqa: BLE001  Raised again below, once the other ranks know.
        error = raised
    finally:
        current_load.reset(token)

    ranks = dist.get_process_group_ranks(group) if group else range(dist.get_world_size())
    causes: list[str | None] = [None] * len(ranks)
    dist.all_gather_object(causes, None if error is None else f"{type(error).__name__}: {error}", group=group)
    for rank, cause in zip(ranks, causes, strict=True):
        if cause is not None:
            for undo in reversed(load.undo):
                undo()
            raise ValueError(f"the optimizer's state_dict was not loaded, since rank {rank} met {cause}") from error
    for action in (*load.commit, *load.finish):
        action()
