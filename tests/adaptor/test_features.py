"""The table of features: each flag stands in one place, and its rules hold for the adaptor and for `job` alike."""

import logging
import runpy
import sys
from collections import Counter
from types import SimpleNamespace

import pytest

from conformance.job import unmodelled
from conformance.job.catalog import MODELLED
from mindspeed_npu.megatron.command_line import flags_in
from mindspeed_npu.megatron.features import FEATURES, FLAGS, Options, written
from mindspeed_npu.megatron.flags import idle
from mindspeed_npu.megatron.flags.compression import CompressionFlags
from mindspeed_npu.megatron.flags.recompute import RecomputeFlags
from mindspeed_npu.megatron.flags.refused import GAPS

ULYSSES = "--context-parallel-algo ulysses_cp_algo"


def test_every_option_belongs_to_one_feature():
    assert sorted(name for feature in FEATURES for name in feature.option_names()) == sorted(FLAGS)


def test_no_flag_has_two_fates():
    acts_sometimes = ("--context-parallel-algo", "--ulysses-degree-in-cp")
    rows = [flag for row in (*idle.ROWS, *GAPS) for flag in row.flags if flag not in acts_sometimes]
    counts = Counter([*rows, *MODELLED, *unmodelled.PASSED, *unmodelled.NOT_MODELLED])
    assert [flag for flag, count in counts.items() if count > 1] == []
    assert set(map(written, FLAGS)) <= counts.keys()


@pytest.mark.parametrize("name", [name for name, flag in FLAGS.items() if flag.needs])
def test_an_option_is_refused_without_what_it_needs(name):
    flag = FLAGS[name]
    value = True if flag.type is bool else flag.choices[0] if flag.choices else 3
    with pytest.raises(ValueError, match=f"{written(name)}.* needs .*{written(flag.needs[0])}"):
        Options(**{name: value})


@pytest.mark.parametrize(
    ("group", "options", "config"),
    [
        (CompressionFlags, {"compress_activation": "0"}, {"overlap_moe_expert_parallel_comm": True}),
        (RecomputeFlags, {"recompute_norm": True, "recompute_norm_num_layers": 3}, {"num_layers": 2}),
    ],
)
def test_a_conflict_with_the_model_names_both_sides(group, options, config):
    assert not list(group.model_problems(Options(**options), SimpleNamespace(num_layers=3)))
    (problem,) = group.model_problems(Options(**options), SimpleNamespace(**{"num_layers": 3, **config}))
    assert all(name in problem for name in (list(options)[-1], *config))


@pytest.mark.parametrize(
    ("line", "listed", "saving"),
    [
        (f"--use-ascend-coc --lr 1 {ULYSSES}", "--use-ascend-coc, --context-parallel-algo", "None"),
        (f"--use-ascend-coc --context-parallel-size=2 {ULYSSES}", "--use-ascend-coc", "None"),
        ("--smart-swap --moe-fb-overlap --moe-zero-memory disable", "--smart-swap, --moe-fb-overlap", "--smart-swap"),
    ],
)
def test_one_line_lists_the_flags_without_effect_and_those_that_would_save_memory(
    caplog, monkeypatch, line, listed, saving
):
    monkeypatch.setattr(idle, "_announced", set())
    with caplog.at_level(logging.INFO, "mindspeed_npu"):
        for _ in range(2):
            idle.announce_idle(flags_in(line.split()))
    (message,) = caplog.messages
    assert f": {listed}. " in message
    assert message.endswith(f"{saving} would have saved memory")


def test_the_table_can_be_printed(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", sys.argv[:1])
    runpy.run_module("mindspeed_npu.megatron", run_name="__main__")
    printed = capsys.readouterr().out
    for expected in (
        *map(written, FLAGS),
        "--use-ascend-coc",
        "--lora-r",
        "resume is silently wrong",
        "Replaces the `forward`",
    ):
        assert expected in printed
