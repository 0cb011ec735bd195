"""The options of a run, which `pytest` and `mindspeed-verify` share."""

from __future__ import annotations

import argparse
import json
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from conformance.emulator import CHIPS
from conformance.run.devices import Device

OURS = "mindspeed_npu"
# The operators of the MindSpeed that --against names, and the variable in which the command describes that.
THEIRS, JUDGED_VARIABLE = "conformance.probes.operators", "MINDSPEED_VERIFY_JUDGED"
# What saves memory and time in any model. The rest say what a model computes.
SAVING_FEATURES = ("compression", "master-weights", "experts", "norm-linear", "param-sync")
FEATURES = (*SAVING_FEATURES, "attention", "models")
DEPTHS = ("quick", "default", "deep")
MOST_RANKS = 8
# Our first cases compile kernels, on up to eight ranks at once, and --deep has single cases that take minutes.
_HANG_SECONDS = {"ours": 240.0, "theirs": 60.0, "deep": 7200.0}


@dataclass(frozen=True)
class Judged:
    """What --against and --megatron name."""

    label: str
    mindspeed: str
    commit: str | None
    megatron: str


@dataclass(frozen=True)
class Settings:
    impl: str = OURS
    device: Device = field(default_factory=Device)
    depth: str = "default"
    features: tuple[str, ...] = FEATURES
    max_ranks: int = MOST_RANKS
    seed: int = 0
    contract: str | None = None
    replay_token: str | None = None
    timeout: float | None = None
    # The public names that `impl` lacks.
    absent: tuple[str, ...] = ()
    # The features that --only named. Without a verdict on each of them, the run has none.
    required: tuple[str, ...] = ()
    against: Judged | None = None

    @classmethod
    def from_options(cls, options: argparse.Namespace, device: Device, absent: Sequence[str]) -> Settings:
        against = Judged(**json.loads(os.environ[JUDGED_VARIABLE])) if options.impl == THEIRS else None
        features = SAVING_FEATURES if against else FEATURES
        return cls(
            impl=options.impl,
            device=device,
            depth="quick" if options.quick else "deep" if options.deep else "default",
            features=tuple(feature for feature in features if not options.only or feature in options.only),
            max_ranks=options.max_ranks,
            seed=options.seed,
            contract=options.contract,
            replay_token=options.case,
            timeout=options.timeout,
            absent=tuple(absent),
            required=tuple(options.only or ()),
            against=against,
        )

    @property
    def name(self) -> str:
        return self.against.label if self.against else self.impl

    @property
    def hang_seconds(self) -> float:
        """How long one case may take."""
        whose = "ours" if self.impl in (OURS, THEIRS) else "theirs"
        return self.timeout or _HANG_SECONDS["deep" if self.depth == "deep" else whose]

    def replay_command(self, contract: str, replay_token: str | None) -> str:
        """The command that runs one contract again as this run did, on one case if there is a token."""
        words = ["mindspeed-verify", "--device", self.device.kind, "--seed", str(self.seed), "--contract", contract]
        words += [] if self.depth == "default" else [f"--{self.depth}"]
        words += [] if self.impl in (OURS, THEIRS) else ["--impl", self.impl]
        words += ["--against", self.against.mindspeed, "--megatron", self.against.megatron] if self.against else []
        words += ["--chip", str(self.device.chip)] if self.device.emulated else []
        words += ["--timeout", f"{self.timeout:g}"] if self.timeout else []
        words += [f"--case={replay_token}"] if replay_token else []
        return shlex.join(words)


def add_options(add: Callable[..., object]) -> None:
    """Declares the options through argparse's `add_argument` or pytest's `addoption`."""
    add("--quick", action="store_true", help="fewer cases and layouts")
    add("--deep", action="store_true", help="exhaustive patterns and long searches")
    add("--device", choices=("auto", "cpu", "npu", "cuda"), default="auto", help="npu is emulated where CANN is absent")
    add("--chip", choices=CHIPS, help="the chip to emulate (default: a2)")
    add("--require-hardware", action="store_true", help="stop unless there is a real device")
    add("--impl", default=OURS, metavar="MODULE", help="the module to judge (default: %(default)s)")
    add("--only", action="append", choices=FEATURES, metavar="FEATURE", help=f"any of: {', '.join(FEATURES)}")
    add("--max-ranks", type=positive_integer, default=MOST_RANKS, metavar="N", help="leave out larger layouts")
    add("--seed", type=int, default=0, metavar="N", help="picks the random cases (default: 0)")
    add(
        "--timeout",
        type=positive_integer,
        metavar="SECONDS",
        help="a longer case is a hang (default: 240; --impl: 60)",
    )
    add("--json", type=report_path, metavar="FILE", help="write the report as JSON")
    add("--junit", type=report_path, metavar="FILE", help="write the report as JUnit XML")
    add("--html", type=report_path, metavar="FILE", help="write the report as one self-contained page")
    add("--contract", metavar="NAME", help="run one contract, or one file or folder of them")
    add("--case", metavar="TOKEN", help="with --contract: run only the case that a failure printed")


def usage_problem(options: argparse.Namespace) -> str | None:
    if options.quick and options.deep:
        return "--quick and --deep exclude each other"
    if options.case and not options.contract:
        return "--case needs the --contract that printed it"
    reports = [path for path in (options.json, options.junit, options.html) if path]
    if len(set(reports)) < len(reports):
        return "--json, --junit and --html need different files"
    return None


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def report_path(text: str) -> Path:
    """Refuses now what would otherwise fail after the whole run."""
    path = Path(text).absolute()
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is a folder")
    if not next(parent for parent in path.parents if parent.exists()).is_dir():
        raise argparse.ArgumentTypeError(f"{text} lies inside a file")
    return path
