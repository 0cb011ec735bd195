"""Attention dropout over a split sequence. Values that are one-hot in their place show which weights were dropped."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from megatron.core.tensor_parallel.random import get_cuda_rng_tracker

import mindspeed_ref
from conformance.compare import Mismatch, assert_identical, assert_share, assert_statistics
from conformance.contract import contract
from conformance.contracts.context_parallel.test_attention import LENGTH, RESULTS, own_share, results_of, whole_of
from conformance.tolerances import BIAS_STANDARD_ERRORS, STATISTICAL_ROWS
from conformance.training import Job, Layout, Model, Run
from mindspeed_npu.context_parallel import attend_across

DROPOUT, HEADS = 0.25, 2
SHAPE = (LENGTH, STATISTICAL_ROWS // (LENGTH * HEADS), HEADS, LENGTH)
ONE_HOT = torch.eye(LENGTH)[:, None, None].expand(SHAPE)
DOCUMENTS = (torch.arange(LENGTH) >= 8 * torch.arange(SHAPE[1])[:, None]).long()


def drop_in_shares(subject, tensors, degree):
    torch.manual_seed(subject.seed + dist.get_rank())
    across = partial(attend_across, group=dist.group.WORLD, ulysses_degree=degree, documents=DOCUMENTS, dropout=DROPOUT)
    return results_of(across, own_share(subject, tensors))


def dropping(kept, query, key, value):
    weights = mindspeed_ref.attend(query, key, ONE_HOT.to(query.dtype), documents=DOCUMENTS)
    return torch.einsum("sbnk,kbnv->sbnv", weights * kept / (1 - DROPOUT), value)


@contract("attention", ranks=2, depth="default", portable=True)
@pytest.mark.parametrize("degree", [1, 2], ids=["ring", "ulysses"])
def test_backward_drops_what_forward_dropped(subject, ranks, degree):
    query, key, upstream = torch.randn(3, *SHAPE, generator=torch.Generator().manual_seed(subject.seed))
    tensors = [each.bfloat16() for each in (query, key, ONE_HOT, upstream)]
    results = [whole_of(parts) for parts in zip(*ranks.run(drop_in_shares, tensors, degree), strict=True)]
    kept, visible = results[0] != 0, mindspeed_ref.attend(query, key, ONE_HOT, documents=DOCUMENTS) != 0
    by_chance = BIAS_STANDARD_ERRORS * (DROPOUT * (1 - DROPOUT) / int(visible.sum())) ** 0.5
    assert_share("share of weights dropped: error", abs(1 - DROPOUT - kept[visible].float().mean().item()), by_chance)
    formula = partial(dropping, kept)
    oracle, reference = results_of(formula, [each.double() for each in tensors]), results_of(formula, tensors)
    for arguments in zip(RESULTS, results, oracle, reference, strict=True):
        assert_statistics(*arguments)


def drop_in_megatron(subject):
    run = Run(Layout(cp=2), Model(layers=1, heads=2, dropout=DROPOUT), {"context_parallel_algo": "ulysses_cp_algo"})
    config = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    plain, recomputed = Job(subject, run), Job(subject, replace(run, model=replace(run.model, config=config)))
    for job in (plain, recomputed):
        job.forward_backward(0)
    assert_identical("gradients under recompute", recomputed.gradients(), plain.gradients())
    # Each rank computes one of two heads whose operands are the same.
    core, same = plain.models[0].decoder.layers[0].self_attention.core_attention, torch.ones(8, 4, 2, 16)
    first, second = (core(*[same.to(subject.device, torch.bfloat16)] * 3, None).cpu() for _ in range(2))
    if torch.equal(first, second) or torch.equal(*first.chunk(2, dim=-1)):
        raise Mismatch("two calls, or two ranks, dropped the same weights")
    return get_cuda_rng_tracker().get_states()["model-parallel-rng"]


@contract("attention", ranks=2, depth="default")
def test_ranks_drop_differently_from_generators_that_stay_alike(ranks):
    assert_identical("the generator of the second rank", *ranks.run(drop_in_megatron))
