"""What a run found, by contract and by feature."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from conformance.against.finding import Finding
from conformance.run.evidence import Evidence, Saving
from conformance.run.settings import Settings

CONFORMS, FAILS, ABSENT, NOT_RUN, UNSUPPORTED = "conforms", "fails", "absent", "not run", "unsupported"


@dataclass
class ContractResult:
    name: str
    features: list[str]
    # The public names that it covers.
    names: list[str]
    ranks: int
    verdict: str = NOT_RUN
    seconds: float = 0.0
    evidence: Evidence = field(default_factory=Evidence)
    # The failure, or why the contract did not run.
    message: str | None = None
    replay: str | None = None


@dataclass(frozen=True)
class FeatureResult:
    name: str
    verdict: str
    contracts_run: int
    contracts_not_run: int
    # The public names that the verdict does not speak for, because the module lacks them or their counterparts, or
    # supports no call of them.
    names_not_judged: list[str]
    cases: int
    worst_share_of_bound: float | None
    # For each quantity, the least that any contract saved.
    savings: list[Saving]
    counts: dict[str, int]
    unsupported: dict[str, int]

    @classmethod
    def of(cls, name: str, contracts: list[ContractResult]) -> FeatureResult:
        contracts = [contract for contract in contracts if name in contract.features]
        total = Evidence()
        for contract in contracts:
            total.absorb(contract.evidence)
        by_share = sorted((saving for saving in total.savings if saving.feature == name), key=lambda s: s.share)
        least_saved = {saving.what: saving for saving in by_share}
        run = [contract for contract in contracts if contract.verdict in (CONFORMS, FAILS)]
        lacking = [contract for contract in contracts if contract.verdict == ABSENT]
        # Refusing bad arguments and passing empty ones on says nothing of an operator that was never seen to compute.
        unseen = set(total.calls) - {
            each for contract in run for each, calls in contract.evidence.calls.items() if calls
        }
        telling = [
            replace(c, verdict=UNSUPPORTED) if c.verdict == CONFORMS and unseen.intersection(c.names) else c
            for c in contracts
        ]
        return cls(
            name=name,
            verdict=_feature_verdict(name, telling),
            contracts_run=len(run),
            contracts_not_run=len(contracts) - len(run),
            names_not_judged=sorted((_names(lacking) - _names(run)) | unseen),
            cases=total.cases,
            worst_share_of_bound=total.worst_share_of_bound,
            savings=[least_saved[what] for what in sorted(least_saved)],
            counts=total.counts,
            unsupported=total.unsupported,
        )


@dataclass(frozen=True)
class Report:
    settings: Settings
    contracts: list[ContractResult]
    seconds: float
    # Why the run did not come to its end, if so. What it left out might have failed.
    incomplete: str | None = None
    # Under --against: the causes of the failures, and our stand-ins for MindSpeed's compiled code that were called.
    findings: list[Finding] = field(default_factory=list)
    stand_ins: list[str] = field(default_factory=list)

    @property
    def features(self) -> list[FeatureResult]:
        return [FeatureResult.of(name, self.contracts) for name in self.settings.features]

    @property
    def unanswered(self) -> list[FeatureResult]:
        """The features that --only named, and that were not judged."""
        return [f for f in self.features if f.name in self.settings.required and f.verdict not in (CONFORMS, FAILS)]

    @property
    def verdict(self) -> str:
        verdict = combined_verdict([feature.verdict for feature in self.features])
        is_whole = not (self.incomplete or self.unanswered)
        return verdict if verdict == FAILS or (verdict == CONFORMS and is_whole) else NOT_RUN


def _feature_verdict(name: str, contracts: list[ContractResult]) -> str:
    """Any contract can fail a feature. It conforms only by its own, and a sync only where something was gathered."""
    verdicts = [contract.verdict for contract in contracts]
    own = [c.verdict for c in contracts if c.features == [name] and (name != "param-sync" or c.ranks > 1)]
    # --contract may have selected none of those.
    return combined_verdict(own if own and FAILS not in verdicts else verdicts)


def combined_verdict(verdicts: list[str]) -> str:
    return next(
        (verdict for verdict in (FAILS, CONFORMS, NOT_RUN, UNSUPPORTED, ABSENT) if verdict in verdicts), NOT_RUN
    )


def _names(contracts: list[ContractResult]) -> set[str]:
    return {name for contract in contracts for name in contract.names}
