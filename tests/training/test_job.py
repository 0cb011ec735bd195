import weakref

import pytest

from conformance.meters import collect_garbage
from conformance.training import Job, Model, Run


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
