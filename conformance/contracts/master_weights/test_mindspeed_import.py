"""MindSpeed's checkpoints resume exactly, whatever flags are on here."""

from dataclasses import replace

import pytest
import torch

from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.contracts.master_weights import checkpoints, mindspeed_files
from conformance.contracts.master_weights.bench import COMPRESS, REUSE, SWAP, Bench, Param, Setup, assert_same_state
from conformance.contracts.master_weights.mindspeed_files import Writer
from conformance.training import Job, Model, Run
from conformance.training.job import saved_states

GROUPED, FUSED = {"moe_grouped_gemm": True}, {"fused_norm_linear": True}
# Few sizes are multiples of 128, so that the two alignments differ.
RUN = Run(
    model=Model(layers=1, hidden=24, heads=2, ffn=20, experts=3, sequence=4),
    options=GROUPED | FUSED,
    distributed=False,
    microbatches=1,
    optimizer_config={"weight_decay": 0.3, "clip_grad": 0.0},
)
BUCKET_SIZE = 1500
NAMES = ("param", "exp_avg", "exp_avg_sq")


def trained_with_ties(subject):
    """Stock's own tensors are edited. MindSpeed itself loses a tie whose second moment is zero."""
    job = Job(subject, RUN)
    job.train(0)
    for _, state in saved_states(*job.optimizer.chained_optimizers):
        bits = state["param"].detach().view(torch.int32).view(-1)
        bits[::5] = torch.where(state["exp_avg_sq"].view(-1) > 0, bits & ~0xFFFF | 0x8000, bits)[::5]
    return job


def state_of(job):
    return torch.cat([job.optimizer_state(name) for name in NAMES])


def step(job):
    job.parameter_map.fill(job.gradient_parts(), torch.linspace(-1, 1, job.parameter_map.size))
    job.step()
    job.finish_gather()
    return torch.cat([job.weights(), state_of(job)])


def resume(subject, writer, options, folder):
    source = trained_with_ties(subject)
    saved, expected = mindspeed_files.parameters(writer, source), state_of(source)
    run = replace(RUN, options=GROUPED | options, seed=1)
    job = Job(subject, replace(run, distributed=True, overlap=True, bucket_size=BUCKET_SIZE) if writer.ranks else run)
    if writer.ranks:
        file = folder / f"{torch.distributed.get_rank()}.pt"
        torch.save(mindspeed_files.gathered_file(writer, saved, BUCKET_SIZE), file)

    def load_optimizer():
        job.optimizer.load_state_dict(mindspeed_files.optimizer_file(writer, saved, source, steps=1))
        if writer.ranks:
            job.optimizer.load_parameter_state(file)

    if writer.reuse:
        before = job.optimizer_state()
        with pytest.raises(ValueError, match="Load the model first"):
            load_optimizer()
        assert_identical("the masters after a refusal", job.optimizer_state(), before)
    job.models[0].load_state_dict(mindspeed_files.model_file(saved, source))
    weights = job.weights()
    load_optimizer()
    assert_identical("the imported state", state_of(job), expected)
    assert_identical("the weights, with ties as MindSpeed rounded them", job.weights(), weights)
    assert_identical("the weights and the state a step later", step(job), step(source))


def case(name, writer, options, ranks, depth="default"):
    return pytest.param(writer, options, id=name, marks=[pytest.mark.ranks(ranks), pytest.mark.depth(depth)])


@contract("master-weights")
@pytest.mark.parametrize(
    ("writer", "options"),
    [
        case("dp2", Writer(2), REUSE | FUSED, 2, "quick"),
        case("dp4-at-2-with-no-flag", Writer(4, deterministic=True), {}, 2),
        case("dp3-at-1-ungathered", Writer(3, gathered=False), REUSE | SWAP, 1),
        case("dp2-padded", Writer(2, pad=512), COMPRESS, 1),
        case("dp1", Writer(1), REUSE, 1, "quick"),
        case("dp1-with-no-flag", Writer(1, deterministic=True), FUSED, 1),
        case("plain", Writer(2, reuse=False), {}, 1),
        case("replicated", Writer(0), REUSE | FUSED, 1, "quick"),
        case("replicated-with-no-flag", Writer(0, deterministic=True), {}, 1),
        case("replicated-plain", Writer(0, reuse=False), FUSED, 1),
    ],
)
def test_a_checkpoint_resumes_exactly_once_the_model_is_loaded(ranks, writer, options, tmp_path):
    ranks.run(resume, writer, options, tmp_path)


def load_split_shards(subject, folder):
    """What MindSpeed's torch_dist checkpoint holds of a master is two weights."""
    setup = Setup(((Param(3000),),))
    source, bench = Bench(subject, setup).train(0), Bench(subject, setup).train(1)
    for main in source.members[0].get_parameters():
        main.copy_((0.02 * torch.randn(2 * len(main))).bfloat16().view(torch.float32))
    checkpoints.save(source, folder, "fully_reshardable")
    before = {name: value for name, value in bench.snapshot().items() if not name.startswith("weight")}
    with pytest.raises(ValueError, match="no-load-optim"):
        checkpoints.load(bench, folder, "fully_reshardable")
    assert_same_state("after the refusal", {name: bench.snapshot()[name] for name in before}, before)


@contract("master-weights", ranks=2, depth="default")
def test_split_memory_in_a_distributed_checkpoint_is_refused(ranks, tmp_path):
    ranks.run(load_split_shards, tmp_path)
