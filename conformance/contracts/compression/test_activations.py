"""`compress_activations` changes no bit and no error of autograd, and frees memory."""

from contextlib import nullcontext

import pytest
import torch

import mindspeed_ref
from conformance import tolerances
from conformance.compare import assert_identical, assert_saving, assert_share
from conformance.contract import contract
from conformance.contracts.compression.memory import device_growth
from conformance.contracts.compression.networks import LAYERS, ONE_PASS_LAYERS, Network, networks
from conformance.contracts.compression.samples import AWKWARD, Sample, samples
from conformance.differentiate import unchanged
from conformance.strategies import Fill

ACTIVATIONS = ("compression", "compress_activations")


def assert_as_stock(subject, run, package=None):
    """`run(context)` returns a list of tensors and Nones."""
    actual, expected = run((package or subject.impl).compress_activations), run(nullcontext)
    for index, (ours, stock) in enumerate(zip(actual, expected, strict=True)):
        if ours is not None or stock is not None:
            assert_identical(f"result {index}", ours, stock, any_nan=True)


def train(network, device, context, steps=2):
    weights, results = network.weights(device), []
    for step in range(steps):
        x = network.input(device, step)
        with context():
            loss = network.loss(x, weights)
        loss.backward()
        results += [loss, x.grad]
    return [*results, *(weight.grad for weight in weights)]


EVERY_LAYER = Network((*LAYERS, *ONE_PASS_LAYERS))


@contract(*ACTIVATIONS, cases=networks(LAYERS | ONE_PASS_LAYERS), always=[Network(), EVERY_LAYER], examples=36)
def test_gradients_are_stocks(subject, case):
    assert_as_stock(subject, lambda context: train(case, subject.device, context))


class _Keeps(torch.autograd.Function):
    """Saves tensors that nothing else holds, and shows what backward gets for them."""

    @staticmethod
    def forward(ctx, anchor, make, seen):
        ctx.save_for_backward(*make())
        ctx.seen = seen
        return anchor.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.seen += ctx.saved_tensors
        return grad, None, None


def assert_kept(subject, tensors):
    anchor, seen = subject.place(torch.ones(())).requires_grad_(), []
    with subject.impl.compress_activations():
        loss = _Keeps.apply(anchor, lambda: map(subject.place, tensors), seen)
    loss.backward()
    for tensor, restored in zip(tensors, seen, strict=True):
        assert_identical(f"a saved {tensor.dtype}", restored, tensor)


@contract(*ACTIVATIONS, cases=samples(70_000), always=AWKWARD, examples=24)
def test_backward_gets_every_bit_that_was_saved(subject, case):
    """No network makes NaN payloads or subnormals, and a gradient could round their loss away."""
    assert_kept(subject, [case.make()])


@contract(*ACTIVATIONS)
def test_what_the_codec_does_not_take_is_kept_as_it_is(subject):
    noise = Sample((65536,), kind="noise").make()
    assert_kept(subject, [noise > 0, *(noise.view(dtype) for dtype in (torch.uint8, torch.int16, torch.int64))])


@contract(*ACTIVATIONS, portable=True, ours=True, depth="default")
def test_gradients_are_stocks_on_either_kernel_and_in_the_reference(subject):
    network = Network(EVERY_LAYER.layers, rows=37)
    assert_as_stock(subject, lambda context: train(network, subject.device, context))
    assert_as_stock(subject, lambda context: train(network, "cpu", context), mindspeed_ref)


@contract(*ACTIVATIONS, cases=networks(LAYERS), always=[Network()], examples=12)
def test_a_graph_can_be_run_again_and_differentiated_twice(subject, case):
    def run(context):
        x, weights = case.input(subject.device), case.weights(subject.device)
        with context():
            loss = case.loss(x, weights)
            inside = torch.autograd.grad(loss, x, retain_graph=True)
        partial = torch.autograd.grad(loss + weights[-1].sum(), weights[-1], retain_graph=True)
        return [*inside, *partial, *torch.autograd.grad(loss, [x, *weights], allow_unused=True)]

    def run_twice_over(context):
        x = case.input(subject.device)
        with context():
            (slope,) = torch.autograd.grad((x * 2).sin().tanh().sum(), x, create_graph=True)
            loss = slope.square().sum()
        return torch.autograd.grad(loss, x)

    assert_as_stock(subject, run)
    assert_as_stock(subject, run_twice_over)


@contract(*ACTIVATIONS)
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)], ids=["oldest_first", "shuffled"])
def test_several_forward_passes_can_await_their_backward(subject, order):
    def run(context):
        network = Network(("linear", "gelu", "linear", "two_views"))
        weights, losses = network.weights(subject.device), []
        for step in range(len(order)):
            with context():
                losses.append(network.loss(network.input(subject.device, step), weights))
        return [grad for step in order for grad in torch.autograd.grad(losses[step], weights[::2])]

    assert_as_stock(subject, run)


def live_bytes(network, device, context, after=lambda loss: loss):
    """What a forward pass leaves alive once `after` has had its loss, and the context's own account of it."""
    if device.type != "cpu":
        # The codec keeps its look-up tables from its first call.
        with context():
            loss = network.loss(network.input(device), network.weights(device))
        loss.backward()
    x, weights = network.input(device), network.weights(device)
    with device_growth(device) as growth:
        with context() as stats:
            kept = network.loss(x, weights)
        kept = after(kept)
    for leaf in (x, *weights):
        leaf.grad = None
    return growth(), stats


@contract(*ACTIVATIONS)
def test_saved_memory_shrinks_as_reported(subject):
    network = Network(rows=1024, width=128)
    stock, _ = live_bytes(network, subject.device, nullcontext)
    ours, stats = live_bytes(network, subject.device, subject.impl.compress_activations)
    if not subject.is_ours and subject.device.type == "cpu":
        ours = max(ours, stats.stored_bytes)  # it may keep bytes objects, which are not storages
    share = tolerances.ACTIVATION_SHARE
    assert_saving(subject, "compression", "saved activations", baseline=stock, measured=ours, at_most=share)
    if subject.is_ours:
        slack = tolerances.ACTIVATION_ACCOUNTING_SLACK * stock
        assert_share("raw_bytes against live storages: error", abs(stats.raw_bytes - stock), slack)
        assert_share("stored_bytes against live storages: error", abs(stats.stored_bytes - ours), slack)


@contract(*ACTIVATIONS, ours=True)
def test_masks_shrink_too(subject):
    network = Network(("mask",) * 3, rows=1024, width=128)
    stock, _ = live_bytes(network, subject.device, nullcontext)
    ours, _ = live_bytes(network, subject.device, subject.impl.compress_activations)
    assert ours <= tolerances.ACTIVATION_SHARE * stock


def run_and_retain(loss):
    loss.backward(retain_graph=True)
    return loss


def run_and_keep_the_loss(loss):
    loss.backward()
    return loss


@contract(*ACTIVATIONS, depth="default")
@pytest.mark.parametrize(
    ("after", "share"),
    [
        (lambda loss: None, tolerances.ACTIVATION_ACCOUNTING_SLACK),
        (run_and_keep_the_loss, tolerances.ACTIVATION_ACCOUNTING_SLACK),
        (run_and_retain, tolerances.ACTIVATION_SHARE),
    ],
    ids=["no_backward", "backward", "retain_graph"],
)
def test_nothing_is_left_behind(subject, after, share):
    network = Network(("saves_its_output", *Network().layers), rows=1024, width=128)
    stock, _ = live_bytes(network, subject.device, nullcontext)
    left, _ = live_bytes(network, subject.device, subject.impl.compress_activations, after)
    # Another implementation need not save anything, but it may not leak either.
    if subject.is_ours or after is not run_and_retain:
        assert left <= share * stock


@contract(*ACTIVATIONS)
def test_weights_and_held_tensors_are_left_alone(subject):
    weight = torch.nn.Parameter(subject.place(Fill().make([256, 256], torch.bfloat16)))
    x = subject.place(Fill(1).make([128, 256], torch.bfloat16)).requires_grad_()
    held, viewed = x * 2, (x * 3)[1:]
    others = {"weight": weight, "x": x, "held": held, "viewed": viewed}
    addresses = [tensor.data_ptr() for tensor in others.values()]
    with unchanged(others), subject.impl.compress_activations() as stats:
        loss = sum(torch.nn.functional.linear(each, weight).sum() for each in (x, held, viewed))
    assert [tensor.data_ptr() for tensor in others.values()] == addresses
    assert not subject.is_ours or stats.stored_bytes == stats.raw_bytes == 2 * held.nbytes
    with unchanged(others):
        loss.backward()


@contract(*ACTIVATIONS)
@pytest.mark.parametrize("changed", ["inside", "inside_then_dropped", "afterwards", "view", "weight", "unpacked"])
def test_a_change_in_place_raises_as_in_stock(subject, changed):
    # Where backward is handed copies, as it is by the reference, a change to one of those harms nothing.
    packages = [mindspeed_ref, subject.impl] if changed != "unpacked" else [subject.impl] if subject.is_ours else []
    for context in (nullcontext, *(package.compress_activations for package in packages)):
        weight = torch.nn.Parameter(subject.place(Fill().make([128, 256], torch.bfloat16)))
        with context():
            hidden = weight * 2
            product = hidden * weight
            if changed.startswith("inside"):
                hidden.add_(1)
            if changed in ("inside_then_dropped", "unpacked"):
                del hidden
            loss = product.sin().sum()
        with torch.no_grad():
            if changed in ("afterwards", "view"):
                (hidden if changed == "afterwards" else hidden[3]).add_(1)
            elif changed == "weight":
                weight.add_(1)
            elif changed == "unpacked":
                product.grad_fn._saved_self.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@contract(*ACTIVATIONS)
def test_nothing_is_saved_without_gradients(subject):
    network = Network()
    x, weights = network.input(subject.device), network.weights(subject.device)
    frozen = [weight.detach() for weight in weights]
    expected = network.loss(x, weights)
    for mode, arguments in ((torch.no_grad, (x, weights)), (nullcontext, (x.detach(), frozen))):
        with mode(), subject.impl.compress_activations() as stats:
            assert_identical("loss", network.loss(*arguments), expected)
        assert stats.raw_bytes == stats.stored_bytes == 0


@contract(*ACTIVATIONS, ours=True)
def test_an_evaluation_may_come_between_forward_and_backward(subject):
    def run(context):
        x = Network().input(subject.device)
        with context():
            hidden = x * 2
            loss = hidden.sin().sum()
        del hidden
        with torch.inference_mode(), context():
            x.cos()
        return torch.autograd.grad(loss, x)

    assert_as_stock(subject, run)


@contract(*ACTIVATIONS)
def test_an_exception_ends_the_block(subject):
    x = Network().input(subject.device)
    with pytest.raises(KeyError), subject.impl.compress_activations() as stats:  # noqa: PT012
        inside = (x * 2).sin().sum()
        raise KeyError
    before = stats.raw_bytes
    outside = (x * 2).sin().sum()
    assert stats.raw_bytes == before
    assert_identical("gradient", *(torch.autograd.grad(loss, x)[0] for loss in (inside, outside)))


@contract(*ACTIVATIONS, "CheckpointWithoutOutput", ours=True)
def test_discarded_outputs_stay_free_and_their_inputs_shrink(subject):
    network = Network(("linear",) * 3, rows=1024, width=128)
    live = []

    def run(context):
        x, weights = network.input(subject.device), network.weights(subject.device)
        with device_growth(subject.device) as growth, context():
            y = x
            for weight in weights:
                call = subject.impl.CheckpointWithoutOutput()
                y = torch.nn.functional.linear(call.checkpoint(torch.nn.functional.gelu, y * 2), weight)
                call.discard_output_and_register_recompute(y)
            y = y.sum()
        live.append(growth())
        return torch.autograd.grad(y, [x, *weights])

    assert_as_stock(subject, run)
    share = tolerances.ACTIVATION_SHARE
    assert_saving(subject, "compression", "saved activations", baseline=live[1], measured=live[0], at_most=share)
