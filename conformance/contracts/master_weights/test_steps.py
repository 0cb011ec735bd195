"""`MasterAdamW` at the sizes of a real run: late steps, many parameters, long ones, and views of one buffer."""

import pytest
import torch

import mindspeed_ref
from conformance.bounds import Bounded
from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.contracts.master_weights.judge import Judge
from conformance.contracts.master_weights.test_adamw import NAMES, UNUSUAL, Case, Param, cases, check_steps
from conformance.strategies import Fill, edges

ONCE, TWICE = ("main_grad",), ("grad", "main_grad")
SIZES = [
    Case(tuple(Param((size,), sources=TWICE) for size in edges(4096)), UNUSUAL),
    # Kernels that take many tensors at once cut the list into launches.
    Case(tuple(Param((1,), Fill(index), Fill(index), ONCE) for index in range(131))),
    Case((Param((9,), grads=Fill(scale=0.0)),), UNUSUAL),
]


@contract(*NAMES, depth="default", cases=cases, always=SIZES, examples=3)
def test_every_edge_size_and_many_parameters(subject, case):
    check_steps(subject, case, subject.impl)


@contract(*NAMES, depth="default", devices=["cpu", "cuda"])
def test_a_long_parameter_steps_as_its_parts_do(subject):
    """A short parameter is judged against the bound elsewhere. Each of its copies here must end the same."""
    short, copies = 4096, 513
    weights, grads = (Fill().make([short], torch.bfloat16, salt=salt) for salt in (0, 1))
    params = [subject.place(weights.repeat(times)) for times in (1, copies)]
    optimizer = subject.impl.MasterAdamW(params)
    for param, times in zip(params, (1, copies), strict=True):
        param.grad = subject.place(grads.repeat(times))
    optimizer.step()
    assert_identical("the long master", optimizer.master(params[1]), optimizer.master(params[0]).repeat(copies))
    assert_identical("the long weight", params[1], params[0].repeat(copies))


@contract(*NAMES, portable=True)
@pytest.mark.parametrize("steps", [127, 1000, 2**16 + 1])
def test_a_late_step_is_within_the_bound(subject, steps):
    # Under these betas the corrections still matter after so many steps.
    settings = {"lr": 0.25, "betas": (1 - 2**-9, 1 - 2**-15)}
    shape = (33,)
    weight, exp_avg, grad = (Fill().make(shape, torch.float32, salt=salt) for salt in range(3))
    state = {"step": steps, "master": weight, "exp_avg": exp_avg, "exp_avg_sq": exp_avg.square() + 1}
    saved = {**mindspeed_ref.MasterAdamW([weight.bfloat16()], **settings).state_dict(), "state": {0: state}}
    param = subject.place(weight.bfloat16()).requires_grad_()
    optimizer = subject.impl.MasterAdamW([param], **settings)
    optimizer.load_state_dict(saved)
    judge = Judge(shape, settings)
    moments = {name: state[name].double() for name in ("exp_avg", "exp_avg_sq")}
    judge.oracle.state[judge.param] = {"step": steps, "master": weight.double(), **moments}
    judge.steps, judge.moments = steps, tuple(map(Bounded.exact, moments.values()))
    param.main_grad = subject.place(grad)
    optimizer.step()
    judge.judge(f"master at step {steps + 1}", weight, grad, optimizer.master(param).cpu())


@contract(*NAMES, portable=True)
def test_parameters_stay_views_of_their_buffer(subject):
    """As in data-parallel training, which gathers the buffer. Each parameter starts and ends inside a vector."""
    spans, values = (slice(1, 20), slice(23, 90)), Fill().make([93], torch.bfloat16)
    buffer = subject.place(values)
    params = [buffer[span].detach().requires_grad_() for span in spans]
    optimizer = subject.impl.MasterAdamW(params, lr=0.25)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    for span, param in zip(spans, params, strict=True):
        values[span] = optimizer.master(param).cpu().bfloat16()
    assert_identical("the buffer", buffer, values)
