"""Judges a saved case: as it was recorded, and by running its call again."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from conformance.live.case import Case, CaseError
from conformance.live.inspector import Judge
from conformance.live.operators import codec, experts, masters, norm_linear, replicas
from conformance.live.verdict import Verdict
from conformance.subject import Subject

_MALFORMED = (LookupError, ValueError, TypeError, RuntimeError, AssertionError, ArithmeticError, AttributeError)


class Operator(NamedTuple):
    """`needs` are the public names that `replay` calls. Without any, there is no call to run again."""

    judges: tuple[Judge, ...]
    needs: tuple[str, ...] = ()
    inputs: Callable[[Case], dict[str, Tensor]] = lambda _: {}
    replay: Callable[[Subject, Case, dict[str, Tensor], Verdict], None] = lambda *_: None
    ranks: Callable[[Case], int] = lambda _: 1


_SPLIT = ("split_master", "merge_master")
_NORM = Operator(
    (norm_linear.judge_forward, norm_linear.judge_gradients), ("norm_linear",), norm_linear.inputs, norm_linear.replay
)
_OPERATORS = {
    "compress": Operator((codec.judge,), ("compress", "decompress"), codec.inputs, codec.replay_compress),
    "compress_activations": Operator((codec.judge,), ("compress_activations",), codec.inputs, codec.replay_activations),
    "split_master": Operator((masters.judge_split,), _SPLIT, masters.inputs, masters.replay_split),
    "merge_master": Operator((masters.judge_merge,), _SPLIT, masters.inputs, masters.replay_split),
    "MasterAdamW": Operator((masters.judge_adamw,), ("MasterAdamW",), masters.inputs, masters.replay_adamw),
    "grouped_mlp": Operator(
        (experts.judge_forward, experts.judge_gradients), ("grouped_mlp",), experts.inputs, experts.replay
    ),
    "norm_linear": _NORM,
    "norm": _NORM,
    "sync_params": Operator(
        (replicas.judge,), ("sync_params",), replicas.inputs, replicas.replay, replicas.replayed_ranks
    ),
    "replicas": Operator((replicas.judge,)),
}


def operator_of(case: Case) -> Operator:
    if case.operator not in _OPERATORS:
        raise CaseError(f"its operator, {case.operator!r}, is unknown to this release: upgrade mindspeed-conformance")
    return _OPERATORS[case.operator]


def judge_recorded(case: Case) -> Verdict:
    """The verdict on what the run computed. It also shows the case to be sound, so no implementation is blamed."""
    operator, verdict = operator_of(case), Verdict()
    try:
        for judge in operator.judges:
            judge(case, verdict)
        operator.inputs(case)
        if operator.ranks(case) < 1 or not verdict.compared:
            raise ValueError("nothing to judge")
    except _MALFORMED as error:
        raise CaseError(f"it does not hold a {case.operator} case that can be built here ({error!r})") from None
    return verdict


def judge_replayed(subject: Subject, case: Case) -> Verdict:
    """Runs on each of the operator's ranks."""
    operator, verdict = operator_of(case), Verdict()
    operator.replay(subject, case, operator.inputs(case), verdict)
    return verdict
