"""An operator as a training loop uses it: on the same tensors, again and again."""

import torch

from conformance.compare import Mismatch, assert_identical
from conformance.differentiate import differentiate


def check_reuse(subject, operator, rounds):
    """`rounds` holds (inputs, upstream) pairs of equal shapes, which are written in turn into one set of tensors."""
    expected = [differentiate(operator, inputs, upstream, subject.device) for inputs, upstream in rounds]
    leaves = {name: subject.place(tensor).requires_grad_() for name, tensor in rounds[0][0].items()}
    random_state, seen = torch.get_rng_state(), []
    for inputs, upstream in rounds:
        for name, leaf in leaves.items():
            # As Megatron's optimizer writes weights: neither the address nor the version changes.
            leaf.data.copy_(inputs[name])
        output = operator(**leaves)
        grads = torch.autograd.grad(output, [*leaves.values()], subject.place(upstream))
        seen.append({"output": output, **{f"{name}.grad": grad for name, grad in zip(leaves, grads, strict=True)}})
    # Only now, so that a result which a later call overwrites shows.
    for number, (results, wanted) in enumerate(zip(seen, expected, strict=True), 1):
        for name, tensor in wanted.items():
            assert_identical(f"{name} of call {number} on the same tensors", results[name], tensor)
    if not torch.equal(torch.get_rng_state(), random_state):
        raise Mismatch("the operator drew random numbers, which shifts every later dropout mask")


def check_in_flight(subject, operator, rounds):
    """As in a pipeline: every forward, then the backwards, the first of them twice. The outputs are the caller's."""
    expected = [differentiate(operator, inputs, upstream, subject.device) for inputs, upstream in rounds]
    leaves = [{name: subject.place(tensor).requires_grad_() for name, tensor in inputs.items()} for inputs, _ in rounds]
    outputs = [operator(**each) for each in leaves]
    for output, wanted in zip(outputs, expected, strict=True):
        assert_identical("the output of a call in flight", output, wanted["output"])
        output.add_(1)
    for index in (*range(len(rounds)), 0):
        upstream = subject.place(rounds[index][1])
        grads = torch.autograd.grad(outputs[index], [*leaves[index].values()], upstream, retain_graph=True)
        for name, grad in zip(leaves[index], grads, strict=True):
            assert_identical(f"{name}.grad of a call in flight", grad, expected[index][f"{name}.grad"])


def check_evaluation(subject, operator, inputs, upstream):
    """Kernels often have a second path for when nothing needs a gradient."""
    expected = differentiate(operator, inputs, upstream, subject.device)["output"]
    for mode, trainable in ((torch.no_grad, True), (torch.inference_mode, True), (torch.enable_grad, False)):
        tensors = {name: subject.place(tensor).requires_grad_(trainable) for name, tensor in inputs.items()}
        with mode():
            output = operator(**tensors)
        assert_identical(f"the output under {mode.__name__}", output, expected)


def gradients_of_a_sum(subject, operator, inputs):
    """The upstream gradient arrives as one element with strides of zero."""
    leaves = {name: subject.place(tensor).requires_grad_() for name, tensor in inputs.items()}
    output = operator(**leaves)
    output.sum().backward()
    return {"output": output, **{f"{name}.grad": leaf.grad for name, leaf in leaves.items()}}
