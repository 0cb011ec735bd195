"""A small model in plain PyTorch that uses every operator of one rank, and kernels that can be made wrong."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.nn import Module, Parameter

import mindspeed_npu
from mindspeed_npu.backends import Kernel
from mindspeed_npu.backends.codec.tiled import Tiled

HIDDEN, INNER, COUNTS = 48, 40, (30, 0, 1, 17, 16)
# The gate's run on the emulator takes only the tests that are marked for it.
also_emulated = pytest.mark.parametrize("run_on", ["default", pytest.param("emulated", marks=pytest.mark.emulator)])


class Projection(Module):
    def __init__(self, norm, recompute=False):
        super().__init__()
        self.norm, self.recompute = norm, recompute
        self.gain, self.shift = Parameter(1 + torch.randn(HIDDEN) / 4), Parameter(torch.randn(HIDDEN) / 4)
        self.weight, self.bias = Parameter(torch.randn(HIDDEN, HIDDEN) / 7), Parameter(torch.randn(HIDDEN) / 4)

    def forward(self, x):
        shift = self.shift if self.norm == "layer" else None
        options = {"norm": self.norm, "recompute": self.recompute}
        return mindspeed_npu.norm_linear(x, self.gain, shift, self.weight, self.bias, **options)


class Experts(Module):
    def __init__(self, activation, recompute):
        super().__init__()
        self.options = {"activation": activation, "recompute": recompute}
        width = INNER * (2 if activation.endswith("glu") else 1)
        self.w1 = Parameter(torch.randn(len(COUNTS), HIDDEN, width) / 7)
        self.w2 = Parameter(torch.randn(len(COUNTS), INNER, HIDDEN) / 6)

    def forward(self, x):
        probs = x[:, 0].float().sigmoid()
        return mindspeed_npu.grouped_mlp(x, self.w1, self.w2, torch.tensor(COUNTS), probs, **self.options)


class Net(Module):
    def __init__(self, norm="layer", activation="swiglu", recompute=False):
        super().__init__()
        self.projection, self.experts = Projection(norm, recompute), Experts(activation, recompute)

    def forward(self, x):
        with mindspeed_npu.compress_activations():
            return x + self.experts(torch.dropout(self.projection(x), 0.1, True).tanh())


def batch(device="cpu", dtype=torch.bfloat16):
    return torch.randn(sum(COUNTS), HIDDEN).to(device, dtype).requires_grad_()


def train(steps=1, device="cpu", microbatches=1, dtype=torch.bfloat16, **options):
    """Returns the weights. The model dies with the call, so a mismatch must be named while it runs."""
    torch.manual_seed(0)
    net = Net(**options).to(device, dtype)
    optimizer = (mindspeed_npu.MasterAdamW if dtype == torch.bfloat16 else torch.optim.SGD)(net.parameters(), lr=1e-2)
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(microbatches):
            net(batch(device, dtype)).float().square().sum(1).mean().backward()
        optimizer.step()
        mindspeed_npu.merge_master(*mindspeed_npu.split_master(torch.randn(5000).to(device)))
    return [param.detach().cpu() for param in net.parameters()]


@contextmanager
def planted(kernel, damage):
    """Lets `damage(result, *arguments)` change what the kernel of that name has computed."""
    correct = Kernel.__call__

    def wrong(self, *arguments, **keywords):
        result = correct(self, *arguments, **keywords)
        if self.name == kernel:
            damage(result, *arguments)
        return result

    with mock.patch.object(Kernel, "__call__", wrong):
        yield


def flip_last_bit(tensor):
    tensor.view(torch.int16)[-1:] ^= 1


def _wrong_dense(method, damage):
    from mindspeed_npu.layernorm_linear.plan import PlainMatmuls

    correct = getattr(PlainMatmuls, method)

    def wrong(self, *arguments):
        result = correct(self, *arguments)
        damage(result)
        return result

    return mock.patch.object(PlainMatmuls, method, wrong)


def _wrong_moment(result, weight, low, carries, grad, exp_avg, exp_avg_sq, step):
    # An NPU updates small tensors joined, and the last element would be that of only one of them.
    exp_avg_sq[-1 if exp_avg_sq.is_cpu else 0 :] *= 1.0001


@contextmanager
def _wrong_decoder():
    """Of the stored format on the CPU, and of tiles elsewhere."""
    decode = Tiled.decode

    def wrong(tiled, out):
        decode(tiled, out)
        flip_last_bit(out)

    with planted("codec.decode", lambda _, out, *rest: flip_last_bit(out)), mock.patch.object(Tiled, "decode", wrong):
        yield


def _wrong_master(result, weight, low, *_):
    low[:1] ^= 0x400


# By name: how to plant it, the row that must report it, and the stage and the place that the log must name.
FAULTS = {
    "matmul loses its last row": (
        lambda: planted("experts.matmul", lambda out, *_: out[-1].zero_()),
        *("grouped_mlp", "fc1.forward", "Net.experts"),
    ),
    "activation is 10% large": (
        lambda: planted("experts.activate", lambda out, *_: out.mul_(1.1)),
        *("grouped_mlp", "activation", "Net.experts"),
    ),
    "activation's slope is 20% large": (
        lambda: planted("experts.activate_backward", lambda out, *_: out[0].mul_(1.2)),
        *("grouped_mlp gradients", "activation.backward", "Net.experts"),
    ),
    "probabilities get no gradient": (
        lambda: planted("experts.activate_backward", lambda out, *_: out[1].zero_()),
        *("grouped_mlp gradients", "probs.grad", "Net.experts"),
    ),
    "idle expert gets a gradient": (
        lambda: planted("experts.wgrad", lambda out, *_: out[1].fill_(1e-6)),
        *("grouped_mlp gradients", "fc2.wgrad", "Net.experts"),
    ),
    "norm is 5% large": (
        lambda: planted("norm.forward", lambda out, *_: out[0].mul_(1.05)),
        *("norm_linear", "norm", "Net.projection"),
    ),
    "linear makes a NaN": (
        lambda: _wrong_dense("forward", lambda out: out[0, -1:].fill_(torch.nan)),
        *("norm_linear", "linear.forward", "Net.projection"),
    ),
    "dgrad loses its last column": (
        lambda: _wrong_dense("dgrad", lambda out: out[:, -1].zero_()),
        *("norm_linear gradients", "linear.dgrad", "Net.projection"),
    ),
    "wgrad is doubled": (
        lambda: _wrong_dense("wgrad", lambda out: out.mul_(2)),
        *("norm_linear gradients", "linear.wgrad", "Net.projection"),
    ),
    "norm's backward is 20% large": (
        lambda: planted("norm.backward", lambda out, *_: out[0].mul_(1.2)),
        *("norm_linear gradients", "x.grad", "Net.projection"),
    ),
    "gain's gradient is doubled": (
        lambda: planted("norm.backward", lambda out, *_: out[1].mul_(2)),
        *("norm_linear gradients", "norm_weight.grad", "Net.projection"),
    ),
    "second moment drifts": (lambda: planted("masters.adamw", _wrong_moment), "MasterAdamW", "exp_avg_sq", "Net.proj"),
    "master is off": (lambda: planted("masters.adamw", _wrong_master), "MasterAdamW", "master", "Net.projection.gain"),
    "split loses a bit": (
        lambda: planted("masters.split", lambda _, master, weight, low, carries: flip_last_bit(low)),
        *("split_master", "the master", "no module"),
    ),
    "merge loses a bit": (
        lambda: planted("masters.merge", lambda _, weight, low, carries, master: master.view(torch.int32)[-1:].add_(1)),
        *("merge_master", "master", "no module"),
    ),
    "decoder loses a bit": (
        _wrong_decoder,
        *("compress", "the restored values", ""),
    ),
    "saved activation loses a bit": (
        _wrong_decoder,
        *("compress_activations", "the restored values", "Net"),
    ),
}
