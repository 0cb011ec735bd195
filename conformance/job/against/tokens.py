"""The samples, which each side draws for itself."""

import torch
from torch import Tensor

from conformance.job.against.launches import global_batch_size, microbatches
from conformance.job.spec import Spec

END_OF_DOCUMENT = 0
_ENDS_IN_A_ROW = 2.5


def sample(job: Spec, seed: int, index: int) -> Tensor:
    """[S + 1], since each label is the next token. Validation draws from `seed` + 1."""
    generator = torch.Generator().manual_seed(hash((seed, index)) % 2**32)
    tokens = torch.randint(END_OF_DOCUMENT + 1, job.vocabulary, (job.sequence + 1,), generator=generator)
    ends = torch.rand(len(tokens), generator=generator) < job.packed * _ENDS_IN_A_ROW / job.sequence
    return tokens.masked_fill(ends, END_OF_DOCUMENT)


def batch(job: Spec, seed: int, step: int) -> Tensor:
    """[data-parallel ranks, microbatches, B, S + 1], as Megatron's sampler deals them."""
    size = global_batch_size(job)
    rows = torch.stack([sample(job, seed, index) for index in range((step - 1) * size, step * size)])
    return rows.view(microbatches(job), -1, job.microbatch_size, job.sequence + 1).transpose(0, 1)
