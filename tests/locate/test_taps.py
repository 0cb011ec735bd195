"""Taps see each tensor once, in the order it ran, under any wrapper or checkpoint, and change nothing."""

import copy
import io
import subprocess
import sys
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from conformance.locate import Order, Phase, Point, Suspect, Taps, modules


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.q, self.k, self.out = nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.act, self.between = nn.ReLU(inplace=True), lambda x: x

    def forward(self, x):
        normed = self.norm(x)
        return x + self.out(self.between(self.act(self.q(normed)) * self.act(self.k(normed) + normed)))


class Net(nn.Module):
    def __init__(self, run=lambda block, x: block(x)):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.layers, self.run = nn.Embedding(16, 8), nn.ModuleList([Block(), Block()]), run

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.layers:
            x = self.run(block, x)
        return {"loss": x.square().mean(), "states": (x, None)}


def train(model):
    """Both microbatches run forward before either runs backward, as in a pipeline."""
    for loss in [model(tokens)["loss"] for tokens in torch.arange(16).view(2, 8)]:
        loss.backward()
    return [param.grad for param in model.parameters()]


def tapped(model):
    seen = {}

    def note(tap, tensor):
        assert (tap.point, tap.microbatch) not in seen
        seen[tap.point, tap.microbatch] = tensor.clone()
        torch.ones(2, 2) @ torch.ones(2, 2)

    with Taps(model, note) as taps:
        gradients = train(model)
    return seen, Order(taps.sequences()), gradients


SELECTIVE = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
RUNS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False),
    "selective": partial(checkpoint, use_reentrant=False, context_fn=SELECTIVE),
    "nested": lambda block, x: checkpoint(partial(checkpoint, block, use_reentrant=True), x, use_reentrant=True),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("run", RUNS)
def test_recomputation_is_no_call_and_taps_change_no_bit(run):
    expected, _, _ = tapped(Net())
    seen, _, gradients = tapped(Net(RUNS[run]))
    torch.testing.assert_close(seen, expected, rtol=0, atol=0)
    torch.testing.assert_close(gradients, train(Net()), rtol=0, atol=0)
    assert (Point(Phase.BACKWARD, "layers.0.act", "gradient of the input", 1), 1) in seen
    assert (Point(Phase.FORWARD, "", "output.states[0]"), 0) in seen


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.backward = backward
        return x * forward

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.backward, None, None


@pytest.mark.parametrize(
    ("where", "factors", "tensor"),
    [
        ("layers.1.q", (2, 1), "output"),
        ("layers.0.q", (1, 2), "gradient of the input"),
        ("layers.0.k", (1, 2), "gradient of the input"),
        ("layers.1", (2, 1), "input of layers.1.out"),
        ("layers.1", (1, 2), "gradient of the output of layers.1.act"),
    ],
)
def test_the_module_whose_code_is_wrong_is_named(where, factors, tensor):
    model = Net()
    module = model.get_submodule(where)
    if isinstance(module, Block):
        module.between = lambda x: Scaled.apply(x, *factors)
    else:
        module.register_forward_hook(lambda module, args, output: Scaled.apply(output, *factors))
    expected, _, _ = tapped(Net())
    seen, order, _ = tapped(model)
    first = order.first(Suspect(key[0], 0, 2 * (not torch.equal(seen[key], expected[key]))) for key in seen)
    difference = order.difference(first, "", 1)
    assert (difference.module, difference.tensor) == (where, tensor)


def test_a_listener_can_put_a_run_back_on_course():
    expected, _, gradients = tapped(Net())
    model = Net()
    model.layers[1].q.register_forward_hook(lambda module, args, output: output + 1)
    with Taps(model, lambda tap, tensor: expected[tap.point, tap.microbatch]):
        torch.testing.assert_close(train(model), gradients)


def test_wrappers_change_no_name():
    model = Net()
    model.layers[0] = checkpoint_wrapper(model.layers[0])
    model.layers[1] = torch.compile(model.layers[1], backend="eager", fullgraph=True)
    wrapped = nn.DataParallel(copy.deepcopy(model))
    assert [named.name for named in modules(wrapped)] == [name for name, _ in Net().named_modules()]
    assert all(wrapped.get_submodule(named.local) is named.module for named in modules(wrapped))
    expected, _, _ = tapped(Net())
    outside = {key: tensor for key, tensor in expected.items() if not key[0].module.startswith("layers.1.")}
    torch.testing.assert_close(tapped(model)[0], outside, rtol=0, atol=0)


def test_a_scripted_module_is_seen_from_outside():
    model, seen = nn.Sequential(torch.jit.trace(Block(), torch.ones(8)), torch.jit.script(nn.Linear(8, 8))), set()
    with Taps(model, lambda tap, tensor: seen.add(tap.point.module)):
        model(torch.ones(8)).sum().backward()
    assert seen == {"", "0", "1"}


def test_copies_and_removed_taps_are_silent():
    model, seen = nn.Sequential(nn.Linear(2, 2)), []
    with Taps(model, lambda tap, tensor: seen.append(tap)):
        copy.deepcopy(model)(torch.ones(2))
        torch.save(model, io.BytesIO())
        assert not seen
        loss = model(torch.ones(2)).sum()
    seen.clear()
    loss.backward()
    assert not seen
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_stages_and_experts_of_other_ranks_fall_into_place():
    def ran(*names):
        forward = [Point(Phase.FORWARD, name, "output") for name in names]
        return forward + [Point(Phase.BACKWARD, name, "gradient of the input") for name in names[::-1]]

    def in_order(points):
        return all(order.key(a) < order.key(b) for a, b in pairwise(points))

    order = Order([(2, ran("rope", "c")), (0, ran("rope", "a", "expert0", "b")), (0, ran("rope", "a", "expert1", "b"))])
    expected = ran("rope", "a", "expert0", "expert1", "b", "c")[:6]
    assert in_order(expected)
    backward = ran("a", "b", "c")[3:]
    assert in_order(backward)
    gradients = [Point(Phase.GRADIENTS, name, "gradient of weight") for name in "cba"]
    assert in_order(gradients)


def test_a_report_needs_no_torch():
    code = "import sys, conformance.locate; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
