"""`mindspeed-verify`: drives pytest over the contracts, or runs a command on the emulated NPU."""

import argparse
import os
import sys
import traceback
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path

from conformance import emulator
from conformance.against import AgainstError
from conformance.against import options as against
from conformance.report.stale import remove_stale_reports
from conformance.run.devices import DeviceError, environment_for, find_device
from conformance.run.settings import add_options, usage_problem
from conformance.system.foreground import run_to_end

_HERE = Path(__file__).parent
_BAD_USAGE = 2
# How pytest says that a contract failed, since 1 is also the status of a Python that raised.
_FAILING = 11
# Imported only when asked for, since they load torch.
_SUBCOMMANDS = {
    "job": "conformance.job.command",
    "compare": "conformance.recording.command",
    "replay": "conformance.live.command",
    "faults": "conformance.faults.command",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        if arguments[:1] == ["emulate"]:
            return _emulate(arguments[1:])
        remove_stale_reports(arguments)
        if arguments and arguments[0] in _SUBCOMMANDS:
            return int(import_module(_SUBCOMMANDS[arguments[0]]).main(arguments[1:]))
        return _verify(arguments)
    except KeyboardInterrupt:
        pass
    except (OSError, MemoryError) as error:
        print(f"mindspeed-verify: {str(error) or 'out of memory'}", file=sys.stderr)
    except Exception:  # noqa: BLE001 - Python's own status, 1, would be a verdict
        traceback.print_exc()
    return _BAD_USAGE


def _verify(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="mindspeed-verify",
        description="Judges an implementation of the features against their formulas.",
        epilog="Exit status: 0 conforms; 1 does not; 2 bad usage or environment, or no verdict. "
        f"Other commands, each with its own --help: {', '.join([*_SUBCOMMANDS, 'emulate'])}.",
        allow_abbrev=False,
    )
    add_options(parser.add_argument)
    against.add_options(parser)
    options = parser.parse_args(arguments)
    if problem := usage_problem(options) or against.usage_problem(options):
        parser.error(problem)
    if options.against:
        try:
            with against.prepared(arguments, options) as (words, environment):
                return _run_pytest(words, options.contract, workers="1", environment=environment)
        except AgainstError as error:
            parser.exit(_BAD_USAGE, f"mindspeed-verify: {error}\n")
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return _run_pytest(arguments, options.contract, workers="1" if options.contract else "auto")
    try:
        device = find_device(options.device, options.chip, options.require_hardware)
        os.environ.update(environment_for(device))
    except (DeviceError, emulator.EmulatorError) as error:
        parser.exit(_BAD_USAGE, f"mindspeed-verify: {error}\n")
    # This imports torch, which needs the environment above.
    from conformance.ranks.launch import run_launched

    return run_launched(device, lambda: _run_pytest([*arguments, "--launched-ranks"], options.contract, workers="1"))


def _run_pytest(
    arguments: list[str], contract: str | None, workers: str, environment: Mapping[str, str] = os.environ
) -> int:
    """Contracts run in workers even when there is one, so that a crash of the interpreter gets a verdict too."""
    command = [sys.executable, "-m", "pytest", "-c", str(_HERE / "verify.ini"), str(_source_of(contract)), "-q"]
    command += ["--disable-warnings", "-r", "N", "--numprocesses", workers, "--exit-with-verdict", *arguments]
    status = run_to_end([*command, f"--status-of-failing={_FAILING}"], _without_foreign_pytest_settings(environment))
    return {0: 0, _FAILING: 1}.get(status, _BAD_USAGE)


def _source_of(contract: str | None) -> Path:
    """The file or folder that holds it. The others would take seconds to import, and Megatron with them."""
    folder, name = _HERE / "contracts", (contract or "").partition("::")[0]
    return next((path for path in folder.rglob("*") if path == folder / name), folder)


def _without_foreign_pytest_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """Options and plugins meant for other projects could deselect contracts or rerun failures."""
    kept = {name: value for name, value in environment.items() if name not in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS")}
    return {**kept, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


def _emulate(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="mindspeed-verify emulate",
        usage="%(prog)s [-h] [--chip CHIP] -- COMMAND",
        description="Runs an unchanged torch_npu program, with its child processes, on the emulated NPU.",
        allow_abbrev=False,
    )
    parser.add_argument("--chip", choices=emulator.CHIPS, default="a2", help="default: %(default)s")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as: python train.py")
    options = parser.parse_args(arguments)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("name a command, as in: mindspeed-verify emulate -- python train.py")
    try:
        return emulator.run_command(command, options.chip)
    except emulator.EmulatorError as error:
        parser.exit(_BAD_USAGE, f"mindspeed-verify emulate: {error}\n")
