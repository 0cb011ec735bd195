"""Pipeline stages that train nothing, or share an embedding, resume without waiting for each other."""

from dataclasses import replace

import pytest
from megatron.core import parallel_state

from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.contracts.master_weights.bench import COMPRESS, REUSE
from conformance.contracts.master_weights.checkpoints import own_file
from conformance.training import Job, Layout, Model, Run

RUN = Run(Layout(pp=2), Model(hidden=24, heads=2, ffn=20, sequence=4), REUSE | COMPRESS, microbatches=1)


class Frozen(Job):
    """Freezes the parameters for which `is_frozen(stage, name)` holds."""

    def __init__(self, subject, run, is_frozen):
        self._is_frozen = is_frozen
        super().__init__(subject, run)

    def _wrap(self, model):
        for name, param in model.named_parameters():
            param.requires_grad_(not self._is_frozen(parallel_state.get_pipeline_model_parallel_rank(), name))
        return super()._wrap(model)


FREEZINGS = {
    "nothing": lambda stage, name: False,
    "last-stage": lambda stage, name: stage == 1,
    "embeddings": lambda stage, name: not name.startswith("decoder"),
    "dense": lambda stage, name: "experts" not in name,
    "first-embedding": lambda stage, name: name.startswith("embedding"),
}


def resume(subject, run, freezing, folder):
    """As Megatron's loop does it, which neither saves a stub nor loads its settings."""
    source, job = (Frozen(subject, replace(run, seed=seed), FREEZINGS[freezing]) for seed in (0, 1))
    source.train(0)
    file = own_file(folder, "gathered")
    job.models[0].load_state_dict(source.models[0].state_dict())
    if not source.optimizer.is_stub_optimizer:
        job.optimizer.load_state_dict(source.optimizer.state_dict())
        if run.distributed:
            source.optimizer.save_parameter_state(file)
    if run.distributed:
        job.optimizer.load_parameter_state(file)
    job.run = source.run
    for each in (source, job):
        each.train(1)
    assert_identical("the weights a step later", job.weights(), source.weights())


EXPERTS = replace(RUN, layout=Layout(ep=2), model=replace(RUN.model, layers=1, experts=2))
UNTIED = replace(RUN, model=replace(RUN.model, tied_embeddings=False))


@contract("master-weights", ranks=2, depth="default")
@pytest.mark.parametrize(
    ("run", "freezing"),
    [
        (UNTIED, "last-stage"),
        (replace(UNTIED, distributed=False), "last-stage"),
        (RUN, "nothing"),
        (RUN, "embeddings"),
        (EXPERTS, "dense"),
    ],
    ids=["frozen", "frozen-replicated", "tied", "tied-frozen", "experts-alone"],
)
def test_a_pipeline_resumes(ranks, run, freezing, tmp_path):
    ranks.run(resume, run, freezing, tmp_path)


def freeze_one_copy(subject):
    with pytest.raises(ValueError, match="freeze both copies"):
        Frozen(subject, RUN, FREEZINGS["first-embedding"]).train(0)


@contract("master-weights", ranks=2, depth="default")
def test_a_tied_embedding_that_only_one_stage_trains_is_refused_on_both(ranks):
    ranks.run(freeze_one_copy)
