"""Runs other programs on the emulated NPU."""

import json
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from conformance.emulator.cann import standins
from conformance.emulator.chips import CHIP_VARIABLE, CHIPS
from conformance.emulator.device.counters import REPORT_VARIABLE
from conformance.emulator.errors import EmulatorError
from conformance.system.foreground import run_to_end

_RACES_SHOWN, _LINES_SHOWN = 3, 10


def environment(chip: str) -> dict[str, str]:
    """This process's environment, plus what gives any new Python process, and its children, an emulated NPU."""
    if chip not in CHIPS:
        raise ValueError(f"chip must be one of {', '.join(CHIPS)}, not {chip!r}")
    site = str(standins.built() / "site")
    others = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder and folder != site]
    return {**os.environ, CHIP_VARIABLE: chip, "PYTHONPATH": os.pathsep.join([site, *others])}


def run_command(command: Sequence[str], chip: str) -> int:
    """Runs a command on the emulated NPU and prints a summary to stderr.

    Returns the command's exit code, as a shell would give it, or 1 if it succeeded although a race was found.
    """
    if not command:
        raise ValueError("command is empty")
    variables = {**environment(chip), **_keeping_hook(standins.built())}
    with tempfile.TemporaryDirectory(prefix="mindspeed-emulate-") as folder:
        try:
            code = run_to_end(command, {**variables, REPORT_VARIABLE: folder})
        except OSError as error:
            raise EmulatorError(f"Cannot run {command[0]!r}: {error.strerror}.") from error
        reports = sorted(Path(folder).glob("*.race"), key=lambda path: path.stat().st_mtime_ns)
        races = [path.read_text(encoding="utf-8") for path in reports]
        print(_summary(chip, Path(folder), races), file=sys.stderr)
    return 128 - code if code < 0 else code or int(bool(races))


def _keeping_hook(folder: Path) -> dict[str, str]:
    """The variables that keep the emulator in a child whose PYTHONPATH was replaced."""
    library = str(folder / f"lib{standins.HOOK_KEEPER}.so")
    if " " in library:  # LD_PRELOAD cannot quote.
        return {}
    preloaded = f"{os.environ.get('LD_PRELOAD', '')} {library}".lstrip()
    return {"LD_PRELOAD": preloaded, "MINDSPEED_EMULATOR_HOOK": str(folder / "site")}


def _summary(chip: str, folder: Path, races: list[str]) -> str:
    totals = [json.loads(path.read_text(encoding="utf-8")) for path in folder.glob("*.totals")]
    fallbacks, ai_cpu, waits = (_added(totals, kind) for kind in ("fallbacks", "ai_cpu", "waits"))
    names = f" ({', '.join(name for name, _ in fallbacks.most_common())})" if fallbacks else ""
    peak = max((each["peak_bytes"] for each in totals), default=0)
    rows = {
        "processes on the device": f"{len(totals)}",
        "kernel launches": f"{sum(each['launches'] for each in totals):,}",
        "CPU fallbacks": f"{fallbacks.total():,}{names}",
        "calls on the AI CPU": f"{ai_cpu.total():,}",
        "host synchronizations": f"{sum(each['host_syncs'] for each in totals):,}",
        "peak device memory": f"{peak / 2**20:,.2f} MiB (largest process)",
        "races": f"{len(races)}",
    }
    lines = [f"npu (emulated), chip {chip}: this says nothing of CANN's numerics or speed"]
    lines += [f"  {name:<25}{value}" for name, value in rows.items()]
    lines += [*_commonest("On the slow AI CPU", ai_cpu), *_commonest("The host waits", waits)]
    return "\n".join([*lines, *list(dict.fromkeys(races))[:_RACES_SHOWN]])


def _added(totals: list[dict[str, Any]], kind: str) -> Counter[str]:
    return sum((Counter(each[kind]) for each in totals), Counter())


def _commonest(title: str, calls: Counter[str]) -> list[str]:
    more = f", at the {_LINES_SHOWN} commonest of {len(calls)} places" if len(calls) > _LINES_SHOWN else ""
    return [f"{title}{more}:", *(f"{n:>9,}  {call}" for call, n in calls.most_common(_LINES_SHOWN))] if calls else []
