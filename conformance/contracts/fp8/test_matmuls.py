"""Forward, dgrad and wgrad, dense and grouped, under every recipe."""

from dataclasses import dataclass, field

import pytest
import torch
from hypothesis import strategies as st

import mindspeed_ref.fp8 as reference
from conformance import tolerances
from conformance.compare import assert_identical, assert_statistics
from conformance.contract import contract
from conformance.contracts.fp8.recipes import BOTH_LAYERS, CURRENT, EACH_KIND, recipes
from conformance.differentiate import poisoned_memory, unchanged
from conformance.strategies import FINITE_SPECIALS, Fill, fills, float_dtypes, sizes
from conformance.training.formulas.fp8_matmuls import record, twin
from mindspeed_npu.backends import kernel_usage
from mindspeed_npu.fp8 import Fp8DenseFactory, Fp8GroupedFactory, Recipe


@dataclass(frozen=True)
class Case:
    recipe: Recipe
    # A number for the dense form, and each expert's count for the grouped one.
    rows: int | tuple[int, ...]
    inputs: int
    outputs: int
    dtype: torch.dtype = torch.bfloat16
    fill: Fill = field(default_factory=Fill)
    main_grad_dtype: torch.dtype = torch.float32
    counts_on_device: bool = False

    @property
    def grouped(self):
        return isinstance(self.rows, tuple)

    def operands(self):
        """x, weight and grad. Loudness differs from row to row and from expert to expert, and so do the scales."""
        rows = sum(self.rows) if self.grouped else self.rows
        weight = (len(self.rows), self.inputs, self.outputs) if self.grouped else (self.outputs, self.inputs)
        shapes = (rows, self.inputs), weight, (rows, self.outputs)
        operands = [self.fill.make(shape, self.dtype, salt=salt) for salt, shape in enumerate(shapes)]
        for x in operands:
            x.movedim(0, -1).mul_(torch.exp2(-(torch.arange(len(x)) * 5 // 7 % 4)).to(self.dtype))
        return operands


def cases(rows, dtypes=None):
    fill = fills(specials=(*FINITE_SPECIALS, "nan", "inf"), scales=(1.0, 1e-3, 30.0, 0.0))
    main_grad = st.sampled_from([torch.float32, torch.bfloat16])
    return st.builds(
        Case, recipes(), rows, sizes(160), sizes(160), dtypes or float_dtypes(), fill, main_grad, st.booleans()
    )


COUNTS = st.lists(sizes(3) | sizes(140), min_size=1, max_size=6).map(tuple)
DENSE = [Case(recipe, rows, 161, 131) for recipe in EACH_KIND for rows in (133, 0)]
# A single row or column is transposed or not by its strides alone.
DENSE += [Case(recipe, *shape) for recipe in CURRENT[2:4] for shape in ((1, 1, 130), (1, 130, 1), (130, 1, 1))]
GROUPED = [Case(recipe, rows, 131, 67) for recipe in EACH_KIND for rows in ((0, 45, 1, 0, 133, 64, 0), (0, 0))]


def run_matmuls(subject, case):
    """Runs all four methods of one call, and judges them. Returns the results and the kernels that served them."""
    factory = (Fp8GroupedFactory if case.grouped else Fp8DenseFactory)(case.recipe)
    recording = record(factory)
    x, weight, grad = map(subject.place, case.operands())
    bias = [] if case.grouped else [subject.place(case.fill.make([case.outputs], case.dtype, salt=3))]
    main_grad = subject.place(Fill(case.fill.seed).make(weight.shape, case.main_grad_dtype, salt=4))
    counts = [torch.tensor(case.rows).to(subject.device if case.counts_on_device else "cpu")] if case.grouped else []
    before = kernel_usage()
    with unchanged({"x": x, "weight": weight, "grad": grad}), poisoned_memory():
        call = factory(*counts)
        results = call.forward(x, weight, *bias), call.dgrad(grad, weight), call.wgrad(x, grad)
        recording.judge("matmuls")
        assert results[1].is_contiguous(), "dgrad goes to a collective, and must be contiguous"
        recording.calls[0].matmuls.clear()
        call.accumulate_wgrad(x, grad, main_grad)
        recording.judge("accumulated")
        assert_identical("a repeated forward", call.forward(x, weight, *bias), results[0], any_nan=True)
    return kernel_usage() - before


@contract("norm-linear", portable=True, cases=cases(sizes(260)), always=DENSE, examples=40)
def test_dense_matmuls_are_right_on_their_quantized_operands(subject, case):
    run_matmuls(subject, case)


@contract("experts", portable=True, cases=cases(COUNTS), always=GROUPED, examples=30)
def test_grouped_matmuls_are_right_on_their_quantized_operands(subject, case):
    run_matmuls(subject, case)


@contract(BOTH_LAYERS, depth="default")
@pytest.mark.parametrize("recipe", CURRENT, ids=lambda recipe: f"{recipe.format}-{recipe.recipe}")
@pytest.mark.parametrize("grouped", [False, True], ids=["dense", "grouped"])
def test_many_rows_are_accurate_and_unbiased(subject, recipe, grouped):
    rows = tolerances.STATISTICAL_ROWS
    case = Case(recipe, (rows // 3, 0, rows - rows // 3) if grouped else rows, 160, 96, fill=Fill(subject.seed % 2**16))
    x, weight, grad = case.operands()
    counts = [torch.tensor(case.rows)] if grouped else []
    call = (Fp8GroupedFactory if grouped else Fp8DenseFactory)(recipe)(*counts)
    formula = (reference.QuantizedGrouped if grouped else reference.QuantizedDense)(twin(recipe), *counts)
    for kind, operands in {"forward": (x, weight), "dgrad": (grad, weight), "wgrad": (x, grad)}.items():
        oracle, same_dtype = getattr(formula, kind)(*(t.double() for t in operands)), getattr(formula, kind)(*operands)
        assert_statistics(kind, getattr(call, kind)(*map(subject.place, operands)), oracle, same_dtype)
