"""On identical inputs, the quantizer's codes and scales are exactly the reference's."""

from dataclasses import dataclass, field

import pytest
import torch
from hypothesis import strategies as st

import mindspeed_npu.fp8 as ours
import mindspeed_ref.fp8 as reference
from conformance.compare import assert_identical, assert_same_error
from conformance.contract import contract
from conformance.contracts.fp8.recipes import BOTH_LAYERS, CURRENT, recipes
from conformance.differentiate import poisoned_memory, unchanged
from conformance.strategies import SPECIALS, Fill, fills, float_dtypes, sizes
from conformance.training.formulas.fp8_matmuls import twin


@dataclass(frozen=True)
class Case:
    recipe: ours.Recipe
    role: str
    axis: int
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    fill: Fill = field(default_factory=Fill)
    # Binades between the quietest and the loudest row or column, so that a scale from the wrong tile shows.
    spread: int = 8
    # Used where the recipe is delayed.
    scale: float = 1.0


CASES = st.builds(
    Case,
    recipes(),
    st.sampled_from(["input", "weight", "grad"]),
    st.sampled_from([-1, -2]),
    st.tuples(sizes(260), sizes(260)) | st.tuples(sizes(3), sizes(130), sizes(130)),
    float_dtypes(),
    fills(specials=SPECIALS, scales=(1.0, 1e-3, 1e3, 1e-38, 0.0)),
    st.sampled_from([0, 8, 40]),
    st.sampled_from([1.0, 3e-3, 0.7, 1e-30, 0.0]),
)
EVERY_SCHEME = [
    Case(recipe, role, axis, (2, 131, 161) if role == "weight" else (131, 161), fill=Fill(specials=specials))
    for recipe in CURRENT
    for role, axis, specials in [
        ("input", -1, ()),
        ("input", -2, ()),
        ("weight", -1, ("nan",)),
        ("weight", -2, ("negative_inf",)),
        ("grad", -2, ()),
    ]
]
EMPTY = [Case(recipe, "input", -1, shape) for recipe in CURRENT for shape in ((0, 5), (5, 0))]


def make_input(case):
    x = case.fill.make(case.shape, case.dtype)
    generator = torch.Generator().manual_seed(case.fill.seed)
    for shape in ((case.shape[-2], 1), (case.shape[-1],)):
        x *= torch.exp2(-torch.randint(case.spread + 1, shape, generator=generator)).to(case.dtype)
    return x


def compare_quantizers(subject, case):
    x, scale = make_input(case), torch.tensor(case.scale) if case.recipe.recipe == "delayed" else None
    expected = reference.quantize(x, twin(case.recipe).scheme(case.role, case.axis), scale)
    scheme, placed = case.recipe.scheme(case.role, case.axis), subject.place(x)
    with unchanged({"x": placed}), poisoned_memory():
        actual = ours.quantize(placed, scheme, None if scale is None else subject.place(scale))
        values, transposed = ours.dequantize(actual), ours.dequantize(actual.transposed())

    assert (actual.codes.dtype, actual.codes.shape) == (torch.uint8, x.shape)
    assert_identical("scales", scheme.values_of(actual.scales), expected.scales, any_nan=True)
    codes = (reference.decode(quantized.codes.cpu(), expected.scheme.format) for quantized in (actual, expected))
    assert_identical("the values of the codes", *codes, any_nan=True)
    assert_identical("dequantized", values, reference.dequantize(expected), any_nan=True)
    assert_identical("dequantized from the transpose", transposed.mT, reference.dequantize(expected), any_nan=True)


@contract(BOTH_LAYERS, portable=True, cases=CASES, always=[*EVERY_SCHEME, *EMPTY], examples=120)
def test_codes_and_scales_are_exact(subject, case):
    compare_quantizers(subject, case)


@contract(BOTH_LAYERS, ranks=1, chip="950", cases=CASES, always=[*EVERY_SCHEME, *EMPTY], examples=120)
def test_codes_and_scales_are_exact_on_the_950(ranks, case):
    ranks.run(compare_quantizers, case)


@contract(BOTH_LAYERS)
@pytest.mark.parametrize("package", [reference, ours], ids=["reference", "ours"])
def test_recipes_have_the_published_formats_ranges_and_tiles(package):
    def schemes(*recipe):
        operands = [("input", -1), ("input", -2), ("weight", -1), ("weight", -2), ("grad", -1), ("grad", -2)]
        return [package.Recipe(*recipe).scheme(*operand) for operand in operands]

    assert [scheme.format for scheme in schemes("e4m3")] == 6 * ["e4m3"]
    assert [scheme.format for scheme in schemes("hybrid")] == 4 * ["e4m3"] + 2 * ["e5m2"]
    assert [scheme.target for scheme in schemes("hif8", "tensorwise")] == 4 * [15] + 2 * [224]
    row, column, square = (1, 128), (128, 1), (128, 128)
    assert [scheme.tile for scheme in schemes("e4m3", "blockwise")] == [row, square, square, square, row, column]
    assert [scheme.tile for scheme in schemes("e4m3", "mxfp8")] == 3 * [(1, 32), (32, 1)]
    assert [scheme.tile for scheme in schemes("e4m3", "mxfp8-32x32")][2:4] == 2 * [(32, 32)]


@contract(BOTH_LAYERS)
@pytest.mark.parametrize(
    "bad",
    [
        {"format": "e5m2"},
        {"recipe": "custom"},
        {"recipe": "mxfp8", "format": "hif8"},
        {"margin": -1},
        {"margin": 65},
        {"margin": 0.5},
        {"interval": 0},
        {"interval": True},
        {"amax_history_len": 0},
        {"amax_compute_algo": "mean"},
    ],
    ids=str,
)
def test_a_bad_recipe_is_refused_by_name(subject, bad):
    packages = {"mindspeed_ref": reference, "mindspeed_npu": ours}
    for name in bad:
        assert_same_error(subject, f"fp8_{name}", lambda p: packages[p.__name__].Recipe(**{"format": "e4m3", **bad}))
