"""What a run found, and the JSON file in which several runs add up."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median, quantiles
from typing import Any

FORMAT, VERSION = "mindspeed-benchmarks", 1
OURS = "ours"
TIME, SIZE, PEAK, GATHERED, SAVED = "time", "size", "peak memory", "gathered bytes", "saved bytes"
LAUNCHES, SYNCS = "kernel launches", "host synchronizations"


class BenchmarkError(Exception):
    """The run cannot start or go on. The message says what to do."""


@dataclass(frozen=True)
class Figure:
    """One quantity, of which less is better, for ours and for the others that did the same work."""

    case: str
    quantity: str
    # By contender, one for each round. Times are in seconds, and memory in bytes.
    samples: dict[str, list[float]]
    ours: str
    # The best of these is the baseline. Other contenders are only shown.
    peers: list[str]
    # The largest ratio that meets the target.
    at_most: float | None = None
    # Whether the ratio and the target are told upside down, as "so many times as fast".
    as_speedup: bool = False

    def typical(self, contender: str) -> float:
        return median(self.samples[contender])

    @property
    def baseline(self) -> str:
        return min(self.peers, key=self.typical)

    @property
    def ratios(self) -> list[float]:
        """Ours over the baseline, round by round, so that the machine's drift cancels. None where that is zero."""
        pairs = zip(self.samples[self.ours], self.samples[self.baseline], strict=True)
        return [ours / theirs for ours, theirs in pairs if theirs]

    @property
    def ratio(self) -> float | None:
        return median(self.ratios) if self.ratios else None

    @property
    def quartiles(self) -> tuple[float, float] | None:
        if len(self.ratios) < 2:
            return None
        low, _, high = quantiles(self.ratios, n=4, method="inclusive")
        return low, high

    @property
    def met(self) -> bool | None:
        return None if self.at_most is None or self.ratio is None else self.ratio <= self.at_most


@dataclass(frozen=True)
class Setting:
    """Figures of different settings stand in different tables."""

    device: str
    hardware: str
    threads: int
    size: str


@dataclass
class RowResult:
    row: str
    setting: Setting
    command: str
    versions: dict[str, str]
    figures: list[Figure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def merged(earlier: list[RowResult], later: list[RowResult]) -> list[RowResult]:
    """A row that was measured again in the same setting replaces its earlier result."""
    return list({(result.row, result.setting): result for result in (*earlier, *later)}.values())


def save(path: Path, results: list[RowResult]) -> None:
    document = {"format": FORMAT, "version": VERSION, "rows": [asdict(result) for result in results]}
    draft = path.with_name(f"{path.name}.partial")
    draft.write_text(json.dumps(document, indent=1), encoding="utf-8")
    draft.replace(path)


def load(path: Path) -> list[RowResult]:
    """Nothing, if there is no such file."""
    if not path.exists():
        return []
    try:
        document = json.loads(path.read_text(encoding="utf-8"))
        if (document["format"], document["version"]) != (FORMAT, VERSION):
            raise ValueError(f"it is {document['format']} version {document['version']}")
        return [_row_result(**row) for row in document["rows"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BenchmarkError(
            f"{path} is not {FORMAT} version {VERSION} ({error}): move it away, or choose another --out"
        ) from None


def _row_result(setting: dict[str, Any], figures: list[dict[str, Any]], **others: Any) -> RowResult:
    return RowResult(setting=Setting(**setting), figures=[Figure(**figure) for figure in figures], **others)
