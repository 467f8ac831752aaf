"""Published figures beside ours, and whether each holds."""

from dataclasses import dataclass, replace

import numpy as np

from cnnvit.analysis.evidence import Evidence
from cnnvit.analysis.findings import Findings
from cnnvit.analysis.intervals import Interval, Sample, difference, mean_interval, seed_sample
from cnnvit.analysis.robustness import class_accuracy
from cnnvit.records.formats import TimingRecord
from cnnvit.records.timings import setting
from cnnvit.study.publication import Claim

TIMED = ("score", "latency_part", "latency_ratio")


@dataclass(frozen=True)
class Check:
    claim: Claim
    ours: Interval | None  # None if this study cannot measure it
    timing: TimingRecord | None = None  # one of those that `ours` depends on
    is_run: bool = True  # whether the study has its models and its data

    @property
    def even(self) -> float:
        return 1.0 if self.claim.measure == "latency_ratio" else 0.0

    @property
    def direction(self) -> int:
        """1 if two models differ the published way, -1 if the other way, and 0 in a tie."""
        if self.ours is None or len(self.claim.models) == 1:
            return 0
        side = (self.ours.low > self.even) - (self.ours.high < self.even)
        unsized = np.inf if self.claim.order == "higher" else -np.inf
        return side if np.mean(self.claim.figure or unsized) > self.even else -side

    @property
    def verdict(self) -> str:
        if self.ours is None:
            return "not measured" if self.is_run else "not run"
        if not (figure := self.claim.figure):
            return "holds" if self.direction > 0 else "does not hold"
        if self.ours.low <= max(figure) and min(figure) <= self.ours.high:
            tied = len(self.claim.models) > 1 and not self.direction
            return "holds, but is a tie" if tied else "holds"
        return "holds in direction only" if self.direction > 0 else "does not hold"


def checks(findings: Findings, claims: tuple[Claim, ...]) -> list[Check]:
    """One for each claim. Where latency counts, one for each machine that timed the runs."""
    evidence, found = findings.evidence, []
    if findings.is_scaled:
        findings = replace(findings, as_published=True)
    runtime = evidence.study.selection.runtime
    timings = [t for t in map(setting, evidence.timings) if t.runtime == runtime]
    machines = {str(timing.hardware): timing for timing in reversed(timings)}
    under = {name: findings.under(runtime, name) for name in sorted(machines)}
    for claim in claims:
        if claim.data not in (None, evidence.dataset.name) or {*claim.models} - {*evidence.archs}:
            found.append(Check(claim, None, is_run=False))
        elif claim.measure in TIMED:
            each = [Check(claim, _ours(f, claim), machines[name]) for name, f in under.items()]
            found += each or [Check(claim, None)]
        else:
            found.append(Check(claim, _ours(findings, claim)))
    return found


def possible(evidence: Evidence, measure: str) -> tuple[float, float]:
    """The least and the most that one model can have."""
    if measure == "best_epoch":
        return 1, max(run.job.spec.recipe.epochs for run in evidence.all_records)
    most = {"clean": 1, "top5": 1, "noise": 1, "ece": 1, "brier": 2}
    return 0, (most | {"classes_at_zero": evidence.dataset.classes}).get(measure, np.inf)


def _ours(findings: Findings, claim: Claim) -> Interval | None:
    samples = [s for arch in claim.models if (s := _sample(findings, claim.measure, arch))]
    if len(samples) < len(claim.models):
        return None
    if rivals := samples[1:]:
        closest = max if claim.order == "higher" else min
        found = difference(samples[0], closest(rivals, key=lambda rival: rival.mean))
    elif claim.measure == "latency_ratio":  # a logarithm
        found = mean_interval(samples[0], least=-np.inf)
    else:
        found = mean_interval(samples[0], *possible(findings.evidence, claim.measure))
    if claim.measure == "latency_ratio":
        estimate, low, high = map(float, np.exp([found.estimate, found.low, found.high]))
        return replace(found, estimate=estimate, low=low, high=high)
    return found


def _sample(findings: Findings, measure: str, arch: str) -> Sample | None:
    evidence, criteria = findings.evidence, findings.choice.weights.keys()
    parts = {
        "score": criteria,
        "latency_part": criteria & {"latency"},
        "other_parts": criteria - {"latency"},
    }
    if measure in parts:
        scored = arch in findings.choice.ranking and parts[measure]
        return findings.score_sample(arch, parts[measure]) if scored else None
    if measure == "latency_ratio":
        return seed_sample(np.log(evidence.latency_ms(arch))) if arch in evidence.timed else None
    if measure == "best_epoch":
        return seed_sample([run.completion.best_epoch for run in evidence.records[arch]])
    if measure == "classes_at_zero":
        return seed_sample((class_accuracy(evidence, arch, "noise") == 0).sum(axis=1))
    return findings.sample(measure, arch)
