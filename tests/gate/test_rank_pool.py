import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch
import torch.distributed as dist

from conformance.compare import assert_share
from conformance.meters import Collectives
from conformance.ranks import RankFailure, Ranks, subgroup
from conformance.run import evidence

pytestmark = pytest.mark.ranks(2)


def sum_of_ranks(subject):
    total = torch.tensor([float(dist.get_rank())], device=subject.device)
    dist.all_reduce(total)
    return os.getpid(), total.item(), torch.get_num_threads()


def start_a_child(subject):
    return os.getpid(), subprocess.Popen(["sleep", "600"]).pid


def misbehave(subject, how):
    if dist.get_rank() == 1:
        if how == "raise":
            raise ValueError("the planted cause")
        if how == "exit":
            os._exit(3)
        if how == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
    time.sleep(600)


def gone(pids):
    """A process that was killed, but that nobody has reaped yet, counts as gone."""
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        if not [p for p in psutil.process_iter(["status"]) if p.pid in pids and p.info["status"] != "zombie"]:
            return True
        time.sleep(0.05)
    return False


def test_ranks_are_reused_and_have_one_thread(ranks):
    first = ranks.run(sum_of_ranks)
    assert [result[1:] for result in first] == [(1.0, 1)] * 2
    assert ranks.run(sum_of_ranks) == first


@pytest.mark.ranks(4)
def test_the_same_processes_serve_worlds_of_other_sizes(ranks):
    large = ranks.run(sum_of_ranks)
    small = Ranks(ranks.pool, 2, ranks.subject).run(sum_of_ranks)
    assert [pid for pid, _, _ in small] == [pid for pid, _, _ in large[:2]]
    assert ranks.run(sum_of_ranks) == large
    assert (large[0][1], small[0][1]) == (6.0, 1.0)


@pytest.mark.parametrize(
    ("how", "account"),
    [
        ("raise", "rank 1 of 2 raised:.*the planted cause"),
        ("exit", "rank 1 of 2 died with exit status 3"),
        ("crash", "rank 1 of 2 died of SIGSEGV.*in misbehave"),
        ("hang", "rank 1 of 2 hung: no answer within 1 s.*in misbehave"),
    ],
)
def test_a_bad_rank_fails_one_run_with_every_traceback_and_leaves_nothing(ranks, how, account):
    pids = [pid for pair in ranks.run(start_a_child) for pid in pair]
    with pytest.raises(RankFailure, match=f"(?s){account}") as failure:
        ranks.run(misbehave, how, seconds=1 if how == "hang" else 60)
    failure.match("(?s)rank 0 of 2 (was still running|hung)((?!--- rank).)*in misbehave")
    assert gone(pids)
    assert [total for _, total, _ in ranks.run(sum_of_ranks)] == [1.0, 1.0]


DRIVER = """
import time
from conformance.ranks import RankPool, Ranks
from conformance.ranks.hosts import ThisHost
from conformance.run.settings import Settings
from conformance.run.subject import Subject
from tests.gate.test_rank_pool import start_a_child

settings = Settings(impl="mindspeed_ref")
ranks = Ranks(RankPool(ThisHost(settings)), 3, Subject(settings))
for pids in ranks.run(start_a_child):
    print(*pids, flush=True)
time.sleep(600)
"""


FAULT_DRIVER = """
import contextlib, pathlib, tempfile, time
from conformance.run.devices import find_device
from conformance.faults.forking import forked, warm_server

REPORT_A_CHILD = '''
import os, subprocess, time
print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid, flush=True)
time.sleep(600)
'''
with warm_server(find_device("cpu")), contextlib.ExitStack() as runs:
    for name in "abc":
        log = pathlib.Path(tempfile.gettempdir(), name)
        log.touch()
        runs.enter_context(forked(log, exec, REPORT_A_CHILD, {}))
        while not log.read_text().endswith("\\n"):
            time.sleep(0.05)
        print(log.read_text(), end="", flush=True)
    time.sleep(600)
"""


@pytest.mark.parametrize("script", [DRIVER, FAULT_DRIVER], ids=["rank", "run of a fault"])
def test_nothing_outlives_a_killed_driver(request, tmp_path, script):
    """Of its three processes, one is idle by then, one stuck and one dead."""
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    command = ["timeout", "300", sys.executable, "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=request.config.rootpath, env=environment) as limiter:
        leaders, children = zip(*(map(int, limiter.stdout.readline().split()) for _ in range(3)), strict=True)
        (driver,) = psutil.Process(limiter.pid).children()
        started = driver.children(recursive=True)
        for leader, before in zip(leaders, (signal.SIGCONT, signal.SIGSTOP, signal.SIGKILL), strict=True):
            os.kill(leader, before)
        driver.kill()
    try:
        pids = {process.pid for process in started}
        assert {*leaders, *children} < pids
        assert gone(pids)
    finally:
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def compare_in_rank(subject):
    assert_share("error", dist.get_rank() + 1, 4)
    assert_share("error", 1, 8 * (dist.get_rank() + 1), rule="loose")


def test_evidence_comes_back_from_ranks(ranks):
    ranks.run(compare_in_rank)
    assert evidence.current().worst_share_of_bound == 0.5
    assert evidence.current().share_by_rule == {"other": 0.5, "loose": 0.125}


def gather_in_pairs(subject):
    whole = torch.zeros(6, device=subject.device)
    group = subgroup(2, stride=2)
    with Collectives() as seen:
        dist.all_gather_into_tensor(whole, torch.ones(3, device=subject.device), group=group)
        dist.all_reduce(whole)
    return [(call.ranks, call.nbytes) for call in seen.calls], seen.gathered_bytes


@pytest.mark.ranks(4)
def test_collectives_are_recorded_with_their_group_and_size(ranks):
    assert ranks.run(gather_in_pairs)[1] == ([((1, 3), 24), ((0, 1, 2, 3), 24)], 24)
