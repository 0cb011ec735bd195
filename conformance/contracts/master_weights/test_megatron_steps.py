"""Megatron's optimizers with aliased masters and compressed moments, against stock."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import strategies as st

from conformance import tolerances
from conformance.bounds import Bounded
from conformance.compare import assert_identical, assert_within
from conformance.contract import contract
from conformance.contracts.master_weights.bench import COMPRESS, REUSE, SWAP, Bench, Param, Setup, assert_same_state
from conformance.contracts.master_weights.judge import Judge
from conformance.strategies import seeds, sizes
from conformance.training import Job, Layout, Model, Run, compare_with_stock, versions
from mindspeed_npu.backends import kernel_usage
from mindspeed_npu.backends import masters as kernels

FEATURES = ("master-weights", "compression")
# Several pieces to a shard, and a last piece that is short.
LARGE = Param(3 * 2**17 + 77)
MIXED = (
    (Param(5), Param(700, "expert"), Param(0), Param(333, "frozen"), Param(1500)),
    (Param(129, "expert"), Param(1), Param(900)),
)

params = st.builds(Param, sizes(3000, smallest=1), st.sampled_from(("dense", "dense", "expert", "frozen")))
chunks = st.lists(params, max_size=4).map(lambda drawn: (*drawn, Param(200)))
setups = st.builds(
    Setup,
    st.lists(chunks, min_size=1, max_size=2).map(tuple),
    st.sampled_from((REUSE, {**REUSE, **COMPRESS}, COMPRESS)),
    distributed=st.sampled_from((True, True, False)),
    bucket_size=st.sampled_from((None, 1, 1000)),
    overlap_gather=st.booleans(),
    fp32_gradients=st.booleans(),
    seed=seeds(),
)
ALWAYS = [
    Setup(((Param(70), LARGE),), {**REUSE, **COMPRESS}),
    Setup(MIXED, REUSE, bucket_size=600, overlap_gather=True),
    Setup(((*MIXED[0], LARGE),), REUSE, distributed=False, optimizer="sgd"),
    Setup(((Param(300), Param(40, "fp32")),), {**REUSE, **COMPRESS}),
]


def train_beside_stock(subject, setup):
    ours, stock = Bench(subject, setup), Bench(subject, setup.stock())
    for batch in range(2):
        # Before any gather that overlap has put off, so a borrowed shard must be back as it was.
        assert_same_state(f"step {batch + 1}", ours.train(batch).snapshot(), stock.train(batch).snapshot())


@contract(FEATURES, ranks=(2, 1, 3), examples=4, cases=setups, always=ALWAYS)
def test_training_is_bit_identical_to_stock(ranks, case):
    ranks.run(train_beside_stock, case)


@contract(FEATURES, ranks=4, depth="default")
def test_shards_span_data_and_context_parallelism(ranks):
    ranks.run(train_beside_stock, Setup(((*MIXED[0], Param(2**19 + 999)),), REUSE, context_parallel=2))


@contract(FEATURES, ranks=2, depth="default")
@pytest.mark.parametrize(
    "run",
    [
        Run(Layout(pp=2, virtual_stages=2), Model(layers=4), REUSE),
        Run(model=Model(experts=2), options={"fused_adamw": True}),
        Run(model=Model(layers=1, dtype=torch.float32), options=COMPRESS, distributed=False, microbatches=1),
    ],
    ids=["virtual_stages", "fused_moe", "fp32"],
)
def test_a_gpt_trains_as_in_stock(ranks, run):
    ranks.run(compare_with_stock, run)


def watch_the_inner_step(subject, setup):
    bench, seen = Bench(subject, setup), []

    def watch(inner, args, kwargs):
        seen.extend(main.untyped_storage() for group in inner.param_groups for main in group["params"])

    for member in bench.members:
        member.optimizer.register_step_pre_hook(watch)
    bench.train(0)
    return len(seen), set(seen) <= {param.untyped_storage() for param in bench.params}


@contract("master-weights", ranks=(2, 1))
@pytest.mark.parametrize("distributed", [True, False])
def test_a_hook_sees_one_whole_step_which_borrows_a_neighbours_shard_if_there_is_one(ranks, distributed):
    for count, is_shared in ranks.run(watch_the_inner_step, Setup(((Param(500), Param(300)),), REUSE, distributed)):
        assert 0 < count <= 2
        assert is_shared == (distributed and ranks.size > 1)


def fail_in_the_step(subject, setup, failing):
    bench, twin = Bench(subject, setup).train(0), Bench(subject, setup.stock()).train(0)
    bench.backward(1)
    before = bench.snapshot()
    if failing == "inner step":
        failure = mock.patch.object(bench.members[0].optimizer, "step", side_effect=MemoryError)
    else:
        # With a hook, all masters are merged before any is updated, on one rank too.
        bench.members[0].optimizer.register_step_pre_hook(lambda *_: None)
        outcomes = [mock.DEFAULT, MemoryError]
        failure = mock.patch.object(kernels, "merge", wraps=kernels.merge, side_effect=outcomes)
    with failure, pytest.raises(MemoryError):
        bench.optimizer.step()
    assert_same_state(f"after a failed {failing}", bench.snapshot(), before)
    assert_same_state("a step later", bench.train(2).snapshot(), twin.train(2).snapshot())


@contract("master-weights", ranks=(2, 1))
@pytest.mark.parametrize("failing", ["inner step", "merge"])
def test_an_exception_leaves_weights_and_masters_as_they_were(ranks, failing):
    ranks.run(fail_in_the_step, Setup(((Param(70, "expert"), LARGE),), REUSE), failing)


def step_during_a_gather(subject, setup):
    bench, stock = Bench(subject, setup), Bench(subject, setup.stock())
    for each in (bench, stock):
        each.backward(0)
        each.optimizer.prepare_grads()
    # No collective may follow it before the update, or that would wait for the gather.
    bench.chunks[0].start_param_sync()
    for each in (bench, stock):
        each.optimizer.step_with_ready_grads()
        # The first ends the gather that was in flight, and the second gathers the new weights.
        each.finish_gather()
        each.finish_gather()
    assert_same_state("after the step", bench.snapshot(), stock.snapshot())


@contract("master-weights", ranks=2)
def test_a_gather_in_flight_ends_before_masters_are_merged(ranks):
    ranks.run(step_during_a_gather, Setup(((LARGE,),), REUSE, bucket_size=1000, overlap_gather=True))


def reload_finer_weights(subject, setup):
    benches = Bench(subject, setup).train(0), Bench(subject, setup.stock()).train(0)
    finer = {name: torch.linspace(-1, 1, len(weight)) for name, weight in benches[0].models[0].state_dict().items()}
    for bench in benches:
        bench.models[0].load_state_dict(finer)
        bench.optimizer.reload_model_params(finer)
    assert_same_state("after reloading", *(bench.train(1).snapshot() for bench in benches))


@contract("master-weights", ranks=2)
def test_masters_can_be_reloaded_from_fp32_weights(ranks):
    versions.require(versions.RELOADS_FROM_STATE_DICT, "reload of masters from a state dict")
    ranks.run(reload_finer_weights, Setup(((Param(500), Param(333)),), REUSE))


def judge_fused_steps(subject, setup):
    bench = Bench(subject, setup)
    (member,) = bench.members
    mains = [(main, group) for group in member.param_groups for main in group["params"]]
    names = ("lr", "betas", "eps", "weight_decay")
    judges = [Judge(main.shape, {name: group[name] for name in names}) for main, group in mains]
    for batch in range(3):
        before, usage = bench.snapshot(), kernel_usage()
        bench.train(batch)
        kernels = {use.kernel for use in kernel_usage() - usage if use.kernel.startswith("masters.")}
        assert {kernel.removesuffix("_many") for kernel in kernels} == {"masters.adamw"}
        after = bench.snapshot()
        for index, ((main, _), judge) in enumerate(zip(mains, judges, strict=True)):
            name = f"param {index} of optimizer 0"
            judge.judge(f"{name} at step {batch + 1}", before[name], main.grad.cpu(), after[name])
    stock = Bench(subject, setup.stock())
    stock.optimizer.load_state_dict(bench.optimizer.state_dict())
    if setup.distributed:
        stock.members[0].load_parameter_state_from_dp_zero(member.get_parameter_state_dp_zero(use_gloo_comm=False))
    # With a rate of zero, stock's step only rounds its masters into weights.
    for group in stock.optimizer.param_groups:
        group["lr"] = 0.0
    for ours, theirs in zip(bench.params, stock.train(0).params, strict=True):
        assert_identical("weight", ours, theirs)


@contract("master-weights", ranks=2, portable=True)
@pytest.mark.parametrize("distributed", [True, False])
def test_fused_adamw_is_within_the_bound_and_never_merges(ranks, distributed):
    ranks.run(
        judge_fused_steps,
        Setup(((Param(777), Param(1203)),), {"fused_adamw": True, "compress_optimizer": distributed}, distributed),
    )


def refusal(subject, run):
    with pytest.raises(ValueError, match="needs") as raised:
        Job(subject, run)
    return str(raised.value)


SGD = Run(model=Model(layers=1), optimizer="sgd", distributed=False)


@contract(FEATURES, ranks=1, depth="default")
@pytest.mark.parametrize(
    ("run", "other"),
    [
        (Run(model=Model(layers=1, dtype=torch.float32), options=REUSE), "bf16"),
        (Run(model=Model(layers=1, dtype=torch.float16), options=REUSE), "bf16"),
        (replace(SGD, options=COMPRESS), "optimizer"),
        (replace(SGD, options=SWAP), "adam"),
        (replace(SGD, options={"fused_adamw": True}), "optimizer"),
        (Run(options={"fused_adamw": True}, optimizer_config={"decoupled_weight_decay": False}), "decoupled"),
    ],
)
def test_impossible_combinations_name_both_flags(ranks, run, other):
    (message,) = ranks.run(refusal, run)
    assert next(iter(run.options)) in message
    assert other in message


def clip_beside_stock(subject, setup):
    """The test above shows that the update uses the gradients that the step leaves."""
    ours, stock = Bench(subject, setup), Bench(subject, setup.stock())
    results = []
    for bench in (ours, stock):
        bench.backward(0)
        _, norm, _ = bench.optimizer.step()
        assert norm > 2 * bench.optimizer.config.clip_grad
        grads = [main.grad.cpu() for member in bench.members for main in member.get_parameters()]
        results.append(torch.cat([torch.tensor([float(norm)]), *grads]))
    # Only the order in which the norms are summed may differ.
    bound = Bounded(
        results[1].double(), len(results[1]) ** 0.5 * tolerances.WORKING_ROUNDOFF * results[1].abs().double()
    )
    assert_within("the norm and the clipped gradients", results[0], bound.value, bound, torch.float32)


@contract("master-weights", ranks=2)
def test_the_fused_update_clips_as_stock_does(ranks):
    params = (Param(500), Param(333, "expert"), Param(77, "fp32"), Param(4096))
    ranks.run(clip_beside_stock, Setup((params,), {"fused_adamw": True}))
