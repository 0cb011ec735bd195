"""A training run as plain data, which Hypothesis can draw and a rank can be sent."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any

import torch


class _Brief:
    """Prints only what differs from the defaults, so that a failing case can be read."""

    def __repr__(self: Any) -> str:
        defaults = {f.name: f.default if f.default_factory is MISSING else f.default_factory() for f in fields(self)}
        changed = [f"{name}={getattr(self, name)!r}" for name in defaults if getattr(self, name) != defaults[name]]
        return f"{type(self).__name__}({', '.join(changed)})"


@dataclass(frozen=True, repr=False)
class Layout(_Brief):
    """Parallel sizes. The ranks that are left over are data-parallel."""

    tp: int = 1
    pp: int = 1
    virtual_stages: int = 1
    ep: int = 1
    # None: as `tp`.
    expert_tp: int | None = None
    cp: int = 1
    # So many neighbouring data-parallel ranks get the same data, as the ranks that share a sequence do.
    replicas: int = 1
    # It takes effect where `tp` is above 1.
    sequence_parallel: bool = True


@dataclass(frozen=True, repr=False)
class Model(_Brief):
    layers: int = 2
    hidden: int = 32
    heads: int = 4
    ffn: int = 48
    # 0: a dense model.
    experts: int = 0
    dispatcher: str = "alltoall"
    norm: str = "RMSNorm"
    # "swiglu", "geglu", "gelu" or "squared_relu"
    activation: str = "swiglu"
    bias: bool = False
    dropout: float = 0.0
    tied_embeddings: bool = True
    vocabulary: int = 64
    # Whole, before context or sequence parallelism splits it.
    sequence: int = 16
    # Each row holds several documents, which do not see each other.
    packed: bool = False
    dtype: torch.dtype = torch.bfloat16
    # A parameter is frozen if its key in a checkpoint contains one of these.
    frozen: tuple[str, ...] = ()
    # Further keywords of TransformerConfig and of GPTModel; they win.
    config: Mapping[str, Any] = field(default_factory=dict)
    gpt: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class Run(_Brief):
    layout: Layout = Layout()
    model: Model = field(default_factory=Model)
    # The keywords of `mindspeed_npu.enable`. With none, this is stock Megatron.
    options: Mapping[str, Any] = field(default_factory=dict)
    # "adam", or "sgd", which Megatron allows only where `distributed` is off.
    optimizer: str = "adam"
    distributed: bool = True
    # Both the gradient reduction and, with the distributed optimizer, the parameter gather.
    overlap: bool = False
    # In elements. Megatron cuts buckets only under `overlap` or `overlap_grad_reduce`.
    bucket_size: int | None = None
    microbatches: int = 2
    microbatch_size: int = 2
    seed: int = 0
    # A packed row comes with the mask that stock attention takes, in place of the numbers of its documents.
    dense_masks: bool = False
    # Further keywords of DistributedDataParallelConfig and of OptimizerConfig; they win.
    ddp_config: Mapping[str, Any] = field(default_factory=dict)
    optimizer_config: Mapping[str, Any] = field(default_factory=dict)
