"""Whatever backward can tell about a saved tensor is as without `compress_activations`.

Each scene runs its forward pass in a function, so that what it saves is let go and can be compressed.
"""

import weakref
from contextlib import nullcontext

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import mindspeed_ref
from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.strategies import Fill

ACTIVATIONS = ("compression", "compress_activations")


class Scripted(torch.autograd.Function):
    """Saves `save(x, y)`, and takes its gradient from `backward(ctx, grad)`."""

    @staticmethod
    def forward(ctx, x, save, backward):
        y = x * 2
        ctx.save_for_backward(*save(x, y))
        ctx.script = backward
        return y

    @staticmethod
    def backward(ctx, grad):
        return ctx.script(ctx, grad), None, None


def new_data(x, seen, block):
    """An operator sees the new data of its input, and the old data of its output."""
    with block():
        hidden, in_place = (x * 2).tanh(), (x * 3).relu_()
        loss = hidden.sin().sum() + in_place.sin().sum()
    hidden.data, in_place.data = hidden.data.round(), in_place.data + 1
    return loss


def new_geometry(x, seen, block):
    with block():
        hidden = x * 2
        loss = hidden.sin().sum()
        hidden.data = hidden.data.t()
        del hidden
    return loss


def attributes(x, seen, block):
    def backward(ctx, grad):
        for tensor in ctx.saved_tensors:
            seen.append((vars(tensor).copy(), type(tensor), tensor.requires_grad, type(tensor.grad_fn).__name__))
            tensor.reads = getattr(tensor, "reads", 0) + 1
        seen.append(ctx.saved_tensors[0] is weight)
        return grad

    def forward():
        hidden, constant = x * 2, x.detach() * 3
        hidden.gain, constant.gain = 2, 3
        first = Scripted.apply(hidden, lambda x, y: (weight, x, y, constant), backward)
        return first.sum() + Scripted.apply(hidden, lambda x, y: (weight, x), backward).sum()

    weight = torch.nn.Parameter(x.detach())
    weight.gain = 1
    with block():
        return forward()


def identity_and_aliases(x, seen, block):
    def backward(ctx, grad):
        tensors = [each for _ in range(2) for each in ctx.saved_tensors if each is not None]
        seen.append([[a is b for b in tensors] for a in tensors])
        seen.append([(a.data_ptr() - tensors[0].data_ptr(), a.stride()) for a in tensors[:4]])
        return grad

    with block():
        return Scripted.apply(x * 2, lambda x, y: (x, None, x, x[1:], x.t(), y), backward).sum()


def writes_in_backward(x, seen, block):
    """Each write shows in the next read, in another view, in another node and in the next pass."""

    def backward(ctx, grad):
        ctx.saved_tensors[0].data.mul_(2)
        ctx.saved_tensors[2].data = ctx.saved_tensors[2].data + 1
        return grad * ctx.saved_tensors[1] * ctx.saved_tensors[2]

    with block():
        return Scripted.apply((x * 2).tanh(), lambda x, y: (x, x.t(), x.cos()), backward).sum()


def gradient_of_a_saved_leaf(x, seen, block):
    """As Megatron 0.12's CheckpointWithoutOutput: it recomputes from one read, and takes `.grad` from another."""

    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.saved_tensors[1].requires_grad_()
            (ctx.saved_tensors[0].sin() * ctx.saved_tensors[1]).backward(grad)
        return ctx.saved_tensors[0].grad + ctx.saved_tensors[1].grad

    with block():
        return Scripted.apply(x * 2, lambda x, y: (x.detach().requires_grad_(), x.cos()), backward).sum()


def other_hooks(x, seen, block):
    """One function saves in the block, in an inner one, under other hooks, in both checkpoints and outside."""

    def layer(x):
        def backward(ctx, grad):
            (saved,) = ctx.saved_tensors
            seen.append(vars(saved).copy())
            return grad * saved

        hidden = x.sin()
        hidden.gain = 2
        return Scripted.apply(hidden, lambda x, y: (x,), backward)

    with block():
        y = layer(x)
        with block():
            y = layer(y)
        with saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
            y = layer(y)
        for reentrant in (False, True):
            y = checkpoint(layer, y, use_reentrant=reentrant, preserve_rng_state=False)
    return layer(y).sum()


SCENES = [
    new_data,
    new_geometry,
    attributes,
    identity_and_aliases,
    writes_in_backward,
    gradient_of_a_saved_leaf,
    other_hooks,
]


def play(scene, device, block):
    x, seen, grads = Fill().make([192, 192], torch.bfloat16).to(device).requires_grad_(), [], []
    loss = scene(x, seen, block)
    for retain_graph in (True, False):
        with block():  # takes what has been let go since
            pass
        loss.backward(retain_graph=retain_graph)
        grads.append(x.grad.clone())
    return seen, torch.stack(grads)


# Torch's hooks alone cannot give this, so it is not asked of other implementations.
@contract(*ACTIVATIONS, ours=True)
@pytest.mark.parametrize("scene", SCENES)
def test_backward_cannot_tell(subject, scene):
    for package, device in ((subject.impl, subject.device), (mindspeed_ref, "cpu")):
        seen, grads = play(scene, device, package.compress_activations)
        expected_seen, expected = play(scene, device, nullcontext)
        assert seen == expected_seen
        assert_identical("the gradients", grads, expected)


@contract(*ACTIVATIONS, ours=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_saved_weight_keeps_its_hooks(subject, dtype):
    """Latent attention scales a norm's gradient in one."""
    weight = torch.nn.Parameter(subject.place(torch.ones(3, dtype=dtype)))
    weight.register_hook(lambda grad: grad / 4)
    for _ in range(2):
        with subject.impl.compress_activations():
            output = Scripted.apply(weight, lambda x, y: (x,), lambda ctx, grad: grad * ctx.saved_tensors[0])
        output.sum().backward()
    assert_identical("the gradient", weight.grad, torch.full((3,), 0.5, dtype=dtype))


def on_a_changed_view(x):
    view = (base := x * 2)[1:]
    base.add_(1)
    return view.exp()


def after_another_function(x):
    return Scripted.apply(x, lambda x, y: (Scripted.apply(x, lambda *_: (), None), y), None)


def for_each(x):
    torch._foreach_exp_(tensors := [x * 2, x * 3])
    return tensors[0]


OUTPUTS = {
    "operator": torch.exp,
    "in_place": lambda x: (x * 2).exp_(),
    "in_place_on_a_view": lambda x: (x * 2)[1:].exp_(),
    "in_place_with_a_copy": lambda x: (x * 2).pow_(x),
    "changed_view": on_a_changed_view,
    "for_each": for_each,
    "function": after_another_function,
}


@contract(*ACTIVATIONS, ours=True, devices=["cpu"])
@pytest.mark.parametrize("kind", OUTPUTS)
def test_a_saved_output_dies_with_its_graph(subject, kind):
    with subject.impl.compress_activations():
        output = OUTPUTS[kind](torch.ones(2, 2, requires_grad=True))
    storage = StorageWeakRef(output.untyped_storage())
    del output
    assert storage.expired()


@contract(*ACTIVATIONS, ours=True)
def test_memory_that_new_data_replaces_is_freed(subject):
    with subject.impl.compress_activations():
        hidden = subject.place(torch.ones(1024)).requires_grad_() * 2
        _loss, old = hidden.sin(), weakref.ref(hidden.untyped_storage())
        hidden.data = hidden.new_empty(1)
    assert old() is None


@contract(*ACTIVATIONS, "CheckpointWithoutOutput", ours=True)
def test_a_recomputed_function_gets_its_parameter_itself(subject):
    weight, seen = torch.nn.Parameter(subject.place(torch.ones(4))), []

    def function(x):
        return Scripted.apply(x * 2, lambda x, y: (weight, x), lambda ctx, grad: seen.extend(ctx.saved_tensors) or grad)

    subject.impl.CheckpointWithoutOutput().checkpoint(function, weight * 2).sum().backward()
    assert seen[0] is weight
