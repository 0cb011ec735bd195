"""A sample of the score of `compare`, and the scorer's own judgement."""

import pytest

from tools.score_compare.faults import CAUSES, LADDER, REPORTED
from tools.score_compare.legal import LEGAL
from tools.score_compare.scoring import QUIET, RIGHT, Scorer, judge

CASES = {case.name: case for case in (*REPORTED, *LADDER, *CAUSES, *LEGAL)}


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    return Scorer(tmp_path_factory.mktemp("recordings"))


@pytest.mark.parametrize(
    ("name", "amid_rounding"),
    [
        ("norm epsilon fixed at 1e-6", True),
        ("norm misreads a strided gradient", True),
        ("top-k weights not normalised", True),
        ("attention's scale ignored", True),
        ("gate and up swapped", True),
        ("idle experts get stale gradients", True),
        ("accumulated loss a mean of means", True),
        ("Adam's moments lost on resume", True),
        ("embedding left out of the optimizer", False),
        ("pooling's gradient off by a pixel", False),
        ("1% scale in the output of qwen3_moe's model.layers.2.mlp.experts from step 1", False),
        ("other dropout masks", True),
    ],
)
def test_the_right_module_is_named(scorer, name, amid_rounding):
    outcome = scorer.fault(CASES[name], seed=101, amid_rounding=amid_rounding)
    assert outcome.verdict == RIGHT, outcome.detail


@pytest.mark.parametrize(
    ("name", "seed", "steps"),
    [
        pytest.param("sums in halves, eager attention, fp32", 101, 2, id="one row of a router drifts"),
        pytest.param("grouped experts", 242, 5, id="most rows of a router have no gradient"),
        pytest.param("sums in halves, eager attention, fp32", 1016, 8, id="a router is saturated"),
        pytest.param("sums in halves, eager attention, fp32", 1015, 1, id="one sign flips in Adam's update"),
        pytest.param("two microbatches", 1016, 9, id="all gradients but the head's are scaled"),
        pytest.param("grouped experts", 2007, 8, id="and all of those alike"),
        pytest.param("two microbatches", 2016, 3, id="flips change the norm of the indices"),
    ],
)
def test_rare_legal_effects_raise_no_alarm(scorer, name, seed, steps):
    outcome = scorer.legal(CASES[name], seed, steps)
    assert outcome.verdict == QUIET, outcome.detail


def test_routing_flips_are_no_alarm_even_if_they_scale_most_gradients(scorer):
    outcome = scorer.legal(CASES["our experts and optimizer"], seed=107, steps=8)
    assert outcome.verdict == QUIET, outcome.detail
    assert outcome.flips > 0


@pytest.mark.parametrize(
    ("status", "said", "verdict"),
    [
        (1, {}, RIGHT),
        (1, {"module": "model.layers.2.self_attn"}, "wrong module"),
        (1, {"step": 2}, "wrong step"),
        (1, {"cause": "data"}, "wrong cause"),
        (0, {}, "missed"),
        (2, {}, "refused"),
    ],
)
def test_only_the_module_itself_at_its_step_counts(status, said, verdict):
    mismatch = {"step": 1, "module": "model.layers.2.self_attn.v_proj", "cause": "module", **said}
    assert judge(CASES["bias dropped"], status, mismatch) == verdict
