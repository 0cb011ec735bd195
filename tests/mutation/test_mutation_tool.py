"""The parts of the mutation driver on which an honest score depends."""

import subprocess
import sys
from collections import defaultdict
from statistics import NormalDist
from types import SimpleNamespace

import pytest

pytest.importorskip("mutmut", reason="tox -e mutation installs it, and runs these tests first")

from tools.mutation import journal, mutants, reach
from tools.mutation.report import score_lines, wilson_interval
from tools.mutation.servers import Outcome
from tools.mutation.snapshot import Snapshot
from tools.mutation.statements import compile_time, probed, statements
from tools.mutation.trial import KILLED, SURVIVED, UNREACHED, Result, Trials

SOURCE = '''\
"""A module."""

LIMIT = 3


def clip(x):
    if x > LIMIT:
        return LIMIT - 0
    elif x < 0:
        return x * 0
    return x
'''


@pytest.fixture
def snapshot(tmp_path):
    taken = Snapshot(tmp_path)
    taken.package.mkdir(parents=True)
    (taken.package / "__init__.py").write_text(SOURCE)
    return taken


def clip_in_a_new_process(snapshot, x):
    script = f"import mindspeed_npu; print(mindspeed_npu.clip({x}))"
    return int(subprocess.check_output([sys.executable, "-ESc", script], cwd=snapshot.root, timeout=60))


def variants(tmp_path, source):
    (tmp_path / "module.py").write_text(source)
    return {mutants.mutated(source, mutant.number) for mutant in mutants.population(tmp_path)}


@pytest.mark.parametrize(
    "source",
    [
        "x: Literal[1]",
        "raise ValueError(f'{n + 1}', 2)",
        "_logger.info('%d', 1)",
        "Alias = tuple[int, 1] | None",
        "T = TypeVar('T')",
        "__all__ = ['name']",
        "refuse('three whole words')",
        "add(help='word')",
        "@mark(1)\ndef f(): pass",
    ],
)
def test_types_and_wording_are_not_mutated(tmp_path, source):
    assert variants(tmp_path, source) == set()


def test_constants_kernels_and_keys_are_mutated(tmp_path):
    assert variants(tmp_path, "A = 1") == {"A = None", "A = 2"}
    assert variants(tmp_path, "@compiled\ndef f(): return a + b") == {"@compiled\ndef f(): return a - b"}
    assert variants(tmp_path, "state['step']") == {"state['XXstepXX']", "state['STEP']"}


def test_a_mutant_reaches_other_processes_and_leaves_no_trace(snapshot):
    with snapshot.mutating("__init__.py", SOURCE.replace("3", "4"), recompile=False):
        assert clip_in_a_new_process(snapshot, 9) == 4
        assert snapshot.source("__init__.py") == SOURCE
    assert clip_in_a_new_process(snapshot, 9) == 3


def test_kernels_that_depend_on_a_mutant_are_compiled_anew_and_not_kept(snapshot):
    cache = snapshot.package / "__pycache__"
    cache.mkdir()
    imports = {"base": "", "near": "from mindspeed_npu.base import f", "far": "from mindspeed_npu import near", "z": ""}
    for name, source in imports.items():
        (snapshot.package / f"{name}.py").write_text(source)
        (cache / f"{name}.kernel-1.nbi").write_text("clean")
    with snapshot.mutating("base.py", "f = 1", recompile=True):
        assert [index.name for index in cache.glob("*.nbi")] == ["z.kernel-1.nbi"]
        (cache / "base.kernel-1.nbi").write_text("mutated")
    assert [index.read_text() for index in cache.glob("*.nbi")] == ["clean"] * 4


@pytest.mark.parametrize(("x", "lines"), [(9, [7, 8]), (-1, [7, 9, 10]), (1, [7, 9, 11])])
def test_probes_tell_which_statements_another_process_ran(snapshot, tmp_path, x, lines):
    (probes := tmp_path / "probes").write_bytes(bytes(12))
    with snapshot.probing({"__init__.py": probed(SOURCE, {line: line for line in range(7, 12)}, probes)}):
        clip_in_a_new_process(snapshot, x)
    assert [line for line, byte in enumerate(probes.read_bytes()) if byte] == lines


def test_what_a_kernel_runs_while_it_is_compiled_is_found_in_other_modules_too(tmp_path):
    kernel = "import numba\n@compiled_inline\ndef k(v: Value):\n    load(v)\ndef launch():\n    k(view())"
    (tmp_path / "kernel.py").write_text(kernel)
    helpers = "def load(v):\n    pass\ndef view():\n    pass\nclass Value:\n    def __add__(self):\n        pass"
    (tmp_path / "helpers.py").write_text(f"import llvmlite\n{helpers}")
    (tmp_path / "plain.py").write_text(helpers)
    found = {(each.file, each.scope[0]) for each in compile_time(tmp_path, statements(tmp_path))}
    assert found == {("kernel.py", "k"), ("helpers.py", "load"), ("helpers.py", "Value")}


def attempt(snapshot, folder, line, fails):
    """Three tests reach line 8. `fails` is told a test, those that ran before it, and whether there is a mutant."""
    digest = reach._digest(reach.Reach(snapshot, folder).at("__init__.py", 8))
    for name in "abc":
        entry = {"platform": "cpu", "test": name, "seconds": 1, "passed": True, "reached": [digest]}
        journal.append(folder / "reach.jsonl", entry)

    def call(function, platform, limits, budget):
        tests, is_mutated = list(limits), clip_in_a_new_process(snapshot, 9) != 3
        first = next((at for at, test in enumerate(tests) if fails(test, tests[:at], is_mutated)), None)
        return Outcome(tests[:first], None if first is None else tests[first], None, 1)

    by_line = defaultdict(list)
    for mutant in mutants.population(snapshot.package):
        by_line[mutant.line].append(mutant)
    trials = Trials(snapshot, reach.Reach(snapshot, folder), {"cpu": SimpleNamespace(call=call)})
    return trials.attempt(by_line[line][-1], 100).verdict


@pytest.mark.parametrize(
    ("line", "fails", "verdict"),
    [
        pytest.param(8, lambda test, before, mutated: mutated and test == "c", KILLED, id="the last test"),
        pytest.param(3, lambda test, before, mutated: mutated, KILLED, id="a constant meets the tests of its users"),
        pytest.param(8, lambda test, before, mutated: test == "a", SURVIVED, id="a test that always fails"),
        pytest.param(8, lambda test, before, mutated: test == "a" or mutated, KILLED, id="another one after it"),
        pytest.param(8, lambda test, before, mutated: bool(before), SURVIVED, id="a test that fails after others"),
        pytest.param(10, lambda test, before, mutated: True, UNREACHED, id="no test"),
    ],
)
def test_a_kill_is_a_test_that_fails_with_the_mutant_and_passes_without(snapshot, tmp_path, line, fails, verdict):
    assert attempt(snapshot, tmp_path, line, fails) == verdict


def test_the_interval_is_wilsons():
    for bound in wilson_interval(81, 263):
        assert abs(81 / 263 - bound) / (bound * (1 - bound) / 263) ** 0.5 == pytest.approx(NormalDist().inv_cdf(0.975))


def test_later_kills_do_not_enter_the_estimate():
    verdicts = [("a.py#0", KILLED), ("a.py#1", SURVIVED), ("a.py#2", UNREACHED), ("a.py#1", KILLED)]
    *_, estimate, later = score_lines([Result(name, 1, "number", "", verdict) for name, verdict in verdicts], 10)
    assert estimate.startswith("killed 1 of 3 ")
    assert later.startswith("killed 2 of 3 ")
