"""What explore.ipynb redraws when a control moves."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from cnnvit.analysis.findings import Findings
from cnnvit.report.blocks import Block, Plot, Prose
from cnnvit.report.figures.curves import lines
from cnnvit.report.sections.choice import standings
from cnnvit.report.verdict import cautions, stated
from cnnvit.study.schema import Selection
from cnnvit.study.stages import SEVERITIES, family_condition, sigma_condition

SWEEP = "noise sweep"


def what_if(findings: Findings, rule: Selection) -> Iterator[Block]:
    """`rule` differs from the study's in its weights and limits alone."""
    changed = findings.what_if(rule)
    yield from stated(changed)
    yield from cautions(changed)
    yield from standings(changed)


def one_class(findings: Findings, label: int | None, corruption: str) -> Iterator[Block]:
    """`label` is a class index, or None for all; `corruption` is a family, or the sweep."""
    evidence = findings.evidence
    levels: dict[float, str] = {s: family_condition(corruption, s) for s in SEVERITIES}
    if corruption == SWEEP:
        levels = {s: sigma_condition(s) for s in sorted(evidence.study.evaluation.sweep)}
    labels = evidence.labels["test", next(iter(levels.values()))]
    chosen = np.full(len(labels), True) if label is None else labels == label
    name = "all classes" if label is None else evidence.data.classes[label]
    if not chosen.any():
        yield Prose(f"No image of {name} is among the {len(labels):,} that were corrupted.")
        return
    means = {
        evidence.label(arch): [
            100 * evidence.scores(arch, condition=condition)[:, chosen].mean()
            for condition in levels.values()
        ]
        for arch in evidence.archs
    }
    names = ("Noise σ" if corruption == SWEEP else "Severity", "Top-1 (%)")
    figure = lines(
        {f"{name}: {corruption}": pd.DataFrame(means, list(levels))}, evidence.names, names
    )
    figure.axes[0].set(xticks=list(levels), ylim=(-3, 103))
    yield Plot("class", f"Means over seeds, on {chosen.sum():,} test images of {name}.", figure)
