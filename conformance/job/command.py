"""The command line of `mindspeed-verify job`."""

import argparse
import json
import os
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from unittest import mock

from conformance.against import AgainstError
from conformance.emulator import CHIPS, EmulatorError
from conformance.job.against import command as against
from conformance.job.errors import ImpossibleJob, JobError
from conformance.job.launch import read_launch
from conformance.job.plan import blank_report, job_of, make_plan, read_job
from conformance.job.report import PARTIAL, WHOLE, JobReport, PlanReport
from conformance.job.shell.unresolved import shown
from conformance.job.text import describe_outcome, describe_plan
from conformance.report.files import write_text
from conformance.report.model import CONFORMS, FAILS
from conformance.report.page import write_page
from conformance.run.devices import DeviceError, environment_for, find_device
from conformance.run.settings import MOST_RANKS, Settings, positive_integer, report_path

_BAD_USAGE = 2
_STATUS = {CONFORMS: 0, WHOLE: 0, FAILS: 1, PARTIAL: 3}
# Those that no training script has a flag of the same name for.
_OWN_OPTIONS = ("--json", "--html", "--max-ranks", "--chip", "--require-hardware", "--plan", "--against", "--megatron")


def main(arguments: Sequence[str]) -> int:
    """`arguments` are those after `job`."""
    options, words = _parse(list(arguments))
    try:
        report = (
            _plan(options, words) if options.plan else (against.check if options.against else _check)(options, words)
        )
    except (JobError, AgainstError, DeviceError, EmulatorError) as error:
        _complain(str(error))
        return _BAD_USAGE
    try:
        if options.json:
            write_text(options.json, json.dumps(report.as_document(), indent=2, allow_nan=False) + "\n")
        if options.html:
            write_page(report.as_document(), options.html)
    except OSError as error:
        _complain(f"cannot write the report: {error}")
        return _BAD_USAGE
    return _BAD_USAGE if report.refusals and report.verdict != FAILS else _STATUS.get(report.verdict, _BAD_USAGE)


def _complain(message: str) -> None:
    for line in message.splitlines():
        print(f"mindspeed-verify job: {line}", file=sys.stderr)


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        prog="mindspeed-verify job",
        usage="%(prog)s [options] -- MEGATRON_FLAGS",
        description="Shrinks a Megatron job to this machine and trains it against stock, through a save and resume. "
        "Among the flags, @FILE stands for those of a launch script or a file of flags. Nothing in it is executed. "
        "--against, however, runs the code at PATH.",
        epilog="Exit status: 0 conforms; 1 does not; 2 the job would not start, cannot be read, or nothing ran; "
        "3 only a part was checked.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--plan", action="store_true", help="only read and judge the flags; train nothing")
    add(
        "--against",
        action="append",
        metavar="PATH",
        help="judge this checkout or install of MindSpeed, on a card or the emulator. This RUNS the code at PATH. "
        "Repeat it for MindSpeed-LLM",
    )
    add("--megatron", metavar="PATH", help="with --against: a checkout of Megatron-LM, whose code is run too")
    add(
        "--time-limit",
        type=positive_integer,
        default=180,
        metavar="SECONDS",
        help="with --against: later layouts are left out to end in about this time (default: %(default)s)",
    )
    add("--world-size", type=positive_integer, metavar="N", help="of the real job (default: as its launcher says)")
    add("--device", choices=("auto", "cpu", "npu", "cuda"), default="auto", help="npu is emulated where CANN is absent")
    add("--chip", choices=CHIPS, help="the chip to emulate (default: a2)")
    add("--require-hardware", action="store_true", help="stop unless there is a real device")
    add("--max-ranks", type=positive_integer, default=MOST_RANKS, metavar="N", help="default and most: %(default)s")
    add("--seed", type=int, default=0, metavar="N", help="picks the weights and the tokens (default: 0)")
    add("--json", type=report_path, metavar="FILE", help="write the report as JSON")
    add("--html", type=report_path, metavar="FILE", help="write the report as one self-contained page")
    end = arguments.index("--") if "--" in arguments else len(arguments)
    options, others = parser.parse_known_args(arguments[:end])
    if strays := [word for word in others if not word.startswith("@")]:
        parser.error(f"{strays[0]} is no option of this command; Megatron's flags go after --")
    if late := [word for word in arguments[end:] if word.partition("=")[0] in _OWN_OPTIONS]:
        parser.error(f"{late[0]} is an option of this command, and goes before --")
    if options.json and options.json == options.html:
        parser.error("--json and --html need different files")
    if options.against and options.plan:
        parser.error("--plan reads the flags for mindspeed_npu; --against has to train")
    if options.megatron is not None and not options.against:
        parser.error("--megatron goes with --against")
    if options.plan and options.html:
        parser.error("--plan writes no --html; use --json")
    if not 0 <= options.seed < 2**31:
        parser.error("--seed must be from 0 to 2147483647")
    return options, [*others, *arguments[end + 1 :]]


def _plan(options: argparse.Namespace, words: list[str]) -> PlanReport:
    """A job that cannot be read or cannot run gets a report too, so that many can be counted."""
    found, most_ranks = PlanReport(), min(options.max_ranks, MOST_RANKS)
    try:
        launch = read_launch(words, os.environ)
        found.words = list(map(shown, launch.words))
        job, flags = job_of(launch, words, options.world_size)
    except JobError as error:
        _complain(str(error))
        found.refusals = str(error).splitlines()
        if isinstance(error, ImpossibleJob):
            found.starts, found.partial = False, error.partial
        return found
    report = blank_report(job, flags, make_plan(job, most_ranks), Settings(max_ranks=most_ranks))
    found = PlanReport(
        not report.refusals, report.partial, report.refusals, found.words, job.world_size, report.features, report.notes
    )
    print(f"{describe_plan(report, trains=False)}\n\n{found.headline}")
    return found


def _check(options: argparse.Namespace, words: list[str]) -> JobReport:
    start = time.monotonic()
    job, flags = read_job(words, options.world_size, os.environ)
    # These load torch, which must not look for a device here: this process only drives the ranks.
    with mock.patch.dict(os.environ, TORCH_DEVICE_BACKEND_AUTOLOAD="0"):
        from conformance.job.runner import Runner
        from conformance.ranks import RankPool
        from conformance.ranks.hosts import ThisHost
        from conformance.run.subject import Subject

    if not find_spec("megatron"):
        raise JobError('the check trains on megatron-core, which `pip install ".[megatron]"` brings')
    device = find_device(options.device, options.chip, options.require_hardware)
    most_ranks = min(options.max_ranks, len(device.cards) or MOST_RANKS, MOST_RANKS)
    settings = Settings(device=device, max_ranks=most_ranks, seed=options.seed)
    plan = make_plan(job, most_ranks)
    report = blank_report(job, flags, plan, settings)
    print(describe_plan(report), end="\n\n", flush=True)
    known_notes = len(report.notes)

    with mock.patch.dict(os.environ, environment_for(device)), closing(RankPool(ThisHost(settings))) as pool:
        runner = Runner(pool, Subject(settings, options.seed), partial(print, flush=True))
        runner.compile_kernels(plan)
        runner.train(plan, report)
        runner.measure(job, plan, report)
    report.seconds = time.monotonic() - start
    print(f"\n{describe_outcome(report, known_notes)}")
    return report
