"""On the Ascend 950 the vendor's 8-bit operators do the work; anywhere else the matmuls are recorded as simulated."""

import pytest
import torch

from conformance.contract import contract
from conformance.contracts.fp8.recipes import BOTH_LAYERS, EACH_KIND
from conformance.contracts.fp8.test_matmuls import COUNTS, DENSE, GROUPED, Case, cases, run_matmuls
from conformance.emulator import measure
from conformance.strategies import sizes
from mindspeed_npu.fp8 import Fp8DenseFactory, Fp8GroupedFactory

# By recipe: the operators of the dense form, and of the grouped one.
_MX = {"npu_dynamic_mx_quant", "npu_quant_matmul", "npu_add_quant_matmul_"}
_GROUPED_MX = {"npu_dynamic_mx_quant", "npu_grouped_dynamic_mx_quant", "npu_grouped_matmul", "npu_add_quant_gmm_"}
OPERATORS = {
    ("hybrid", "delayed"): (
        {"npu_quantize", "npu_quant_matmul"},
        {"npu_quantize", "npu_dynamic_quant", "npu_grouped_matmul"},
    ),
    ("hybrid", "tensorwise"): ({"npu_dynamic_quant", "npu_quant_matmul"}, {"npu_dynamic_quant", "npu_grouped_matmul"}),
    ("hif8", "tensorwise"): (
        {"npu_dynamic_quant", "npu_quant_matmul", "npu_add_quant_matmul_"},
        {"npu_dynamic_quant", "npu_grouped_matmul", "npu_add_quant_gmm_"},
    ),
    ("hybrid", "blockwise"): (
        {"npu_dynamic_block_quant", "npu_quant_matmul"},
        {"npu_dynamic_block_quant", "npu_grouped_matmul", "npu_quant_matmul"},
    ),
    ("hybrid", "mxfp8"): (_MX, _GROUPED_MX),
    ("e4m3", "mxfp8-32x32"): (_MX, _GROUPED_MX),
}
WITH_ROWS = [Case(recipe, rows, 131, 67) for recipe in EACH_KIND for rows in (133, (0, 45, 133))]


def name_of(case):
    return f"{case.recipe.format}-{case.recipe.recipe}-{'grouped' if case.grouped else 'dense'}"


@contract(BOTH_LAYERS, ranks=1, chip="950", cases=cases(sizes(260) | COUNTS), always=DENSE + GROUPED, examples=90)
def test_the_950_is_right_on_its_quantized_operands(ranks, case):
    ranks.run(run_matmuls, case)


@contract(BOTH_LAYERS, ranks=1, chip="950")
@pytest.mark.parametrize("case", WITH_ROWS, ids=name_of)
def test_the_950_simulates_nothing(ranks, case):
    (usage,) = ranks.run(run_matmuls, case)
    portable = {use.kernel for use in usage if use.backend != "ascend"}
    # The vendor's quantizer has no square microscaled tile.
    assert portable == ({"fp8.quantize"} if case.recipe.recipe == "mxfp8-32x32" else set())


def measure_call(subject, case):
    factory = (Fp8GroupedFactory if case.grouped else Fp8DenseFactory)(case.recipe)
    x, weight, grad = map(subject.place, case.operands())
    main_grad = torch.zeros_like(weight, dtype=torch.float32)
    counts = [torch.tensor(case.rows)] if case.grouped else []
    # The first call copies tables and the history to the device.
    for _ in range(2):
        with measure() as measured:
            call = factory(*counts)
            call.forward(x, weight)
            call.dgrad(grad, weight)
            call.accumulate_wgrad(x, grad, main_grad)
    assert not measured.ai_cpu
    return {name for name in measured.operators if name.startswith("npu_")}, measured.host_syncs, measured.cpu_fallbacks


@contract(BOTH_LAYERS, ranks=1, chip="950")
@pytest.mark.emulator
@pytest.mark.parametrize("case", WITH_ROWS, ids=name_of)
def test_the_vendor_operators_run_and_the_host_never_waits(ranks, case):
    ((operators, host_syncs, cpu_fallbacks),) = ranks.run(measure_call, case)
    assert operators == OPERATORS[case.recipe.format, case.recipe.recipe][case.grouped]
    assert (host_syncs, cpu_fallbacks) == (0, 0)


@contract(BOTH_LAYERS, ranks=1, chip="a2")
@pytest.mark.emulator
def test_simulating_keeps_off_the_ai_cpu(ranks):
    for case in WITH_ROWS[::2]:
        ranks.run(measure_call, case)


@contract(BOTH_LAYERS, ranks=1, chip="a2")
def test_older_chips_record_why_they_simulate(ranks):
    (usage,) = ranks.run(run_matmuls, Case(EACH_KIND[0], 33, 40, 24))
    assert {(use.backend, use.reason) for use in usage if use.kernel == "fp8_matmul.matmul"} == {
        ("portable", "npu_quant_matmul does not exist on a2")
    }
