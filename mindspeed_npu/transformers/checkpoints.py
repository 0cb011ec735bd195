"""How `Trainer` saves and loads: the optimizer through the host, stock's state as well as ours, and every weight."""

import copy
import inspect
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import default_planner
from torch.distributed.checkpoint.metadata import Metadata
from transformers import PreTrainedModel, Trainer

from mindspeed_npu.master_weights import MasterAdamW
from mindspeed_npu.master_weights.entries import copying_to_host
from mindspeed_npu.megatron.patching import instead
from mindspeed_npu.megatron.protocols import Function


def through_the_host(save_or_load: Function) -> Function:
    def run(self: Trainer, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(getattr(self.optimizer, "optimizer", self.optimizer), MasterAdamW):
            return save_or_load(self, *args, **kwargs)
        # FSDP's files are read on the host already, and not all by their path.
        if self.is_fsdp_enabled:
            loading = instead(default_planner, DefaultLoadPlanner=_MastersAreOptional)
        else:
            loading = instead(torch, load=partial(_mapped, torch.load))
        with copying_to_host(), loading:
            return save_or_load(self, *args, **kwargs)

    return run


def _mapped(load: Function, file: object, **options: Any) -> Any:
    """The ranks of one machine share the file's pages."""
    return load(file, **options | {"map_location": "cpu", "mmap": True})


class _MastersAreOptional(default_planner.DefaultLoadPlanner):
    """Stock's folder has none. `allow_partial_load` would pass over missing moments too."""

    def set_up_planner(self, state_dict: Any, metadata: Metadata | None = None, is_coordinator: bool = False) -> None:
        super().set_up_planner(state_dict, metadata, is_coordinator)
        saved = metadata.state_dict_metadata if metadata else {}
        self.state_dict = {
            key: to for key, to in self.state_dict.items() if key in saved or not key.endswith(".master")
        }


class _Keys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def resuming(load: Function) -> Function:
    def run(self: Trainer, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        _load_whole(self, resume_from_checkpoint, partial(load, self, resume_from_checkpoint, *args, **kwargs))

    return run


def loading_the_best(load: Function) -> Function:
    return lambda self: _load_whole(self, self.state.best_model_checkpoint, partial(load, self))


def _load_whole(trainer: Trainer, folder: str, load: Callable[[], object]) -> None:
    """Trainer tells which keys it has missed only to the method that warns of them."""
    warn = trainer._issue_warnings_after_load
    vars(trainer)["_issue_warnings_after_load"] = lambda keys: warn(_load_renamed(trainer.model, folder, keys))
    try:
        load()
    finally:
        del trainer._issue_warnings_after_load


def _load_renamed(model: Any, folder: str, keys: _Keys) -> _Keys:
    """`save_pretrained` renames and splits some weights, which only `from_pretrained` undoes. Returns what is left."""
    trained = {name: param.dtype for name, param in model.named_parameters() if param.requires_grad}
    dtypes = [trained[name] for name in keys.missing_keys if name in trained]
    if not (dtypes and keys.unexpected_keys and isinstance(model, PreTrainedModel)):
        return keys
    kind: Any = next(filter(_needs_only_a_config, type(model).__mro__))
    saved, report = kind.from_pretrained(
        folder,
        config=copy.deepcopy(model.config),
        dtype=reduce(torch.promote_types, dtypes),
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    unread = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    # A tied weight is missing too, but has been loaded under its other name, perhaps in a wider dtype.
    aliases = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    wanted = set(keys.missing_keys) - unread - aliases
    found = {name: weight for name, weight in saved.state_dict().items() if name in wanted}
    model.load_state_dict(found, strict=False)
    unused = [name for name in keys.unexpected_keys if name in report["unexpected_keys"]]
    return _Keys([name for name in keys.missing_keys if name not in found], unused)


def _needs_only_a_config(kind: Any) -> bool:
    """A user's subclass may need more, and its base has the renamed weights."""
    try:
        inspect.signature(kind).bind("config")
    except TypeError:
        return False
    return issubclass(kind, PreTrainedModel)
