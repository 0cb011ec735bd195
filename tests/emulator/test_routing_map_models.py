"""The models of the routing-map operators, through torch_npu's own autograd, against a sum over the experts."""

import pytest
import torch

from conformance.compare import assert_identical
from conformance.emulator import RefusedError

pytestmark = pytest.mark.emulator
npu = torch.ops.npu

ROUTED = torch.tensor([[1, 0, 1], [0, 1, 1], [1, 0, 1], [1, 1, 0]]).bool()
# Each row's token and expert. At a capacity of 3, expert 1 is padded with token 0.
PAIRS = {
    False: ([0, 2, 3, 1, 3, 0, 1, 2], [0, 0, 0, 1, 1, 2, 2, 2]),
    True: ([0, 2, 3, 1, 3, 0, 0, 1, 2], [0] * 3 + [1] * 3 + [2] * 3),
}


@pytest.fixture(autouse=True)
def on_a2(subject, monkeypatch):
    monkeypatch.setattr("conformance.emulator.chips._settled", "a2")


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_values_and_gradients(padded, weighted):
    token, expert = map(torch.tensor, PAIRS[padded])
    scale = torch.arange(1.0, len(token) + 1)[:, None]

    def vendors(x, probs, weights):
        options = {"routing_map": ROUTED.npu(), "drop_and_pad": padded}
        rows, row_probs, indices = npu.npu_moe_token_permute_with_routing_map(
            x, probs=probs, num_out_tokens=len(token), **options
        )
        rows = rows * row_probs[:, None] * scale.npu()
        return npu.npu_moe_token_unpermute_with_routing_map(rows, indices, x.shape, probs=weights, **options)

    def formula(x, probs, weights):
        factors = probs if weights is None else probs * weights
        return torch.zeros_like(x).index_add(0, token, x[token] * factors[token, expert, None] * scale)

    given, results = [torch.randint(1, 9, shape).float() for shape in ((4, 5), (4, 3), (4, 3))], []
    for function, device in ((vendors, "npu"), (formula, "cpu")):
        leaves = [each.to(device, copy=True).requires_grad_() for each in given[: 2 + weighted]]
        output = function(*[*leaves, None][:3])
        results.append([output, *torch.autograd.grad(output, leaves, given[0].flip(0).to(device))])
    for name, actual, expected in zip(("output", "tokens", "probs", "weights"), *results, strict=False):
        assert_identical(name, actual.cpu(), expected)


def test_documented_limits_are_refused(monkeypatch):
    def permute(routed=ROUTED, probs=None):
        tokens = torch.ones(4, 2, dtype=torch.bfloat16, device="npu")
        npu.npu_moe_token_permute_with_routing_map(tokens, routed.npu(), probs=probs, num_out_tokens=8)

    with pytest.raises(RefusedError, match="every token must have"):
        permute(ROUTED.triu())
    with pytest.raises(RefusedError, match="probs must be"):
        permute(probs=torch.ones(4, 3, device="npu"))
    monkeypatch.setattr("conformance.emulator.chips._settled", "950")
    with pytest.raises(RefusedError, match="only on a2 and a3"):
        permute()
