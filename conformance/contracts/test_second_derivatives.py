"""A second derivative is the reference's, or an error. It is never partial, and never a silent zero."""

from itertools import combinations

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad

import mindspeed_ref
from conformance import tolerances
from conformance.compare import assert_identical, assert_share, rms
from conformance.contract import contract
from conformance.strategies import Fill


def norm_linear(package, recompute=False, **options):
    return lambda x, gain, weight: package.norm_linear(x, gain, None, weight, recompute=recompute, **options)


def grouped_mlp(package, recompute=False):
    return lambda x, w1, w2, probs: package.grouped_mlp(x, w1, w2, torch.tensor([1, 3]), probs, recompute=recompute)


def moe_block(package):
    routing = torch.tensor([[0, 1], [1, 2], [1, 0], [0, 1]])
    return lambda x, w1, w2, probs: package.moe_block(x, w1, w2, routing.to(x.device), probs)


def rotate(package):
    return lambda x: package.rotate(x, torch.linspace(0, 3, 32).view(4, 1, 1, 8).to(x.device))


def recomputed(package):
    def operator(x, weight):
        checkpoint = package.CheckpointWithoutOutput()
        y = checkpoint.checkpoint(lambda x: (x * weight[0]).sin(), x) @ weight
        checkpoint.discard_output_and_register_recompute(y)
        return y

    return operator


def gradient(loss, inputs):
    return torch.autograd.grad(loss, inputs, create_graph=True)


def first_derivative(operator, inputs):
    return torch.autograd.grad(operator(*inputs).square().sum(), inputs)


def penalty(operator, inputs):
    """The gradient that reaches the operator is a constant."""
    loss = operator(*inputs).sum()
    (loss + sum(each.square().sum() for each in gradient(loss, inputs))).backward()
    return [each.grad for each in inputs]


def hessian_block(operator, inputs):
    """Autograd runs only the nodes that lead to the one input that is asked for."""
    slope = gradient(operator(*inputs).square().sum() + sum(each.sin().sum() for each in inputs), inputs[0])[0]
    return torch.autograd.grad(slope.square().sum(), inputs[-1], materialize_grads=True)


def by_the_incoming_gradient(operator, inputs):
    return [torch.autograd.functional.jvp(operator, inputs, tuple(each.detach().cos() for each in inputs))[1]]


def forward_mode(operator, inputs):
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(each.detach(), each.detach().cos()) for each in inputs]
        return [forward_ad.unpack_dual(operator(*duals)).tangent]


def transformed(operator, inputs):
    slope = torch.func.grad(lambda first: operator(first, *inputs[1:]).square().sum())
    return [torch.func.grad(lambda first: slope(first).square().sum())(inputs[0].detach())]


USES = (penalty, hessian_block, by_the_incoming_gradient, forward_mode, transformed)


def run(use, operator, shapes, trained, device):
    """Gives `use` the operator as a function of the `trained` inputs."""
    given = [Fill().make(shape, torch.float32, salt=salt).to(device) for salt, shape in enumerate(shapes)]

    def of_trained(*inputs):
        chosen = dict(zip(trained, inputs, strict=True))
        return operator(*(chosen.get(index, each) * 0.5 for index, each in enumerate(given)))

    return use(of_trained, tuple(given[index].clone().requires_grad_() for index in trained))


def assert_close(name, actual, expected):
    for ours, exact in zip(actual, expected, strict=True):
        assert ours is not None, f"{name} is missing"
        assert_share(name, rms(ours.detach().cpu() - exact.detach()), tolerances.SECOND_DERIVATIVE_ERROR * rms(exact))


def check(subject, make, shapes, **options):
    indices = range(len(shapes))
    for trained in sorted({*combinations(indices, 1), *combinations(indices, 2), tuple(indices)}):
        for use in (first_derivative, *USES):
            expected = run(use, make(mindspeed_ref, **options), shapes, trained, "cpu")
            try:
                actual = run(use, make(subject.impl, **options), shapes, trained, subject.device)
            except Exception:
                # A kernel may refuse in any way, but one that cannot run at all has refused nothing.
                if use is first_derivative:
                    raise
                continue
            assert_close(f"{use.__name__} of inputs {trained}", actual, expected)


NORM_LINEAR, EXPERTS = [(4, 16), (16,), (8, 16)], [(4, 16), (2, 16, 32), (2, 16, 16), (4,)]


@contract("norm-linear", "norm_linear")
@pytest.mark.parametrize("recompute", [False, True])
def test_norm_linear(subject, recompute):
    check(subject, norm_linear, NORM_LINEAR, recompute=recompute)


@contract("experts", "grouped_mlp")
@pytest.mark.parametrize("recompute", [False, True])
def test_grouped_mlp(subject, recompute):
    check(subject, grouped_mlp, EXPERTS, recompute=recompute)


@contract("experts", "moe_block")
def test_moe_block(subject):
    check(subject, moe_block, [*EXPERTS[:3], (4, 2)])


@contract("attention", "attend")
@pytest.mark.parametrize("window", [None, (1, 0)])
def test_attend(subject, window):
    check(subject, lambda package: lambda *qkv: package.attend(*qkv, window=window), [(4, 1, 2, 16)] * 3)


@contract("attention", "rotate")
def test_rotate(subject):
    check(subject, rotate, [(4, 1, 2, 16)])


@contract("attention", "swiglu")
def test_swiglu(subject):
    check(subject, lambda package: package.swiglu, [(4, 16)])


@contract("norm-linear", "CheckpointWithoutOutput")
def test_recompute(subject):
    check(subject, recomputed, [(4, 16), (16, 16)])


@contract(("norm-linear", "experts"), ours=True)
@pytest.mark.parametrize(("make", "shapes"), [(norm_linear, NORM_LINEAR), (grouped_mlp, EXPERTS)])
def test_only_the_second_derivative_raises_and_it_names_the_operator(subject, make, shapes):
    def first(operator, inputs):
        plain = torch.autograd.grad(operator(*inputs).sum(), inputs)
        return plain, gradient(operator(*inputs).sum(), inputs)

    plain, with_graph = run(first, make(subject.impl), shapes, range(len(shapes)), subject.device)
    for actual, expected in zip(with_graph, plain, strict=True):
        assert_identical("a gradient under create_graph", actual.detach(), expected)
        with pytest.raises(RuntimeError, match=f"{make.__name__} has no second derivative"):
            actual.sum().backward()


def differentiate_the_reference_twice(subject, sequence_parallel):
    x, gain, weight = (Fill().make(shape, torch.float32, salt=salt) for salt, shape in enumerate(NORM_LINEAR))

    def own(whole):
        return whole.chunk(dist.get_world_size())[dist.get_rank()]

    def second(x, weight, **options):
        x, weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
        (slope,) = gradient(norm_linear(mindspeed_ref, **options)(x, gain, weight).square().sum(), x)
        return torch.autograd.grad(slope.square().sum(), (x, weight))

    rows = own if sequence_parallel else torch.clone
    of_x, of_weight = second(x, weight)
    parts = second(rows(x), own(weight), group=dist.group.WORLD, sequence_parallel=sequence_parallel)
    assert_close("a rank's second derivative", parts, (rows(of_x), own(of_weight)))


@contract("norm-linear", ranks=2, depth="default", devices=["cpu"])
def test_the_reference_has_second_derivatives_across_ranks(ranks):
    for sequence_parallel in (False, True):
        ranks.run(differentiate_the_reference_twice, sequence_parallel)
