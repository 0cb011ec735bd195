import multiprocessing
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mindspeed_npu.backends import threads
from mindspeed_npu.backends.threads import in_parts

LARGE = 1 << 30


@pytest.fixture
def use_threads(monkeypatch):
    return lambda count: monkeypatch.setattr(torch, "get_num_threads", lambda: count)


def threads_that_meet(count):
    """Fails unless `count` parts run at the same time."""
    barrier = threading.Barrier(count, timeout=30)
    return set(in_parts(lambda _: (barrier.wait(), threading.get_ident())[1], count, LARGE))


@pytest.mark.parametrize("thread_count", [1, 2, 3, 8])
@pytest.mark.parametrize("multiple", [1, 8, 64])
def test_the_parts_cover_every_item_once_and_in_order(use_threads, thread_count, multiple):
    use_threads(thread_count)
    for count in (0, 1, 7, 8, 9, 64, 65, 1000):
        parts = in_parts(lambda part: part, count, LARGE, multiple)
        assert [item for part in parts for item in range(part.start, part.stop)] == list(range(count))
        assert all(part.start % multiple == 0 for part in parts)
        assert len(parts) == max(1, min(thread_count, -(-count // multiple)))


@pytest.mark.parametrize(("thread_count", "item_bytes"), [(1, LARGE), (8, 4)])
def test_one_thread_or_little_work_stays_with_the_caller(use_threads, thread_count, item_bytes):
    use_threads(thread_count)
    assert in_parts(lambda _: threading.get_ident(), 1000, item_bytes) == [threading.get_ident()]


def test_parts_run_side_by_side(use_threads):
    use_threads(3)
    assert len(threads_that_meet(3)) == 3


def test_an_error_is_raised_once_every_part_has_ended(use_threads):
    use_threads(3)
    ended = []

    def work(part):
        if part.start == 0:
            raise ValueError("first part")
        time.sleep(0.02)
        ended.append(part)

    with pytest.raises(ValueError, match="first part"):
        in_parts(work, 3, LARGE)
    assert len(ended) == 2


def test_no_part_outlasts_an_interrupt(use_threads):
    use_threads(2)
    caller, both_began, ended = threading.get_ident(), threading.Barrier(2, timeout=30), []

    def work(part):
        both_began.wait()
        if threading.get_ident() == caller:
            raise KeyboardInterrupt
        time.sleep(0.2)
        ended.append(part)

    with pytest.raises(KeyboardInterrupt):
        in_parts(work, 2, LARGE)
    assert len(ended) == 1


def test_several_threads_may_call_at_once_and_from_inside_a_part(use_threads):
    use_threads(2)

    def total(part):
        return sum(in_parts(lambda inner: inner.stop - inner.start, part.stop - part.start, LARGE))

    with ThreadPoolExecutor(4) as callers:
        totals = callers.map(lambda count: sum(in_parts(total, count, LARGE)), range(100), timeout=30)
        assert list(totals) == list(range(100))


def test_nothing_holds_the_work_afterwards(use_threads):
    use_threads(4)
    for _ in range(50):
        tensor = torch.zeros(1)
        alive = weakref.ref(tensor)
        in_parts(lambda _, held=tensor: None, 4, LARGE)
        del tensor
        assert alive() is None


def test_the_caller_does_it_all_when_the_pool_has_shut_down(use_threads, monkeypatch):
    use_threads(2)
    closed = ThreadPoolExecutor(1)
    closed.shutdown()
    monkeypatch.setattr(threads, "_pool", lambda _: closed)
    assert in_parts(lambda _: threading.get_ident(), 2, LARGE) == [threading.get_ident()] * 2


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_threads_of_its_own(use_threads):
    use_threads(2)
    threads_that_meet(2)
    child = multiprocessing.get_context("fork").Process(target=threads_that_meet, args=(2,), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
