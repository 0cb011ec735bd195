import weakref

import pytest
import torch

from conformance.meters import collect_garbage
from conformance.training import Job, Layout, Model, Run
from conformance.training.comparison import without_features


def outlives_its_job(subject, dispatcher):
    job = Job(subject, Run(model=Model(layers=1, experts=2, dispatcher=dispatcher), microbatches=1))
    job.train(0)
    model = weakref.ref(job.models[0])
    del job
    collect_garbage()
    return model() is not None


@pytest.mark.ranks(1)
@pytest.mark.parametrize("dispatcher", ["alltoall", "allgather"])
def test_a_rank_keeps_no_model_of_a_job_that_is_over(ranks, dispatcher):
    """Each would slow every later collection, and a long search builds thousands."""
    assert ranks.run(outlives_its_job, dispatcher) == [False]


def inputs_of(subject, run):
    job, seen = Job(subject, run), {}

    def chunk(tokens, positions, mask, labels):
        seen.update(tokens=tokens, positions=positions, mask=mask, labels=labels)

    job.forward(chunk, job.tokens(0)[0])
    return seen


@pytest.mark.ranks(2)
def test_the_baseline_gets_whole_what_context_parallel_ranks_share(ranks):
    run = Run(Layout(cp=2), Model(layers=1, packed=True), microbatch_size=4)
    shares, (whole, replica) = ranks.run(inputs_of, run), ranks.run(inputs_of, without_features(run))
    assert all(torch.equal(whole[name], replica[name]) for name in whole)
    for name in ("tokens", "positions", "labels"):
        (first, last), middle = shares[0][name].chunk(2, dim=1), shares[1][name]
        assert torch.equal(torch.cat([first, middle, last], dim=1), whole[name])
    documents = shares[0]["mask"]
    visible = (documents[:, :, None] == documents[:, None, :]).tril()
    assert documents.max() > 0
    assert torch.equal(whole["mask"][:, 0], ~visible)
    assert torch.equal(whole["positions"], visible.sum(-1) - 1)
