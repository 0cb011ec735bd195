"""A distributed checkpoint is read straight into the model. Under master reuse, that changes the masters too."""

from collections.abc import Iterable

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from mindspeed_npu.megatron.protocols import Function

_protected = WeakIdKeyDictionary()


def protect(weights: Iterable[Tensor]) -> None:
    """From now on, a read that fails leaves these weights as they were."""
    _protected.update(dict.fromkeys(weights))


def restoring_weights(load: Function) -> Function:
    def read(strategy: object, sharded_state_dict: object, *args: object, **kwargs: object) -> object:
        from megatron.core.dist_checkpointing.dict_utils import nested_values

        storages = {weight.untyped_storage() for weight in _protected}
        targets = (getattr(entry, "data", None) for entry in nested_values(sharded_state_dict))
        weights = [t.detach() for t in targets if isinstance(t, Tensor) and t.untyped_storage() in storages]
        copies = [weight.to("cpu", copy=True) for weight in weights]
        try:
            return load(strategy, sharded_state_dict, *args, **kwargs)
        except BaseException:  # torch's CheckpointException is no Exception.
            for weight, copy in zip(weights, copies, strict=True):
                weight.copy_(copy)
            raise

    return read
