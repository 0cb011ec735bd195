"""For every choice of frozen inputs, backward keeps and computes what that choice needs, and no more."""

from itertools import chain, combinations

import pytest
import torch

import mindspeed_npu
from conformance.differentiate import poisoned_memory
from mindspeed_npu.autograd.main_grad import main_grad_of, placeholder_grad
from mindspeed_npu.backends import kernel_usage


def subsets(names):
    return [set(each) for each in chain.from_iterable(combinations(names, size + 1) for size in range(len(names)))]


def run(operator, shapes, trainable):
    """The shapes that still hold memory when forward has ended, and the kernels of backward."""
    saved, inputs = [], {name: torch.ones(shape, requires_grad=name in trainable) for name, shape in shapes.items()}
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        output = operator(**inputs)
    kept, before = {tuple(tensor.shape) for tensor in saved if tensor.untyped_storage().nbytes()}, kernel_usage()
    output.sum().backward()
    assert {name for name, tensor in inputs.items() if tensor.grad is not None} == trainable
    return kept, {use.kernel.partition(".")[2]: count for use, count in (kernel_usage() - before).items()}


@pytest.mark.parametrize("recompute", [False, True])
def test_grouped_mlp(recompute):
    shapes = {"tokens": (5, 2), "w1": (1, 2, 6), "w2": (1, 3, 2), "probs": (5,)}

    def operator(**inputs):
        return mindspeed_npu.grouped_mlp(**inputs, tokens_per_expert=torch.tensor([5]), recompute=recompute)

    for trainable in subsets(shapes):
        tokens, w1, w2, _ = (name in trainable for name in shapes)
        passes_activation = trainable != {"w2"}
        reruns = recompute and w2 and passes_activation
        needed = {"tokens": w1, "w1": tokens, "w2": passes_activation, "probs": passes_activation}
        needed = {shapes[name]: is_needed for name, is_needed in needed.items()}
        needed |= {(5, 6): passes_activation, (5, 3): w2 and not reruns}
        calls = {"matmul": tokens + passes_activation, "wgrad": w1 + w2, "activate_backward": passes_activation}
        calls["activate"] = reruns
        kept, kernels = run(operator, shapes, trainable)
        assert kept == {shape for shape, is_needed in needed.items() if is_needed}, trainable
        assert kernels == {name: count for name, count in calls.items() if count}, trainable


@pytest.mark.parametrize("recompute", [False, True])
def test_norm_linear(recompute):
    shapes = {"x": (2, 3, 4), "norm_weight": (4,), "norm_bias": (4,), "weight": (5, 4), "bias": (5,)}

    def operator(**inputs):
        return mindspeed_npu.norm_linear(**inputs, norm="layer", recompute=recompute)

    for trainable in subsets(shapes):
        passes_norm, weight = not trainable <= {"weight", "bias"}, "weight" in trainable
        reruns = recompute and weight
        needed = dict.fromkeys([(2, 3, 4), (4,)], passes_norm or reruns)
        needed |= {(6, 1): passes_norm and not reruns, (6, 4): weight and not reruns, (5, 4): passes_norm}
        kept, kernels = run(operator, shapes, trainable)
        assert kept == {shape for shape, is_needed in needed.items() if is_needed}, trainable
        assert kernels == {name: 1 for name, runs in (("forward", reruns), ("backward", passes_norm)) if runs}, (
            trainable
        )


def test_a_gradient_that_went_to_main_grad_leaves_what_megatrons_hook_expects():
    weight = torch.ones(3)
    assert main_grad_of(weight) is placeholder_grad(weight) is None
    vars(weight).update(main_grad="buffer", grad_added_to_main_grad=False)
    with poisoned_memory():
        assert placeholder_grad(weight).isnan().tolist() == [True] * 3  # nobody reads it, so it is not filled
        weight.zero_out_wgrad = True
        assert placeholder_grad(weight).tolist() == [0] * 3
    assert (main_grad_of(weight), weight.grad_added_to_main_grad) == ("buffer", True)
    weight.__fsdp_param__ = True
    assert main_grad_of(weight) is None
