"""What a watch has checked on this rank, and what it never has."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

ROWS = (
    *("compress", "compress_activations", "split_master", "merge_master", "MasterAdamW"),
    *(f"{name}{part}" for name in ("grouped_mlp", "norm_linear", "norm") for part in ("", " gradients")),
    *("sync_params", "dense replicas", "expert replicas", "TP replicas"),
)


@dataclass
class Count:
    calls: int = 0
    checks: int = 0
    mismatches: int = 0
    # None while only bits were compared.
    worst_share_of_bound: float | None = None
    # By reason: the sampled calls that were left out, whole or in part.
    passed_over: Counter[str] = field(default_factory=Counter)


def describe(counts: Mapping[str, Count]) -> list[str]:
    lines = [f"{'':<22}{'calls':>10}{'checks':>8}{'mismatches':>12}  worst error / bound"]
    for name, count in counts.items():
        if count.calls:
            share = count.worst_share_of_bound
            worst = "NEVER CHECKED" if not count.checks else f"{share:.3g}" if share is not None else "bits compared"
            lines.append(f"{name:<22}{count.calls:>10}{count.checks:>8}{count.mismatches:>12}  {worst}")
            lines += [f"  passed over ({times}): {reason}" for reason, times in count.passed_over.items()]
    idle = [name for name, count in counts.items() if not count.calls]
    return [*lines, f"never ran here: {', '.join(idle)}"] if idle else lines
