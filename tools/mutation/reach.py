"""Which tests reach which statement."""

import ast
import zlib
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from tools.mutation import journal
from tools.mutation.inside import ON_IMPORT, Tracing
from tools.mutation.servers import Server, trace_on_server
from tools.mutation.snapshot import Snapshot
from tools.mutation.statements import Statement, compile_time, probed, statements


@dataclass(frozen=True, order=True)
class Test:
    platform: str
    name: str

    @cached_property
    def function(self) -> str:
        return self.name.partition("[")[0]

    @cached_property
    def file(self) -> str:
        return self.name.partition("::")[0]


class Reach:
    def __init__(self, snapshot: Snapshot, folder: Path) -> None:
        self._snapshot, self._folder = snapshot, folder
        self.statements = statements(snapshot.package)
        self.compile_time = compile_time(snapshot.package, self.statements)
        self._places = {(each.file, each.line): each for each in reversed(self.statements)}
        self.seconds: dict[Test, float] = {}
        self.failing: set[Test] = set()
        self._tests: defaultdict[int, set[Test]] = defaultdict(set)
        self._on_import: set[int] = set()
        for entry in journal.entries(folder / "reach.jsonl"):
            self._learn(Test(entry["platform"], entry["test"]), entry["seconds"], entry["passed"], entry["reached"])

    def trace(self, platform: str, server: Server, max_ranks: int) -> None:
        """Runs the tests that have not been traced yet."""
        numbers: defaultdict[str, dict[int, int]] = defaultdict(dict)
        for number, statement in enumerate(self.statements):
            if statement.is_probed:
                numbers[statement.file][statement.line] = number
        self._take_in(traces := self._folder / f"tracing-{platform}.jsonl", platform)
        known = frozenset(test.name for test in self.seconds if test.platform == platform)
        (probes := self._folder / "probes").write_bytes(bytes(len(self.statements)))
        modules = {file: probed(self._snapshot.source(file), lines, probes) for file, lines in numbers.items()}
        log = traces.with_suffix(".log")
        with self._snapshot.probing(modules):
            is_complete = server.call(trace_on_server, Tracing(platform, max_ranks, known, probes, traces), log)
        self._take_in(traces, platform)
        if not is_complete:
            raise SystemExit(f"The tests broke off on the {platform}: see {log}")

    def at(self, file: str, line: int) -> Statement:
        return self._places[file, line]

    def unreached(self) -> list[Statement]:
        return [each for each in self.statements if each.is_probed and not self.tests_of(each)]

    def runs_ahead(self, statement: Statement) -> bool:
        """It runs once, before the tests that depend on it."""
        is_early = statement in self.compile_time or _digest(statement) in self._on_import
        return is_early or statement.is_cached or not statement.is_probed

    def tests_of(self, statement: Statement) -> set[Test]:
        """For what runs ahead, the tests that reach a statement which uses it by name, or failing that its folder.

        To those come the tests that import its module, since they may call a kernel or read a table directly.
        """
        tests: set[Test] = set()
        pending, followed = [statement], set()
        while pending:
            each = pending.pop()
            tests |= self._tests[_digest(each)]
            if self.runs_ahead(each) and (each.file, each.defines) not in followed:
                followed.add((each.file, each.defines))
                pending += self._users(each)
        if not tests and self.runs_ahead(statement):
            folder = statement.file.rpartition("/")[0]
            tests = {
                test for each in self.statements if each.file.startswith(folder) for test in self._tests[_digest(each)]
            }
        importers = self.importers(statement.file) if self.runs_ahead(statement) else ()
        return tests | {test for test in self.seconds if test.file in importers and test not in self.failing}

    def devotion(self, file: str) -> dict[Test, float]:
        """Each of the file's statements counts one, shared among the tests that reach it."""
        shares: defaultdict[Test, float] = defaultdict(float)
        for tests in (self._tests[_digest(each)] for each in self.statements if each.file == file):
            for test in tests:
                shares[test] += 1 / len(tests)
        return shares

    def importers(self, file: str) -> set[str]:
        """The files of tests that import this module, or something from it."""
        module = f"{self._snapshot.package.name}/{file}".removesuffix(".py").removesuffix("/__init__")
        paths = {test.file for test in self.seconds}
        return {path for path in paths if module.replace("/", ".") in _imports(self._snapshot.root / path)}

    def _users(self, statement: Statement) -> list[Statement]:
        name, is_private = statement.defines, statement.defines.startswith("_")
        return [
            each
            for each in self.statements
            if (each.file == statement.file and (name in each.uses or name in each.scope))
            or (not is_private and name in each.uses)
        ]

    def _take_in(self, traces: Path, platform: str) -> None:
        for entry in journal.entries(traces):
            reached = [_digest(self.statements[number]) for number in entry["reached"]]
            journal.append(self._folder / "reach.jsonl", {**entry, "platform": platform, "reached": reached})
            self._learn(Test(platform, entry["test"]), entry["seconds"], entry["passed"], reached)
        traces.unlink(missing_ok=True)

    def _learn(self, test: Test, seconds: float, passed: bool, reached: list[int]) -> None:
        if test.name == ON_IMPORT:
            self._on_import.update(reached)
            return
        self.seconds[test] = seconds
        if not passed:
            self.failing.add(test)
            return
        for digest in reached:
            self._tests[digest].add(test)


@cache
def _imports(path: Path) -> set[str]:
    nodes = ast.walk(ast.parse(path.read_text("utf-8"))) if path.is_file() else ()
    found = [(node.module, alias.name) for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names]
    return {name for module, member in found for name in (f"{module}", f"{module}.{member}")}


@cache
def _digest(statement: Statement) -> int:
    return zlib.crc32(statement.key.encode())
