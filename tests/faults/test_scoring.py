"""What counts as a catch. The runs are stood in for; test_command.py has real ones."""

import pytest

from conformance.faults import report, scoring
from conformance.faults.fault import Edit, Fault
from conformance.faults.planting import PlantingError
from conformance.faults.runner import RunError, Verdict
from conformance.faults.scoring import CAUGHT, INVALID, MISSED, NOT_RUN, Outcome, Terms
from conformance.run.devices import Device

HINT = "param_sync/test_sync_params.py::test_hinted"
FAULT = Fault("planted", "param-sync", "a symptom", (Edit("param_sync.py", "old", "new"),), HINT)
TERMS = Terms(seed=0, hints=True, shrink_seconds=1, hang_seconds=7)


def passing(contract):
    return Verdict(contract, True, 1.0, 10, None, None)


def failing(contract, message="E   AssertionError: differs"):
    return Verdict(contract, False, 1.0, 2, "Case(1)", message)


@pytest.fixture
def judge(monkeypatch):
    """Tries a fault on runs that give `answers` in turn. Returns its outcome, and the runs that were asked for."""

    def judged(*answers, fault=FAULT, terms=TERMS):
        waiting, runs = list(answers), []

        def perform(run):
            runs.append(run)
            if isinstance(answer := waiting.pop(0), Exception):
                raise answer
            return answer

        monkeypatch.setattr(scoring, "perform", perform)
        (outcome,) = scoring.confirmed([scoring.attempt(fault, Device(), terms)], Device(), terms)
        assert not waiting
        return outcome, runs

    return judged


def test_a_catch_is_confirmed_without_the_fault_and_admits_its_hint(judge):
    outcome, (planted, control) = judge([failing(f"{HINT}[2ranks]")], [passing(f"{HINT}[2ranks]")])
    assert outcome.verdict == CAUGHT
    assert (planted.edits, control.edits, control.contracts) == (FAULT.edits, (), [f"{HINT}[2ranks]"])
    assert "a hint put this contract first" in report.describe(outcome)


def test_after_a_wrong_hint_all_the_features_contracts_run(judge):
    outcome, runs = judge([passing(HINT)], [passing("a"), failing("b")], [passing("b")])
    assert (outcome.verdict, outcome.catch.contract, outcome.hinted) == (CAUGHT, "b", False)
    assert (outcome.contracts, outcome.cases, outcome.seconds) == (3, 22, 3.0)
    assert not runs[1].contracts
    assert runs[1].options[-2:] == ["--only", "param-sync"]


def test_without_hints_the_gate_keeps_its_order(judge):
    outcome, runs = judge([failing(HINT)], [passing(HINT)], terms=Terms(0, False, 1, 7))
    assert (outcome.verdict, outcome.hinted, runs[0].contracts) == (CAUGHT, False, ())


@pytest.mark.parametrize(
    ("answers", "verdict"),
    [
        pytest.param([[passing(HINT)], [passing("a")]], MISSED, id="all pass"),
        pytest.param([PlantingError("moved")], INVALID, id="the code has moved"),
        pytest.param([RunError("import")], INVALID, id="the import crashes"),
        pytest.param([[failing(HINT, "E   NameError: name 'x' is not defined")]], INVALID, id="a name has changed"),
        pytest.param([[failing(HINT)], [failing(HINT)]], INVALID, id="the contract fails anyway"),
        pytest.param([[failing(HINT)], []], INVALID, id="the control did not run"),
        pytest.param([[failing(HINT)], RunError("crash")], INVALID, id="the control broke"),
    ],
)
def test_what_is_no_catch(judge, answers, verdict):
    outcome, _ = judge(*answers)
    assert (outcome.verdict, outcome.catch) == (verdict, None)


def test_a_hang_is_confirmed_under_the_same_limit(judge):
    hanging = Fault(**{**vars(FAULT), "hangs": True})
    _, runs = judge([failing(HINT)], [passing(HINT)], fault=hanging)
    assert [run.hang_seconds for run in runs] == [7, 7]


@pytest.mark.parametrize(
    ("verdicts", "overall", "words"),
    [
        ([CAUGHT, NOT_RUN], CAUGHT, "1 of 2 planted faults caught on cpu, 1 not run"),
        ([CAUGHT, INVALID], INVALID, "1 INVALID"),
        ([CAUGHT, INVALID, MISSED], MISSED, "1 MISSED"),
        ([NOT_RUN], NOT_RUN, "0 of 1 planted fault caught, 1 not run"),
    ],
)
def test_the_headline_counts_whatever_was_not_caught(verdicts, overall, words):
    document = report.as_document([Outcome(FAULT, verdict) for verdict in verdicts], TERMS, 1.0)
    assert document["verdict"] == overall
    assert words in document["headline"]
