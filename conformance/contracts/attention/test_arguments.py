"""Both packages refuse the same arguments, and name them."""

import torch

from conformance.compare import assert_same_error
from conformance.contract import contract


def refuse_each(subject, function, good, bad):
    """`bad` lists, for each argument, changes to `good` that must be blamed on it."""
    getattr(subject.impl, function)(**good)
    for name, changes in bad.items():
        for change in changes:
            arguments = good | (change if isinstance(change, dict) else {name: change})
            assert_same_error(subject, name, lambda package, given=arguments: getattr(package, function)(**given))


def maker(subject):
    return lambda *shape, dtype=torch.float32: subject.place(torch.zeros(shape, dtype=dtype))


@contract("attention", "attend")
def test_attend(subject):
    t, numbers = maker(subject), torch.zeros(2, 5, dtype=torch.int64)
    short, longer = ({"key": t(keys, 2, 2, 8), "value": t(keys, 2, 2, 6)} for keys in (4, 6))
    elsewhere = [] if subject.device.type == "cpu" else [subject.place(numbers)]
    bad = {
        "query": [None, t(5, 2, 32), t(5, 2, 4, 8, dtype=torch.int32), t(5, 2, 0, 8)],
        "key": [
            *(t(5, 1, 2, 8), t(5, 2, 3, 8), t(5, 2, 0, 8), t(5, 2, 2, 7), t(5, 2, 2, 8, dtype=torch.bfloat16)),
            *(short, short | {"causal": False, "window": (1, 1)}),
        ],
        "value": [[0.0], t(4, 2, 2, 6), t(5, 2, 4, 6), t(5, 2, 2, 6, dtype=torch.float16)],
        "causal": [None, "no"],
        "window": [3, (3,), (-1, 0), (2, -1), (2.0, 0), (1, 1, 1)],
        "documents": [[[0] * 5] * 2, numbers.T, numbers[:1], numbers.float(), numbers.bool(), *elsewhere],
        "mask": [t(2, 1, 5, 5), *(t(*shape, dtype=torch.bool) for shape in ((5, 5), (2, 2, 5, 5), (2, 1, 1, 5)))],
        "scale": ["1", torch.nan, torch.inf],
        "dropout": [None, -0.1, 1.0, torch.nan],
    }
    bad["documents"].append(longer | {"documents": numbers})
    refuse_each(subject, "attend", {"query": t(5, 2, 4, 8), "key": t(5, 2, 2, 8), "value": t(5, 2, 2, 6)}, bad)


@contract("attention", "rotate")
def test_rotate(subject):
    t = maker(subject)
    bad = {
        "x": [None, t(5, 3, 8), t(5, 2, 3, 8, dtype=torch.int32)],
        "angles": [
            *(0.5, t(5, 4), t(4, 1, 1, 4), t(5, 3, 1, 4), t(5, 1, 3, 4), t(5, 1, 1, 5)),
            *(t(5, 1, 1, 4, dtype=torch.bfloat16), t(5, 1, 1, 4).requires_grad_()),
        ],
        "scale": [None, torch.nan],
    }
    refuse_each(subject, "rotate", {"x": t(5, 2, 3, 8), "angles": t(5, 1, 1, 4)}, bad)


@contract("attention", "swiglu")
def test_swiglu(subject):
    t = maker(subject)
    refuse_each(subject, "swiglu", {"x": t(3, 4)}, {"x": [None, t(), t(3, 5), t(3, 4, dtype=torch.int64)]})
