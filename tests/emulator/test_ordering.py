"""The checker reports what nothing orders, and nothing else."""

import pytest
import torch

from conformance.emulator import RaceError

pytestmark = pytest.mark.emulator


@pytest.fixture
def side():
    yield torch.npu.Stream()
    torch.npu.synchronize()


def main():
    return torch.npu.current_stream()


def settled(*shape):
    x = torch.ones(*shape, device="npu")
    torch.npu.synchronize()
    return x


def read(x):
    return x.sum()


def write(x):
    return x.add_(1)


@pytest.mark.parametrize(("first", "second"), [(write, read), (read, write), (write, write)])
def test_a_conflict_names_both_call_sites(side, first, second):
    x = settled(4)
    with torch.npu.stream(side):
        first(x)
    with pytest.raises(RaceError) as caught:
        second(x)
    earlier, later = str(caught.value).splitlines()[1:]
    for line, function in ((earlier, first), (later, second)):
        assert line.endswith(f"{__file__}:{function.__code__.co_firstlineno + 1} in {function.__name__}")


def through_a_third_stream(side):
    third = torch.npu.Stream()
    third.wait_stream(side)
    main().wait_stream(third)


@pytest.mark.parametrize(
    "order",
    [
        lambda side: main().wait_stream(side),
        lambda side: side.record_event().wait(),
        lambda side: side.record_event().synchronize(),
        lambda side: side.record_event().query(),
        lambda side: side.synchronize(),
        lambda side: torch.npu.synchronize(),
        lambda side: torch.accelerator.synchronize(),
        through_a_third_stream,
    ],
)
def test_every_kind_of_wait_orders(side, order):
    x = settled(4)
    with torch.npu.stream(side):
        write(x)
    order(side)
    assert read(x) == 8


@pytest.mark.parametrize("misorder", [lambda side, early: early.wait(), lambda side, early: side.wait_stream(main())])
def test_the_wrong_wait_does_not(side, misorder):
    x, early = settled(4), side.record_event()
    with torch.npu.stream(side):
        write(x)
    misorder(side, early)
    with pytest.raises(RaceError):
        x.cpu()


def test_only_shared_bytes_conflict(side):
    x = settled(4, 4)
    with torch.npu.stream(side):
        write(x[:2, :2])
        read(x[3])
    write(x[:2, 2:])
    write(x[2])
    read(x[3])
    with pytest.raises(RaceError):
        read(x.view(torch.int16)[1, 3])


def test_pinned_memory_is_tracked_between_streams(side):
    x, host = settled(4), torch.empty(4).pin_memory()
    with torch.npu.stream(side):
        host.copy_(x, non_blocking=True)
    with pytest.raises(RaceError):
        host.to("npu", non_blocking=True)
    main().wait_stream(side)
    assert host.to("npu", non_blocking=True).tolist() == [1] * 4


def borrow_and_free(side, protect, free):
    held = [settled(4)]
    with torch.npu.stream(side):
        read(held[0])
    protect(held[0])
    free(held)
    torch.empty(4, device="npu")


@pytest.mark.parametrize("free", [list.clear, lambda held: held[0].untyped_storage().resize_(0)])
def test_a_free_must_follow_the_other_streams(side, free):
    borrow_and_free(side, lambda x: x.record_stream(side), free)
    borrow_and_free(side, lambda x: main().wait_stream(side), free)
    with pytest.raises(RaceError, match=r"(?s)record_stream.*sum at .* in read.*free at .*test_ordering"):
        borrow_and_free(side, lambda x: None, free)


def test_backward_across_streams_is_ordered_by_autograd(side):
    x = settled(4).requires_grad_()
    for _ in range(2):
        y = x * 2
        side.wait_stream(main())
        with torch.npu.stream(side):
            z = y * 3
        main().wait_stream(side)
        (z * 5).sum().backward()
    assert x.grad.tolist() == [60] * 4


def test_a_race_inside_backward_names_the_node(side):
    x, factor = settled(4).requires_grad_(), settled(4)
    loss = (x * factor).sum()
    side.wait_stream(main())
    with torch.npu.stream(side):
        write(factor.data)
    with pytest.raises(RaceError, match=r"later: +mul in MulBackward"):
        loss.backward()
