"""The parts on which the fairness of a figure rests."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from unittest import mock

import pytest
import torch

from benchmarks import table
from benchmarks.bench import Bench, Target, Work, assert_agrees, once, times_as_fast, turns
from benchmarks.memory import held_by, tensor_memory
from benchmarks.results import SIZE, SYNCS, TIME, Figure, RowResult, Setting
from benchmarks.rows import experts
from conformance.compare import Mismatch
from conformance.run.settings import Settings
from conformance.run.subject import Subject

CPU, MIB = torch.device("cpu"), 2**20


def new_bench(threads=1, tiny=False):
    return Bench(Subject(Settings()), threads, tiny, None, [0])


def line_of(figure):
    return table.markdown([RowResult("codec", Setting("cpu", "", 1, "full"), "", {}, [figure])]).splitlines()[-1]


def test_contenders_are_warmed_and_then_take_turns():
    calls = []
    works = {name: Work(lambda n=name: calls.append(n), lambda: calls.append("-")) for name in "ab"}
    readings = new_bench().race(works, 3)
    assert "".join(calls) == "-a-b" + "-a-b-a-b-b-a"
    assert {name: len(samples) for name, samples in readings[TIME].items()} == {"a": 3, "b": 3}


def test_nobody_always_follows_the_same_contender():
    orders = [turns(list("abcd"), number) for number in range(8)]
    assert all(sorted(order) == list("abcd") for order in orders)
    assert set(Counter(order[0] for order in orders).values()) == {2}
    before_a = {first for first, second in pairwise(name for order in orders for name in order) if second == "a"}
    assert len(before_a) > 1


def test_the_ratio_pairs_rounds_with_the_best_peer():
    samples = {"ours": [1, 2, 12], "slow": [9, 9, 9], "fast": [2, 8, 4], "copy": [0.1, 0.1, 0.1]}
    figure = Figure("Encode", TIME, samples, "ours", ["slow", "fast"], *times_as_fast(3))
    assert (figure.baseline, figure.ratio, figure.quartiles, figure.met) == ("fast", 0.5, (0.375, 1.75), False)
    assert line_of(figure) == (
        "| Encode: time | 2,000 ms | fast: 4,000 ms | **2.00x** (0.57x to 2.67x) | at least 3x: **missed** "
        "| slow: 9,000 ms; copy: 100 ms |"
    )


def test_a_baseline_of_zero_has_no_ratio():
    figure = Figure("Update", SYNCS, {"ours": [2], "peer": [0]}, "ours", ["peer"])
    assert line_of(figure) == "| Update: host synchronizations | 2 | peer: 0 |  |  |  |"


def test_targets_of_time_hold_on_one_thread_alone():
    values = {"ours": 1, "peer": 2}
    for threads, expected in ((1, [True, True]), (2, [None, True])):
        bench = new_bench(threads)
        bench.record("a case", once(TIME, values) | once(SIZE, values), ["peer"], Target(0.5))
        assert [figure.met for figure in bench.figures] == expected


@pytest.mark.parametrize(("device", "expected"), [("cuda", [False, False]), ("cpu", [None, False])])
def test_a_cards_targets_of_time_hold_on_that_card_alone(device, expected):
    bench, values = Bench(mock.Mock(**{"device.type": device}), 2, False, None, [0], "cuda"), {"ours": 3, "peer": 2}
    bench.record("a case", once(TIME, values) | once(SIZE, values), ["peer"], Target(1.12))
    assert [figure.met for figure in bench.figures] == expected


def test_a_burst_counts_as_the_mean_of_its_calls():
    calls = []
    with mock.patch("time.perf_counter", calls.__len__):
        assert new_bench().race({"a": Work(lambda: calls.append(0))}, 2, warm=True, burst=5) == {TIME: {"a": [1, 1]}}
    assert len(calls) == 10


@pytest.mark.parametrize("wrong", [torch.full((4,), 1.1), torch.full((4,), torch.nan), torch.ones(1)])
def test_different_results_do_not_agree(wrong):
    assert_agrees("it", torch.full((4,), 1.01), torch.ones(4), 0.02)
    with pytest.raises(Mismatch):
        assert_agrees("it", wrong, torch.ones(4), 0.02)


def test_a_kernel_that_does_less_work_is_not_timed(monkeypatch):
    grouped_mlp, bench = experts.grouped_mlp, new_bench(tiny=True)
    monkeypatch.setattr(experts, "grouped_mlp", lambda x, w1, *rest: grouped_mlp(x, w1.detach() + 0 * w1, *rest))
    with pytest.raises(Mismatch, match="w1"):
        experts.measure(bench)
    assert not bench.figures


def test_the_peak_counts_what_is_held_and_what_other_threads_allocate():
    def mebibytes(count):
        return torch.empty(count * MIB, dtype=torch.uint8)

    _earlier = mebibytes(16)
    with tensor_memory(CPU) as peak_of, ThreadPoolExecutor(1) as other_thread:
        _held = mebibytes(1)
        mebibytes(8)
        assert peak_of(lambda: [len(mebibytes(2)), len(mebibytes(2))]) == 3 * MIB
        assert peak_of(lambda: other_thread.submit(lambda: len(mebibytes(4))).result()) == 5 * MIB


def test_saved_bytes_are_what_stays_with_the_result_but_for_the_result():
    x = torch.ones(MIB, requires_grad=True)
    assert held_by(lambda: (x + x + x).sin(), CPU) == x.nbytes


def test_the_peak_counts_temporaries_inside_an_operator():
    values = torch.rand(MIB)
    with tensor_memory(CPU) as peak_of:
        # It returns one number, and sorts a copy to find it.
        assert peak_of(values.median) >= values.nbytes


def test_messages_survive_the_allocation_log(capfd):
    with tensor_memory(CPU):
        torch.empty(1)
        os.write(2, b"a message\n")
    torch.empty(1)
    assert capfd.readouterr().err == "a message\n"
