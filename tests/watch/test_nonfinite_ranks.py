"""Every rank names the origin of a NaN, no rank hangs, and no host waits for its device."""

import logging
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import conformance
from conformance.training import Job, Layout, Model, Run
from tests.watch import plants
from tests.watch.plants import place

FAULTS = [
    (plants.in_output, "forward"),
    (plants.in_weight, "forward"),
    (plants.in_output_gradient, "backward"),
    (plants.in_weight_gradient, "backward"),
]


def sharded(model, device):
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for part in (model[0], model[1], model):
        fully_shard(part, mesh=mesh)
    return model


WRAPPERS = {"DDP": lambda model, _: nn.parallel.DistributedDataParallel(model), "FSDP2": sharded}


def layers(device):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)) for _ in range(2))).to(device)


def step(model, optimizer, device):
    model(torch.ones(2, 4, device=device)).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def data_parallel(subject, wrapper):
    """Each rank leaves its loop when it is told of a NaN, so all must be told in the same step."""
    found = []
    for plant, _ in FAULTS[: 3 if wrapper == "FSDP2" else 4]:
        inner = layers(subject.device)
        model = WRAPPERS[wrapper](inner, subject.device)
        optimizer = torch.optim.Adam(model.parameters())
        with conformance.watch(model=model) as watching:
            while watching.first_nonfinite is None and watching.steps < 4:
                if watching.steps == 1 and dist.get_rank() == 1:
                    plant(inner[1][0])
                step(model, optimizer, subject.device)
        found.append((place(watching.first_nonfinite), watching.steps))
    return found


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("wrapper", "name"), [("DDP", "module.1.0"), ("FSDP2", "1.0")])
def test_data_parallel_ranks_name_the_origin(ranks, wrapper, name):
    for found in ranks.run(data_parallel, wrapper):
        assert found == [((2, 1, name, phase), 2) for _, phase in FAULTS[: 3 if wrapper == "FSDP2" else 4]]


def evaluating_first(subject):
    model, x = layers(subject.device), torch.ones(2, 4, device=subject.device)
    fully_shard(model, mesh=init_device_mesh(subject.device.type, (dist.get_world_size(),)))
    optimizer = torch.optim.SGD(model.parameters())
    with conformance.watch(model=model) as watching:
        with torch.no_grad():
            model(x)
        model(x).sum().backward()
        step(model, optimizer, subject.device)
    return watching.steps


@pytest.mark.ranks(2)
def test_weights_that_fsdp2_has_left_gathered_end_no_step(ranks):
    assert ranks.run(evaluating_first) == [1, 1]


def with_dtensors(subject):
    model, mesh = layers(subject.device), init_device_mesh(subject.device.type, (2,))
    for part in model:
        parallelize_module(part, mesh, {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()})
    with conformance.watch(model=model) as watching:
        for number in (1, 2):
            if number == 2 and dist.get_rank() == 1:
                plants.in_weight(model[1][0])
            model(torch.ones(2, 4, device=subject.device)).sum().backward()
            torch.optim.SGD(model.parameters()).step()
    return place(watching.first_nonfinite), "itself failed" in str(watching)


@pytest.mark.ranks(2)
def test_dtensors_are_read_on_their_own_rank(ranks):
    assert ranks.run(with_dtensors) == [((2, 1, "1.0", "forward"), False)] * 2


def asking_alone(subject, watchers):
    inner, seen = layers(subject.device), None
    model = nn.parallel.DistributedDataParallel(inner)
    if dist.get_rank() not in watchers:
        return model(torch.ones(2, 4, device=subject.device)).sum().backward()
    with (
        mock.patch("conformance.live.nonfinite.finder.PATIENCE_SECONDS", 0.2),
        conformance.watch(model=model) as watching,
    ):
        if dist.get_rank() == 1:
            plants.in_output(inner[0][2])
        loss = model(torch.ones(2, 4, device=subject.device)).sum()
        if dist.get_rank() == 1:
            seen = place(watching.first_nonfinite)
        loss.backward()
    return seen


@pytest.mark.ranks(2)
@pytest.mark.parametrize("watchers", [(0, 1), (1,)])
def test_one_rank_may_ask_in_mid_step_while_the_other_waits_for_it(ranks, watchers):
    assert ranks.run(asking_alone, watchers) == [None, (1, 1, "module.0.2", "forward")]


LAYER = "decoder.layers.0"
MOE = Model(layers=1, experts=4)
FUSED = {"moe_grouped_gemm": True, "fused_norm_linear": True, "reuse_fp32_param": True}
ACCUMULATED = replace(MOE, config={"gradient_accumulation_fusion": True})
# The run, and its faults: the rank, the chunk, the module, how it is spoiled and the pass.
MEGATRON = {
    "TP": (
        Run(Layout(tp=2), Model(layers=1)),
        [
            (1, 0, f"{LAYER}.mlp.linear_fc1", plants.in_output, "forward"),
            (1, 0, f"{LAYER}.mlp.linear_fc2", plants.in_weight, "forward"),
            (1, 0, f"{LAYER}.mlp.linear_fc1", plants.in_output_gradient, "backward"),
        ],
    ),
    "interleaved PP": (
        Run(Layout(pp=2, virtual_stages=2), Model(layers=4)),
        [
            (1, 0, f"{LAYER}.mlp.linear_fc2", plants.in_output, "forward"),
            (0, 1, f"{LAYER}.mlp.linear_fc1", plants.in_output_gradient, "backward"),
        ],
    ),
    "EP": (
        Run(Layout(ep=2), MOE),
        [
            (1, 0, f"{LAYER}.mlp.experts.local_experts.1.linear_fc2", plants.in_output, "forward"),
            (1, 0, f"{LAYER}.self_attention.linear_qkv", plants.in_weight_gradient, "backward"),
        ],
    ),
    "DP, fused and overlapped": (
        Run(model=ACCUMULATED, options={**FUSED, "gemm_gradient_accumulation_fusion": True}, overlap=True),
        [(1, 0, f"{LAYER}.mlp.experts", plants.in_output_gradient, "backward")],
    ),
}


def in_megatron(subject, name):
    run, faults = MEGATRON[name]
    found = []
    for rank, chunk, module, plant, _ in faults:
        job = Job(subject, run)
        with conformance.watch(model=job.models) as watching:
            job.train(0)
            if dist.get_rank() == rank:
                plant(job.models[chunk].get_submodule(module))
            job.train(1)
        job.finish_gather()
        found.append(place(watching.first_nonfinite))
    return found


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", MEGATRON)
def test_megatrons_ranks_name_the_origin(ranks, name):
    expected = [(2, rank, module, phase) for rank, _, module, _, phase in MEGATRON[name][1]]
    assert ranks.run(in_megatron, name) == [expected] * 2


def in_main_grad(subject):
    job = Job(subject, Run(model=Model(layers=1)))
    with conformance.watch(model=job.models) as watching:
        job.train(0)
        job.forward_backward(1)
        job.models[0].get_submodule(f"{LAYER}.mlp.linear_fc1").weight.main_grad[0, 0] = torch.nan
        job.step()
    return place(watching.first_nonfinite)


@pytest.mark.ranks(1)
def test_megatrons_norm_leads_to_the_gradient(ranks):
    assert ranks.run(in_main_grad) == [(2, 0, f"{LAYER}.mlp.linear_fc1", "backward")]


def counted(subject):
    from conformance.emulator.device.counters import measure

    model = layers(subject.device)
    optimizer = torch.optim.SGD(model.parameters())

    def three_steps():
        with measure() as measured:
            for _ in range(3):
                step(model, optimizer, subject.device)
        return measured

    three_steps()
    plain = three_steps()
    with mock.patch.object(logging.getLogger("conformance.watch"), "handle") as log, conformance.watch(model=model):
        watched = three_steps()
        plants.in_output(model[1][1])
        model(torch.ones(2, 4, device=subject.device))
        deadline = time.monotonic() + 30
        while not log.called and time.monotonic() < deadline:
            time.sleep(0.01)
        return plain, watched, [call.args[0].getMessage() for call in log.call_args_list]


@pytest.mark.emulator
@pytest.mark.ranks(1)
def test_no_step_waits_for_the_device_and_a_nan_is_logged_unasked(ranks):
    ((plain, watched, log),) = ranks.run(counted)
    assert (watched.host_syncs, watched.cpu_fallbacks, watched.ai_cpu) == (plain.host_syncs, 0, plain.ai_cpu)
    # A step has 7 activations, 6 of their gradients, a loss, 8 gradients as made and as clipped, and 8 weights.
    assert watched.operators["aminmax"] == 8 + 3 * (14 + 24)
    assert log == ["conformance.watch: FIRST NaN at step 4, rank 0, module 1.1, forward: output"]
