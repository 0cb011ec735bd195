"""On Ascend the vendor's codec does the work, off the main stream and without stalling the host."""

from unittest import mock

import pytest
import torch

from conformance import emulator, tolerances
from conformance.compare import assert_identical, assert_saving
from conformance.contract import contract
from conformance.contracts.compression.memory import device_growth
from conformance.contracts.compression.networks import Network
from conformance.contracts.compression.samples import Sample
from conformance.strategies import FLOAT_DTYPES
from mindspeed_npu.backends import kernel_usage, portable_only
from mindspeed_npu.compression import SymbolTable, compress, compress_activations, compress_with, decompress

ON_A2 = {"chip": "a2", "ranks": 1}


def round_trip(subject, sample):
    """Returns the backends that encoded, with their reasons, and on the emulator the operators that ran."""
    tensor = sample.make()
    placed, before = subject.place(tensor), kernel_usage()
    if subject.emulated:
        with emulator.measure() as measured:
            restored = decompress(compress(placed))
    else:
        restored = decompress(compress(placed))
    assert_identical("the restored tensor", restored, tensor)
    uses = [use for use in kernel_usage() - before if use.kernel == "codec.encode"]
    return uses, measured.operators if subject.emulated else None


def assert_vendor_ran(ranks, sample):
    (([use], operators),) = ranks.run(round_trip, sample)
    assert use.backend == "ascend"
    assert operators is None or operators["npu_hans_encode"] == operators["npu_hans_decode"] == 1


def assert_portable_ran(ranks, sample, reason):
    (([use], operators),) = ranks.run(round_trip, sample)
    assert use.backend == "portable"
    assert reason in use.reason
    assert operators is None or not operators["npu_hans_encode"]


@contract("compression", **ON_A2)
def test_the_vendors_codec_runs_within_its_limits_only(ranks):
    for dtype in FLOAT_DTYPES:
        assert_vendor_ran(ranks, Sample((32768,), dtype))
    assert_vendor_ran(ranks, Sample((1025, 64), kind="noise", layout="transposed"))
    assert_portable_ran(ranks, Sample((32768 - 64,)), "at least 32768")
    assert_portable_ran(ranks, Sample((32768 + 32,)), "multiple of 64")


@contract("compression", chip="a3", ranks=1, depth="default")
def test_the_a3_has_the_vendors_codec(ranks):
    assert_vendor_ran(ranks, Sample((32768,)))


@contract("compression", chip="950", ranks=1, depth="default")
def test_the_950_runs_the_portable_codec(ranks):
    assert_portable_ran(ranks, Sample((32768,)), "950")


def allocated_for(subject, sample):
    tensor = subject.place(sample.make())
    with device_growth(subject.device) as growth:
        compressed = compress(tensor)
    assert compressed.host_nbytes > 0
    return growth(), compressed.device_nbytes


@contract("compression", **ON_A2)
def test_the_device_buffer_follows_the_statistics(subject, ranks):
    taken = []
    for kind in ("constant", "normal", "noise"):
        sample = Sample((1024, 256), kind=kind)
        ((allocated, reported),) = ranks.run(allocated_for, sample)
        assert abs(allocated - reported) <= tolerances.ACTIVATION_ACCOUNTING_SLACK * reported
        taken.append(allocated)
    assert taken[0] < taken[1] < taken[2] < sample.make().nbytes
    share = tolerances.CODEC_NORMAL_SHARE[sample.dtype]
    what = "normal bfloat16 values"
    assert_saving(subject, "compression", what, baseline=sample.make().nbytes, measured=taken[1], at_most=share)


def outlive_their_table(subject):
    table, kept = SymbolTable(), []
    for kinds in (["widened", "noise", "normal"], ["constant", "drifting"]):
        table.refresh()
        tensors = [Sample((32768,), torch.float32, kind).make() for kind in kinds]
        kept += [(tensor, compress_with(subject.place(tensor), table)) for tensor in tensors]
    with portable_only():
        for tensor, compressed in kept:
            assert_identical("the restored tensor", decompress(compressed), tensor)


@contract("compression", **ON_A2)
def test_stale_and_refreshed_statistics_lose_nothing(ranks):
    ranks.run(outlive_their_table)


def host_buffers_made(subject, row_counts):
    import torch_npu

    table, streams, made = SymbolTable(), [torch.npu.Stream(), torch.npu.Stream()], []
    for step, rows in enumerate(row_counts):
        tensor = Sample((rows, 512), seed=step).make()
        spy = mock.patch.object(torch_npu, "empty_with_swapped_memory", wraps=torch_npu.empty_with_swapped_memory)
        # Each call hands its buffer to another stream with work still queued on it.
        with spy as allocate, torch.npu.stream(streams[step % 2]):
            restored = decompress(compress_with(subject.place(tensor), table))
        made.append((allocate.call_count, restored, tensor))
    torch.npu.synchronize()
    for _, restored, tensor in made:
        assert_identical("the restored tensor", restored, tensor)
    return [count for count, _, _ in made]


@contract("compression", **ON_A2)
def test_host_buffers_are_reused_as_row_counts_change(ranks):
    (made,) = ranks.run(host_buffers_made, [400, 333, 401, 150, 390])
    assert not any(made[1:])


def steady_step(subject):
    import torch_npu

    network = Network(("widened_norm", "linear", "gelu", "two_views"), rows=512, width=128)
    x, weights = network.input(subject.device), network.weights(subject.device)
    streams, real_encode = set(), torch_npu.npu_hans_encode

    def encode(*args, **kwargs):
        streams.add(torch.npu.current_stream())
        return real_encode(*args, **kwargs)

    with emulator.measure() as stock:
        network.loss(x, weights).backward()
    for _ in range(4):
        with emulator.measure() as ours, mock.patch.object(torch_npu, "npu_hans_encode", encode):
            with compress_activations():
                loss = network.loss(x, weights)
            loss.backward()
    return stock, ours, torch.npu.current_stream() in streams


@contract("compression", **ON_A2)
def test_a_steady_step_never_stalls_the_host_or_the_main_stream(subject, ranks):
    if not subject.emulated:
        pytest.skip("only the emulator counts host synchronizations")
    ((stock, ours, on_main_stream),) = ranks.run(steady_step)
    assert ours.operators["npu_hans_encode"] == ours.operators["npu_hans_decode"] > 0
    assert not on_main_stream
    assert (ours.host_syncs, ours.cpu_fallbacks) == (stock.host_syncs, stock.cpu_fallbacks)
