"""Poison, missing models and the meters."""

import pytest
import torch

from conformance import emulator
from conformance.emulator.cann import runtime
from conformance.emulator.dispatch import registry

pytestmark = pytest.mark.emulator


def regrown_storage():
    x = torch.ones(64, device="npu")
    x.untyped_storage().resize_(0)
    x.untyped_storage().resize_(256)
    return x


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: torch.empty(64, device="npu"),
        lambda: torch.empty_like(torch.ones(64, device="npu"), dtype=torch.bfloat16),
        lambda: torch.empty_strided((8, 8), (1, 8), device="npu"),
        lambda: torch.ones(1, device="npu").new_empty(64),
        lambda: torch.ones(1, device="npu").resize_(65)[1:],
        regrown_storage,
    ],
)
def test_fresh_memory_is_poisoned_even_when_it_is_reused(allocate):
    torch.zeros(64, device="npu")
    assert allocate().isnan().all()


def test_tensors_of_other_devices_are_left_alone():
    x = torch.ones(4, device="npu")
    assert torch.empty_like(x, device="meta").is_meta
    assert x.to("meta").is_meta


def test_an_emptied_storage_is_an_error_and_no_crash():
    x = torch.ones(64, device="npu")
    element = x[3]
    x.untyped_storage().resize_(0)
    for use in (x.sum, x.cpu, x.clone, element.item, lambda: x.copy_(torch.ones(64))):
        with pytest.raises(RuntimeError):
            use()


def test_a_copy_to_pinned_memory_arrives_when_the_host_waits():
    x = torch.ones(4, device="npu")
    for wait in (torch.npu.synchronize, lambda: torch.npu.current_stream().record_event().query()):
        for source in (x, x.bfloat16(), torch.ones(8, device="npu")[::2]):
            host = source.to("cpu", non_blocking=True)
            assert host.isnan().all()
            wait()
            assert host.tolist() == [1] * 4


def test_swapped_memory_is_for_few_operators_and_is_not_device_memory():
    with emulator.measure() as measured:
        swapped = torch.ops.npu.empty_with_swapped_memory([1 << 20], dtype=torch.float32, device="npu")
        swapped.zero_().fill_(2).mul_(2)
    assert measured.peak_bytes < swapped.nbytes / 100
    for touch in (swapped.cpu, swapped[:4].sum, lambda: swapped.copy_(torch.ones(1, device="npu"))):
        with pytest.raises(emulator.RefusedError, match="swapped memory"):
            touch()


def test_an_operator_without_a_model_is_named_until_one_is_registered(monkeypatch):
    monkeypatch.setattr(registry, "registered", {})
    x = torch.ones(4, device="npu")
    with pytest.raises(emulator.MissingModelError, match="npu_fast_gelu"):
        torch.ops.npu.npu_fast_gelu(x)
    emulator.register_model("npu_fast_gelu", lambda x: x * 3)
    assert torch.ops.npu.npu_fast_gelu(x).tolist() == [3] * 4
    emulator.register_model("npu::npu_fast_gelu", lambda x: None)
    assert torch.ops.npu.npu_fast_gelu(x).isnan().all()
    for wrong in (lambda x: x[:1], lambda x: (x, x), lambda x: 3):
        emulator.register_model("npu_fast_gelu", wrong)
        with pytest.raises(emulator.MissingModelError, match="model of npu_fast_gelu"):
            torch.ops.npu.npu_fast_gelu(x)


def test_a_kernel_launched_outside_any_operator_is_refused():
    assert runtime.library.aclnnAdd(None, 0, None, None) != 0


def test_the_meters_count_and_nest():
    x = torch.ones(2, 1 << 16, device="npu")
    with emulator.measure() as outer:
        torch.empty(1 << 22, dtype=torch.uint8, device="npu")
        with emulator.measure() as inner:
            torch.ops.npu.npu_swiglu(x).t()
            torch.npu.reset_peak_memory_stats()
        x[0, 0].item()
    assert (inner.operators, inner.launches, inner.host_syncs, inner.cpu_fallbacks) == ({"npu_swiglu": 1}, 1, 0, 0)
    assert x.nbytes / 2 <= inner.peak_bytes < x.nbytes
    assert (outer.launches, outer.host_syncs) == (1, 1)
    assert outer.peak_bytes >= 1 << 22
    with emulator.measure() as fallen:
        mantissa, _ = x.frexp()
    assert fallen.cpu_fallbacks == 1
    assert (mantissa == 0.5).all()


def _slow_calls():
    halves, words, octets = (torch.ones(8).to(dtype).to("npu") for dtype in (torch.int16, torch.int32, torch.uint8))
    with emulator.measure() as measured:
        halves + 1, halves.clone().mul_(2), halves != 0, (words > 0).short(), octets & 3, octets | 3, words >> 1
        words << 1, words.cumsum(0), words.sort(), torch.searchsorted(words, words), torch.zeros_like(halves)
        halves & 3, halves + words, words * 2, halves.int(), words.cumsum(0, dtype=torch.int32), halves[:0] + 1
        words.float().sort(), (words > 0) & (words < 2), halves.cpu() + 1
    assert all(__file__ in call for call in (*measured.ai_cpu, *measured.waits))
    assert (set(measured.ai_cpu.values()), measured.waits.total()) == ({1}, 1)
    return sorted(call.partition(" at ")[0] for call in measured.ai_cpu)


def test_calls_on_the_ai_cpu_and_waits_are_counted_by_their_line(monkeypatch):
    everywhere = ["add (int16)", "ne (int16)", "bitwise_and (uint8)", "__lshift__ (int32)", "searchsorted (int32)"]
    everywhere += ["zero_ (int16)"]
    before_950 = ["mul_ (int16)", "_to_copy (bool to int16)", "bitwise_or (uint8)", "__rshift__ (int32)"]
    before_950 += ["cumsum (int64)", "sort (int32)"]
    for chip, expected in (("a2", everywhere + before_950), ("950", everywhere)):
        monkeypatch.setattr("conformance.emulator.dispatch.interception.active_chip", lambda chip=chip: chip)
        assert _slow_calls() == sorted(expected)


def test_an_upload_from_pinned_memory_does_not_stop_the_host():
    pinned = torch.arange(4).pin_memory()
    with emulator.measure() as measured:
        uploaded = pinned.to("npu", non_blocking=True)
    assert measured.host_syncs == 0
    assert uploaded.tolist() == [0, 1, 2, 3]


def test_a_subclass_of_generator_draws_the_same_numbers():
    # transfer_to_npu replaces torch.Generator by a subclass.
    kinds = (torch.Generator, type("Proxy", (torch.Generator,), {}))
    plain, proxied = (torch.rand(4, device="npu", generator=kind("npu").manual_seed(1)) for kind in kinds)
    assert torch.equal(plain, proxied)
