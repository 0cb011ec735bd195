"""The stand-ins for CUDA calls, each held to what its original does with every argument."""

import logging
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from conformance.compare import assert_identical
from conformance.training import enable
from mindspeed_npu.megatron.patches import device as stand_in


@pytest.mark.parametrize(
    ("given", "on_cpu", "on_npu"),
    [
        ("cuda", "cpu", "npu"),
        ("cuda:1", "cpu", "npu:1"),
        (torch.device("cuda", 2), "cpu", "npu:2"),
        *((other,) * 3 for other in ("meta", "not cuda", "cudas", torch.device("cpu"), 1, None, torch.float16)),
    ],
)
def test_names_of_cuda_devices_are_translated_and_nothing_else(given, on_cpu, on_npu):
    for device, expected in (("cpu", on_cpu), ("npu", on_npu)):
        original = mock.Mock()
        for wrapper in (stand_in.translating_keyword, stand_in.translating_arguments):
            assert wrapper(original, device)(given, device=given, name=given) is original.return_value
        assert original.call_args_list == [mock.call(first, device=expected, name=given) for first in (given, expected)]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((), ("npu", False)),
        ((0,), ("npu:0", False)),
        (("cuda:3", True), ("npu:3", True)),
        ((None, True), ("npu", True)),
    ],
)
def test_tensor_cuda_passes_its_arguments_on(arguments, expected):
    tensor = mock.Mock()
    stand_in.moving_to("npu")(tensor, *arguments, memory_format="kept")
    tensor.to.assert_called_once_with(expected[0], non_blocking=expected[1], memory_format="kept")


@pytest.mark.parametrize(
    ("given", "on_cpu", "on_npu"),
    [
        ("nccl", "gloo", "hccl"),
        ("NCCL", "gloo", "hccl"),
        ("cpu:gloo,cuda:nccl", "gloo", "cpu:gloo,npu:hccl"),
        *((other,) * 3 for other in ("gloo", "MPI", None)),
    ],
)
def test_nccl_is_replaced_in_its_own_argument_alone(given, on_cpu, on_npu):
    for device, expected in (("cpu", on_cpu), ("npu", on_npu)):
        original = mock.Mock()
        create = stand_in.choosing_backend(original, device, 1)
        create(given, given, device_id=0)
        create(backend=given, group_desc=given)
        assert original.call_args_list == [mock.call(given, expected), mock.call(backend=expected, group_desc=given)]


def test_auto_prefers_an_npu_to_cuda_to_the_cpu(monkeypatch):
    for usable in (["npu", "cuda", "cpu"], ["cuda", "cpu"], ["cpu"]):
        with monkeypatch.context() as patch:
            for name in ("npu", "cuda"):
                patch.setattr(torch, name, mock.Mock(is_available=mock.Mock(return_value=name in usable)), False)
            assert [stand_in.choose_device(name) for name in ("auto", *usable)] == [usable[0], *usable]


def use_the_namespace(subject):
    enable(subject)
    cuda, device = torch.cuda, torch.cuda.current_device()
    cuda.set_device(device)
    cuda.synchronize(device)
    assert cuda.device_count() == (1 if subject.device.type == "cpu" else torch.npu.device_count())
    assert cuda.current_stream(device) == cuda.default_stream(device) is not None

    event = cuda.Event(enable_timing=False)
    assert cuda.current_stream().record_event(event) is event
    event.synchronize()
    assert event.query()

    def draw():
        return torch.rand(4, device="cuda")

    cuda.manual_seed(7)
    assert cuda.default_generators[subject.device.index or 0].initial_seed() == 7
    state, first = cuda.get_rng_state(), draw()
    cuda.set_rng_state(state)
    assert_identical("the same draw", draw(), first)

    like = torch.ones(2)
    arguments = {"tensor": ([1],), "as_tensor": ([1],), "arange": (2,), "linspace": (0, 1, 2), "eye": (2,)}
    arguments |= {"randperm": (2,), "full": ((2,), 1), "full_like": (like, 1), "randint": (3, (2,))}
    arguments |= {"randint_like": (like, 3)}
    for name in ("empty", "zeros", "ones", "rand", "randn"):
        arguments |= {name: (2,), f"{name}_like": (like,)}
    assert {getattr(torch, name)(*given, device="cuda").device for name, given in arguments.items()} == {subject.device}


@pytest.mark.ranks(1)
def test_each_name_that_training_uses_works_on_the_device(ranks):
    ranks.run(use_the_namespace)


def test_counts_come_to_the_host_in_the_form_that_is_asked_for():
    counts = torch.arange(3)
    assert stand_in.move_to_host(None, True) is None
    assert isinstance(stand_in.move_to_host(counts, record_stream=True), torch.Tensor)
    assert type(stand_in.move_to_host(counts, as_numpy=True)).__name__ == "ndarray"
    on_device = mock.Mock(torch.Tensor, is_cpu=False)
    with mock.patch.object(torch.cuda, "current_stream", return_value="stream"):
        stand_in.move_to_host(on_device)
        stand_in.move_to_host(on_device, record_stream=True)
    copy = mock.call.to("cpu", non_blocking=True)
    assert on_device.mock_calls == [copy, copy, mock.call.record_stream("stream")]


def test_a_reduce_scatter_with_more_arguments_is_left_to_torch():
    original = mock.Mock()
    scatter = stand_in.scattering_unevenly(original)
    scatter("output", "inputs", dist.ReduceOp.MAX)
    scatter("output", "inputs", group="group", async_op=True)
    assert original.call_args_list == [
        mock.call("output", "inputs", dist.ReduceOp.MAX),
        mock.call("output", "inputs", group="group", async_op=True),
    ]


def exchange_uneven_parts(subject):
    group, rank, sizes = dist.group.WORLD, dist.get_rank(), [1, 3]
    whole = subject.place(torch.arange(8.0).view(4, 2))
    own = whole.split(sizes)[rank]
    assert_identical("gathered", stand_in.gathering_unevenly(None)(own, group, sizes), whole)
    total = torch.empty_like(own)
    stand_in.scattering_unevenly(None)(total, list((whole * (rank + 1)).split(sizes)), group=group)
    assert_identical("scattered", total, own * 3)


@pytest.mark.ranks(2)
def test_parts_of_uneven_sizes_are_gathered_and_reduced(ranks):
    ranks.run(exchange_uneven_parts)


def test_only_the_warning_about_the_host_generator_is_silenced_and_only_meanwhile(caplog):
    logger = logging.Logger("stand-in")
    logger.addHandler(caplog.handler)
    loggers = {"megatron.core.tensor_parallel.random": logger}
    with mock.patch.object(logging, "getLogger", loggers.get), stand_in.no_host_generator_warning():
        logger.warning("CPU RNG state changed within GPU RNG context")
        logger.warning("another")
    logger.warning("CPU RNG state changed later")
    assert caplog.messages == ["another", "CPU RNG state changed later"]


def compile_a_factory(subject):
    enable(subject)

    def shifted(x):
        return torch.ones_like(x) + torch.arange(2)

    return torch.jit.script(shifted)(torch.zeros(2)).tolist()


@pytest.mark.ranks(1)
def test_torchscript_still_compiles_the_factories(ranks):
    assert ranks.run(compile_a_factory) == [[1, 2]]
