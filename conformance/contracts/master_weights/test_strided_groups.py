"""Under tensor parallelism, a rank's place in its data-parallel group is not its global rank."""

from dataclasses import replace

from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.contracts.master_weights.bench import NO_GLOO, REUSE
from conformance.training import Job, Layout, Model, Run, compare_with_stock

RUN = Run(Layout(tp=2), Model(layers=1), {**REUSE, **NO_GLOO}, microbatches=1)


def members(job):
    return getattr(job.optimizer, "chained_optimizers", [job.optimizer])


def whole(job):
    return [job.weights(), *(job.optimizer_state(name) for name in ("param", "exp_avg", "exp_avg_sq"))]


def hand_over(subject, run):
    """Loads what Megatron's sharded loader hands over in the gathered format, without the cost of its files."""
    source = Job(subject, run)
    source.train(0)
    expected, form = whole(source), {"param_state_sharding_type": "dp_zero_gather_scatter"}
    saved = [{**own.state_dict(), **form, "param_state": own.get_parameter_state_dp_zero()} for own in members(source)]
    fresh = Job(subject, replace(run, seed=1))
    for member, state in zip(members(fresh), saved, strict=True):
        member.load_state_dict(state)
    for actual, before in zip(whole(fresh), expected, strict=True):
        assert_identical("the loaded state", actual, before)


@contract("master-weights", ranks=4, depth="default")
def test_masters_lie_in_their_own_ranks_shard(ranks):
    ranks.run(compare_with_stock, RUN)


@contract("master-weights", ranks=4, depth="default")
def test_the_sharded_loader_can_hand_over_a_gathered_state(ranks):
    ranks.run(hand_over, RUN)
