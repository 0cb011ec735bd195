"""Holds our experts to the eager ones: about as close to eager in fp64 as eager is in the same dtype."""

import copy

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from conformance.compare import Mismatch, allowed_training_error, assert_share, rms
from conformance.contracts.experts.tracing import kernels_of
from conformance.contracts.transformers.models import experts_of
from conformance.strategies import Fill

# The weights' dtype, and autocast's.
PRECISIONS = {
    "bf16": (torch.bfloat16, None),
    "fp32": (torch.float32, None),
    "autocast": (torch.float32, torch.bfloat16),
}
_TOP_K = (torch.topk, torch.Tensor.topk)


class _Oracle(TorchFunctionMode):
    """Keeps fp64 where a model asks for fp32, and notes the routers' choices."""

    def __init__(self):
        super().__init__()
        self.choices = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        args, kwargs = tree_map(lambda x: torch.float64 if x is torch.float32 else x, (args, kwargs or {}))
        result = (torch.Tensor.double if func is torch.Tensor.float else func)(*args, **kwargs)
        if func in _TOP_K:
            self.choices.append(result.indices)
        return result


class _Replay(TorchFunctionMode):
    """Rounding may flip a router's choice, so every run gets the oracle's."""

    def __init__(self, oracle):
        super().__init__()
        self._choices = iter(oracle.choices)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func not in _TOP_K:
            return func(*args, **kwargs or {})
        indices = next(self._choices).to(args[0].device)
        return torch.return_types.topk((args[0].gather(-1, indices), indices))


def judge(subject, module, call, precision):
    """`call(module, device, dtype)` gives tensors by name: "output", and leaves. Returns the kernels that we ran."""
    oracle, (dtype, narrow) = _Oracle(), PRECISIONS[precision]

    def run(implementation, device, dtype, narrow):
        own = copy.deepcopy(module).to(device, dtype)
        for experts in experts_of(own):
            experts.config._experts_implementation = implementation
        mode = oracle if dtype == torch.float64 else _Replay(oracle)
        with mode, torch.autocast(device.type, narrow, enabled=narrow is not None):
            leaves = call(own, device, dtype)
        output = leaves.pop("output")
        output.backward(Fill(subject.seed).make(output.shape, torch.bfloat16).to(output))
        leaves |= {name: param for name, param in own.named_parameters() if param.requires_grad}
        return {"output": output.detach(), **{f"the gradient of {name}": leaf.grad for name, leaf in leaves.items()}}

    exact = run("eager", torch.device("cpu"), torch.float64, None)
    stock = run("eager", subject.device, dtype, narrow)
    kernels, ours = kernels_of(lambda: run("mindspeed", subject.device, dtype, narrow))
    for name, expected in exact.items():
        if ours[name] is None or (ours[name].shape, ours[name].dtype) != (expected.shape, stock[name].dtype):
            raise Mismatch(f"{name} must be {stock[name].dtype} {list(expected.shape)}, but is {ours[name]!r}")
        allowed = allowed_training_error(stock[name].cpu().double(), expected, narrow or dtype)
        assert_share(f"{name}: RMS error", rms(ours[name].cpu().double() - expected), allowed, rule="training")
    return {use.kernel for use in kernels}


def on_routed_tokens(seed, experts, hidden, *, sentinels=False, count=96):
    """A `call` for one module of experts, with fp32 router weights. A sentinel is the index past the last expert."""
    scores = Fill(seed).make([count, experts + sentinels], torch.float32)
    indices, probs = scores.argsort(1)[:, :2], scores[:, :2].sigmoid()
    values = Fill(seed + 1).make([count, hidden], torch.bfloat16)

    def call(module, device, dtype):
        weights = probs.to(device, torch.promote_types(dtype, torch.float32), copy=True).requires_grad_()
        tokens = values.to(device, dtype, copy=True).requires_grad_()
        chosen, weighed = indices.to(device), weights
        # Not every eager implementation takes a sentinel. It means what a weight of zero does.
        if module.config._experts_implementation == "eager":
            chosen, weighed = chosen % experts, weights * (chosen < experts)
        return {"output": module(tokens, chosen, weighed), "tokens": tokens, "weights": weights}

    return call
