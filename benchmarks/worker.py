"""Measures rows in a process that the command has prepared: `python -m benchmarks.worker REQUEST FILE`."""

import json
import sys
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from benchmarks import machine, results
from benchmarks.bench import Bench
from benchmarks.results import BenchmarkError, RowResult, Setting
from benchmarks.rows import ROWS
from conformance.compare import Mismatch
from conformance.run.devices import Device
from conformance.run.settings import Settings
from conformance.run.subject import Subject


def measure(request: dict[str, Any], path: Path) -> None:
    device, threads, cores = Device(**request["device"]), request["threads"], machine.usable_cores()
    if device.kind == "npu":
        import torch_npu  # noqa: F401 - registers the device
    if device.kind == "cpu":
        machine.confine_to(cores[:threads])
    torch.set_num_threads(threads)
    # Megatron warns about each NVIDIA library that it does not find, and torch about the calls that Megatron makes.
    warnings.filterwarnings("ignore", module="megatron")
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch")
    setting = Setting(device.label, _hardware(device), threads, request["size"])
    done = []
    for name in request["rows"]:
        torch.manual_seed(0)
        bench = Bench(Subject(Settings(device=device)), threads, setting.size == "tiny", request["rounds"], cores)
        bench.timed_on = "cuda" if ROWS[name].for_cards else "cpu"
        import_module(f"benchmarks.rows.{name.replace('card-', 'card.').replace('-', '_')}").measure(bench)
        kernels = {"cpu": "numba", "npu": "torch-npu", "cuda": "triton"}[device.kind]
        versions = machine.versions(["torch", kernels, *ROWS[name].peers(device, setting.size).values()])
        done.append(RowResult(name, setting, request["command"], versions, bench.figures, bench.notes))
        results.save(path, done)


def _hardware(device: Device) -> str:
    if device.emulated:
        return f"chip {device.chip}"
    return machine.processor() if device.kind == "cpu" else str(getattr(torch, device.kind).get_device_name())


def main() -> int:
    try:
        measure(json.loads(sys.argv[1]), Path(sys.argv[2]))
    except Mismatch as mismatch:
        print(f"The contenders do not compute the same, so they were not timed: {mismatch}", file=sys.stderr)
        return 1
    except BenchmarkError as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
