"""`mindspeed-verify faults`."""

import argparse
import difflib
import json
import random
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec

from conformance import emulator
from conformance.faults import report
from conformance.faults.catalog import FAULTS
from conformance.faults.fault import Fault
from conformance.faults.forking import warm_server
from conformance.faults.scoring import CAUGHT, MISSED, NOT_RUN, Outcome, Terms, attempt, confirmed
from conformance.report.files import write_text
from conformance.report.page import write_page
from conformance.run.devices import Device, DeviceError, find_device
from conformance.run.settings import FEATURES, positive_integer, report_path


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.json and options.json == options.html:
        parser.error("--json and --html need different files")
    faults = _chosen(options)
    if not faults:
        parser.error("no fault fits --only, --device and --fault together")
    if options.list:
        print("\n".join(f"{fault.name} ({fault.feature}): {fault.symptom}" for fault in faults))
        return 0

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up, as after Ctrl-C
    terms, started = Terms(options.seed, not options.no_hints, options.shrink, options.timeout), time.monotonic()
    outcomes: list[Outcome] = []
    for place in sorted({(fault.emulated, fault.interpreted) for fault in faults}):
        outcomes += _try_all([fault for fault in faults if (fault.emulated, fault.interpreted) == place], terms)
    named = {name for fault in faults for name in (fault.name, fault.feature)} & {*options.fault, *options.only}
    document = report.as_document(outcomes, terms, time.monotonic() - started, named)
    print(f"\n{document['headline']}")
    if options.json:
        write_text(options.json, json.dumps(document, indent=2) + "\n")
    if options.html:
        write_page(document, options.html)
    return {CAUGHT: 0, MISSED: 1}.get(document["verdict"], 2)


def _try_all(faults: Sequence[Fault], terms: Terms) -> list[Outcome]:
    """The faults all need the same kind of process."""
    with ExitStack() as stack:
        try:
            device = _emulated_device() if faults[0].emulated else Device()
            stack.enter_context(warm_server(device, _interpreter_settings() if faults[0].interpreted else {}))
        except (DeviceError, emulator.EmulatorError) as error:
            return [_shown(Outcome(fault, NOT_RUN, reason=str(error))) for fault in faults]
        attempts = [_shown(attempt(fault, device, terms)) for fault in faults]
        if any(outcome.catch for outcome in attempts):
            print("Confirming that those contracts pass without the faults.", flush=True)
        outcomes = confirmed(attempts, device, terms)
    return [after if after is before else _shown(after) for before, after in zip(attempts, outcomes, strict=True)]


def _emulated_device() -> Device:
    if emulator.cann_installed():
        raise DeviceError("it needs the emulator, which does not run where CANN is installed")
    return find_device("npu", "a2")


def _interpreter_settings() -> dict[str, str]:
    if not find_spec("triton"):
        raise DeviceError("it needs Triton's interpreter: install triton")
    return {"MINDSPEED_TRITON": "interpret", "TRITON_INTERPRET": "1"}


def _shown(outcome: Outcome) -> Outcome:
    print(report.describe(outcome), flush=True)
    return outcome


def _chosen(options: argparse.Namespace) -> list[Fault]:
    faults = [
        fault
        for fault in FAULTS
        if (not options.only or fault.feature in options.only)
        and (not options.fault or fault.name in options.fault)
        and options.device in (None, "npu" if fault.emulated else "cpu")
    ]
    if options.sample and options.sample < len(faults):
        return sorted(random.Random(options.seed).sample(faults, options.sample), key=faults.index)
    return faults


def _fault_name(text: str) -> str:
    names = [fault.name for fault in FAULTS]
    if text not in names:
        advice = "".join(f"; did you mean {name}?" for name in difflib.get_close_matches(text, names, 1))
        raise argparse.ArgumentTypeError(f"{text!r} is not among the faults that --list prints{advice}")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mindspeed-verify faults",
        description="Plants known faults in mindspeed_npu, one at a time, and shows which contract catches each.",
        epilog="Exit status: 0 all that ran were caught; 1 one was missed; 2 bad usage, an invalid trial, or none ran.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--list", action="store_true", help="name the faults, and run nothing")
    add(
        "--only",
        action="append",
        default=[],
        choices=FEATURES,
        metavar="FEATURE",
        help=f"any of: {', '.join(FEATURES)}",
    )
    add("--fault", action="append", default=[], type=_fault_name, metavar="NAME", help="this fault; may be repeated")
    add("--device", choices=("cpu", "npu"), help="only the faults for the CPU, or those for the emulated NPU")
    add("--sample", type=positive_integer, metavar="N", help="that many faults, picked by --seed")
    add("--seed", type=int, default=0, metavar="N", help="also picks the random cases (default: 0)")
    add("--no-hints", action="store_true", help="keep the gate's own order of contracts")
    add("--shrink", type=positive_integer, default=5, metavar="SECONDS", help="for each failing case (default: 5)")
    add("--timeout", type=positive_integer, default=30, metavar="SECONDS", help="for a planted hang (default: 30)")
    add("--json", type=report_path, metavar="FILE", help="write the report as JSON")
    add("--html", type=report_path, metavar="FILE", help="write the report as one self-contained page")
    return parser
