"""Megatron's core attention on a share of each sequence.

Shapes: S tokens of a whole sequence, T of them on this rank, B samples, N heads, V features of a value.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import copy
from functools import cache
from hashlib import blake2b

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel.random import get_cuda_rng_tracker
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor

from mindspeed_npu.context_parallel import attend_across, share_of
from mindspeed_npu.megatron import active
from mindspeed_npu.megatron.attention.core import documents_in, dropout_of, scale_of
from mindspeed_npu.megatron.flags import refuse
from mindspeed_npu.megatron.flags.context_parallel import ContextParallelFlags, replaced_by_ring, ulysses_degree
from mindspeed_npu.megatron.flags.idle import announce
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.config import Config
from mindspeed_npu.megatron.protocols.layers import PackedSeqParams

_INSTEAD = "for packed sequences, pass their document numbers [batch, whole sequence] as attention_mask"


def building(init: Function) -> Function:
    """Adds `cp_group` and `ulysses_degree`, where the sequence is split."""

    def build(core: DotProductAttention, config: Config, *args: object, **kwargs: object) -> None:
        if config.context_parallel_size == 1:
            init(core, config, *args, **kwargs)
            return
        options = active.options()
        refuse(ContextParallelFlags.model_problems(options, config))
        group = getattr(kwargs.get("pg_collection"), "cp", None) or parallel_state.get_context_parallel_group()
        if group.size() != config.context_parallel_size:
            raise ValueError(
                f"context_parallel_size is {config.context_parallel_size}, but its group has {group.size()}"
            )
        unsplit = copy(config)
        unsplit.context_parallel_size = 1
        init(core, unsplit, *args, **kwargs)
        if core.attn_mask_type != AttnMaskType.causal:
            raise ValueError(f"context parallelism needs causal attention, not {core.attn_mask_type}")
        core.config, core.cp_group, core.ulysses_degree = config, group, ulysses_degree(options, config)[0]
        if asked := replaced_by_ring(options, config):
            _announce_ring(asked)

    return build


def attending(forward: Function) -> Function:
    def call(
        core: DotProductAttention,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
    ) -> object:
        """Returns [T, B, N * V]."""
        if not hasattr(core, "ulysses_degree"):
            return forward(core, query, key, value, attention_mask, attn_mask_type, attention_bias, packed_seq_params)
        if attention_bias is not None or packed_seq_params is not None:
            raise ValueError(f"context parallelism takes neither attention_bias nor packed_seq_params; {_INSTEAD}")
        documents = documents_in(attention_mask)
        if documents is None and attention_mask is not None:
            _require_causal(attention_mask, len(query), core.cp_group)
        terms = {"ulysses_degree": core.ulysses_degree, "window": core.window, "scale": scale_of(core)}
        dropout = dropout_of(core)
        with _drawing_apart(core, query.device) if dropout else nullcontext():
            context = attend_across(query, key, value, core.cp_group, documents=documents, dropout=dropout, **terms)
        return context.flatten(2)

    return call


@contextmanager
def _drawing_apart(core: DotProductAttention, device: torch.device) -> Iterator[None]:
    """Megatron seeds the ranks that share a sequence alike, and saves the generators of only one.

    So each rank derives its own seed from the common state, which recompute restores, and all advance that equally.
    """
    # Under sequence parallelism the whole block runs on the tensor-parallel generator already.
    with nullcontext() if core.config.sequence_parallel else get_cuda_rng_tracker().fork():
        state = torch.cuda.get_rng_state()
        digest = blake2b(state.numpy().tobytes(), digest_size=7, salt=str(core.cp_group.rank()).encode())
        torch.cuda.manual_seed(int(digest.hexdigest(), 16))
        try:
            yield
        finally:
            torch.cuda.set_rng_state(state)
        torch.rand(1, device=device)


def _require_causal(mask: Tensor, tokens: int, group: dist.ProcessGroup) -> None:
    """`mask` is whole, or this rank's rows [..., T, S] as Megatron's loop cuts them. All ranks stop, or none."""
    places = torch.arange(tokens * group.size(), dtype=torch.int32, device=mask.device)
    if mask.shape[-2:] not in ((tokens, len(places)), (len(places), len(places))):
        raise ValueError(f"attention_mask is {list(mask.shape)} for {tokens} of {len(places)} tokens; pass None")
    rows = share_of(places, group) if mask.shape[-2] == tokens else places
    differs = (mask != (places > rows[:, None])).any().int()
    dist.all_reduce(differs, group=group)
    if differs:
        raise ValueError(f"context parallelism takes no attention_mask but a plain causal one; {_INSTEAD}")


@cache
def _announce_ring(asked: str) -> None:
    announce(f"mindspeed_npu: context parallelism runs as a ring in place of {asked}, which gives the same values")
