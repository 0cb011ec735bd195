"""What the check of a job found. `as_document` is the JSON that docs/internals/formats.md specifies."""

from dataclasses import asdict, dataclass, field
from typing import Any

from conformance.against.finding import Finding
from conformance.locate import Difference
from conformance.report.files import versions
from conformance.report.model import CONFORMS, FAILS, NOT_RUN
from conformance.run.devices import Device
from conformance.run.settings import Judged

FORMAT_VERSION = 1
WHOLE, PARTIAL = "whole", "partial"


@dataclass(frozen=True)
class Unmodelled:
    flag: str
    changes_computation: bool
    reason: str
    suggestion: str | None = None


@dataclass(frozen=True)
class FlagList:
    modelled: list[str]
    passed_over: list[str]
    not_modelled: list[Unmodelled]


@dataclass(frozen=True)
class Shrunk:
    what: str
    full: str
    small: str


@dataclass
class LayoutResult:
    name: str
    ranks: int
    features: list[str]
    shrunk: list[Shrunk]
    verdict: str = NOT_RUN
    # None where only bits were compared.
    worst_share_of_bound: float | None = None
    routing_flips: int = 0
    resumed_after_step: int | None = None
    checkpoint_format: str | None = None
    # Of "job" and of "stock", each step's from the same weights. None stands for a loss that is not finite.
    losses: dict[str, list[float | None]] = field(default_factory=dict)
    mismatch: Difference | None = None
    # Why it did not run.
    message: str | None = None


@dataclass(frozen=True)
class Saving:
    """Bytes on an average rank: of the small model without and with the feature alone, and saved at full size."""

    feature: str
    what: str
    layout: str
    baseline: int
    measured: int
    estimated_saving_at_full_size: int | None


@dataclass
class JobReport:
    device: Device
    seed: int
    world_size: int
    features: list[str]
    flags: FlagList
    layouts: list[LayoutResult]
    # What the job computes and the check does not.
    partial: list[str]
    # Why the real job would stop at start-up.
    refusals: list[str]
    notes: list[str]
    replay: str
    savings: list[Saving] = field(default_factory=list)
    seconds: float = 0.0
    # The rest is for --against: what was judged, each checkout's commit, and the extensions that ours stood in for.
    against: Judged | None = None
    commits: dict[str, str | None] = field(default_factory=dict)
    stand_ins: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    # Differences that are within the bounds.
    rounding: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        verdicts = {layout.verdict for layout in self.layouts}
        if self.against and verdicts == {CONFORMS, NOT_RUN}:
            return PARTIAL
        if verdicts != {CONFORMS}:
            return FAILS if FAILS in verdicts else NOT_RUN
        return PARTIAL if self.partial else CONFORMS

    @property
    def headline(self) -> str:
        where = f"on {self.device.label}" + (f", under {self.against.label}" if self.against else "")
        if mismatch := next((layout.mismatch for layout in self.layouts if layout.mismatch), None):
            count = f" Findings: {len(self.findings)}." if self.findings else ""
            return f"The job DOES NOT CONFORM {where}: it fails at {mismatch.place or 'an unknown place'}.{count}"
        if self.verdict == NOT_RUN and self.against:
            return f"No verdict {where}: {next(layout.message for layout in self.layouts if layout.message)}"
        if self.verdict == NOT_RUN:
            return f"No verdict {where}: stock Megatron itself cannot train the small job."
        if self.verdict == PARTIAL:
            start = "The job would not start, and the" if self.refusals else "The"
            return f"{start} verdict is partial {where}: what was checked conforms, without {'; '.join(self.partial)}."
        return f"The job conforms {where}: shrunk, it trains as stock Megatron does, through a save and resume."

    def as_document(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "kind": "job",
            "verdict": self.verdict,
            "headline": self.headline,
            "starts": not self.refusals,
            **asdict(self),
            "device": self.device.label,
            "chip": self.device.chip,
            "seconds": round(self.seconds, 3),
            "versions": versions(),
        }


@dataclass
class PlanReport:
    """What `--plan` finds from the flags alone."""

    # None if the job cannot be read.
    starts: bool | None = None
    partial: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    words: list[str] = field(default_factory=list)
    world_size: int | None = None
    features: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        return WHOLE if self.starts and not self.partial else PARTIAL

    @property
    def headline(self) -> str:
        start = "The job would start" if self.starts else "The job would not start"
        left_out = f"the check would be partial, without {'; '.join(self.partial)}"
        return f"{start}, and {left_out if self.partial else 'the check would judge it whole'}. Nothing was trained."

    def as_document(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "kind": "job plan", "verdict": self.verdict, **asdict(self)}
