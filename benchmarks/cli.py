"""`python -m benchmarks`. This process imports no torch: each row gets a new one, with the allocator set."""

import argparse
import json
import shlex
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from benchmarks import machine, page, results, table
from benchmarks.results import BenchmarkError, RowResult
from benchmarks.rows import ROWS
from conformance.emulator import CHIPS, EmulatorError
from conformance.run.devices import Device, DeviceError, find_device
from conformance.run.settings import positive_integer
from conformance.system.foreground import run_to_end

_EPILOG = """Exit status: 0 if every row was measured, whether or not it met its target; 1 if contenders disagreed or a
row crashed; 2 for bad usage or a missing package."""


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return _run(options)
    except (BenchmarkError, DeviceError, EmulatorError, OSError) as error:
        print(f"python -m benchmarks: {error}", file=sys.stderr)
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Measures the optimized side beside its peers.", epilog=_EPILOG
    )
    add = parser.add_argument
    extras = ", ".join(name for name, row in ROWS.items() if not row.by_default)
    add(
        "--only",
        action="extend",
        nargs="+",
        choices=list(ROWS),
        metavar="ROW",
        help=f"any of: {', '.join(ROWS)} (default: on a card, card-*; on the emulator, step; else all but those and "
        f"{extras})",
    )
    add("--device", choices=("cpu", "npu", "cuda"), default="cpu", help="npu is emulated where CANN is absent")
    add("--chip", choices=CHIPS, help="the chip to emulate (default: a2)")
    add("--threads", type=positive_integer, default=1, metavar="N", help="threads and cores of each side (default: 1)")
    add("--rounds", type=positive_integer, metavar="N", help="turns of each contender (default: by row)")
    add("--size", choices=("full", "tiny"), default="full", help="tiny only shows that the rows run")
    add("--out", type=Path, default=Path("build/benchmarks"), metavar="FOLDER", help="default: %(default)s")
    add("--page", type=Path, metavar="FILE", help="measure nothing, and put what FOLDER holds into this Markdown page")
    return parser


def _run(options: argparse.Namespace) -> int:
    path = options.out / "results.json"
    # Refuses a foreign file now, and not after the first row.
    earlier = results.load(path)
    _require({"matplotlib": "matplotlib"}, "the chart")
    if options.page:
        if not earlier:
            raise BenchmarkError(f"{path} holds no results: measure first, or name their folder with --out")
        page.update(options.page, earlier)
        return 0

    device = find_device(options.device, options.chip)
    rows = _chosen_rows(options, device)
    options.out.mkdir(parents=True, exist_ok=True)
    status = 0
    # A process for each row keeps one row's heap and patches from the next. Tiny rows only pay for its start.
    for batch in [rows] if options.size == "tiny" else [[row] for row in rows]:
        print(f"Measuring {', '.join(batch)} ...", file=sys.stderr, flush=True)
        code, found = _measure(batch, options, device)
        if found:
            print(table.markdown(found), flush=True)
            results.save(path, results.merged(results.load(path), found))
        if code in (130, -2, -15):
            return 130
        if code:
            missing = batch[len(found) :] or batch
            print(f"Not measured: {', '.join(missing)} (exit status {code})", file=sys.stderr)
            status = max(status, 2 if code == 2 else 1)
    if everything := results.load(path):
        page.write(options.out / "results.md", everything)
        print(f"Wrote results.json, results.md and results.png in {options.out}", file=sys.stderr)
    return status


def _chosen_rows(options: argparse.Namespace, device: Device) -> list[str]:
    usual = [name for name, row in ROWS.items() if row.by_default and row.for_cards == device.is_hardware]
    default = ["step"] if device.emulated else usual
    rows = [name for name in ROWS if name in (options.only or default)]
    if options.threads > len(cores := machine.usable_cores()):
        raise BenchmarkError(f"--threads is {options.threads}, but this process may use only {len(cores)} CPUs")
    for name in rows:
        _require(ROWS[name].peers(device, options.size), f"the row {name}")
    return rows


def _require(distributions: dict[str, str], user: str) -> None:
    if missing := [distribution for module, distribution in distributions.items() if not find_spec(module)]:
        raise BenchmarkError(f"{user} needs {' and '.join(missing)}: run pip install '.[benchmarks]' in the checkout")


def _measure(rows: list[str], options: argparse.Namespace, device: Device) -> tuple[int, list[RowResult]]:
    request = {name: getattr(options, name) for name in ("threads", "rounds", "size")}
    request |= {"rows": rows, "device": asdict(device), "command": _command(options)}
    with tempfile.TemporaryDirectory(prefix="mindspeed-benchmarks-") as folder:
        path = Path(folder, "results.json")
        command = [sys.executable, "-m", "benchmarks.worker", json.dumps(request), str(path)]
        return run_to_end(command, machine.environment(device, options.threads)), results.load(path)


def _command(options: argparse.Namespace) -> str:
    """What repeats this run, without the paths of this machine."""
    words = ["python", "-m", "benchmarks", *(["--only", *options.only] if options.only else [])]
    for name in ("device", "chip", "threads", "rounds", "size"):
        if (value := getattr(options, name)) != _parser().get_default(name):
            words += [f"--{name}", str(value)]
    return shlex.join(words)
