"""Accuracy and latency against size, where a study has several budgets."""

from collections import Counter
from collections.abc import Iterator

import pandas as pd

from cnnvit.analysis.claims import possible
from cnnvit.analysis.comparisons import compare
from cnnvit.analysis.findings import Findings
from cnnvit.analysis.intervals import mean_interval
from cnnvit.records.timings import setting
from cnnvit.report.blocks import Block, Plot, Prose, Table
from cnnvit.report.figures.scaling import against_size
from cnnvit.report.words import MEASURES, where


def _families(findings: Findings) -> dict[str, str]:
    """Each arch's line: its kind of model, numbered if a tier has several of that kind."""
    seen: Counter[tuple[str | None, str]] = Counter()
    found = {}
    for arch, runs in findings.evidence.records.items():
        key = findings.evidence.study.models[arch].tier, runs[0].job.spec.model
        seen[key] += 1
        found[arch] = key[1] + f" ({seen[key]})" * (seen[key] > 1)
    return found


def sizes(findings: Findings) -> Iterator[Block]:
    if not findings.tiers:
        return
    evidence, families = findings.evidence, _families(findings)
    measured = {"clean": evidence.archs, "noise": evidence.archs}
    if evidence.timed:
        measured["latency_ms"] = list(evidence.timed)
    samples = {m: {a: findings.sample(m, a) for a in archs} for m, archs in measured.items()}
    rows = []
    for measure, by_arch in samples.items():
        for arch, sample in by_arch.items():
            own = mean_interval(sample, *possible(evidence, measure))
            model = (
                evidence.label(arch),
                families[arch],
                evidence.records[arch][0].completion.params,
            )
            ends = (MEASURES[measure].scale * end for end in (own.estimate, own.low, own.high))
            rows.append([MEASURES[measure].title, *model, *ends])
    ends_shown = dict.fromkeys(("Mean", "Low", "High"), ".2f")
    table = pd.DataFrame(rows, columns=["Measure", "Model", "Kind", "Parameters", *ends_shown])
    yield Prose("Does the answer change with the budget?", "question")
    timed = f" Latency is {where(setting(evidence.timed))}." if evidence.timed else ""
    caption = f"Test images, with 95% intervals over seeds and images.{timed}"
    yield Plot("sizes", caption, against_size(table))

    if len(evidence.study.seeds) == 1:  # one has no spread to judge it by
        samples.pop("latency_ms", None)
    within = {
        (measure, tier): {arch: by_arch[arch] for arch in archs if arch in by_arch}
        for measure, by_arch in samples.items()
        for tier, archs in evidence.study.tiers.items()
    }
    gaps = [
        (
            MEASURES[found.measure].title.replace("%", "points"),
            *map(evidence.label, (found.leader, found.rival)),
            MEASURES[found.measure].span(found.interval),
            "tie" if found.is_tie else "holds",
        )
        for found in compare([(measure, own) for (measure, _), own in within.items()])
    ]
    header = ["Measure", "Leader", "Rival", "Gap (95% interval)", "Verdict"]
    caption = "Within each tier. Verdicts are Holm-corrected within this table."
    yield Table("tiers", caption, pd.DataFrame(gaps, columns=header))
    caption = "The figure's points, with their 95% intervals."
    yield Table("sizes", caption, table.drop(columns="Kind"), {"Parameters": ",", **ends_shown})
