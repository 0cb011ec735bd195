"""`@contract`: declares what a test covers, where it runs and which cases it searches."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pytest
from hypothesis.strategies import SearchStrategy

from conformance.run.settings import DEPTHS, FEATURES
from conformance.search import search

Test = Callable[..., None]


@dataclass(frozen=True)
class Terms:
    """What the plugin needs to know to select a contract and to report it."""

    features: tuple[str, ...]
    names: tuple[str, ...]
    ours: bool
    portable: bool | str
    devices: tuple[str, ...]
    chip: str | None
    against: bool


def contract(
    feature: str | Sequence[str],
    *names: str,
    cases: SearchStrategy[Any] | Callable[[int], SearchStrategy[Any]] | None = None,
    always: Sequence[Any] = (),
    examples: int = 30,
    ranks: int | Sequence[int] | None = None,
    depth: str = "quick",
    ours: bool = False,
    portable: bool | str = False,
    devices: Sequence[str] = (),
    chip: str | None = None,
    against: bool = False,
) -> Callable[[Test], Test]:
    """Makes a test a contract of `feature` (or of several) on the public `names`.

    Args:
        cases: a strategy for the test's `case` argument, or a function from the rank count to one.
        always: cases that every run tries first.
        examples: how many cases the default depth draws. Above two ranks it draws fewer, for the same work in all.
        ranks: the size of the test's `ranks` fixture. With several, it runs at each, and under --quick at the first.
        depth: the shallowest run that includes it.
        ours: it needs more than the public names promise, so it judges `mindspeed_npu` only. No `names` implies this.
        portable: it runs a second time on `mindspeed_npu`'s portable kernels. Name a device if it alone has others.
        devices: it runs only on these, of "cpu", "cuda", "npu" (real or not) and "emulated".
        chip: it runs only on this Ascend chip. On the emulator, its `ranks` become that chip.
        against: it probes a MindSpeed, so it runs only under --against.
    """
    features = (feature,) if isinstance(feature, str) else tuple(feature)
    if not features or not set(features) <= set(FEATURES):
        raise ValueError(f"feature must be among {FEATURES}, not {feature!r}")
    if depth not in DEPTHS:
        raise ValueError(f"depth must be one of {DEPTHS}, not {depth!r}")
    if always and cases is None:
        raise ValueError("always needs cases; without a search, use pytest.mark.parametrize")
    ours = ours or not (names or against)
    terms = Terms(features, names, ours, portable, ("npu",) if chip else tuple(devices), chip, against)
    marks = [pytest.mark.contract(terms=terms), pytest.mark.depth(depth), pytest.mark.usefixtures("subject")]
    if not {"npu", "emulated"}.isdisjoint(terms.devices):
        marks.append(pytest.mark.npu_contract)
    if isinstance(ranks, int):
        marks.append(pytest.mark.ranks(ranks))
    elif ranks:
        sizes = [
            pytest.param(size, id=f"{size}ranks", marks=[pytest.mark.ranks(size), pytest.mark.depth(DEPTHS[index > 0])])
            for index, size in enumerate(ranks)
        ]
        marks.append(pytest.mark.parametrize("ranks", sizes, indirect=True))

    def declare(test: Test) -> Test:
        if cases is not None:
            test = _searching(test, cases, always, examples)
        for mark in marks:
            test = mark(test)
        return test

    return declare


def _searching(
    test: Test, cases: SearchStrategy[Any] | Callable[[int], SearchStrategy[Any]], always: Sequence[Any], examples: int
) -> Test:
    fixtures = [name for name in inspect.signature(test).parameters if name != "case"]

    @functools.wraps(test)
    def run(**values: Any) -> None:
        strategy = cases if isinstance(cases, SearchStrategy) else cases(values["ranks"].size)
        check = functools.partial(test, **{name: values[name] for name in fixtures})
        subject, size = values["subject"], values["ranks"].size if "ranks" in values else 1
        count = examples if size <= 2 or subject.depth == "deep" else max(2 * examples // size, min(examples, 3))
        search(subject, lambda case: check(case=case), strategy, always, count)

    # pytest reads the fixtures to pass from the signature.
    parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in dict.fromkeys(["subject", *fixtures])
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run
