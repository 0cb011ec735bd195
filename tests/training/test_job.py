import weakref

import pytest

from conformance.meters import collect_garbage
from conformance.training import Job, Layout, Model, Run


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


def losses_by_cp(subject):
    return [Job(subject, Run(Layout(pp=2, cp=cp), microbatches=1)).forward_backward(0) for cp in (1, 2)]


@pytest.mark.ranks(4)
def test_stages_pass_on_whole_sequences_in_context_parallel_groups(ranks):
    results = ranks.run(losses_by_cp)
    assert [[len(losses) for losses in result] for result in results] == [[0, 0], [0, 0], [1, 1], [1, 1]]
    assert all(losses.isfinite().all() for result in results for losses in result)
