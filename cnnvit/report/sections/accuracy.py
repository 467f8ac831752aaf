"""Accuracy overall and by class, and which differences hold."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from cnnvit.analysis.comparisons import MEASURES, differences_table
from cnnvit.analysis.findings import Findings
from cnnvit.analysis.robustness import by_class
from cnnvit.metrics import guessing
from cnnvit.report.blocks import Block, Plot, Prose, Table
from cnnvit.report.figures.curves import lines
from cnnvit.report.figures.rows import forest, seed_dots
from cnnvit.report.words import CLEAN, CONDITIONS, NOISY, against_guessing, side_by_side

MOST_LISTED = 200


def accuracy(findings: Findings) -> Iterator[Block]:
    evidence = findings.evidence
    baseline, labels = evidence.majority_share, evidence.labels["test", "clean"]
    runs, marks = {CLEAN: 100 * findings.by_seed("top1")}, {}
    caption = "Test images. A marker for each seed, and a tick at their mean."
    if baseline:
        balanced = MEASURES["balanced"].title
        runs[balanced] = 100 * findings.by_seed("balanced_top1")
        marks = {CLEAN: 100 * baseline, NOISY: 100 * baseline, balanced: 100 * guessing(labels)}
        caption += " The dotted line is what always naming the largest class gets."
    runs[NOISY] = 100 * findings.by_seed("top1", "noise")
    if evidence.families():
        runs[MEASURES["corruption"].title] = 100 * findings.by_seed("top1", "corruptions")
    yield Plot("accuracy", caption, lambda: seed_dots(runs, marks=marks))

    table = pd.DataFrame()
    for title, seeds in runs.items():
        table[title] = seeds.mean()
        table[f"{title.split()[0].replace('Mean', 'Corruption')} SD"] = seeds.std()
    if baseline:
        table.insert(2, "Majority baseline (%)", 100 * baseline)
    if evidence.dataset.classes > 5:
        table["Clean top-5 (%)"] = 100 * findings.by_seed("top5").mean()
    table["Clean macro F1 (%)"] = 100 * findings.by_seed("macro_f1").mean()
    caption = "Means over seeds. SD is the standard deviation between seeds, in points."
    if evidence.study.evaluation.noise_images:
        caption += f" Noise was added to {len(evidence.labels['test', 'noise']):,} of the images."
    yield Table("accuracy", f"{caption} {against_guessing(labels)}".strip(), table)


def differences(findings: Findings) -> Iterator[Block]:
    if not findings.comparisons:
        yield Prose("With one model there is nothing to compare.")
        return
    table = differences_table(findings.comparisons, findings.evidence.label)
    caption = (
        "Each measure's leader minus each rival, with 95% intervals, so a lead is negative where "
        "lower is better. An open marker is a tie."
    )
    yield Plot("differences", caption, lambda: forest(table, findings.evidence.names))
    caption = (
        "Low and High bound each 95% interval on its own. A gap holds if its p-value stays under "
        "0.05 after Holm's correction for all pairs and measures. Seeds to settle: for each "
        "model, to show a gap of this size with 80% power."
    )
    yield Table("differences", caption, table, "+.4f")


def classes(findings: Findings) -> Iterator[Block]:
    evidence = findings.evidence
    means = {title: by_class(evidence, condition) for condition, title in CONDITIONS.items()}
    ranked = {
        title: pd.DataFrame(-np.sort(-table, axis=0), range(1, len(table) + 1), table.columns)
        for title, table in means.items()
    }
    names = "Classes, from each model's best", "Top-1 (%)"
    caption = "Each class's test accuracy, as a mean over seeds."
    yield Plot("classes", caption, lambda: lines(ranked, evidence.names, names))

    zeros = {
        title: findings.by_seed("classes_at_zero", condition).T.add_prefix("Seed ")
        for condition, title in CONDITIONS.items()
    }
    caption = f"How many of the {evidence.dataset.classes} classes a run never gets right."
    yield Table("classes-at-zero", caption, side_by_side(zeros), ".0f")
    caption = "Each class's top-1 (%), as a mean over seeds."
    if evidence.dataset.classes > MOST_LISTED:
        caption += f" These are the first {MOST_LISTED}, and the CSV file has them all."
    yield Table("classes", caption, side_by_side(means), ".1f", most_rows=MOST_LISTED)
