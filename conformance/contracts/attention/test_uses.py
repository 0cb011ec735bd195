"""`attend`, `rotate` and `swiglu` in every way of use."""

from functools import partial

import torch

from conformance.bounds.attention import attend_bounds
from conformance.contract import contract
from conformance.contracts.attention import cases
from conformance.contracts.attention.test_pointwise import Gating, Rotation
from conformance.strategies import FLOAT_DTYPES, Fill
from conformance.uses.calls import Call
from conformance.uses.playing import play
from conformance.uses.sessions import search_sessions

COMMON = {
    "dtype": [*FLOAT_DTYPES, torch.float32],
    "layout": ["contiguous"] * 4 + ["transposed", "padded_rows", "offset"],
}
ATTEND = {
    **COMMON,
    "queries": [6, 9, 1],
    "groups": [2, 1],
    "heads_per_group": [1, 2],
    "value_width": [None, None, 4],
    "earlier": [0, 0, 3],
    "causal": [True, False],
    "window": [None, None, (2, 0), (1, 2)],
    "starts": [None, None, ((2,), (1, 4)), ((3,), ())],
    "mask": [None, None, (True, False), (False, True)],
    "scale": [None, 0.05, 1.0],
    "dropout": [0.0, 0.0, 0.0, 0.25],
}
ROTATE = {
    **COMMON,
    "shape": [(5, 2, 3), (5, 2, 1), (2, 2, 2), (1, 1, 2)],
    "pairs": [4, 4, 3, 0],
    "rest": [0, 2],
    "interleaved": [False, True],
    "by_sample": [False, True],
    "scale": [1.0, 1.37],
}
SWIGLU = {**COMMON, "leading": [(5, 2), (2, 5), (10,), (1,), (), (67,)], "width": [8, 9, 64]}


def attend_call(subject, seed, layout, dropout, earlier, starts, queries, **options):
    starts = starts if queries > 1 else None
    case = cases.Call(
        queries, earlier=0 if starts else earlier, starts=starts, fill=Fill(seed, layout=layout), **options
    )
    scale = case.width**-0.5 if case.scale is None else case.scale
    return Call(
        case.bind(subject.impl, dropout=dropout),
        {**case.inputs(), "documents": starts and cases.numbered(starts, queries), "mask": case.hidden()},
        case.upstream(),
        None if dropout else lambda inputs, upstream: attend_bounds(inputs, case.visible(), scale, upstream),
        # As a cache of keys and values outlives its queries.
        weights=("key", "value"),
        constants=("documents", "mask"),
        on_host=("documents",),
        narrowed=cases.INPUTS,
        keeps_output=True,
        random=bool(dropout),
    )


def pointwise_call(kind, subject, seed, layout, **options):
    case = kind(fill=Fill(seed, layout=layout), **options)
    return Call(case.bind(subject.impl), *case.tensors(), case.bounds, constants=("angles",))


@contract("attention", "attend", portable="npu")
def test_any_use_of_attend(subject):
    names = (*cases.INPUTS, "documents", "mask")
    search_sessions(subject, partial(play, subject, attend_call, ATTEND), ATTEND, names, examples=90)


@contract("attention", "rotate", portable="npu")
def test_any_use_of_rotate(subject):
    check = partial(play, subject, partial(pointwise_call, Rotation), ROTATE)
    search_sessions(subject, check, ROTATE, ("x", "angles"), examples=54)


@contract("attention", "swiglu", portable=True)
def test_any_use_of_swiglu(subject):
    check = partial(play, subject, partial(pointwise_call, Gating), SWIGLU)
    search_sessions(subject, check, SWIGLU, ("x",), examples=45)
