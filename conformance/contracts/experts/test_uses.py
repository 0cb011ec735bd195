"""`grouped_mlp` in every way of use."""

from functools import partial

import torch

from conformance.bounds.grouped_mlp import grouped_mlp_bounds
from conformance.contract import contract
from conformance.contracts.experts import cases
from conformance.strategies import FLOAT_DTYPES, Fill
from conformance.uses.calls import Call
from conformance.uses.playing import play
from conformance.uses.sessions import search_sessions

COUNTS = "tokens_per_expert"
OPTIONS = {
    # Most have the same experts and rows, so that only the counts tell two calls apart.
    "counts": [(3, 1, 4), (6, 2, 0), (0, 5, 3), (0, 8, 0), (2, 2, 2), (1, 66, 0), (0, 0, 0), (8,)],
    "hidden": [8, 17],
    "inner": [8, 4, 12],
    "dtype": [*FLOAT_DTYPES, torch.float32],
    "activation": cases.ACTIVATIONS,
    "probs_dtype": [torch.float32, None, torch.bfloat16],
    "recompute": [False, True],
    "counts_on_device": [False, True],
    "layout": ["contiguous"] * 4 + ["transposed", "padded_rows", "offset"],
    "weight_layout": ["contiguous"] * 3 + ["column_major", "offset"],
}


def call_of(subject, seed, counts, layout, weight_layout, **options):
    fills = {name: Fill(seed, layout=weight_layout if name[0] == "w" else layout) for name in cases.INPUTS}
    case = cases.Call(cases.Routing.of(*counts), fills={**fills, "upstream": Fill(seed)}, **options)
    on_host = () if case.counts_on_device else (COUNTS,)
    return Call(
        case.bind(subject.impl),
        {**case.inputs(), COUNTS: case.counts()},
        case.upstream(),
        lambda inputs, upstream: grouped_mlp_bounds(inputs, counts, case.activation, upstream),
        weights=("w1", "w2"),
        constants=(COUNTS,),
        on_host=on_host,
        reusable=on_host,
        narrowed=("tokens", "w1", "w2"),
        plain=partial(case.bind(subject.impl), recompute=not case.recompute),
    )


@contract("experts", "grouped_mlp", portable=True)
def test_any_use_gives_what_a_plain_call_gives(subject):
    search_sessions(subject, partial(play, subject, call_of, OPTIONS), OPTIONS, (*cases.INPUTS, COUNTS), examples=135)
