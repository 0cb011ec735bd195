"""Rows of random tokens, what a script derives from them, and its loss.

Shapes: B rows, S tokens of a whole sequence. A row has S + 1, since each label is the next token.
"""

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from conformance.training import versions
from conformance.training.description import Run

END_OF_DOCUMENT = 0
# On average. Some then span the shares of several context-parallel ranks, and some lie within one.
_ENDS_IN_A_ROW = 2.5


def draw(run: Run, seed: int, data_parallel_size: int) -> Tensor:
    """[data_parallel_size, microbatches, B, S + 1]"""
    model, generator = run.model, torch.Generator().manual_seed(seed)
    shape = (data_parallel_size, run.microbatches, run.microbatch_size, model.sequence + 1)
    if not model.packed:
        return torch.randint(model.vocabulary, shape, generator=generator)
    tokens = torch.randint(END_OF_DOCUMENT + 1, model.vocabulary, shape, generator=generator)
    return tokens.masked_fill(torch.rand(shape, generator=generator) < _ENDS_IN_A_ROW / model.sequence, END_OF_DOCUMENT)


def positions(run: Run, rows: Tensor) -> Tensor:
    """[B, S], counted from the start of each document."""
    numbers = torch.arange(run.model.sequence).expand(len(rows), -1)
    if run.model.packed:
        documents = _documents(rows)
        numbers = numbers - torch.searchsorted(documents, documents)
    return numbers.to(rows.device)


def attention_mask(run: Run, rows: Tensor) -> Tensor | None:
    """Document numbers [B, S] on the host, or a mask [B or 1, 1, S, S] that is true where a query may not see a key."""
    if run.model.packed and not run.dense_masks:
        return _documents(rows)
    if run.layout.cp > 1:
        return None
    hidden = torch.ones(1, 1, run.model.sequence, run.model.sequence, dtype=torch.bool).triu(1)
    if run.model.packed:
        hidden = hidden.repeat(len(rows), 1, 1, 1)
        for row, end in (rows[:, :-1].cpu() == END_OF_DOCUMENT).nonzero().tolist():
            hidden[row, 0, end + 1 :, : end + 1] = True
    return hidden.to(rows.device)


def loss_mask(run: Run, rows: Tensor) -> Tensor:
    """[B, S]. Nothing in a document predicts the first token of the next."""
    tokens = rows[:, :-1]
    return (tokens != END_OF_DOCUMENT).float() if run.model.packed else torch.ones_like(tokens, dtype=torch.float32)


def loss(counted: Tensor, token_losses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As in the release's `pretrain_gpt.py`: a sum and a count for the schedule. Last, the mean of whole sequences."""
    total, count = (token_losses.float() * counted).sum(), counted.sum()
    whole = torch.stack([total.detach(), count])
    if parallel_state.get_context_parallel_world_size() > 1:
        dist.all_reduce(whole, group=parallel_state.get_context_parallel_group())
    return total, (whole[1] if versions.COUNTS_WHOLE_SEQUENCES else count).int(), whole[0] / whole[1]


def held_by(rank: int, size: int, length: int) -> Tensor:
    """The places in a sequence that Megatron gives to one of `size` context-parallel ranks."""
    places = torch.arange(length)
    return places if size == 1 else places.view(2 * size, -1)[[rank, 2 * size - 1 - rank]].flatten()


def _documents(rows: Tensor) -> Tensor:
    ends = (rows[:, :-1].cpu() == END_OF_DOCUMENT).long()
    return ends.cumsum(1) - ends
