"""Small networks that save tensors in every way that autograd knows."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from conformance.strategies import Fill, float_dtypes, seeds


class _SavesAndOverwrites(torch.autograd.Function):
    """Works in its saved tensor during backward, as Megatron's cross entropy does, and reads it twice."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos(), None)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        assert ctx.saved_tensors[1] is None
        return ctx.saved_tensors[0].mul_(grad)


def _widened_norm(x, weight):
    wide = x.float()
    return (wide * wide.pow(2).mean(-1, keepdim=True).add(1e-5).rsqrt()).to(x.dtype) * weight[0]


def _gate(x, weight):
    gate, up = torch.cat([x, x.flip(-1)], dim=-1).chunk(2, dim=-1)
    return F.silu(gate) * up


def _mlp(x, weight):
    return F.gelu(F.linear(x.tanh(), weight))


def _without_grad(x, weight):
    with torch.no_grad():
        shift = _mlp(x, weight)
    return x * shift


# Each takes x [rows, width] and a weight [width, width], and keeps the shape.
LAYERS = {
    "linear": F.linear,
    "gelu": lambda x, weight: F.gelu(x),
    "saves_its_output": lambda x, weight: x.softmax(-1),
    "saves_one_tensor_twice": lambda x, weight: x.tanh() + x * x,
    "in_place": lambda x, weight: (x + 1).relu_(),
    "dropout": lambda x, weight: F.dropout(x, 0.3),
    "mask": lambda x, weight: x.masked_fill(x.flip(-1) > 0, 0.5),
    "widened_norm": _widened_norm,
    "two_views": _gate,
    "transposed": lambda x, weight: (weight @ x.t()).t().sin(),
    "broadcast": lambda x, weight: x * x.flip(0)[-1:].expand_as(x),
    "two_dtypes": lambda x, weight: x.sin() * (x.detach().contiguous().view(torch.uint8)[:, :1] > 9),
    "integers": lambda x, weight: x.gather(1, torch.arange(x.shape[1]).flip(0).to(x.device).expand_as(x)),
    "frozen": lambda x, weight: F.linear(x, weight.detach()),
    "no_grad": _without_grad,
    "checkpoint": lambda x, weight: checkpoint(_mlp, x, weight, use_reentrant=False, preserve_rng_state=False),
}
# These allow one plain backward pass and no more.
ONE_PASS_LAYERS = {
    "reentrant": lambda x, weight: checkpoint(_mlp, x, weight, use_reentrant=True, preserve_rng_state=False),
    "overwrites": lambda x, weight: _SavesAndOverwrites.apply(x),
}
TRANSFORMER_LIKE = ("widened_norm", "linear", "two_views", "linear", "gelu") * 2


@dataclass(frozen=True)
class Network:
    layers: tuple[str, ...] = TRANSFORMER_LIKE
    rows: int = 512
    width: int = 64
    dtype: torch.dtype = torch.bfloat16
    seed: int = 0

    def weights(self, device):
        shape, fill = [self.width, self.width], Fill(self.seed, self.width**-0.5)
        return [torch.nn.Parameter(fill.make(shape, self.dtype, salt=i).to(device)) for i in range(len(self.layers))]

    def input(self, device, step=0):
        """Its scale changes with the step, so that statistics go stale."""
        x = Fill(self.seed, 0.05 ** (step % 2)).make([self.rows, self.width], self.dtype, salt=-1 - step)
        return x.to(device).requires_grad_()

    def loss(self, x, weights):
        torch.manual_seed(self.seed)
        for name, weight in zip(self.layers, weights, strict=True):
            x = (LAYERS | ONE_PASS_LAYERS)[name](x, weight)
        return (x * torch.linspace(-1, 1, self.width).to(x)).mean()


def networks(layers):
    chains = st.lists(st.sampled_from(list(layers)), min_size=1, max_size=6).map(tuple)
    return st.builds(Network, chains, st.sampled_from([1, 37, 512]), st.sampled_from([33, 64]), float_dtypes(), seeds())
