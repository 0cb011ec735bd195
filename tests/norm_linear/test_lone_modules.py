"""The norm modules by themselves: how they start, what they refuse and how they print."""

from types import SimpleNamespace

import pytest
import torch

from conformance.compare import assert_identical
from conformance.contracts.norm_linear.layers import building, fused_layer
from conformance.training import Model
from mindspeed_npu import norm_linear
from mindspeed_npu.layernorm_linear.row import row_linear
from mindspeed_npu.megatron.layernorm_linear import FusedRMSNorm


def lone_norm(zero_centered=False, **keywords):
    config = SimpleNamespace(layernorm_zero_centered_gamma=zero_centered, sequence_parallel=zero_centered)
    return FusedRMSNorm(config, 4, **keywords)


@pytest.mark.parametrize("zero_centered", [False, True])
@pytest.mark.parametrize(("keywords", "eps"), [({}, 1e-5), ({"eps": 0.5}, 0.5)])
def test_the_rms_norm_starts_as_a_gain_of_one_and_returns_the_inputs_dtype(zero_centered, keywords, eps):
    norm, x = lone_norm(zero_centered, **keywords), torch.tensor([[1.0, -2.0, 3.0, 0.0]]).bfloat16() / 256
    assert_identical("output", norm(x), torch.nn.functional.rms_norm(x.double(), [4], eps=eps).bfloat16())
    assert norm.weight.sequence_parallel is zero_centered
    assert repr(norm) == f"FusedRMSNorm(4, eps={eps})"


@pytest.mark.parametrize(
    "x", [torch.ones(4, 5), torch.ones(()), torch.ones(2, 4, dtype=torch.int32), torch.ones(2, 4, device="meta")]
)
def test_the_rms_norm_refuses_each_misfit_alone(x):
    with pytest.raises(ValueError, match=r"^x must"):
        lone_norm()(x)


@pytest.mark.parametrize("name", ["x", "norm_weight", "norm_bias", "weight", "bias"])
def test_each_operand_is_refused_by_name_for_its_layout_and_device(name):
    operands = {"x": (2, 4), "norm_weight": (4,), "norm_bias": (4,), "weight": (3, 4), "bias": (3,)}
    operands = {key: torch.ones(shape) for key, shape in operands.items()}
    for bad in (operands[name].to_sparse(), *([] if name == "x" else [operands[name].to("meta")])):
        with pytest.raises(ValueError, match=f"^{name} must"):
            norm_linear(**operands | {name: bad})


@pytest.mark.parametrize("shape", [(4,), (3, 4)])
def test_the_row_linear_refuses_a_sequence_that_does_not_divide(shape):
    with pytest.raises(ValueError, match=r"^x needs"):
        row_linear(torch.ones(shape), torch.ones(2, 4), SimpleNamespace(size=lambda: 2), False)


def printed(subject, norm):
    with building(subject, model=Model(norm=norm, bias=True)) as config:
        layer = fused_layer(config)
    return layer.extra_repr(), layer.weight.shape, layer.bias is not None


@pytest.mark.ranks(1)
@pytest.mark.parametrize("norm", ["LayerNorm", "RMSNorm"])
def test_the_fused_layer_prints_its_shape_and_norm(ranks, norm):
    ((text, (outputs, inputs), has_bias),) = ranks.run(printed, norm)
    assert text == f"{inputs}, {outputs}, {norm}, bias={has_bias}"
