"""When, and on which thread, saved activations are encoded and decoded."""

import copy
import gc
import multiprocessing
import os
import threading
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from conformance.compare import assert_identical
from conformance.contracts.compression.networks import Network
from conformance.meters import NewStorages
from mindspeed_npu import compress, compress_activations, decompress
from mindspeed_npu.backends.codec import cpu
from mindspeed_npu.compression import saved, side_work
from mindspeed_npu.compression.store import store
from mindspeed_npu.megatron.compression import activation_stats, adapt_layer
from mindspeed_npu.megatron.features import Options


@pytest.fixture(autouse=True)
def _nothing_left_by_other_tests():
    """The store is the process's, so a block also takes what earlier graphs have let go."""
    gc.collect()
    store.encode_all_released()
    store.finish()


@pytest.fixture(autouse=True)
def cores(monkeypatch):
    """Two, whatever the machine has."""
    cores = {0, 1}
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: cores)
    return cores


def leaf(count=8192):
    return torch.randn(count, generator=torch.Generator().manual_seed(0)).bfloat16().requires_grad_()


def sines(x, count):
    x = x * 2
    for _ in range(count):
        x = x.sin()
    return x.sum()


def spy_on_threads(name):
    """Patches a codec call, and lists for each use whether it ran beside the model."""
    real, beside = getattr(saved, name), []

    def call(*args):
        beside.append(threading.current_thread() is not threading.main_thread())
        return real(*args)

    return mock.patch.object(saved, name, call), beside


def test_each_call_site_is_fitted_on_mindspeeds_schedule():
    x, fitted_at = leaf(), []
    with mock.patch.object(cpu, "fit_levels", wraps=cpu.fit_levels) as fit:
        for step in range(1, 202):
            before = fit.call_count
            with compress_activations():
                loss = sines(x, 2)
            fitted_at += [step] * (fit.call_count - before)
        del loss
    assert fitted_at == [1, 1, 2, 2, 3, 3, 100, 100, 200, 200]


def test_a_long_run_keeps_nothing_from_step_to_step():
    x, objects = leaf(), {}
    for step in range(301):
        with compress_activations():
            loss = sines(x, 3)
        if step % 3:
            loss.backward()
        if step in (60, 300):
            gc.collect()
            objects[step] = len(gc.get_objects())
    assert objects[300] - objects[60] < 300 - 60


class Layer(torch.nn.Module):
    layer_number = 1
    config = None

    def forward(self, hidden_states):
        return sines(hidden_states, 1)


def test_a_layer_counts_steps_and_not_microbatches():
    layer, x = Layer(), leaf()
    adapt_layer(layer, Options(compress_activation="1"))
    with mock.patch.object(cpu, "fit_levels", wraps=cpu.fit_levels) as fit:
        for _step in range(5):
            for layer.current_microbatch in range(4):
                layer(hidden_states=x).backward()
    assert fit.call_count == 3


def test_a_copied_layer_keeps_its_own_accounts():
    layer = Layer()
    adapt_layer(layer, Options(compress_activation="0"))
    twin = copy.deepcopy(layer)
    twin(leaf())
    assert activation_stats(twin).raw_bytes > activation_stats(layer).raw_bytes == 0


def test_the_model_runs_on_while_a_tensor_is_encoded():
    real, model_went_on, in_time = saved.compress_with, threading.Event(), []

    def slow(*args):
        in_time.append(model_went_on.wait(timeout=20))
        return real(*args)

    with mock.patch.object(saved, "compress_with", slow), compress_activations() as stats:
        loss = sines(leaf(), 3)
        model_went_on.set()
    assert in_time == [True] * 3
    assert stats.stored_bytes < stats.raw_bytes
    loss.backward()


def test_backward_waits_for_an_encode_that_is_under_way():
    real, started = saved.compress_with, threading.Event()

    def slow(*args):
        started.set()
        threading.Event().wait(0.05)
        return real(*args)

    x = leaf()
    with mock.patch.object(saved, "compress_with", slow), compress_activations():
        loss = sines(x, 3)
        assert started.wait(timeout=20)
        assert_identical("gradient", *(torch.autograd.grad(each, x)[0] for each in (loss, sines(x, 3))))


def test_an_error_on_the_worker_is_raised_and_leaves_nothing_broken():
    broken = mock.patch.object(saved, "compress_with", side_effect=MemoryError)
    with pytest.raises(MemoryError), broken, compress_activations():
        loss = sines(leaf(), 1)
    with compress_activations():
        loss = sines(leaf(), 1)
    loss.backward()


def test_decoding_runs_ahead_in_the_order_learnt_on_the_first_step():
    x, on_demand = leaf(), []
    for _ in range(2):
        with compress_activations():
            first, second = (x * 2).sin().sin(), (x * 3).sin().sin()
            # This branch is made last and then given the lowest priority, so backward is not forward reversed.
            second.grad_fn._set_sequence_nr(0)
            loss = (first + second).sum()
        patch, beside = spy_on_threads("decompress_into")
        with patch:
            loss.backward()
        assert len(beside) == 4
        on_demand.append(beside.count(False))
    assert on_demand == [4, 1]


def test_on_one_core_nothing_waits_for_a_worker_or_is_decoded_ahead(cores):
    cores.remove(1)
    (encoding, encodes), (decoding, decodes) = spy_on_threads("compress_with"), spy_on_threads("decompress_into")
    x = leaf()
    for _ in range(2):
        with encoding, decoding:
            with compress_activations() as stats:
                loss = sines(x, 3)
            assert_identical("gradient", *(torch.autograd.grad(each, x)[0] for each in (loss, sines(x, 3))))
        assert stats.stored_bytes < stats.raw_bytes
    assert encodes == decodes == [False] * 6


def test_views_of_one_storage_are_encoded_once_and_decoded_once():
    (encoding, encodes), (decoding, decodes) = spy_on_threads("compress_with"), spy_on_threads("decompress_into")
    x = leaf()
    with encoding, decoding:
        with compress_activations() as stats:
            loss = sum(part.sin().sum() for part in (x * 2).chunk(4))
        loss.backward()
    assert (len(encodes), len(decodes), stats.raw_bytes) == (1, 1, x.nbytes)


def test_what_was_decoded_ahead_in_vain_is_dropped():
    network = Network(("linear", "gelu") * 3)
    x, weights = network.input("cpu"), network.weights("cpu")
    for wanted in (x, weights[-2]):
        with NewStorages() as made, compress_activations():
            loss = network.loss(x, weights)
        before = made.live_bytes()
        torch.autograd.grad(loss, wanted, retain_graph=True)
        side_work.finish()
        assert made.live_bytes() == before


@pytest.mark.parametrize("hold", [torch.Tensor.untyped_storage, lambda t: t.detach().numpy(), lambda t: t[5:6]])
def test_any_kind_of_holder_keeps_a_storage_as_it_is(hold):
    x, holder = leaf().float(), SimpleNamespace()
    with compress_activations() as stats:
        hidden = x * 2
        loss, holder.held = hidden.sin().sum(), hold(hidden)
        del hidden
    assert stats.stored_bytes == stats.raw_bytes > 0
    loss.backward()


@pytest.mark.parametrize("taker", ["next_block", "stats"])
def test_a_tensor_that_is_let_go_late_is_taken(taker):
    hidden = leaf() * 2
    with compress_activations() as stats:
        loss = hidden.sin().sum()
    original = weakref.ref(hidden.untyped_storage())
    del hidden
    if taker == "stats":
        assert stats.stored_bytes < stats.raw_bytes
    else:
        with compress_activations():
            pass
    assert original() is None
    loss.backward()


def test_a_small_model_is_compressed_where_a_large_one_ran_before():
    for count in (2**17, 2**12):
        with compress_activations() as stats:
            loss = sines(leaf(count), 2)
        assert stats.stored_bytes < stats.raw_bytes
        loss.backward()


@pytest.mark.depth("default")
def test_the_compiler_traces_neither_the_store_nor_the_codec():
    """It would ignore their caches, and its own references would count as holders of a storage."""
    x, traced, real = leaf(), [], side_work.current_stream

    def current_stream(device):
        traced.append(torch.compiler.is_dynamo_compiling())
        return real(device)

    def forward(x):
        with compress_activations() as stats:
            loss = sines(x, 2)
        return loss, stats, decompress(compress(x))

    with mock.patch.object(side_work, "current_stream", current_stream), torch.compiler.set_stance("default"):
        loss, stats, restored = torch.compile(forward, backend="eager")(x)
    assert set(traced) == {False}
    assert stats.stored_bytes < stats.raw_bytes
    assert_identical("the restored tensor", restored, x)
    assert_identical("gradient", *(torch.autograd.grad(each, x)[0] for each in (loss, sines(x, 2))))


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.sparse.mm(torch.eye(64).to_sparse() * 2, x.view(64, -1) * 2),
        lambda x: (torch.view_as_complex(x.view(-1, 2) * 2).conj() * torch.view_as_complex(x.view(-1, 2) * 3)).imag,
        lambda x: (x * 2)._neg_view().sin(),
        lambda x: (x * 2).as_subclass(Tagged).sin().as_subclass(torch.Tensor),
        lambda x: (x.double() * 2).sin(),
        lambda x: x * torch.from_numpy(torch.linspace(0, 1, len(x)).numpy()),
        lambda x: (x * 2)[:0].sin(),
        lambda x: torch.vmap(torch.sin)(x.view(2, -1) * 2),
    ],
    ids=["sparse", "conjugate", "negated", "subclass", "fp64", "numpy", "empty", "vmap"],
)
def test_unusual_tensors_pass_through(function):
    x = leaf().float().detach().requires_grad_()
    with compress_activations():
        loss = function(x).sum()
    assert_identical("gradient", *(torch.autograd.grad(each, x)[0] for each in (loss, function(x).sum())))


def compress_in_child():
    with compress_activations() as stats:
        loss = sines(leaf(), 2)
    assert loss.grad_fn and stats.stored_bytes < stats.raw_bytes  # noqa: PT018


def test_a_child_that_is_forked_beside_a_busy_thread_gets_its_own_worker():
    compress_in_child()
    busy = threading.Event()

    def use_the_store():
        with store._lock:
            busy.set()
            threading.Event().wait(0.2)

    threading.Thread(target=use_the_store).start()
    assert busy.wait(timeout=20)
    child = multiprocessing.get_context("fork").Process(target=compress_in_child, daemon=True)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_decoding_runs_two_storages_ahead_and_no_further():
    x, started = leaf(), []
    for _ in range(2):
        with compress_activations():
            loss = sines(x, 8)
        patch, decodes = spy_on_threads("decompress_into")
        last_sine = loss.grad_fn.next_functions[0][0]
        last_sine.register_hook(lambda *_, decodes=decodes: side_work.finish() or started.append(len(decodes)))
        with patch:
            loss.backward()
    assert started[-1] == 1 + 2
