"""Builds the report from pytest's own, in the process that sees them all."""

import time
from dataclasses import replace
from pathlib import Path

import pytest

from conformance.against import stand_ins_used, trials
from conformance.against.causes import Failed, findings_of
from conformance.report import files, page, terminal
from conformance.report.model import ABSENT, CONFORMS, FAILS, NOT_RUN, UNSUPPORTED, ContractResult, Report
from conformance.run.evidence import Evidence
from conformance.run.settings import Settings
from conformance.run.watchdog import Notes


class Recorder:
    def __init__(self, config: pytest.Config, settings: Settings, notes_folder: Path) -> None:
        self._config = config
        self._settings = settings
        self._notes_folder = notes_folder
        self._started = time.monotonic()
        self._results: dict[str, ContractResult] = {}
        self._incomplete: str | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        # Not pytest's header, which -q leaves out.
        if reporter := self._config.pluginmanager.get_plugin("terminalreporter"):
            reporter.write_line(terminal.headline(self._settings))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._incomplete = f"{report.nodeid} could not be loaded"

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # The report of a crashed worker has no facts of its own, but that of its set-up had.
        facts = getattr(report, "contract", None)
        if facts and report.nodeid not in self._results:
            self._results[report.nodeid] = ContractResult(
                *(facts[key] for key in ("name", "features", "names", "ranks"))
            )
        if (result := self._results.get(report.nodeid)) is None:
            return
        gathered = Evidence.from_dict(facts["evidence"]) if facts else Evidence()
        result.evidence.absorb(gathered)
        result.seconds += report.duration
        if report.failed:
            result.verdict, result.message = FAILS, report.longreprtext
            result.evidence.smallest_case = gathered.smallest_case
            result.replay = self._settings.replay_command(result.name, gathered.replay_token)
            if not facts:
                self._explain_lost_worker(report, result)
        elif report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
            _leave_unjudged(result, reason.removeprefix("Skipped: "))
        elif report.when == "call" and not any(gathered.calls.values()) and (gathered.left_out or gathered.unsupported):
            _leave_unjudged(result, gathered.left_out or f"{UNSUPPORTED}: {', '.join(gathered.unsupported)}")
        elif report.when == "call":
            result.verdict = CONFORMS
        if report.when == "call":
            result.evidence.cases = max(result.evidence.cases, 1)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if exitstatus in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR):
            self._incomplete = self._incomplete or "the run was interrupted"
        report, options = self._report(), self._config.option
        if report.findings:
            options.tbstyle = "no"  # one finding stands for many tracebacks, which the files keep
        if options.json:
            files.write_json(report, options.json)
        if options.junit:
            files.write_junit(report, options.junit)
        if options.html:
            page.write_page(files.as_document(report), options.html)
        if options.exit_with_verdict:
            session.exitstatus = {CONFORMS: 0, FAILS: options.status_of_failing}.get(report.verdict, 2)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._results or self._config.option.exit_with_verdict:
            terminalreporter.section("conformance")
            terminalreporter.write_line(terminal.render(self._report()))

    def _explain_lost_worker(self, report: pytest.TestReport, result: ContractResult) -> None:
        notes = Notes(self._notes_folder, report.node.gateway.id)
        report.longrepr = result.message = notes.last_words()
        result.evidence.smallest_case = notes.last_case()
        result.evidence.cases += 1
        notes.give_up_on(result.names)

    def _report(self) -> Report:
        results = sorted(self._results.values(), key=lambda result: result.name)
        report = Report(self._settings, results, time.monotonic() - self._started, self._incomplete)
        if not self._settings.against:
            return report
        failures = [
            Failed(r.name, r.features[0], r.names, str(r.message), r.evidence, str(r.replay))
            for r in results
            if r.verdict == FAILS
        ]
        findings = findings_of(failures, trials.recorded())
        return replace(report, findings=findings, stand_ins=stand_ins_used(trials.scratch()))


def _leave_unjudged(result: ContractResult, reason: str) -> None:
    result.message = reason
    result.verdict = next((verdict for verdict in (ABSENT, UNSUPPORTED) if reason.startswith(verdict)), NOT_RUN)
