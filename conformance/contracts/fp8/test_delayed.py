"""Delayed scaling over many calls: history, margin, interval, evaluation, checkpoints, recompute and ranks."""

import io
import math
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.distributed as dist
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import mindspeed_ref.fp8 as reference
from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.contracts.fp8.recipes import BOTH_LAYERS, delayed_recipes
from conformance.meters import Collectives
from conformance.ranks import subgroup
from conformance.strategies import Fill
from conformance.training.formulas.fp8_matmuls import record
from mindspeed_npu.fp8 import Fp8DenseFactory, Fp8GroupedFactory, Recipe
from mindspeed_npu.layernorm_linear.fused import norm_then_linear
from mindspeed_npu.layernorm_linear.norm import NormKind
from mindspeed_npu.layernorm_linear.plan import LinearPlan
from mindspeed_npu.matmuls import replayable
from mindspeed_npu.recompute import CheckpointWithoutOutput

SIZE = 8
# "forward" leaves its call waiting, as a pipeline does, and "backward" finishes the oldest that waits.
ACTIONS = ("train", "forward", "backward", "evaluate", "reload")
LOUDNESS = (1.0, 100.0, 0.01, 3.0, 0.0, math.inf, math.nan)


@dataclass(frozen=True)
class Case:
    recipe: Recipe
    # Each step's action, and the loudness of its tensors. Each rank starts at another place in `LOUDNESS`.
    steps: tuple[tuple[str, int], ...]
    grouped: bool = False


STEPS = st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, len(LOUDNESS) - 1)), min_size=2, max_size=12)
CASES = st.builds(Case, delayed_recipes(), STEPS.map(tuple), st.booleans())
SPIKE = (("train", 1), ("train", 0), ("reload", 0), ("evaluate", 1), *3 * [("train", 0)], ("train", 5), ("train", 2))
ALWAYS = [
    Case(Recipe("hybrid", amax_history_len=2, amax_compute_algo="max"), SPIKE),
    Case(Recipe("e4m3", margin=2, interval=2), SPIKE, grouped=True),
]


def play(subject, case, group_size=1):
    """Plays the steps on one factory, and returns what it did and the state that it ends with."""
    rank, group = (dist.get_rank(), subgroup(group_size)) if group_size > 1 else (0, None)
    factory = (Fp8GroupedFactory if case.grouped else Fp8DenseFactory)(case.recipe, group)
    recording, waiting = record(factory), []
    for step, (action, loudness) in enumerate(case.steps):
        if action == "reload":
            _reload(factory)
            continue
        # Every other rank's experts get no tokens now and then.
        rows = 0 if case.grouped and rank % 2 and step % 3 == 1 else SIZE
        shapes = (rows, SIZE), (2, SIZE, SIZE) if case.grouped else (SIZE, SIZE), (rows, SIZE)
        x, weight, grad = (
            subject.place(Fill(step, LOUDNESS[(loudness + rank) % len(LOUDNESS)]).make(shape, torch.bfloat16, salt=i))
            for i, shape in enumerate(shapes)
        )
        factory.train(action != "evaluate")
        if action != "backward":
            call = factory(torch.tensor([rows // 2, rows // 2])) if case.grouped else factory()
            call.forward(x, weight)
            waiting += [] if action == "evaluate" else [(call, x, weight, grad)]
        if action in ("train", "backward") and waiting:
            call, x, weight, grad = waiting.pop(0)
            call.dgrad(grad, weight)
            call.wgrad(x, grad)
    return recording, factory.scaling_state()


def _reload(factory):
    file = io.BytesIO()
    torch.save(factory.scaling_state(), file)
    factory.load_scaling_state(None)
    factory.load_scaling_state(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


@contract(BOTH_LAYERS)
def test_the_reference_forgets_a_spike_when_the_history_has_passed():
    recipe = reference.Recipe("e4m3", margin=1, amax_history_len=2, amax_compute_algo="max")
    amaxes = [112.0, 7.0, 7.0, 7.0]
    scales = [reference.delayed_scale(recipe, "input", amaxes[:call], amaxes[call]).item() for call in range(4)]
    assert scales == [112 * 2 / 448, 112 * 2 / 448, 112 * 2 / 448, 7 * 2 / 448]


@contract(BOTH_LAYERS, cases=CASES, always=ALWAYS, examples=40)
def test_each_call_uses_the_scales_of_its_history(subject, case):
    recording, _ = play(subject, case)
    recording.judge("delayed")


@contract(BOTH_LAYERS, ranks=(2, 4), cases=CASES, always=ALWAYS, examples=6)
def test_amax_is_shared_within_its_group_and_no_further(ranks, case):
    results = ranks.run(play, case, 2)
    for rank, (recording, state) in enumerate(results):
        pair = results[rank - rank % 2 :][:2]
        recording.judge(f"rank {rank}", [peer.amaxes for peer, _ in pair])
        assert state == pair[0][1], "ranks of one group would save different states"


def count_reductions(subject, interval, calls):
    factory = Fp8DenseFactory(Recipe("e4m3", interval=interval), subgroup(2))
    x = subject.place(Fill().make((SIZE, SIZE), torch.bfloat16))
    with Collectives() as collectives:
        for _ in range(calls):
            factory().forward(x, x)
        factory.eval()().forward(x, x)
        factory.scaling_state()
    return len(collectives.calls)


@contract("norm-linear", ranks=2)
def test_only_recording_calls_communicate(ranks):
    """So that one rank may evaluate or save by itself. Two operands, on the first and the fourth call."""
    assert ranks.run(count_reductions, 3, 6) == [4, 4]


def without_output(function, x):
    keeper = CheckpointWithoutOutput()
    y = keeper.checkpoint(function, x) ** 2
    keeper.discard_output_and_register_recompute(y)
    return y


def by_torch(function, x, *, reentrant):
    return checkpoint(replayable(function), x, use_reentrant=reentrant) ** 2


RECOMPUTES = {
    "without output": without_output,
    "reentrant": partial(by_torch, reentrant=True),
    "non-reentrant": partial(by_torch, reentrant=False),
    "nested": lambda function, x: checkpoint(replayable(partial(without_output, function)), x, use_reentrant=True),
}


def train_in_flight(subject, recompute):
    """Three microbatches are in flight at once, and finish out of order. One layer runs twice in each."""
    factory = Fp8DenseFactory(Recipe("hybrid", amax_history_len=3))
    plan = LinearPlan.over(None, False, start_matmuls=factory)
    weight = subject.place(Fill(9).make((SIZE, SIZE), torch.bfloat16)).requires_grad_()
    inputs = [subject.place(Fill(i, 3.0**i).make((5, SIZE), torch.bfloat16)).requires_grad_() for i in range(3)]
    gain = subject.place(torch.ones(SIZE, dtype=torch.bfloat16))

    def layer(x):
        # So large an epsilon lets the input's loudness through the norm.
        return norm_then_linear(x, gain, None, weight, None, NormKind(False, 100.0, False), plan, False)

    outputs = [recompute(lambda x: layer(layer(x).tanh()), x) for x in inputs]
    results = {f"output {i}": output.detach().clone() for i, output in enumerate(outputs)}
    for i in (1, 0, 2):
        outputs[i].sum().backward()
        results |= {f"input gradient {i}": inputs[i].grad, f"weight gradient {i}": weight.grad}
        weight.grad = None
    return results, factory.scaling_state()


@contract("norm-linear")
@pytest.mark.parametrize("kind", RECOMPUTES)
def test_a_rerun_has_the_scales_of_its_first_run_and_records_nothing(subject, kind):
    expected, expected_state = train_in_flight(subject, lambda function, x: function(x) ** 2)
    actual, state = train_in_flight(subject, RECOMPUTES[kind])
    for name, tensor in expected.items():
        assert_identical(name, actual[name], tensor)
    assert state == expected_state


@contract("norm-linear")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_rerun_that_cannot_have_them_is_refused(subject, reentrant):
    with pytest.raises(RuntimeError, match="replayable"):
        train_in_flight(subject, partial(checkpoint, use_reentrant=reentrant))
