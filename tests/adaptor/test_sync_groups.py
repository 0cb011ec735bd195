"""Which buckets an optimizer gathers, for each kind of optimizer and of chunk."""

from types import SimpleNamespace

import pytest

from mindspeed_npu.megatron.param_sync import split_param_sync

DENSE, EXPERT = SimpleNamespace(), SimpleNamespace(allreduce=False)


def chained(*members, **config):
    chain = SimpleNamespace(model_chunks=[], chained_optimizers=members, config=SimpleNamespace(**config))
    split_param_sync(chain)
    return chain


def holding(*params, **more):
    return SimpleNamespace(**{"get_parameters": lambda: params, "step_with_ready_grads": lambda: "stepped"} | more)


@pytest.mark.parametrize(
    ("optimizer", "group"),
    [
        (holding(DENSE), "dense"),
        (holding(EXPERT, SimpleNamespace(orig_param=EXPERT)), "moe"),
        (holding(DENSE, EXPERT), None),
        (holding(DENSE, buffers=[SimpleNamespace(params=[EXPERT])]), "moe"),
        (holding(DENSE, float16_groups=[[EXPERT]], fp32_from_fp32_groups=[]), "moe"),
        (holding(DENSE, float16_groups=[[DENSE]], fp32_from_fp32_groups=[[EXPERT]]), None),
        (holding(param_groups=[{"is_expert_parallel": True}]), "moe"),
        (holding(param_groups=[{}]), "dense"),
        (holding(EXPERT, is_stub_optimizer=True), "dense"),
    ],
)
def test_an_optimizer_belongs_to_the_group_of_all_its_parameters(optimizer, group):
    assert not hasattr(chained(optimizer), "step_with_ready_grads")
    assert (optimizer.is_moe_param, optimizer.step_with_ready_grads()) == (group, "stepped")


def test_a_member_of_a_second_chain_keeps_its_group():
    optimizer = holding(EXPERT)
    chained(optimizer)
    step, optimizer.get_parameters = optimizer.step_with_ready_grads, lambda: [DENSE]
    chained(optimizer)
    assert (optimizer.is_moe_param, optimizer.step_with_ready_grads) == ("moe", step)


@pytest.mark.parametrize("failing", [None, 0, 2])
def test_an_overlapped_step_starts_the_first_chunks_gathers_after_their_updates_and_reports_any_failure(failing):
    events = []

    class Chunk:
        bucket_groups, expert_parallel_bucket_groups = ("dense",), ("moe",)

        def start_param_sync(self, *, force_dispatch):
            events.append((*self.bucket_groups, *self.expert_parallel_bucket_groups, force_dispatch))

    def member(index, param, *chunks):
        return holding(
            param, model_chunks=chunks, step_with_ready_grads=lambda: events.append(index) or index != failing
        )

    first, later = Chunk(), Chunk()
    members = member(0, DENSE, first), member(1, DENSE, later), member(2, EXPERT, first, later)
    chain = chained(*members, overlap_param_gather_with_optimizer_step=True)
    assert chain.step_with_ready_grads() is (failing is None)
    assert events == [0, ("dense", True), 1, 2, ("moe", True)]
