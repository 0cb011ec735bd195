"""The accelerators' own codec: small on common data, with no wait for the device, in few launches."""

import pickle
from dataclasses import replace
from unittest import mock

import pytest
import torch

from conformance import emulator, tolerances
from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.contracts.compression.memory import device_growth
from conformance.contracts.compression.networks import Network
from conformance.contracts.compression.samples import Sample
from conformance.contracts.compression.test_activations import assert_as_stock, train
from conformance.contracts.compression.test_megatron import ALL_LAYERS, WIDE
from conformance.strategies import FLOAT_DTYPES
from conformance.training import Job, Run
from mindspeed_npu.backends import kernel_usage, portable_only
from mindspeed_npu.backends.codec import tiled
from mindspeed_npu.compression import compress, compress_activations, decompress

ON_950 = {"chip": "950", "ranks": 1}
NORMAL = Sample((64, 1024))
COMMON = {
    "zeros": (lambda: torch.zeros(65536).bfloat16(), tolerances.CODEC_ZEROS_SHARE),
    "mask": (lambda: (NORMAL.make() > 0).view(torch.bfloat16), tolerances.CODEC_MASK_SHARE),
    "relu": (lambda: NORMAL.make().relu(), tolerances.CODEC_ACTIVATION_SHARE),
    "ragged": (lambda: Sample((257, 1021)).make(), tolerances.CODEC_ACTIVATION_SHARE),
}


@contract("compression", "compress", "decompress", portable=True, ours=True, devices=["cpu", "cuda"])
@pytest.mark.parametrize("kind", COMMON)
def test_common_data_shrinks(subject, kind):
    make, share = COMMON[kind]
    compressed = subject.impl.compress(subject.place(tensor := make()))
    assert compressed.device_nbytes <= share * tensor.nbytes
    assert_identical("the restored tensor", subject.impl.decompress(pickle.loads(pickle.dumps(compressed))), tensor)


@contract("compression", "compress", ours=True)
def test_each_tile_follows_its_own_scale(subject):
    tensor = Sample((2**18,), kind="drifting").make()
    with portable_only():
        assert compress(subject.place(tensor)).device_nbytes <= tolerances.CODEC_ACTIVATION_SHARE * tensor.nbytes


def device_is_behind():
    """The emulator's work is always done by the time that anyone asks."""
    return mock.patch.object(torch.npu.Event, "query", return_value=False)


def round_trips(subject):
    """Drafts are read, on another stream too, and then trimmed and read again."""
    samples = [Sample((5001,), dtype, kind) for dtype in FLOAT_DTYPES for kind in ("sparse", "noise", "widened")]
    tensors = [*(sample.make() for sample in samples), COMMON["mask"][0]()[:16], COMMON["zeros"][0]()[:8192]]
    placed, other = [subject.place(tensor) for tensor in tensors], torch.npu.Stream()
    with emulator.measure() as measured:
        with device_is_behind():
            drafts = [compress(tensor) for tensor in placed]
            for tensor in placed:
                tensor.zero_()
            assert all(draft.is_draft for draft in drafts)
            with torch.npu.stream(other):
                restored = [decompress(draft) for draft in drafts]
        restored += [decompress(draft) for draft in drafts]
        assert not any(draft.is_draft for draft in drafts)
    other.synchronize()
    for actual, expected in zip(restored, 2 * tensors, strict=True):
        assert_identical("the restored tensor", actual, expected)
    return measured


def assert_no_stall(subject, ranks):
    if not subject.emulated:
        pytest.skip("only the emulator counts host synchronizations")
    (measured,) = ranks.run(round_trips)
    assert (measured.host_syncs, measured.cpu_fallbacks, dict(measured.ai_cpu)) == (0, 0, {})


@contract("compression", chip="a2", ranks=1)
def test_on_the_a2_nothing_waits_for_the_device_or_runs_on_the_ai_cpu(subject, ranks):
    assert_no_stall(subject, ranks)


@contract("compression", **ON_950)
def test_on_the_950_nothing_waits_for_the_device_or_runs_on_the_ai_cpu(subject, ranks):
    assert_no_stall(subject, ranks)


def drafts_left(subject):
    tensor = subject.place(Sample((4096,)).make())
    with device_is_behind(), mock.patch.object(tiled, "_MOST_DRAFTED_BYTES", 5 * tensor.nbytes):
        return [each.is_draft for each in [compress(tensor) for _ in range(8)]]


@contract("compression", **ON_950)
def test_a_host_that_runs_far_ahead_waits_for_the_oldest_drafts_only(ranks):
    assert list(ranks.run(drafts_left)) == [[False] * 3 + [True] * 5]


def bundled_steps(subject):
    """The launches that compression adds to a short and a long network, and the long one's bytes."""
    added = []
    for depth in (2, 4):
        network = Network(("widened_norm", "linear", "gelu", "two_views", "mask") * depth, rows=256, width=128)
        with device_is_behind():
            assert_as_stock(subject, lambda context, network=network: train(network, subject.device, context, 1))
        x, weights = network.input(subject.device), network.weights(subject.device)
        with emulator.measure() as stock:
            torch.autograd.grad(network.loss(x, weights), x)
        with emulator.measure() as ours:
            with compress_activations():
                loss = network.loss(x, weights)
            # Held, since autograd's thread would let go of it at some time during the measurement below.
            _gradient = torch.autograd.grad(loss, x)
        assert (ours.host_syncs, dict(ours.ai_cpu)) == (stock.host_syncs, dict(stock.ai_cpu))
        added.append(ours.launches - stock.launches)
    del loss
    with device_growth(subject.device) as growth, compress_activations() as stats:
        loss = network.loss(x * 1, weights)
    live, stored = growth(), stats.stored_bytes
    torch.autograd.grad(loss, x, retain_graph=True)
    return added, live, stored, stats.raw_bytes, growth()


@contract("compression", **ON_950)
def test_a_blocks_activations_share_their_launches(subject, ranks):
    if not subject.emulated:
        pytest.skip("only the emulator counts launches")
    (((short, long), live, stored, raw, retained),) = ranks.run(bundled_steps)
    assert 0 < long < 1.5 * short
    assert abs(live - stored) <= tolerances.ACTIVATION_ACCOUNTING_SLACK * raw
    assert max(live, retained) <= tolerances.ACTIVATION_SHARE * raw


def calls_and_gradients(subject):
    job, results = Job(subject, Run(model=replace(WIDE, layers=3, dropout=0.0), options=ALL_LAYERS, microbatches=1)), []
    for _ in range(2):
        before = kernel_usage()
        job.forward_backward(0)
        calls = sum(count for use, count in (kernel_usage() - before).items() if use.kernel == "codec.encode")
        results.append((calls, job.gradients().cpu()))
    return results


@contract("compression", depth="default", **ON_950)
def test_layers_that_follow_each_other_share_their_calls_from_the_second_pass_on(ranks):
    (((first, expected), (second, actual)),) = ranks.run(calls_and_gradients)
    assert 0 < second <= first / 2
    assert_identical("the gradients", actual, expected)
