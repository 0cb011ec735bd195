"""Which calls each Ascend kernel takes. Every operand that reaches the vendor counts, and no other does.

Only shapes decide, so the operands have no memory, and a stand-in for torch_npu names the chip.
"""

import runpy
import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from mindspeed_npu.backends import ascend_operators, dispatch
from mindspeed_npu.backends.attention import Sight
from mindspeed_npu.backends.experts import Exchange
from mindspeed_npu.backends.fp8 import Quantized, Scheme
from mindspeed_npu.backends.fp8_matmul import Operand
from mindspeed_npu.backends.masters import AdamWStep

TOO_WIDE = 65536
MX, BLOCKS, WHOLE = Scheme("e4m3", (1, 32), True), Scheme("e4m3", (1, 128)), Scheme("e4m3")


def t(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


f32, f64 = partial(t, dtype=torch.float32), partial(t, dtype=torch.float64)


def q(*shape, scheme=MX):
    return Quantized(t(*shape, dtype=torch.uint8), None, scheme)


def ranks(size):
    return mock.Mock(size=lambda: size)


def groups(count):
    return SimpleNamespace(experts=count)


def exchange(ep=8, tp=1, top_k=2):
    return Exchange(ranks(ep), ranks(tp), top_k)


def step(beta1=0.9, beta2=0.99):
    return AdamWStep(1, 0.1, beta1, beta2, 0.1, 0.1)


NOT_A_SUM = [t(2, 4, 4), f32(2, 4, 4).mT]
MATMUL = {
    "x": (t(3, 4), t(0, 4), t(3, TOO_WIDE)),
    "other": (t(2, 4, 4), f32(2, 4, 4)),
    "groups": (groups(2), groups(1025)),
}
ACTIVATION = {"hidden": (t(3, 4), f64(3, 4)), "probs": (None,), "activation": ("swiglu", "geglu")}
FUSED = {"rows": (t(4, 256), t(4, 255)), "matrix": (t(256, 1), t(256, 0), f32(256, 1)), "group": (ranks(2), ranks(3))}
EXCHANGE = {"exchange": (exchange(), exchange(ep=4), exchange(tp=2), exchange(top_k=1))}
RMS = {"rows": (t(1, 1), t(0, 4), f64(3, 4)), "weight": (t(4),)}
LAYER = {"rows": (t(3, 4), t(0, 4), f64(3, 4)), "weight": (t(4),)}
HEADS = (t(3, 2, 4, 8), f32(3, 2, 4, 8))
# For each kernel: its chip, the vendor's operators, and for each argument a value that it takes and then some that
# it does not.
KERNELS = [
    ("experts.matmul", "a2", "npu_grouped_matmul", MATMUL),
    ("experts.wgrad", "a2", "npu_grouped_matmul", MATMUL | {"x": (t(2, 1), t(1, 1), t(0, 4))}),
    ("experts.accumulate_wgrad", "a2", "npu_grouped_matmul_add_", MATMUL | {"sum": (f32(2, 4, 4), *NOT_A_SUM)}),
    ("experts.activate", "a2", "npu_swiglu npu_swiglu_backward", ACTIVATION),
    ("experts.activate_backward", "a2", "npu_swiglu npu_swiglu_backward", {"grad": (f64(3, 2),), **ACTIVATION}),
    (
        "experts.exchange_matmul",
        "a3",
        "npu_alltoallv_gmm",
        {"x": (t(1024, 1024), t(1023, 1024)), "weight": (t(32, 1024, 1), t(33, 1024, 1)), **EXCHANGE},
    ),
    (
        "experts.matmul_exchange",
        "a3",
        "npu_gmm_alltoallv",
        {"x": (t(1024, 2), t(1023, 2048)), "weight": (t(1, 2, 1024), t(1, 2048, 1023)), **EXCHANGE},
    ),
    (
        "linear.accumulate_wgrad",
        "a2",
        "npu_grouped_matmul_add_",
        {
            "x": (t(TOO_WIDE - 1, 2).T, t(2, TOO_WIDE), t(0, 2)),
            "grad": (t(2, TOO_WIDE - 1), t(TOO_WIDE, 2).T, f32(2, 2)),
            "sum": (f32(4, 4), *NOT_A_SUM),
        },
    ),
    ("linear.all_gather_matmul", "a3", "npu_all_gather_base_mm", FUSED | {"keep": (True,)}),
    ("linear.matmul_reduce_scatter", "a3", "npu_mm_reduce_scatter_base", FUSED),
    (
        "norm.forward",
        "a2",
        "npu_rms_norm",
        RMS | {"bias": (None, t(4)), "subtract_mean": (False,), "eps": (0,), "centred": (False,)},
    ),
    ("norm.forward", "a2", "", LAYER | {"bias": (t(4),), "subtract_mean": (True,), "eps": (0,), "centred": (False,)}),
    (
        "norm.backward",
        "a2",
        "npu_rms_norm_backward",
        {"grad": (None,), **RMS, "mean": (None,), "rstd": (None,), "has_bias": (False, True), "centred": (False,)},
    ),
    (
        "norm.backward",
        "a2",
        "",
        {"grad": (None,), **LAYER, "mean": (f32(3),), "rstd": (None,), "has_bias": (True,), "centred": (False,)},
    ),
    (
        "masters.adamw",
        "a2",
        "npu_apply_adam_w",
        dict.fromkeys(("weight", "low", "carries", "grad"), (None,))
        | dict.fromkeys(("exp_avg", "exp_avg_sq"), (f32(3), f64(3)))
        | {"step": (step(1 - 2**-24), step(beta1=1 - 2**-26), step(beta2=1 - 2**-26))},
    ),
    (
        "attention.attend",
        "a2",
        "npu_fusion_attention",
        {"query": HEADS, "key": HEADS, "value": (*HEADS, t(3, 2, 4, 9)), "sight": (Sight(),)},
    ),
    (
        "attention.rotate",
        "a2",
        "npu_rotary_mul",
        {"x": (HEADS[0], f64(3, 2, 4, 8)), "angles": (f32(3, 2, 1, 4),), "pairs": (False, True), "scale": (1,)},
    ),
    (
        "codec.encode",
        "a2",
        "npu_hans_encode npu_hans_decode empty_with_swapped_memory",
        {"values": (t(32768), t(64)), "table": (None,)},
    ),
    ("fp8.quantize", "950", "npu_dynamic_quant", {"x": (t(3, 4), f32(3, 4)), "scheme": (WHOLE,)}),
    ("fp8.quantize", "950", "npu_quantize", {"x": (t(3, 4), t(0, 4)), "scheme": (WHOLE,), "scale": (f32(),)}),
    *(
        (
            "fp8.quantize",
            "950",
            operator,
            {
                "x": (t(3, 4), f32(3, 4)),
                "scheme": [
                    scheme._replace(**change)
                    for change in ({"tile": tile}, {"tile": (32, 32)}, {"format": "hif8"}, {"target": 15.0})
                ],
            },
        )
        for operator, scheme, tiles in (
            ("npu_dynamic_mx_quant", MX, ((1, 32), (32, 1))),
            ("npu_dynamic_block_quant", BLOCKS, ((1, 128), (128, 1), (128, 128))),
        )
        for tile in tiles
    ),
    *(
        (
            "fp8_matmul.matmul",
            "950",
            operator,
            {"a": (q(3, 4, scheme=scheme), q(0, 4)), "b": (q(4, 3), q(4, 0)), "dtype": (None,), "into": (into,)},
        )
        for operator, scheme, into in (
            ("npu_add_quant_matmul_", MX, f32(3, 3)),
            ("npu_add_quant_matmul_", Scheme("hif8"), f32(3, 3)),
            *(("npu_quant_matmul", MX, into) for into in (None, *NOT_A_SUM)),
            ("npu_quant_matmul", WHOLE, f32(3, 3)),
        )
    ),
    (
        "fp8_matmul.grouped_matmul",
        "950",
        "npu_grouped_matmul",
        {"a": (q(3, 4), q(0, 4)), "b": (q(2, 4, 4), q(2, 4, TOO_WIDE)), "groups": MATMUL["groups"], "dtype": (None,)},
    ),
    *(
        (
            "fp8_matmul.grouped_wgrad",
            "950",
            operators,
            dict.fromkeys(("x", "grad"), (Operand(t(3, 4), scheme), Operand(t(3, TOO_WIDE), scheme)))
            | {"groups": MATMUL["groups"], "into": (into,)},
        )
        for operators, scheme, into in (
            ("npu_grouped_dynamic_mx_quant npu_add_quant_gmm_", MX, f32(2, 4, 4)),
            ("npu_grouped_dynamic_mx_quant npu_grouped_matmul", MX, None),
            ("npu_grouped_matmul", WHOLE, f32(2, 4, 4)),
        )
    ),
]


@pytest.mark.parametrize(("kernel", "chip", "operators", "arguments"), KERNELS, ids=[f"{k[0]} {k[2]}" for k in KERNELS])
def test_a_kernel_needs_its_operators_and_each_operand_within_their_limits(
    monkeypatch, kernel, chip, operators, arguments
):
    def objection_with(*installed):
        with mock.patch.dict(sys.modules, torch_npu=SimpleNamespace(**dict.fromkeys(installed))):
            return [dispatch._objections[function](*call.values()) for call in calls]

    monkeypatch.setattr(ascend_operators, "chip_of", lambda device: {"meta": chip}[device.type])
    monkeypatch.setattr(dispatch, "_objections", {})
    family, name = kernel.split(".")
    with mock.patch.dict(sys.modules, torch_npu=SimpleNamespace()):
        sys.modules.pop(module := f"mindspeed_npu.backends.{family}.ascend", None)
        function = runpy.run_module(module)[name]
    usual = {argument: values[0] for argument, values in arguments.items()}
    calls = [usual, *(usual | {argument: bad} for argument, values in arguments.items() for bad in values[1:])]
    taken, *refused = objection_with(*operators.split())
    assert taken is None
    assert [index for index, reason in enumerate(refused) if not isinstance(reason, str)] == []
    for missing in operators.split():
        assert f"lacks {missing}" in objection_with(*set(operators.split()) - {missing})[0]
