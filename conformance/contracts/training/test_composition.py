"""Any legal set of flags, on any model and layout, trains as stock Megatron does. Any other is refused at start-up."""

import pytest

from conformance.contract import contract
from conformance.contracts.training.compositions import covering_choices, run_of, runs
from conformance.run.settings import SAVING_FEATURES
from conformance.training import Job, Layout, Model, Run, compare_with_stock
from conformance.training.comparison import Comparison, arithmetic_options
from conformance.training.formulas.fp8 import with_its_baseline


def train(subject, run):
    comparison = Comparison(*with_its_baseline(subject, run), subject)
    comparison.step(0)
    comparison.finish()
    # A tolerance could hide a fault of the flags that only move data, so they are also judged alone, by bits.
    compare_with_stock(subject, run, baseline=arithmetic_options(run.options))


def train_every_pair(ranks):
    for chosen in covering_choices():
        run = run_of(chosen, ranks.size)
        try:
            ranks.run(train, run)
        except AssertionError as failure:
            raise AssertionError(f"{run}\n{failure}") from None


@contract(SAVING_FEATURES, ranks=2, depth="default", devices=("cpu", "cuda"))
def test_every_pair_of_choices(ranks):
    train_every_pair(ranks)


@contract(SAVING_FEATURES, ranks=2, depth="deep", devices=("npu",))
def test_every_pair_of_choices_on_the_npu(ranks):
    train_every_pair(ranks)


@contract(SAVING_FEATURES, ranks=2, depth="default", cases=runs, examples=3)
def test_drawn_compositions(ranks, case):
    ranks.run(train, case)


@contract(SAVING_FEATURES, ranks=4, depth="deep", cases=runs, examples=2)
def test_drawn_compositions_on_two_axes(ranks, case):
    ranks.run(train, case)


MOE, GROUPED = Model(layers=1, experts=4), {"moe_grouped_gemm": True}


def refuse(subject, run, flags):
    with pytest.raises(ValueError, match=flags[0]) as refusal:
        Job(subject, run)
    assert flags[1] in str(refusal.value)


@pytest.mark.parametrize(
    ("run", "flags"),
    [
        (Run(model=Model(experts=4, bias=True), options=GROUPED), ("--moe-grouped-gemm", "--disable-bias-linear")),
        (Run(Layout(ep=2), MOE, {**GROUPED, "moe_allgather_overlap_comm": True}), ("allgather-overlap", "dispatcher")),
        (Run(Layout(ep=2), MOE, {**GROUPED, "moe_bmm_mc2": True}), ("--moe-bmm-mc2", "capacity")),
        (Run(options={"use_ascend_mc2": True}), ("--use-ascend-mc2", "--sequence-parallel")),
        (
            Run(options={"compress_optimizer": True}, optimizer="sgd", distributed=False),
            ("--compress-optimizer", "adam"),
        ),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else "",
)
@contract(SAVING_FEATURES, ranks=2, depth="default")
def test_a_combination_that_cannot_work_is_refused_by_name(ranks, run, flags):
    ranks.run(refuse, run, flags)
