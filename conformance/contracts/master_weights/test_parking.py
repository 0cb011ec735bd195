"""RL trainers park the model and the optimizer on the host while they generate, each in a way of its own."""

from dataclasses import replace

import pytest
import torch

from conformance import tolerances
from conformance.contract import contract
from conformance.contracts.master_weights.bench import COMPRESS, REUSE, SWAP, Bench, Param, Setup, assert_same_state
from conformance.contracts.master_weights.memory import metered

FEATURES = ("master-weights", "compression")
SETUP = Setup(((Param(1500), Param(777, "expert"), Param(90, "fp32")), (Param(300),)))
FORMS = (REUSE, COMPRESS, REUSE | COMPRESS, {"fused_adamw": True}, SWAP, SWAP | REUSE | COMPRESS)


def flat_buffers(bench):
    return [buffer for chunk in bench.chunks for buffer in (*chunk.buffers, *chunk.expert_parallel_buffers)]


def mains(bench):
    return [main for member in bench.members for main in member.get_parameters()]


def freeing_storages(bench):
    """Only the tensor's own values come back, into as much memory as they need."""
    weights = [buffer.param_data for buffer in flat_buffers(bench)] if bench.setup.distributed else bench.params
    tensors = [tensor.detach() for tensor in (*weights, *(buffer.grad_data for buffer in flat_buffers(bench)))]
    copies = [tensor.to("cpu", copy=True) for tensor in tensors]
    for tensor in tensors:
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        tensor.untyped_storage().resize_(0)
    yield
    for tensor, copy in zip(tensors, copies, strict=True):
        tensor.untyped_storage().resize_(copy.nbytes)
        tensor.copy_(copy)


def moving_parameters(bench):
    """In stock too, they would lose their gradient hooks on another device, and leave a distributed buffer."""
    params = [] if bench.setup.distributed else bench.params
    for param in params:
        param.data = param.data.clone()
    yield
    for param in params:
        param.data = param.data.clone()


def move_state(bench, move, is_moved):
    for main in mains(bench):
        if not any(main is param for param in bench.params):
            main.data = move(main.data)
    for state in (state for member in bench.members for state in member.optimizer.state.values()):
        state.update({name: move(value) for name, value in state.items() if is_moved(name, value)})


def moving_moments_by_name(bench):
    move_state(bench, lambda value: value.to("cpu", copy=True), lambda name, _: name != "step")
    yield
    move_state(bench, lambda value: value.cuda(), lambda name, _: name != "step")


def moving_every_tensor(bench):
    move_state(bench, lambda value: value.cpu(), lambda _, value: torch.is_tensor(value))
    yield
    device = torch.cuda.current_device()
    move_state(bench, lambda value: value.to(device, non_blocking=True), lambda _, value: torch.is_tensor(value))


def megatrons_own(bench):
    bench.optimizer.offload_to_cpu()
    yield
    bench.optimizer.restore_from_cpu()


OPTIMIZER_WAYS = (moving_moments_by_name, moving_every_tensor, megatrons_own)


def park_in_every_way(subject, setup):
    bench, twin = Bench(subject, setup), Bench(subject, setup)
    for step, way in enumerate((freeing_storages, *OPTIMIZER_WAYS, moving_parameters)):
        expected = twin.train(step).snapshot()
        next(parked := way(bench.train(step)))
        if way is not freeing_storages:
            assert_same_state(f"{setup.options}, parked by {way.__name__}", bench.snapshot(), expected)
        next(parked, None)
    assert_same_state(f"{setup.options}, a step later", bench.train(9).snapshot(), twin.train(9).snapshot())


@contract(FEATURES, ranks=(1, 2))
@pytest.mark.parametrize("distributed", [True, False])
def test_training_goes_on_as_if_nothing_had_been_parked(ranks, distributed):
    for options in FORMS if distributed or ranks.size == 1 else FORMS[:1]:
        ranks.run(park_in_every_way, replace(SETUP, options=options, distributed=distributed))


def device_bytes(subject, setup):
    """Of the optimizer's state while it trains, and for each way while it is parked and once it is back."""
    Bench(subject, replace(setup, chunks=((Param(1024),),))).train(0)
    with metered(subject) as meter:
        bench = Bench(subject, setup).train(0)
    model = sum(buffer.param_data.nbytes + buffer.grad_data.nbytes for buffer in flat_buffers(bench))
    found = [meter.held() - model]
    for way in OPTIMIZER_WAYS:
        found += [meter.held() - model for _ in way(bench)]
        found.append(meter.held() - model)
    return found


@contract(FEATURES, ranks=1, depth="default", devices=("npu", "cuda"))
@pytest.mark.parametrize("options", [{}, REUSE, COMPRESS], ids=["stock", "reuse", "compress"])
def test_a_parked_optimizer_leaves_the_device_and_returns_no_larger(ranks, options):
    ((training, *others),) = ranks.run(device_bytes, Setup(((Param(2**18),),), options))
    slack = tolerances.ALLOCATOR_SLACK * training
    assert max(others[::2]) <= slack
    assert max(others[1::2]) <= training + slack
