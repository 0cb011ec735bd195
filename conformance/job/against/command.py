"""Sets up both sides of `job --against`, and prints the report."""

import argparse
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

from conformance.against import Against, resolve, stand_ins_used
from conformance.job.against import words
from conformance.job.against.processes import Program
from conformance.job.against.reading import PROGRAM, Reading, read
from conformance.job.errors import JobError
from conformance.job.plan import Plan, blank_report
from conformance.job.report import JobReport
from conformance.job.spec import Spec
from conformance.job.text import describe_outcome, describe_plan
from conformance.run.devices import Device, environment_for, find_device
from conformance.run.settings import MOST_RANKS, Judged, Settings


def check(options: argparse.Namespace, arguments: Sequence[str]) -> JobReport:
    start, against = time.monotonic(), resolve(options.against, options.megatron)
    program = (against.llm or against.megatron).root / PROGRAM
    if not program.is_file():
        raise JobError(f"there is no {program} to run: give a checkout of {(against.llm or against.megatron).title}")
    wanted = "npu" if options.device == "auto" and find_spec("torch_npu") else options.device
    device = find_device(wanted, options.chip, options.require_hardware)
    most_ranks = min(options.max_ranks, len(device.cards) or MOST_RANKS, MOST_RANKS)
    settings = Settings(device=device, max_ranks=most_ranks, seed=options.seed)
    reading = read(arguments, options.world_size, most_ranks)
    if not against.llm and reading.job.options.mindspeed_llm_spec:
        raise JobError("the job's --spec is MindSpeed-LLM's: repeat --against with the path of that")

    command = _command(against, settings)
    report = _blank_report(reading, settings, against, command)
    print(describe_plan(report), end="\n\n", flush=True)
    known_notes = len(report.notes)
    with tempfile.TemporaryDirectory(prefix="mindspeed-job-") as scratch:
        _run(reading, report, settings, against, program, Path(scratch), command, options.time_limit)
        report.stand_ins = stand_ins_used(Path(scratch))
    report.seconds = time.monotonic() - start
    print(f"\n{describe_outcome(report, known_notes)}")
    return report


def _command(against: Against, settings: Settings) -> list[str]:
    command = ["mindspeed-verify", "job"]
    for checkout in filter(None, (against.mindspeed, against.llm)):
        command += ["--against", str(checkout.root)]
    command += ["--megatron", str(against.megatron.root), "--device", settings.device.kind]
    command += ["--chip", str(settings.device.chip)] if settings.device.emulated else []
    return [*command, "--seed", str(settings.seed)]


def _blank_report(reading: Reading, settings: Settings, against: Against, command: Sequence[str]) -> JobReport:
    job, smalls = reading.job, reading.small_jobs
    report = blank_report(job, reading.flags, Plan(smalls, smalls[0], smalls[0], reading.left_out), settings)
    mindspeed = against.mindspeed
    report.against = Judged(str(against), str(mindspeed.root), mindspeed.commit, str(against.megatron.root))
    report.commits = {each.title: each.commit for each in (against.mindspeed, against.llm, against.megatron) if each}
    report.features = words.features(reading.passed, reading.passed)
    for layout in report.layouts:
        layout.features = report.features
    sizes = ["--world-size", str(job.world_size), "--max-ranks", str(settings.max_ranks)]
    report.replay = shlex.join([*command, *sizes, "--", *words.words_of(reading.passed)])
    if job.dtype == "float32":
        report.notes.append("the job runs in fp32, and is held to the bounds of bf16")
    return report


def _run(
    reading: Reading,
    report: JobReport,
    settings: Settings,
    against: Against,
    path: Path,
    scratch: Path,
    command: Sequence[str],
    seconds: float,
) -> None:
    def environment(device: Device) -> dict[str, str]:
        return against.environment(scratch, {**os.environ, **environment_for(device)})

    with ExitStack() as stack:
        # multiprocessing hands this process's path to its children, in place of PYTHONPATH.
        stack.enter_context(mock.patch.object(sys, "path", [str(against.megatron.root), *sys.path]))
        program = stack.enter_context(closing(Program(path, settings.device, environment(settings.device), scratch)))
        # Stock runs on the CPU, so that it shares no kernel with what it judges.
        stack.enter_context(mock.patch.dict(os.environ, environment(Device())))
        from conformance.job.against.runner import Runner
        from conformance.job.against.trials import Trials
        from conformance.ranks import RankPool, Ranks
        from conformance.ranks.hosts import ThisHost
        from conformance.run.subject import Subject

        on_cpu, host = replace(settings, device=Device()), ThisHost(settings)
        stack.callback(host.release)
        pool = stack.enter_context(closing(RankPool(ThisHost(on_cpu))))

        def trials_of(small: Spec) -> Trials:
            stock = Ranks(pool, small.tp * small.dp // small.cp, Subject(on_cpu, settings.seed))
            return Trials(small, reading.passed, program, host, stock, scratch)

        Runner(reading, report, trials_of, partial(print, flush=True)).run(command, seconds)
