import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch

from conformance.differentiate import poisoned_memory
from conformance.meters import NewStorages, storage_bytes


def test_views_of_one_storage_count_once():
    whole = torch.zeros(100)
    assert storage_bytes([whole, whole[10:], whole.view(torch.int16), torch.zeros(5)]) == 420


def test_what_only_autograd_holds_is_counted_until_backward():
    x = torch.randn(1000, requires_grad=True)
    with NewStorages() as new:
        loss = x.view(10, 100).exp().sum()
    assert new.live_bytes() == 4000 + 4
    torch.autograd.grad(loss, x)
    assert new.live_bytes() == 4


def test_other_threads_and_emptied_storages_are_followed():
    with NewStorages() as new, ThreadPoolExecutor(1) as pool:
        made = pool.submit(torch.zeros, 1000).result()
    assert new.live_bytes() == 4000
    made.untyped_storage().resize_(0)
    assert new.live_bytes() == 0


def test_fresh_memory_is_poisoned_inside_the_block_only():
    with poisoned_memory():
        assert torch.empty(100).isnan().all()
    assert not torch.are_deterministic_algorithms_enabled()


def test_measuring_does_not_break_a_thread_that_is_building_a_tuple():
    measuring = threading.Event()

    def slowly():
        while measuring.is_set():
            tuple(time.sleep(0) for _ in range(30))

    measuring.set()
    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(slowly)
        ballast = [[] for _ in range(300_000)]
        for _ in range(10):
            NewStorages()
        del ballast
        measuring.clear()
    assert building.exception() is None


def test_garbage_that_takes_several_passes_is_not_counted():
    inner = []
    holder = {"cycle": inner}

    class Outer:
        def __del__(self, holder=holder):
            holder.clear()

    with NewStorages() as new:
        inner += [inner, torch.zeros(1000)]
    outer = Outer()
    outer.itself = outer
    del inner, outer
    assert new.live_bytes() == 0


def test_a_dead_proxy_does_not_stop_the_search():
    _proxy = weakref.proxy(threading.Event())
    with NewStorages() as new:
        _kept = torch.zeros(10)
    assert new.live_bytes() == 40
