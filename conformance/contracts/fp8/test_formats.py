"""Every code and every rounding boundary, in both packages, against ml_dtypes and en-dtypes."""

import en_dtypes
import ml_dtypes
import numpy as np
import pytest
import torch

import mindspeed_npu.fp8 as ours
import mindspeed_ref.fp8 as reference
from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.contracts.fp8.recipes import BOTH_LAYERS

ORACLES = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2, "hif8": en_dtypes.hifloat8}
ALL_CODES = torch.arange(256, dtype=torch.uint8)


def oracle_values(codes, dtype):
    return torch.from_numpy(codes.numpy().view(dtype).astype(np.float32))


def oracle_codes(values, format):
    """The oracles let a finite value overflow to NaN or infinity, where a quantizer saturates."""
    largest = oracle_values(ALL_CODES, ORACLES[format]).nan_to_num(0, 0, 0).max()
    saturated = values.float().clamp(-largest, largest).where(values.isfinite(), values.float())
    with np.errstate(invalid="ignore"):
        return torch.from_numpy(saturated.numpy().astype(ORACLES[format]).view(np.uint8))


def around_every_boundary(format):
    """Each value, each midpoint between neighbours, and the fp32 numbers on either side of those."""
    values = oracle_values(ALL_CODES, ORACLES[format])
    values = values[values.isfinite()].unique()
    points = torch.cat([values, (values[1:] + values[:-1]) / 2])
    return torch.stack([points, *(points.nextafter(torch.tensor(limit)) for limit in (-torch.inf, torch.inf))])


def every_pattern(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(256, 256)


def assert_same_codes(name, actual, expected, format):
    """Any NaN may stand for another; every other value has one code."""
    values = (oracle_values(codes.cpu(), ORACLES[format]) for codes in (actual, expected))
    assert_identical(name, *values, any_nan=True)


@contract(BOTH_LAYERS, portable=True)
@pytest.mark.parametrize("format", ORACLES)
def test_all_256_codes_decode_as_the_oracle_says(subject, format):
    codes = ALL_CODES.view(16, 16)
    expected = oracle_values(codes, ORACLES[format])
    assert_identical("the reference's values", reference.decode(codes, format), expected, any_nan=True)
    quantized = ours.Quantized(subject.place(codes), subject.place(torch.ones(1, 1)), ours.Scheme(format))
    assert_identical("values", ours.dequantize(quantized), expected, any_nan=True)


def compare_rounding(subject, format):
    for x in (around_every_boundary(format), every_pattern(torch.bfloat16), every_pattern(torch.float16)):
        expected = oracle_codes(x, format)
        assert_same_codes(f"the reference's codes of {x.dtype}", reference.encode(x.float(), format), expected, format)
        quantized = ours.quantize(subject.place(x), ours.Scheme(format), subject.place(torch.tensor(1.0)))
        assert_same_codes(f"codes of {x.dtype}", quantized.codes, expected, format)


@contract(BOTH_LAYERS, portable=True)
@pytest.mark.parametrize("format", ORACLES)
def test_every_boundary_and_16_bit_pattern_rounds_as_the_oracle_says(subject, format):
    compare_rounding(subject, format)


@contract(BOTH_LAYERS, ranks=1, chip="950")
@pytest.mark.parametrize("format", ORACLES)
def test_the_950_rounds_as_the_oracle_says(ranks, format):
    ranks.run(compare_rounding, format)


@contract(BOTH_LAYERS, portable=True)
@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
def test_every_bf16_maximum_gets_the_microscale_of_the_standard(subject, format):
    """2 ** (floor(log2(amax)) - the format's largest exponent), as an E8M0 code."""
    x = every_pattern(torch.bfloat16).view(-1, 1)
    exponents = x.double().abs().log2().floor() - (ml_dtypes.finfo(ORACLES[format]).maxexp - 1)
    expected = torch.exp2(exponents.clamp(min=-127)).where(x.isfinite(), torch.nan).float()
    scales = reference.quantize(x, reference.Scheme(format, (1, 32), microscaled=True)).scales
    assert_identical("the reference's scales", scales, expected, any_nan=True)
    stored = ours.quantize(subject.place(x), ours.Scheme(format, (1, 32), microscaled=True)).scales.cpu()
    assert_identical("scales", oracle_values(stored, ml_dtypes.float8_e8m0fnu), expected, any_nan=True)
