"""`norm_linear` in every way of use, on one rank and on several."""

from dataclasses import replace
from functools import partial

import torch

import mindspeed_ref
from conformance.contract import contract
from conformance.contracts.norm_linear.cases import FEATURE, INPUTS, Case
from conformance.contracts.norm_linear.parallel import Sharded
from conformance.contracts.norm_linear.test_recompute import FUNCTIONS
from conformance.differentiate import differentiate
from conformance.strategies import FLOAT_DTYPES, Fill
from conformance.uses.calls import Call
from conformance.uses.playing import play
from conformance.uses.sessions import search_sessions

OPTIONS = {
    "leading": [(3,), (4, 2), (2, 4), (8,), (1,), (67,), (0, 2)],
    "width": [8, 16, 33],
    "out": [5, 8, 16],
    "dtype": [*FLOAT_DTYPES, torch.float32],
    "norm": ["rms", "layer"],
    "eps": [1e-5, 0.25],
    "zero_centered_gamma": [False, True],
    "absent": [(), (), ("norm_bias",), ("bias",), ("norm_bias", "bias")],
    "recompute": [False, True],
    "layout": ["contiguous"] * 4 + ["transposed", "padded_rows", "offset"],
    "parameter_layout": ["contiguous"] * 4 + ["transposed", "offset"],
}
ON_RANKS = {**OPTIONS, "sequence_parallel": [False, True], "tp": [None, None, None, 1]}


def case_of(seed, layout, **options):
    return Case(fill=Fill(seed, layout=layout), **options)


def call_of(subject, seed, **options):
    case = case_of(seed, **options)
    operator, other = (case.operator(subject.impl, recompute=each) for each in (case.recompute, not case.recompute))
    bounds = partial(case.bounds, 1)
    return Call(operator, case.inputs(), case.upstream(), bounds, INPUTS[1:], narrowed=INPUTS, plain=other)


@contract(FEATURE, "norm_linear", portable=True)
def test_any_use_gives_what_a_plain_call_gives(subject):
    search_sessions(subject, partial(play, subject, call_of, OPTIONS), OPTIONS, INPUTS, examples=135)


def sharded_of(seed, sequence_parallel, tp, **options):
    return Sharded(case_of(seed, **options), sequence_parallel, tp)


def share_of(subject, seed, **options):
    case = sharded_of(seed, **options)
    group = case.group()
    operator = case.share.operator(subject.impl, group=group, sequence_parallel=case.sequence_parallel)
    return Call(operator, *case.part(group), weights=INPUTS[1:], narrowed=INPUTS)


def play_on_a_rank(subject, session):
    """The formula needs every rank's results, so it judges one more call."""
    play(subject, share_of, ON_RANKS, tuple(map(untied, session)))
    call = share_of(subject, session[-1].seed, **session[-1].chosen(ON_RANKS))
    return differentiate(call.function, call.inputs, call.upstream, subject.device)


def untied(step):
    """A replicated tensor cannot stand for a sharded one."""
    return replace(step, way=replace(step.way, inputs="leaves")) if step.way.inputs == "tied" else step


@contract(FEATURE, "norm_linear", ranks=2)
def test_any_use_on_several_ranks(ranks, subject):
    def check(session):
        sharded_of(session[-1].seed, **session[-1].chosen(ON_RANKS)).judge(ranks.run(play_on_a_rank, session))

    search_sessions(subject, check, ON_RANKS, INPUTS, examples=48)


BLOCKS = {"function": list(FUNCTIONS), "rows": [5, 7], "dtype": FLOAT_DTYPES}


def block_call(subject, seed, function, rows, dtype):
    def block(package, x, gain, weight):
        checkpoint = package.CheckpointWithoutOutput()
        result = checkpoint.checkpoint(FUNCTIONS[function](gain), x * 1, 0.3, None)
        output = sum(part @ weight for part in (result if isinstance(result, tuple) else [result]) if part is not None)
        checkpoint.discard_output_and_register_recompute(output)
        return output + gain

    shapes = {"x": (rows, 7), "gain": (7,), "weight": (7, 7), "upstream": (rows, 7)}
    tensors = {name: Fill(seed).make(shape, dtype, salt=salt) for salt, (name, shape) in enumerate(shapes.items())}
    upstream = tensors.pop("upstream")
    return Call(
        partial(block, subject.impl),
        tensors,
        upstream,
        weights=("gain", "weight"),
        narrowed=("x", "gain", "weight"),
        random=function == "dropout",
        plain=partial(block, mindspeed_ref),
    )


@contract(FEATURE, "CheckpointWithoutOutput")
def test_any_use_of_a_block_that_recomputes(subject):
    # As under torch's checkpoint, nothing guards what the function finds in its closure.
    search_sessions(subject, partial(play, subject, block_call, BLOCKS), BLOCKS, ("x", "weight"), examples=45)
