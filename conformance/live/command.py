"""`mindspeed-verify replay`: judges a case that `conformance.watch` saved, on another device or implementation."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING
from unittest import mock

from conformance.emulator import CHIPS, EmulatorError
from conformance.report.terminal import printable
from conformance.run.devices import Device, DeviceError, environment_for, find_device
from conformance.run.implementations import absent_names
from conformance.run.settings import OURS, Settings, positive_integer

if TYPE_CHECKING:
    from conformance.live.case import Case
    from conformance.live.verdict import Verdict

_NAME = "mindspeed-verify replay"
_TIMEOUT_SECONDS = 1800


def main(arguments: Sequence[str]) -> int:
    options = _parse(arguments)
    # These load torch, which must not look for a device here: this process only drives the ranks.
    with mock.patch.dict(os.environ, TORCH_DEVICE_BACKEND_AUTOLOAD="0"):
        from conformance.live.case import Case, CaseError
        from conformance.live.replay import judge_recorded, operator_of, require_replayable
    try:
        case = Case.read(options.file)
        recorded, needs = judge_recorded(case), operator_of(case).needs
        device = find_device(options.device, options.chip, options.require_hardware)
        # As for the gate, a module in the current folder can be named.
        sys.path.insert(0, os.getcwd())
        lacking = absent_names(options.impl, environment_for(device), options.timeout)
        if absent := [name for name in lacking if name in needs]:
            raise ImportError(f"--impl {options.impl} lacks {', '.join(absent)}, which this case needs")
        origin = {name: printable(case.origin.get(name, "?")) for name in ("rank", "step", "module", "device")}
        print(case.operator, "from rank {rank}, step {step}, {module}".format(**origin))
        print(_describe(f"as recorded on {origin['device']}", [recorded]), flush=True)
        if not needs:
            print("Replicas are compared, not computed, so the recorded verdict stands.")
            return int(bool(recorded.mismatches))
        require_replayable(case)
        verdicts = _replay(case, device, options)
    except CaseError as error:
        print(f"{_NAME}: {options.file}: {error}", file=sys.stderr)
        return 2
    except (DeviceError, EmulatorError, ImportError) as error:
        print(f"{_NAME}: {error}", file=sys.stderr)
        return 2
    unquantized = ", without 8-bit floats" if case.settings.get("quantized") else ""
    print(_describe(f"{options.impl} on {device.label}{unquantized}", verdicts))
    return int(any(verdict.mismatches for verdict in verdicts))


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog=_NAME,
        description="Runs the call in a case that conformance.watch saved, and judges it against the formula.",
        epilog="Exit status: 0 the replay conforms; 1 it does not; 2 bad usage, file or environment.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("file", type=Path, metavar="FILE")
    add("--device", choices=("auto", "cpu", "npu", "cuda"), default="auto", help="npu is emulated where CANN is absent")
    add("--chip", choices=CHIPS, help="the chip to emulate (default: a2)")
    add("--require-hardware", action="store_true", help="stop unless there is a real device")
    add("--impl", default=OURS, metavar="MODULE", help="the module to judge (default: %(default)s)")
    hang = "a longer replay is a hang (default: %(default)s)"
    add("--timeout", type=positive_integer, default=_TIMEOUT_SECONDS, metavar="SECONDS", help=hang)
    return parser.parse_args(arguments)


def _replay(case: Case, device: Device, options: argparse.Namespace) -> list[Verdict]:
    """In processes of their own, so that a crash or a hang gets a verdict too."""
    from conformance.live.replay import judge_replayed, operator_of
    from conformance.live.verdict import Verdict
    from conformance.ranks import RankFailure, RankPool, Ranks
    from conformance.ranks.hosts import ThisHost
    from conformance.run.subject import Subject

    settings, size = Settings(options.impl, device, timeout=options.timeout), operator_of(case).ranks(case)
    if device.cards and len(device.cards) < size:
        raise DeviceError(f"this case needs {size} cards, and {len(device.cards)} are visible")
    with mock.patch.dict(os.environ, environment_for(device)), closing(RankPool(ThisHost(settings))) as pool:
        try:
            return Ranks(pool, size, Subject(settings)).run(judge_replayed, case)
        except RankFailure as failure:
            return [Verdict(mismatches=[str(failure)])]


def _describe(who: str, verdicts: Sequence[Verdict]) -> str:
    if mismatches := [mismatch for verdict in verdicts for mismatch in verdict.mismatches]:
        return "\n  ".join([f"{who}: MISMATCH", *mismatches])
    shares = [verdict.worst_share_of_bound for verdict in verdicts if verdict.worst_share_of_bound is not None]
    return f"{who}: conforms ({f'worst error / bound {max(shares):.3g}' if shares else 'identical bits'})"
