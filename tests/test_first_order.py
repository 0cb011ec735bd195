"""Every autograd function of ours has a second derivative, or says that it has none."""

import ast
import weakref
from pathlib import Path

import torch

import mindspeed_npu
import mindspeed_ref
from mindspeed_npu.autograd.first_order import first_order

# Their backward passes are calls of one another, or never run.
DIFFERENTIABLE = {"_Rotation", "_Exchange", "Replicate", "Gather", "_Sum", "_SaveArguments"}


def test_no_function_lacks_the_guard():
    paths = [path for package in (mindspeed_npu, mindspeed_ref) for path in Path(package.__file__).parent.rglob("*.py")]
    sources = [source for source in map(Path.read_text, paths) if "Function" in source]
    unguarded = [
        node.name
        for source in sources
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ClassDef)
        and any(ast.unparse(base).endswith("Function") for base in node.bases)
        and not any(ast.unparse(each).startswith("first_order(") for each in node.decorator_list)
    ]
    assert sorted(unguarded) == sorted(DIFFERENTIABLE)


@first_order("doubling")
class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def test_the_guard_keeps_no_input_alive():
    x = torch.ones(2, requires_grad=True) * 2
    storage, y = weakref.ref(x.untyped_storage()), Double.apply(x)
    del x
    assert (storage(), y.requires_grad) == (None, True)


def test_the_guard_does_nothing_without_a_graph():
    x = torch.ones(2, requires_grad=True)
    with torch.inference_mode():
        assert Double.apply(x).tolist() == [2, 2]
