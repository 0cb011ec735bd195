"""Judges a saved case: as it was recorded, and by running its call again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from torch import Tensor

from conformance.live import limits
from conformance.live.case import Case, CaseError
from conformance.live.inspector import Judge
from conformance.live.operators import codec, experts, masters, norm_linear, replicas
from conformance.live.verdict import Verdict
from conformance.run.subject import Subject

_MALFORMED = (LookupError, ValueError, TypeError, RuntimeError, AssertionError, ArithmeticError, AttributeError)


class Operator(NamedTuple):
    """`needs` are the public names that `replay` calls. Without any, there is no call to run again."""

    judges: tuple[Judge, ...]
    needs: tuple[str, ...] = ()
    replay: Callable[[Subject, Case, dict[str, Tensor], Verdict], None] = lambda *_: None
    # Of the rebuilt call, known before it is built.
    nbytes: Callable[[Case], int] = lambda _: 0
    inputs: Callable[[Case], dict[str, Tensor]] = lambda _: {}
    ranks: Callable[[Case], int] = lambda _: 1


_SPLIT = ("split_master", "merge_master")
_codec = partial(Operator, (codec.judge,), nbytes=codec.nbytes, inputs=codec.inputs)
_masters = partial(Operator, nbytes=masters.nbytes, inputs=masters.inputs)
_NORM = Operator(
    (norm_linear.judge_forward, norm_linear.judge_gradients),
    ("norm_linear",),
    norm_linear.replay,
    norm_linear.nbytes,
    norm_linear.inputs,
)
_OPERATORS = {
    "compress": _codec(("compress", "decompress"), codec.replay_compress),
    "compress_activations": _codec(("compress_activations",), codec.replay_activations),
    "split_master": _masters((masters.judge_split,), _SPLIT, masters.replay_split),
    "merge_master": _masters((masters.judge_merge,), _SPLIT, masters.replay_split),
    "MasterAdamW": _masters((masters.judge_adamw,), ("MasterAdamW",), masters.replay_adamw),
    "grouped_mlp": Operator(
        (experts.judge_forward, experts.judge_gradients),
        ("grouped_mlp",),
        experts.replay,
        experts.nbytes,
        experts.inputs,
    ),
    "norm_linear": _NORM,
    "norm": _NORM,
    "sync_params": Operator(
        (replicas.judge,), ("sync_params",), replicas.replay, replicas.nbytes, replicas.inputs, replicas.replayed_ranks
    ),
    "replicas": Operator((replicas.judge,)),
}


def operator_of(case: Case) -> Operator:
    if case.operator not in _OPERATORS:
        raise CaseError(f"its operator, {case.operator!r}, is unknown to this release: upgrade mindspeed-conformance")
    return _OPERATORS[case.operator]


@contextmanager
def _blaming_the_file(case: Case) -> Iterator[None]:
    try:
        yield
    except CaseError:
        raise
    except _MALFORMED as error:
        raise CaseError(f"it does not hold a {case.operator} case that can be built here ({error!r})") from None


def judge_recorded(case: Case) -> Verdict:
    """The verdict on what the run computed."""
    operator, verdict = operator_of(case), Verdict()
    with _blaming_the_file(case):
        limits.require_a_sample(case)
        for judge in operator.judges:
            judge(case, verdict)
        if operator.ranks(case) < 1 or not verdict.compared:
            raise ValueError("nothing to judge")
    return verdict


def require_replayable(case: Case) -> None:
    """Builds the call of a case that has been judged, so that no implementation is blamed for the file."""
    with _blaming_the_file(case):
        limits.require_memory(operator_of(case).nbytes(case))
        operator_of(case).inputs(case)


def judge_replayed(subject: Subject, case: Case) -> Verdict:
    """Runs on each of the operator's ranks."""
    operator, verdict = operator_of(case), Verdict()
    operator.replay(subject, case, operator.inputs(case), verdict)
    return verdict
