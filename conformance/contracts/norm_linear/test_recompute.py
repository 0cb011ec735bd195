"""`CheckpointWithoutOutput`: the bits of the ordinary path, with the output's bytes freed in between."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import mindspeed_ref
from conformance.compare import assert_identical, assert_same_error, assert_saving
from conformance.contract import contract
from conformance.contracts.norm_linear.cases import FEATURE, subsets
from conformance.meters import NewStorages
from conformance.strategies import Fill, fills, float_dtypes, sizes

NAME = "CheckpointWithoutOutput"

# Each takes x, a number and an absent argument, and finds `gain` in its closure, as a module finds its parameters.
FUNCTIONS = {
    "activation": lambda gain: lambda x, number, _: F.silu(x) * gain * number,
    "saves its output": lambda gain: lambda x, *_: torch.sigmoid(x * gain),
    "saves nothing": lambda gain: lambda x, number, _: x + gain + number,
    "dropout": lambda gain: lambda x, *_: F.dropout(x * gain, 0.5),
    "identity": lambda gain: lambda x, *_: x,
    "a view of its own": lambda gain: lambda x, *_: (x * gain).t().contiguous().t(),
    "two outputs": lambda gain: lambda x, *_: (x.sin(), None, x * gain),
}


@dataclass(frozen=True)
class Case:
    function: str
    rows: int = 5
    width: int = 7
    dtype: torch.dtype = torch.bfloat16
    fill: Fill = Fill()  # noqa: RUF009
    frozen: tuple[str, ...] = ()
    backwards: int = 1


def cases():
    frozen = subsets(("x", "gain", "weight")).filter(lambda names: not {"x", "weight"} <= set(names))
    function, backwards = st.sampled_from(list(FUNCTIONS)), st.integers(1, 2)
    return st.builds(Case, function, sizes(40), sizes(40, 1), float_dtypes(), fills(), frozen, backwards)


def forward(subject, package, case, inputs):
    """A residual block, so that the order in which x's gradients are added up matters."""
    x = inputs["x"] * 1
    checkpoint = package.CheckpointWithoutOutput()
    result = checkpoint.checkpoint(FUNCTIONS[case.function](inputs["gain"]), x, 0.3, None)
    hidden = [part for part in result if part is not None] if isinstance(result, tuple) else [result]
    output = sum(part @ inputs["weight"] for part in hidden)
    checkpoint.discard_output_and_register_recompute(output)
    return output + x + torch.rand(x.shape, dtype=x.dtype, device=subject.device)


def leaves(subject, case):
    shapes = {"x": (case.rows, case.width), "gain": (case.width,), "weight": (case.width, case.width)}
    return {
        name: subject.place(case.fill.make(shape, case.dtype, salt=salt)).requires_grad_(name not in case.frozen)
        for salt, (name, shape) in enumerate(shapes.items())
    }


def train(subject, package, case):
    """Two microbatches in flight at once, and then what the generator draws next."""
    inputs = leaves(subject, case)
    with torch.random.fork_rng([subject.device] * (subject.device.type != "cpu"), device_type=subject.device.type):
        torch.manual_seed(case.fill.seed)
        outputs = [forward(subject, package, case, inputs) for _ in range(2)]
        for output in outputs * case.backwards:
            output.backward(output.detach(), retain_graph=case.backwards > 1)
        drawn = torch.rand(4, device=subject.device)
    grads = {f"{name}.grad": tensor.grad for name, tensor in inputs.items() if tensor.grad is not None}
    return {"the outputs": torch.stack(outputs), "the next random numbers": drawn, **grads}


@contract(FEATURE, NAME, cases=cases(), always=[Case(function) for function in FUNCTIONS], examples=60)
def test_no_bit_changes(subject, case):
    results = train(subject, subject.impl, case)
    for name, expected in train(subject, mindspeed_ref, case).items():
        assert_identical(name, results.get(name), expected, any_nan=True)


@contract(FEATURE, NAME)
def test_a_rerun_has_its_first_runs_autocast_and_every_tensor_argument_gets_its_gradient(subject):
    def gradients(package):
        inputs, checkpoint = leaves(subject, Case("activation", dtype=torch.float32)), package.CheckpointWithoutOutput()
        with torch.autocast(subject.device.type, torch.bfloat16):
            hidden = checkpoint.checkpoint(lambda x, weight: (x @ weight).sin(), inputs["x"], inputs["weight"])
            output = hidden * inputs["gain"]
        checkpoint.discard_output_and_register_recompute(output)
        output.backward(output.detach())
        return {name: tensor.grad for name, tensor in inputs.items()}

    results = gradients(subject.impl)
    for name, expected in gradients(mindspeed_ref).items():
        assert_identical(f"{name}.grad", results[name], expected)


def kept_bytes(subject, package, case):
    inputs = leaves(subject, case)
    with NewStorages(subject.device) as storages:
        output = forward(subject, package, case, inputs)
    kept = storages.live_bytes()
    output.sum().backward()
    return kept


@contract(FEATURE, NAME)
@pytest.mark.parametrize("function", ["saves its output", "dropout"])
def test_the_output_is_freed(subject, function):
    case = Case(function, rows=4096, width=16)
    baseline, measured = (kept_bytes(subject, package, case) for package in (mindspeed_ref, subject.impl))
    # The price is one copy of the generator's state, on the host.
    price = torch.get_rng_state().nbytes if subject.device.type == "cpu" else 0
    freed = case.rows * case.width * case.dtype.itemsize - price
    what = "a block's activations, by recompute"
    assert_saving(subject, FEATURE, what, baseline=baseline, measured=measured, at_most=(baseline - freed) / baseline)


@contract(FEATURE, NAME)
def test_without_gradients_the_output_stays(subject):
    x = subject.place(Fill().make([5, 7], torch.float32)).requires_grad_()
    with torch.no_grad():
        checkpoint = subject.impl.CheckpointWithoutOutput()
        hidden = checkpoint.checkpoint(torch.sin, x)
        checkpoint.discard_output_and_register_recompute(hidden * 2)
    assert hidden.untyped_storage().nbytes() == hidden.nbytes
    assert_identical("the output", hidden, x.sin())


@contract(FEATURE, NAME)
def test_misuse_is_refused(subject):
    def use_twice(package):
        checkpoint = package.CheckpointWithoutOutput()
        for _ in range(2):
            checkpoint.checkpoint(torch.sin, torch.ones(1))

    def hook_a_pair(package):
        checkpoint = package.CheckpointWithoutOutput()
        checkpoint.discard_output_and_register_recompute((checkpoint.checkpoint(torch.sin, torch.ones(1)), None))

    assert_same_error(subject, "checkpoint", use_twice)
    assert_same_error(subject, "hook_tensor", hook_a_pair)
